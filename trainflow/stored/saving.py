"""Bringing a run's records in the store up to date. Slurm is not asked, so a sweep's thousand cost it nothing."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainflow import disk
from trainflow.checkpoints.aside import SetAside
from trainflow.config.document import dump_document, parse_document
from trainflow.errors import TrainflowError
from trainflow.evaluations.scores import SCORE, score_of
from trainflow.jobs.watch import as_recorded
from trainflow.records import FORMAT, is_on_record
from trainflow.runs.run import PLAN, RECORD, Run, pair_folders
from trainflow.runs.stages import INIT, ORIGINAL
from trainflow.runs.sweeps import SWEEP
from trainflow.secret_values import hidden
from trainflow.store.content import LocalFile
from trainflow.store.manifest import DamagedRecord
from trainflow.store.owner import HISTORY, Owner
from trainflow.store.run_store import RunStore
from trainflow.stored.code import store_code
from trainflow.stored.files import send_once
from trainflow.stored.records import Records, read_records, write_records
from trainflow.stored.summary import write_summary

log = logging.getLogger(__name__)

_PATTERNS = (
    *(RECORD, ORIGINAL, INIT, SWEEP),
    *("changes/[0-9]*.json", "changes/move-*.json", "code/[0-9]*.json", "lost/*.json"),
    *(f"jobs/{kind}-*.json" for kind in ("attempt", "submission", "receipt", "end", "packages")),
    *("jobs/wish.json", "jobs/saved.json", "jobs/curve/standing.json", "checks/*.json"),
    *("evaluations/*/*/definition.json", "after-export/*.json"),
    # Without these, a run that moves would notify again, and repeat the user's own tasks.
    *("results/notify/v1/*/*/*", "results/after-export/v1/*/*"),
)


def save_run(store: RunStore, owner: Owner, run: Run, *, is_attended: bool) -> None:
    """`is_attended` means that this process goes on looking after the run.

    What the store has stays, even if the folder has lost it.
    """
    try:
        stored = read_records(store, owner)
    except DamagedRecord as error:
        log.warning("%s Writing it anew.", error)
        stored = None
    old = stored or Records("", {})
    plans, code, problem = old.plans, old.code, None
    try:
        plans = plans | _store_plans(store, run, old.plans)
        code = code | store_code(store, run, old.code)
    except (TrainflowError, OSError) as error:  # The records are worth having without them.
        problem = error
    status = as_recorded(run.jobs)  # First, so that the summary is never ahead of the records.
    files = old.files | dict(_files(run, old.files)) | dict(_scores(run, old.files))
    set_aside = _set_aside(run, old.set_aside)
    records = Records(dump_document(run.experiment.resolved()), files, plans, code, set_aside)
    if not stored and owner.number == 1:
        store.record_owner(owner)
    if records != stored:
        write_records(store, owner, records)
    write_summary(store, owner, run, status, records, is_attended=is_attended)
    if problem:
        raise problem


def _files(run: Run, stored: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for path in (path for pattern in _PATTERNS for path in disk.glob(run.folder, pattern)):
        name = str(path.relative_to(run.folder))
        if name in stored and name.startswith(("results/", "lost/")):
            continue  # There is one for each checkpoint, and it never changes.
        with suppress(FileNotFoundError, ValueError):  # A torn one must not replace a whole one.
            yield name, _without_secrets(json.loads(disk.afresh(Path.read_bytes, path)), stored.get(name))


def _without_secrets(content: Any, stored: Any) -> Any:
    """The first release wrote them into its records, also inside the text of its settings."""
    if content != stored and isinstance(content, dict) and isinstance(settings := content.get("settings"), str):
        content = content | {"settings": dump_document(hidden(parse_document(settings, RECORD).plain()))}
    return content if content == stored else hidden(content)


def _scores(run: Run, stored: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Of every form of every evaluation. One that is run again keeps its metrics until it has new ones."""
    for folder in pair_folders(run.folder):
        name = str((folder.path / SCORE).relative_to(run.folder))
        known, submission = stored.get(name, {}), folder.current_submission()
        token = submission.token if submission else known.get("token")
        is_done = known.get("state") == "done"
        if is_done and known["token"] == token:
            continue
        score = score_of(run, as_recorded(folder))
        if score and score.checkpoint.origin:
            continue
        if score and not score.is_under_way and (score.state == "done" or not is_done):
            yield name, {"format": FORMAT, "token": token, **hidden(score.to_record())}


def _set_aside(run: Run, stored: Sequence[SetAside]) -> list[SetAside]:
    """Their records lie with the checkpoints, and are purged with those. One that was taken back is there again."""
    scanner = run.scanner()
    records = {one.name: one for one in stored} | (here := scanner.aside.set_aside())
    taken_back = {one.name for one in scanner.complete(ended=True)} if records.keys() - here.keys() else set()
    return [one for name, one in sorted(records.items()) if name in here or name not in taken_back]


def _store_plans(store: RunStore, run: Run, stored: Mapping[str, str]) -> dict[str, str]:
    """A plan is never written in place, so its size and time tell it from any other."""
    keys = {}
    for path in filter(is_on_record, [run.folder / PLAN, *disk.glob(run.folder, "changes/plan-*.json")]):
        source = LocalFile.at(path)
        key = keys[str(path.relative_to(run.folder))] = f"{HISTORY}/plans/{source.stat.st_mtime_ns}-{source.size}.json"
        if key not in stored.values():
            send_once(store, key, source)
    return keys
