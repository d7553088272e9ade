"""Running a shell to its end: on a node through `srun`, or here."""

import logging
import os
import secrets
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from trainflow import disk
from trainflow.config.resources import Resources
from trainflow.errors import InputError
from trainflow.jobs.batch import RUNNER, setup_lines
from trainflow.jobs.slurm_queue import SlurmUnavailable, slurm
from trainflow.jobs.slurm_request import cluster_of, srun_command
from trainflow.jobs.submit import check_resources
from trainflow.jobs.work import Work, executor_of, inherited_environment
from trainflow.node.shell import STARTED
from trainflow.placeholders import fill
from trainflow.runs.run import Run
from trainflow.secret_values import masked_text
from trainflow.shell.request import for_one_rank, srun_flags
from trainflow.shell.scratch import prepare_scratch, scratch_folder

log = logging.getLogger(__name__)

_GPU_VARIABLES = {"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"}
_FROM_THE_KEYBOARD = signal.SIGINT, signal.SIGQUIT
_BEGUN = "begun"
_FIRST_LOOK_SECONDS, _LOOK_SECONDS = 2, 15


def open_shell(
    run: Run,
    command: Sequence[str] = (),
    *,
    train: bool = False,
    local: bool = False,
    new_code: bool = False,
    keep: bool = False,
    minutes: int | None = None,
) -> int:
    """Returns the command's exit status. Without a command, and without `train`, that is an interactive shell."""
    resources = run.experiment.resources
    if local and resources.has_container and executor_of(resources) == "slurm":
        log.warning("Only a node has the job's container, so this shell is outside it.")
    resources = for_one_rank(resources.model_copy(update={"executor": "local"}) if local else resources, minutes)
    if is_on_a_node := executor_of(resources) == "slurm":
        check_resources(resources)
    if run.experiment.resources.world_size > run.experiment.resources.tasks:
        log.warning("Its launcher starts a rank for each GPU, and a shell has one. Tell it to start one process.")
    with scratch_folder(run, keep=keep) as scratch:
        work = prepare_scratch(run, scratch, resources, command, train=train, new_code=new_code)
        terminal = ["--pty"] if os.isatty(0) and os.isatty(1) else []
        (script := scratch / "shell.sh").write_bytes(os.fsencode(_script(work, terminal)))
        if is_on_a_node:
            return _on_a_node(work, script, terminal)
        return _run(work, ["bash", str(script)], inherited_environment())


def _script(work: Work, terminal: Sequence[str]) -> str:
    """As a job does, it runs the setup on the node, and then a step for `srun_args`, which may start a container."""
    resources, scratch = work.resources, work.folder.path
    runner = [resources.python or sys.executable, "-I", str(scratch / RUNNER), "shell", str(scratch)]
    step = []
    if executor_of(resources) == "slurm" and resources.srun_args:
        step = [fill(argument, {"work_dir": work.spec.work_dir}) for argument in srun_command(resources)]
        after = step.index("srun") + 1
        step[after:after] = ["--overlap", "--quiet", *terminal]
        step = [argument for argument in step if argument != "--exclusive"]
    lines = [f": >{shlex.quote(str(scratch / _BEGUN))}", *setup_lines(work)]
    lines += [f"cd {shlex.quote(work.spec.work_dir)} || exit", f"exec {shlex.join([*step, *runner])}"]
    return "\n".join([*lines, ""])


def _on_a_node(work: Work, script: Path, terminal: Sequence[str]) -> int:
    # The name has no token, so nothing takes this job for the run's.
    name, flags = f"{work.name}-{secrets.token_hex(3)}", srun_flags(work.resources)
    log.info("Asking Slurm for %s", masked_text(shlex.join(flag for flag in flags if flag != "--export=ALL")))
    environment = {name: value for name, value in inherited_environment().items() if name not in _GPU_VARIABLES}
    options = [f"--job-name={name}", "--chdir=/", *(terminal or ["--unbuffered"]), *flags]
    return _run(work, ["srun", *options, "bash", str(script)], environment, _Wait(name, work.resources))


class _Wait:
    """Says why the job is in the queue, whenever that changes."""

    def __init__(self, name: str, resources: Resources) -> None:
        self._name, self._cluster, self._said = name, cluster_of(resources), ""

    def look(self) -> bool:
        """Returns False once the job has left the queue."""
        with suppress(SlurmUnavailable):
            rows = slurm("squeue", "-h", "-n", self._name, "-o", "%T|%i|%S|%r", cluster=self._cluster).splitlines()
            for state, job_id, start, reason in (row.split("|", 3) for row in rows if row.count("|") > 2):
                if state != "PENDING":
                    return False
                expected = f" Slurm expects it to start at {start.replace('T', ' ')}." if start[:1].isdigit() else ""
                if (text := f"Job {job_id} waits in the queue ({reason}).{expected}") != self._said:
                    log.info("%s Ctrl-C gives up, and --local needs no node.", text)
                    self._said = text
        return True


def _run(work: Work, command: Sequence[str], environment: dict[str, str], wait: _Wait | None = None) -> int:
    child = subprocess.Popen(command, env=environment | dict(work.secrets))
    with _signals_left_to(child) as received:
        seconds = _FIRST_LOOK_SECONDS if wait else None
        while child.returncode is None:
            try:
                child.wait(seconds)
            except subprocess.TimeoutExpired:
                seconds = _LOOK_SECONDS if wait and wait.look() else None
    if disk.exists(work.folder.path / STARTED) or not child.returncode:
        return child.returncode if child.returncode >= 0 else 128 - child.returncode
    if received:
        return 128 + received[-1]
    raise InputError(_why_not_started(work.folder.path, is_on_a_node=bool(wait)))


@contextmanager
def _signals_left_to(child: "subprocess.Popen[bytes]") -> Iterator[list[int]]:
    """We outlast the child in any case, to remove its folder. Gives the signals that have come."""
    received: list[int] = []

    def handle(number: int, _frame: object) -> None:
        received.append(number)
        if number not in _FROM_THE_KEYBOARD:  # The terminal sends those to the child itself.
            child.send_signal(number)

    earlier = {number: signal.signal(number, handle) for number in (*_FROM_THE_KEYBOARD, signal.SIGTERM, signal.SIGHUP)}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _why_not_started(scratch: Path, is_on_a_node: bool) -> str:
    if is_on_a_node and not disk.exists(scratch / _BEGUN):
        return "Slurm did not start the shell. Change what it asks for with --set resources.KEY=VALUE, or add --local."
    return (
        "The shell did not get as far as its command, and nor would a job. "
        "See the lines above, and resources.setup, resources.python and resources.srun_args."
    )
