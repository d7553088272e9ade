"""What `publish` is to do with a folder, whether trainflow launched its run or not."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from trainflow.checkpoints import Checkpoint, CheckpointGone, Scanner
from trainflow.config.checkpoints import Convert, CustomLayout
from trainflow.config.fields import Name
from trainflow.config.store import LogSync, Store
from trainflow.convert import existing_export
from trainflow.errors import FlowFailed, InputError, TrainflowError
from trainflow.jobs.watch import observe
from trainflow.runs.preparing import code_in_use
from trainflow.runs.run import Run, is_run_folder
from trainflow.store.backend import open_backend
from trainflow.store.manifest import escape, export_name

log = logging.getLogger("trainflow.publish")


@dataclass(frozen=True)
class Subject:
    """A folder to publish, and how."""

    path: Path
    checkpoint_dir: Path
    layout: str | Mapping[str, Any]
    work_dir: Path
    """Gets `results/` and `exports/`."""
    name: str
    owner: str
    store: Store = field(default_factory=Store)
    convert: Convert | Literal[False] = field(default_factory=Convert)
    cwd: Path | None = None
    placeholders: Mapping[str, str] = field(default_factory=dict)
    ended: bool = False


def describe(
    directory: Path,
    to: str | None = None,
    name: str | None = None,
    layout: str | CustomLayout | None = None,
    convert: Convert | bool | None = None,
    credentials: str | None = None,
    logs: LogSync | None = None,
    work_dir: Path | None = None,
) -> Subject:
    """Check a request, and fill in what it leaves out. Nothing is written."""
    directory = Path(os.path.normpath(directory.expanduser().absolute()))
    if not directory.is_dir():
        raise InputError(f"{directory} is not a folder. Name the one that holds the checkpoints.")
    known = _launched(directory) or Subject(
        directory, directory, "auto", directory / ".trainflow", directory.name, owner=str(directory.resolve())
    )
    given = {"url": to, "credentials": credentials, "logs": logs}
    store = checked(Store, {**known.store.model_dump(), **{key: one for key, one in given.items() if one is not None}})
    if not store.url:
        raise InputError(f"Say where to publish {directory}: --to s3://bucket/prefix, or --to FOLDER.")
    changes: dict[str, Any] = {"store": store, "name": checked(Name, known.name if name is None else name, "--name")}
    if layout is not None:
        changes["layout"] = layout if isinstance(layout, str) else layout.model_dump()
    if convert is not None:
        changes["convert"] = (known.convert or Convert()) if convert is True else convert
    if work_dir:
        changes["work_dir"] = work_dir.expanduser().absolute()
    subject = replace(known, **changes)
    _require_sound(subject, f"{store.url.removesuffix('/')}/{subject.name}")
    return subject


def _launched(directory: Path) -> Subject | None:
    """A run of ours shares its results, its exports and its place in the store with `pretrain`."""
    if not (folder := next(filter(is_run_folder, (directory, directory.parent)), None)):
        return None
    run = Run.open(folder)
    experiment = run.experiment
    if directory != folder and directory.resolve() != experiment.checkpoint_dir.resolve():
        return None
    [status] = observe([run.jobs])
    places = run.folder, experiment.checkpoint_dir, experiment.checkpoints.layout_spec, run.folder
    settings = experiment.store, experiment.checkpoints.convert
    return Subject(*places, run.name, run.identity.owner, *settings, code_in_use(run), run.values, status.phase.is_over)


def checked(kind: Any, value: object, flag: str = "") -> Any:
    """Validate a value, with an error that names its flag."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]
        flag = flag or "--" + str(problem["loc"][0]).replace("url", "to")
        raise InputError(f"{flag}: {problem['msg'].removeprefix('Value error, ')}") from None


