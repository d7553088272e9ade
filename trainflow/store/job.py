"""One conversion or upload, run away from the flow: `python -m trainflow.store.job FOLDER`.

The folder holds the request, and gets the answer. Keys come only through the environment.
"""

import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainflow.checkpoints import Checkpoint, CheckpointGone
from trainflow.errors import InputError, TrainflowError, TransientError
from trainflow.records import read_record, write_record

log = logging.getLogger(__name__)

_REQUEST, _ANSWER = "request.json", "answer.json"
_ERRORS = CheckpointGone, TransientError, InputError, TrainflowError


def prepare(folder: Path, request: Mapping[str, Any], python: str | None = None) -> list[str]:
    """Write a request, and return the command that answers it."""
    write_record(folder / _REQUEST, request)
    # -P keeps a `trainflow` or `tasks` of the user's, in the working folder, from hiding ours.
    return [python or sys.executable, "-P", "-m", "trainflow.store.job", str(folder)]


def has_answer(folder: Path) -> bool:
    return (folder / _ANSWER).exists()


def take_answer(folder: Path) -> dict[str, Any] | None:
    """The job's result, or None if it died without one. Its error is raised here, and its warnings are logged."""
    try:
        answer = read_record(folder / _ANSWER)
    except FileNotFoundError:
        return None
    (folder / _ANSWER).unlink(missing_ok=True)
    for warning in answer["warnings"]:
        log.warning("%s", warning)
    if "error" in answer:
        raise {kind.__name__: kind for kind in _ERRORS}[answer["error"]](answer["message"])
    return dict(answer["result"])


def _convert(request: Mapping[str, Any]) -> dict[str, Any]:
    from trainflow.config.checkpoints import Convert
    from trainflow.convert import export_checkpoint

    export = export_checkpoint(
        Checkpoint.from_json(request["checkpoint"]),
        Path(request["dest"]),
        Convert.model_validate(request["settings"]),
        cwd=request["cwd"] and Path(request["cwd"]),
        placeholders=request["placeholders"],
    )
    return {"path": str(export)}


def _upload(request: Mapping[str, Any]) -> dict[str, Any]:
    from trainflow.store.run_store import RunStore
    from trainflow.store.upload import upload

    store = RunStore(request["url"], lambda: request["client"])
    checkpoint = Checkpoint.from_json(request["checkpoint"])
    return upload(store, checkpoint.name, checkpoint.step, checkpoint.files, force=request["force"]).to_json()


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def main(folder: Path) -> int:
    warnings = _Warnings()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("trainflow").addHandler(warnings)
    (folder / _ANSWER).unlink(missing_ok=True)
    request = read_record(folder / _REQUEST)
    answer: dict[str, Any]
    try:
        answer = {"result": {"convert": _convert, "upload": _upload}[request["work"]](request)}
    except TrainflowError as error:
        print(f"error: {error}", file=sys.stderr)
        answer = {"error": next(kind for kind in _ERRORS if isinstance(error, kind)).__name__, "message": str(error)}
    write_record(folder / _ANSWER, {**answer, "warnings": warnings.messages})
    return int("error" in answer)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
