"""The command line: it parses and prints. A command's module loads only when that command is asked for."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from trainflow.errors import InputError, TrainflowError
from trainflow.processes import spare_the_collector

# Each is the function of its name in the module of its name.
COMMANDS = {
    "pretrain": "Train, and publish and evaluate each checkpoint.",
    "publish": "Convert and upload the checkpoints of a folder.",
    "evaluate": "Score a run's checkpoints, or any other.",
    "test": "Run a test suite in parallel over GPUs.",
    "init": "Write a starter project, or an experiment file from an sbatch script.",
    "manifest": "Write the manifest of a folder of tar shards.",
    "plan": "Show which data each checkpoint will train on.",
    "convert": "Turn a checkpoint into a Hugging Face model.",
    "ls": "List the runs and checkpoints of a store.",
    "verify": "Check uploads against their manifests.",
    "restore": "Fetch a checkpoint from the store.",
    "status": "Show runs, their jobs and their uploads.",
    "logs": "Show a run's output.",
    "shell": "Open one rank of a run, to debug in.",
    "save": "Ask a run for a checkpoint now.",
    "stop": "Have a run save and end, so that a later launch resumes it.",
    "cancel": "End a run now.",
    "drop": "End a member of a sweep for good.",
    "prune": "Delete local checkpoints that the store holds, and thin the store if asked to.",
    "pin": "Keep a checkpoint from being pruned or thinned.",
    "report": "Show where a run's time went.",
    "doctor": "Check a config and this machine, before hours in the queue.",
    "server": "Start, stop or show the local Prefect server.",
    "deploy": "Create the work pool, the deployments and the automations.",
    "worker": "Run the deployments' flows on this machine.",
    "reconcile": "Carry out cancels, and replace flows that have died.",
}
_INTERRUPTED, _CLOSED_PIPE = 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 0 done, 1 the work failed, 2 bad input."""
    if arguments is not None:
        return _run(arguments)
    spare_the_collector()  # This process is ours.
    status = _run(sys.argv[1:])
    if "flows.base" in sys.modules:  # It has run a flow.
        from flows.interrupted import abandon_rounds, abandon_tasks

        if status == _INTERRUPTED:
            abandon_tasks(status)
        abandon_rounds(status, in_haste=status == _INTERRUPTED)
    return status


def _run(arguments: Sequence[str]) -> int:
    from cyclopts import App, CycloptsError, Parameter

    from flows.cli import output
    from trainflow import disk

    # `python -m` puts the current folder first, where a `tasks.py` of the user's would hide ours.
    if sys.path[0] == str(Path.cwd()) != str(Path(__file__).parents[2]):
        sys.path.append(sys.path.pop(0))
    app = App(
        name="trainflow",
        help="Run ML pretraining on Slurm and look after it.",
        help_format="plaintext",
        version=_version,
        default_parameter=Parameter(negative=()),
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    for place, (name, summary) in enumerate(COMMANDS.items()):
        app.command(f"flows.cli.{name}:{name}", name=name, help=summary, sort_key=place)
    try:
        with output.terminal():
            status = app(arguments, exit_on_error=False)
            sys.stdout.flush()
    except CycloptsError:
        return InputError.exit_status
    except TrainflowError as error:
        output.report(error)
        return error.exit_status
    except BrokenPipeError:  # As after `| head`. Python would try again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _CLOSED_PIPE
    except OSError as error:
        if not (disk.is_full(error) or disk.is_passing(error)):
            raise
        output.report(TrainflowError(f"{error}. Nothing is lost. Repeat the command once the disk is well."))
        return TrainflowError.exit_status
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status if isinstance(status, int) else 0


def _version() -> str:
    from importlib.metadata import version

    return version("trainflow")
