"""One conversion or upload, run away from the flow: `python -m trainflow.store.job FOLDER`.

The folder holds the request, and gets the answer. Keys come only through the environment. With no folder, it answers
each one that it reads from standard input. Queued jobs have recorded this module's name, so it stays.
"""

import json
import logging
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainflow import disk
from trainflow.checkpoints import Checkpoint, CheckpointGone
from trainflow.errors import InputError, TrainflowError, TransientError
from trainflow.export_check import Check
from trainflow.records import is_on_record, read_if_there, read_record, write_record
from trainflow.secret_values import mode_for
from trainflow.store.errors import Conflict
from trainflow.store.owner import TakenOver

log = logging.getLogger(__name__)

# -P keeps a `trainflow` or `tasks` of the user's, in the working folder, from hiding ours.
ARGUMENTS = "-P", "-m", "trainflow.store.job"

_REQUEST, _ANSWER = "request.json", "answer.json"
_ERRORS = CheckpointGone, TransientError, TakenOver, InputError, Conflict, TrainflowError


def write_request(folder: Path, request: Mapping[str, Any], python: str | None = None) -> list[str]:
    """Write a request, and return the command that answers it."""
    write_record(folder / _REQUEST, request, mode=mode_for(dict(request)))
    return [python or sys.executable, *ARGUMENTS, str(folder)]


def has_answer(folder: Path) -> bool:
    """Whether the work has ended, well or badly, and no flow has taken its answer yet."""
    return is_on_record(folder / _ANSWER)


def take_answer(folder: Path) -> dict[str, Any] | None:
    """The job's result, or None if it died without one. Its error is raised here, and its warnings are logged."""
    if not (answer := read_if_there(folder / _ANSWER)):
        return None
    (folder / _ANSWER).unlink(missing_ok=True)
    for warning in answer["warnings"]:
        log.warning("%s", warning)
    if "error" in answer:
        raise {kind.__name__: kind for kind in _ERRORS}[answer["error"]](answer["message"])
    return dict(answer["result"])


def _convert(request: Mapping[str, Any]) -> dict[str, Any]:
    from trainflow.config.checkpoints import Convert
    from trainflow.config.fields import RESOLVED
    from trainflow.convert import Checker, make_export

    memory = request.get("checks") and Path(request["checks"])
    export = make_export(
        Checkpoint.from_json(request["checkpoint"]),
        Path(request["dest"]),
        Convert.model_validate(request["settings"], context=RESOLVED),
        cwd=request["cwd"] and Path(request["cwd"]),
        placeholders=request["placeholders"],
        checker=Checker(request.get("python") or [sys.executable], memory),
    )
    return {"path": str(export.path), "check": export.check.to_json()}


def _upload(request: Mapping[str, Any]) -> dict[str, Any]:
    from trainflow.config.connection import Connection
    from trainflow.store.backend import Access
    from trainflow.store.run_store import RunStore
    from trainflow.store.upload import upload

    settings = Connection.model_validate(request.get("connection", {}))
    store = RunStore(request["url"], Access(settings, lambda: request["client"]))
    checkpoint = Checkpoint.from_json(request["checkpoint"])
    options = {"force": request["force"], "made_with": request.get("made_with", ""), "owner": request.get("owner")}
    options["check"] = Check.from_json(request["check"]) if request.get("check") else None
    return upload(store, checkpoint.name, checkpoint.step, checkpoint.files, **options).to_json()


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def answer_request(folder: Path) -> int:
    """Do the work, and return the exit status."""
    warnings = _Warnings()
    logging.getLogger("trainflow").addHandler(warnings)
    (folder / _ANSWER).unlink(missing_ok=True)
    request = read_record(folder / _REQUEST)
    answer: dict[str, Any]
    try:
        answer = {"result": {"convert": _convert, "upload": _upload}[request["work"]](request)}
    except TrainflowError as error:
        print(f"error: {error}", file=sys.stderr)
        kind = TransientError if disk.is_passing(error) else next(kind for kind in _ERRORS if isinstance(error, kind))
        answer = {"error": kind.__name__, "message": str(error)}
    logging.getLogger("trainflow").removeHandler(warnings)
    write_record(folder / _ANSWER, {**answer, "warnings": warnings.messages})
    return int("error" in answer)


def serve() -> int:
    """Answer each folder that standard input names, and print a line after it. Other output goes to standard error."""
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    import trainflow.convert  # noqa: F401  While the first request is still to come.

    for line in sys.stdin:
        answer_request(Path(json.loads(line)))
        replies.write(b"\n")
    return 0


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s")
    sys.exit(answer_request(Path(sys.argv[1])) if sys.argv[1:] else serve())
