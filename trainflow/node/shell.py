"""The end of `trainflow shell` that is on the node: it becomes the user's command, in the environment of rank 0."""

import os
import re
import shlex
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from trainflow.jobs.attempts import Attempt
from trainflow.jobs.folder import JobFolder
from trainflow.node.hosts import LocalHost
from trainflow.node.placeholders import start_of
from trainflow.node.ranks import Place, environment_of, values_of
from trainflow.node.read_only import make_read_only
from trainflow.placeholders import SECRET_PARAMS, fill
from trainflow.records import read_record
from trainflow.secret_rules import SHORTEST_MASKED, is_secret
from trainflow.secret_values import masked_text

RECORD, STARTED = "shell.json", "started"

_CANNOT_START = 127


def run_shell(scratch: Path) -> int:
    """Returns only if the command cannot be started."""
    record, submission = read_record(scratch / RECORD), JobFolder(scratch).submission(1)
    spec, work_dir = submission.spec, Path(submission.spec.work_dir)
    attempt = Attempt(record["attempt"], 1, 1, "", 0, resume_from=record["resume_from"], resume_step=record["step"])
    start = start_of(attempt, submission, LocalHost(submission))
    values = values_of(start.values, Place(0, 0, 0, 1), scratch / "heartbeat")
    environment = environment_of(values, submission, work_dir, scratch / "error.json")
    trainer = [fill(argument, values) for argument in spec.arguments(bool(attempt.resume_from))]
    guarded = [Path(path).resolve() for path in record["read_only"] if os.path.lexists(path)]

    (scratch / STARTED).touch()
    if any(path.is_relative_to(Path(tempfile.gettempdir()).resolve()) for path in guarded):
        environment["TMPDIR"] = tempfile.mkdtemp(dir=scratch)  # Landlock would leave no room for a file there.
    if make_read_only(guarded, but=scratch.resolve()):
        _say(f"On {socket.gethostname()}. The run's folder and checkpoints are read-only here.")
    else:
        _say(
            f"warning: {socket.gethostname()} has neither user namespaces nor Landlock, so the run's folder and "
            "checkpoints are NOT read-only here. Do not write to them, or into a file that links to them."
        )
    _say(f"The trainer's command:\n\n  {' '.join(_to_paste(word, environment) for word in trainer)}\n")

    command = trainer if record["train"] else record["command"]
    if not command:
        # A user's own start-up files could undo the job's setup.
        command = ["bash", "--norc"] if shutil.which("bash", path=environment.get("PATH")) else ["sh"]
        environment |= {"PS1": f"({submission.job_name}) $ ", "HISTFILE": str(scratch / "history")}
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores them, and a command would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.chdir(work_dir)
        os.execvpe(command[0], command, environment)
    except OSError as error:
        _say(f"trainflow: cannot run {command[0]}: {error.strerror}.")
    return _CANNOT_START


def _to_paste(word: str, environment: Mapping[str, str]) -> str:
    """Quoted for a shell, with the name of a variable in place of each secret."""
    ours = {value: name for name, value in environment.items() if re.fullmatch(r"TRAINFLOW_SECRET_\d+", name)}
    others = {value: name for name, value in environment.items() if name != SECRET_PARAMS and is_secret(name, value)}
    names = {value: name for value, name in others.items() if len(value) >= SHORTEST_MASKED} | ours
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    parts = re.split(f"({pattern})", word) if names else [word]
    quoted = (f'"${names[part]}"' if part in names else shlex.quote(masked_text(part)) for part in parts if part)
    return "".join(quoted) or "''"


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
