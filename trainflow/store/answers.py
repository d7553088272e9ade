"""What work came to, as JSON for another process: its result or its error, and its warnings."""

import logging
import sys
from collections.abc import Callable, Mapping
from typing import Any

from trainflow import disk
from trainflow.checkpoints import CheckpointGone
from trainflow.errors import InputError, TrainflowError, TransientError
from trainflow.store.errors import Archived, BadFile, Conflict, DamagedUpload, Overtaken, SourceChanged, StoreError
from trainflow.store.owner import TakenOver

log = logging.getLogger(__name__)

_ERRORS = CheckpointGone, TransientError, TakenOver, InputError, Conflict, TrainflowError
"""All that a flow of an earlier release, which may still be running, can read as `error`."""
_FINER = Overtaken, SourceChanged, BadFile, DamagedUpload, Archived, StoreError
_BY_NAME: dict[str, type[TrainflowError]] = {kind.__name__: kind for kind in (*_ERRORS, *_FINER)}


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def answer_of(work: Callable[[], object]) -> dict[str, Any]:
    """Do the work."""
    warnings = _Warnings()
    logging.getLogger("trainflow").addHandler(warnings)
    try:
        return {"result": work(), "warnings": warnings.messages}
    except TrainflowError as error:
        print(f"error: {error}", file=sys.stderr)
        return {**_described(error), "warnings": warnings.messages}
    finally:
        logging.getLogger("trainflow").removeHandler(warnings)


def result_of(answer: Mapping[str, Any]) -> Any:
    """Its error is raised here, and its warnings are logged."""
    for warning in answer["warnings"]:
        log.warning("%s", warning)
    if "error" in answer:
        kind = _BY_NAME.get(answer.get("kind", "")) or _BY_NAME[answer["error"]]
        raise kind(*answer.get("arguments", [answer["message"]]))
    return answer["result"]


def _described(error: TrainflowError) -> dict[str, Any]:
    broad = TransientError if disk.is_passing(error) else next(kind for kind in _ERRORS if isinstance(error, kind))
    fine = next((kind for kind in _FINER if isinstance(error, kind) and issubclass(kind, broad)), broad)
    arguments = error.args if fine is BadFile else [str(error)]
    return {"error": broad.__name__, "message": str(error), "kind": fine.__name__, "arguments": arguments}
