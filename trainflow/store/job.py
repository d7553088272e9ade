"""One conversion, upload or restore, run away from the flow: `python -m trainflow.store.job FOLDER`.

The folder holds the request, and gets the answer. It holds no keys. With no folder, it answers each one that it reads
from standard input. Queued jobs have recorded this module's name, so it stays.
"""

import json
import logging
import os
import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainflow import disk
from trainflow.checkpoints import Checkpoint
from trainflow.errors import InputError, TransientError
from trainflow.export_check import Check
from trainflow.records import is_on_record, read_if_there, read_record, write_record
from trainflow.secret_values import mode_for
from trainflow.store.answers import answer_of, result_of

if TYPE_CHECKING:
    from trainflow.store.run_store import RunStore
    from trainflow.store.team import Team

# -P keeps a `trainflow` or `tasks` of the user's, in the working folder, from hiding ours.
ARGUMENTS = "-P", "-m", "trainflow.store.job"
REQUEST_ID = "request_id"
"""A value of the job's. It is the same for a job that is requeued or replaced, and new with each try of a task."""

_REQUEST, _ANSWER = "request.json", "answer.json"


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
    return dict(result_of(answer))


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


def _open_store(request: Mapping[str, Any]) -> "RunStore":
    from trainflow.config.connection import Connection
    from trainflow.store.backend import Access
    from trainflow.store.keys import options_in_job
    from trainflow.store.run_store import RunStore

    settings = Connection.model_validate(request.get("connection", {}))
    return RunStore(request["url"], Access(settings, partial(options_in_job, request["client"])))


def _upload(request: Mapping[str, Any], team: "Team") -> dict[str, Any]:
    from trainflow.store.upload import upload

    checkpoint = Checkpoint.from_json(request["checkpoint"])
    options = {"force": request["force"], "made_with": request.get("made_with", ""), "owner": request.get("owner")}
    options["check"] = Check.from_json(request["check"]) if request.get("check") else None
    store = _open_store(request)
    return upload(store, checkpoint.name, checkpoint.step, checkpoint.files, team=team, **options).to_json()


def _restore(request: Mapping[str, Any], team: "Team") -> dict[str, Any]:
    """It only fills the hidden folder. By now its flow may be dead, and another may have started a trainer."""
    from trainflow.store.fetching import contents_tag, fetch_files

    store, name, folder = _open_store(request), request["checkpoint"]["name"], Path(request["into"])
    if not (manifest := store.manifest(name)) or contents_tag(manifest) != request["contents"]:
        raise TransientError(f"{store.url_of(name)} was replaced or removed while its restore was in the queue.")
    if not disk.is_dir(folder):
        raise InputError(f"The job's nodes do not see {folder}. Restore into a folder on the shared file system.")
    fetch_files(store, manifest, folder, team=team)
    return {}


def _team(folder: Path) -> "Team":
    """The job's tasks, which Slurm has put on a node each."""
    from trainflow.store.journal import Journal
    from trainflow.store.team import Team

    request, attempt = _value(REQUEST_ID, ""), _value("attempt", "0")
    journal = Journal(folder / "journal", request)
    return Team(int(_value("world_size", "1")), folder / "rounds" / f"{attempt}-{request}", journal)


def _value(name: str, default: str) -> str:
    return os.environ.get(f"TRAINFLOW_{name.upper()}", default)


def answer_request(folder: Path) -> int:
    """Do the work, or this node's share of it, and return the exit status."""
    request = read_record(folder / _REQUEST)
    if request["work"] == "convert":
        return _answer(folder, partial(_convert, request))
    team = _team(folder)
    if node := int(_value("rank", "0")):
        from trainflow.store.fetching import fetch
        from trainflow.store.upload_chores import CHORES

        team.follow(node, cache(partial(_open_store, request)), [*CHORES, fetch])
        return 0  # An error is the first node's to report, and srun would kill that.
    status = _answer(folder, partial({"upload": _upload, "restore": _restore}[request["work"]], request, team))
    team.dismiss()
    return status


def _answer(folder: Path, work: Callable[[], object]) -> int:
    (folder / _ANSWER).unlink(missing_ok=True)
    write_record(folder / _ANSWER, answer := answer_of(work))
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