def _require_sound(subject: Subject, url: str) -> None:
    Scanner(subject.checkpoint_dir, subject.layout)
    if Path(open_backend(url).url).resolve() in {subject.path.resolve(), subject.checkpoint_dir.resolve()}:
        raise InputError(f"{url} is the folder itself, and no second copy. Choose another --to or --name.")
    existing = next(path for path in (subject.work_dir, *subject.work_dir.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"Exports and results cannot be written to {subject.work_dir}. Name a folder with --work-dir.")


@dataclass(frozen=True)
class Decision:
    name: str
    reason: str
    status: Literal["publish", "skipped", "failed"] = "skipped"
    checkpoint: Checkpoint | None = None
    convert: bool = False


def decide(
    subject: Subject,
    published: Mapping[str, str],
    is_uploaded: Callable[[str, str], bool],
    *,
    ended: bool,
    force: bool,
    require_converted: bool,
) -> Iterator[Decision]:
    """One decision for each checkpoint, newest first. `is_uploaded` takes a name and a fingerprint."""

    def about(checkpoint: Checkpoint) -> Decision:
        name = checkpoint.name
        uploaded = not force and is_uploaded(name, checkpoint.fingerprint())
        convert = bool(subject.convert) and (force or escape(export_name(name)) not in published)
        if uploaded and not convert:
            return Decision(name, "already published")
        if require_converted and not existing_export(checkpoint):
            return Decision(name, "it has no converted model yet")
        if force or uploaded:
            reason = "forced" if force else "its export is not in the store"
        else:
            reason = "to be compared with the store's copy" if escape(name) in published else "not in the store"
        return Decision(name, reason, "publish", checkpoint, convert)

    scanner = Scanner(subject.checkpoint_dir, subject.layout)
    complete, unfinished = scanner.complete(ended), scanner.incomplete(ended)
    if not complete and not unfinished:
        log.info("%s has %s", subject.checkpoint_dir, scanner.describe())
    for checkpoint in () if ended else scanner.complete(ended=True):
        if checkpoint.written_ns is not None:
            yield Decision(checkpoint.name, "the trainer overwrites it in place, so it waits for the end (--ended)")
    for name in reversed(unfinished):
        yield Decision(name, "not finished saving")
    for checkpoint in reversed(complete):
        try:
            yield about(checkpoint)
        except CheckpointGone:
            yield Decision(checkpoint.name, "deleted meanwhile")
        except (TrainflowError, OSError) as error:
            yield Decision(checkpoint.name, str(error), "failed")


@dataclass
class Report:
    """What became of each checkpoint: `published`, `skipped`, `busy` or `failed`, with the reason."""

    url: str
    checkpoints: dict[str, dict[str, str]] = field(default_factory=dict)
    synced: list[str] = field(default_factory=list)
    sync_error: str | None = None

    def add(self, decision: Decision) -> None:
        self.checkpoints[decision.name] = {"status": decision.status, "reason": decision.reason}
        word = {"publish": "publishing", "skipped": "skipped", "failed": "failed"}[decision.status]
        log.log(logging.ERROR if word == "failed" else logging.INFO, "%s: %s: %s", decision.name, word, decision.reason)

    def settle(self, name: str, outcomes: Mapping[str, Mapping[str, Any]]) -> None:
        """Take in the outcome of each of a checkpoint's tasks."""
        row, statuses = self.checkpoints[name], {outcome["status"] for outcome in outcomes.values()}
        if errors := [f"{step}: {outcome['error']}" for step, outcome in outcomes.items() if "error" in outcome]:
            row.update(status="failed", reason=" ".join(errors))
            log.error("%s: failed: %s", name, row["reason"])
        elif "gone" in statuses:
            row.update(status="skipped", reason="deleted meanwhile")
        elif "busy" in statuses:
            row.update(status="busy", reason="another flow is publishing it")
        elif any(outcome.get("committed") for outcome in outcomes.values()):
            row.update(status="published")
        else:
            row.update(status="skipped", reason="already published")

    def conclude(self) -> dict[str, Any]:
        """The summary, or `FlowFailed` with it."""
        rows = [{"name": name, **row} for name, row in self.checkpoints.items()]
        summary = {"url": self.url, "checkpoints": rows, "synced": self.synced, "sync_error": self.sync_error}
        counts = Counter(row["status"] for row in rows)
        log.info("%s: %s", self.url, ", ".join(f"{n} {status}" for status, n in counts.items()) or "no checkpoints")
        failed = [row["name"] for row in rows if row["status"] == "failed"]
        problems = [f"Not published: {', '.join(failed)}. The reasons are above."] if failed else []
        if problems := problems + ([f"Logs were not synced: {self.sync_error}"] if self.sync_error else []):
            raise FlowFailed(" ".join(problems), summary)
        return summary
