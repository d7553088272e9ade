"""`history/N/summary.json`: what `ls` shows of a run in one request, and its owner's sign of life."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from trainflow.config.checkpoints import Best
from trainflow.evaluations.metrics import headline, strict
from trainflow.evaluations.scores import DEFINITION, SCORE, Score, best_of, in_order
from trainflow.jobs.watch import Phase, Status
from trainflow.processes import Process
from trainflow.runs.lineage import predecessor_of
from trainflow.runs.run import Run
from trainflow.store.manifest import DamagedRecord, encode, escape
from trainflow.store.owner import Owner, history_key
from trainflow.store.run_store import SUMMARY, RunStore
from trainflow.stored.records import Records


@dataclass(frozen=True)
class UploadFacts:
    """What a manifest says, for as long as it has this tag."""

    name: str
    tag: str
    step: int
    size: int


@dataclass(frozen=True)
class StoredSummary:
    """Of a folder that trainflow did not launch, there are only the uploads."""

    number: int = 0
    """Of the owner that wrote it."""
    uploads: list[UploadFacts] = field(default_factory=list)
    time: float | None = None
    process: Process | None = None
    is_attended: bool = False
    """That process was going to write again."""
    folder: str = ""
    state: Phase | None = None
    job_id: str | None = None
    created: float | None = None
    final_step: int | None = None
    succeeds: str | None = None
    """The name of the run that `--fresh`, `--replace-done` or `--from` made this one in place of."""
    name: str | None = None
    """The run's own. `publish --name` makes a copy under another."""
    is_successor: bool | None = None
    """Whether the time at the end of its name, if it has one, is not its user's own."""
    best: str | None = None
    metrics: dict[str, dict[str, float | str]] = field(default_factory=dict)
    """The first few of each checkpoint."""
    set_aside: list[str] = field(default_factory=list)

    @property
    def is_over(self) -> bool:
        """Whether nothing more is to come, as far as its owner knew."""
        return (not self.state or self.state.is_over) and not self.is_attended

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        uploads = [UploadFacts(**one) for one in fields["uploads"]]
        process, state = fields["process"] and Process(**fields["process"]), fields["state"] and Phase(fields["state"])
        return cls(**{**fields, "uploads": uploads, "process": process, "state": state})

    def with_scores(self, scores: Sequence[Score], best: Best | None) -> Self:
        own = [score for score in scores if not score.checkpoint.origin]
        names = headline(name for score in own for name in score.named_metrics) + ([best.metric] if best else [])
        metrics: dict[str, dict[str, float | str]] = {}
        for score in own:
            values = {name: value for name in names if (value := score.metric(name)) is not None}
            metrics.setdefault(score.checkpoint.name, {}).update(strict(values))
        found = best_of(own, best, self.set_aside)
        return replace(self, metrics=metrics, best=found.name if found else None)


def read_summary(store: RunStore, owner: Owner) -> StoredSummary | None:
    """The last that any owner wrote."""
    try:
        return StoredSummary.from_json(fields) if (fields := store.summary(owner)) else None
    except (ValueError, TypeError, KeyError) as error:
        raise DamagedRecord(f"The summary of {store.url} is damaged: {error}. Its next flow writes it anew.") from None


def write_summary(
    store: RunStore, owner: Owner, run: Run, status: Status, records: Records, *, is_attended: bool
) -> None:
    last = _last(store, owner)
    was_named_so = Path(run.identity.base).name == run.name or run.experiment.name == run.name
    summary = StoredSummary(
        number=owner.number,
        uploads=_uploads(store, last),
        time=time.time(),
        process=Process.of(os.getpid()),
        is_attended=is_attended,
        folder=str(run.folder),
        state=status.phase,
        job_id=status.job_id,
        created=run.identity.created,
        final_step=run.final_step,
        succeeds=predecessor_of(run) or last.succeeds,
        name=run.name,
        is_successor=not was_named_so if last.is_successor is None else last.is_successor,
        set_aside=[one.name for one in records.set_aside],
    )
    _write(store, summary.with_scores(current_scores(records), run.experiment.checkpoints.best))


def write_folder_summary(store: RunStore, owner: Owner) -> None:
    """For a folder that has no records."""
    last = _last(store, owner)
    if (uploads := _uploads(store, last)) != last.uploads:
        _write(store, replace(last, number=owner.number, uploads=uploads))


def current_scores(records: Records) -> list[Score]:
    """Of the run's own checkpoints: those of each evaluation, in the form that it was last used in."""
    forms = {Path(path).parent: one["used"] for path, one in records.files.items() if Path(path).name == DEFINITION}
    current = {form.parent: form for form in sorted(forms, key=forms.__getitem__)}
    return in_order(one for one in _scores_in(records, set(current.values())) if not one.checkpoint.origin)


def _scores_in(records: Records, forms: set[Path]) -> Iterator[Score]:
    name = records.identity.name
    for path, fields in ((Path(path), fields) for path, fields in records.files.items() if path.endswith(SCORE)):
        if path.parents[1] in forms:
            yield Score.from_record(name, path.parent, fields)


def _last(store: RunStore, owner: Owner) -> StoredSummary:
    with suppress(DamagedRecord):
        return read_summary(store, owner) or StoredSummary()
    return StoredSummary()


def _uploads(store: RunStore, last: StoredSummary) -> list[UploadFacts]:
    tags = store.published()
    known = [one for one in last.uploads if tags.get(escape(one.name)) == one.tag]
    manifests = store.manifests(among=tags.keys() - {escape(one.name) for one in known})
    return known + [UploadFacts(one.name, tags[escape(one.name)], one.step, one.size) for one in manifests]


def _write(store: RunStore, summary: StoredSummary) -> None:
    store.backend.write(history_key(summary.number, SUMMARY), encode(asdict(summary)))
