"""`trainflow shell`."""

from typing import Annotated

from cyclopts import Parameter

from flows.cli.output import RunArgument, SetFlag
from trainflow.errors import InputError


def shell(
    run: RunArgument,
    /,
    *command: Annotated[str, Parameter(name="COMMAND")],
    train: bool = False,
    local: bool = False,
    new_code: bool = False,
    keep: bool = False,
    time: str | None = None,
    overrides: SetFlag = (),
) -> int:
    """Open one rank of a run, with its job's environment, code and setup. It cannot write the run's checkpoints.

    Parameters
    ----------
    command
        What to run in place of an interactive shell, after --. Its exit status is this command's.
    train
        Run the trainer's command at once.
    local
        On this machine, and not on a node.
    new_code
        With the code as it is now, and not the run's frozen copy.
    keep
        Leave the shell's folder, with all that it wrote, when it ends.
    time
        The time limit on a node. The default is the run's, up to an hour.
    """
    from trainflow.config.resources import Resources
    from trainflow.lifecycle.folder import checked
    from trainflow.runs.registry import find_run
    from trainflow.runs.run import Run
    from trainflow.shell.session import open_shell

    if train and command:
        raise InputError("--train runs the trainer's own command. Give that or a COMMAND, not both.")
    minutes = None if time is None else checked(Resources, {"time": time}).time
    found = find_run(run)
    changed = Run.open(found.folder, overrides)
    if (changed.folder, changed.experiment.checkpoint_dir) != (found.folder, found.experiment.checkpoint_dir):
        raise InputError("--set: a shell has its own run_dir and checkpoints.dir already. Leave those as they are.")
    return open_shell(changed, command, train=train, local=local, new_code=new_code, keep=keep, minutes=minutes)
