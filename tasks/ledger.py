"""What one flow has started for each checkpoint of a run, and what is due next. It lives in memory only."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from prefect.futures import PrefectFuture

from tasks.background import log
from tasks.credentials import Destination
from tasks.evaluate import Assignment, Scoreboard
from tasks.publishing import Publishing, is_over, publish_checkpoint, survey_store
from tasks.upload import Outcome, is_uploaded
from trainflow.checkpoints import Checkpoint
from trainflow.errors import TrainflowError
from trainflow.evaluations.pairs import Pair, is_due
from trainflow.evaluations.scores import Subject
from trainflow.jobs.folder import Wish
from trainflow.jobs.watch import Phase, Status
from trainflow.runs.overview import Row, overview, saved_at
from trainflow.runs.preparing import code_in_use
from trainflow.runs.run import Run
from trainflow.store.manifest import escape, export_name

UPLOADS_AT_ONCE = 4
"""With a whole backlog submitted at once, the newest checkpoint would not come first."""
FIRST_REST, LONGEST_REST = 60.0, 3600.0
"""Seconds before a checkpoint whose task has used up its retries gets a new one."""


@dataclass(eq=False)
class Entry:
    checkpoint: Checkpoint
    saved: float | None
    fingerprint: str = ""
    publishing: Publishing | None = None
    """Its tasks, until all have ended."""
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    rounds: int = 0
    due_at: float | None = 0.0
    """When it is to be published, or published again."""
    assigned: set[str] = field(default_factory=set)

    def state(self, step: str) -> str:
        """Of `upload`, `convert` or `upload_export`, in the words of a `Row`."""
        if publishing := self.publishing:
            outcome = publishing.outcomes().get(step)
            return _WORDS.get(outcome["status"], "no") if outcome else "running" if publishing.has(step) else "no"
        return _WORDS.get(self.outcomes.get(step, {}).get("status", ""), "no")


_WORDS = {"done": "yes", "failed": "failed"}


class Arrival:
    """A checkpoint that has work due."""

    def __init__(self, ledger: "Ledger", entry: Entry, pairs: list[Pair]) -> None:
        self.ledger, self.entry, self.pairs = ledger, entry, pairs
        self.run, self.checkpoint = ledger.run, entry.checkpoint

    def publish(self) -> Publishing:
        """Submit its upload, its conversion and the upload of its export."""
        run, published = self.run, self.ledger.published
        options: dict[str, Any] = {"published": published, "cwd": code_in_use(run), "placeholders": run.values}
        settings = run.experiment.checkpoints.convert
        self.entry.publishing = publish_checkpoint(
            Destination.of(run), self.checkpoint, run.folder, settings, **options
        )
        return self.entry.publishing

    def assignment(self, publishing: Publishing) -> Assignment:
        return Assignment(self.pairs, self.checkpoint.path, publishing.conversion)


class Ledger:
    def __init__(self, run: Run, status: Status, scoreboard: Scoreboard) -> None:
        self.run, self.status, self.scoreboard = run, status, scoreboard
        self.problem = ""
        """Why the run cannot go on, although its records would let it."""
        self.entries: dict[str, Entry] = {}
        self.local: set[str] = set()
        self.published: dict[str, str] = {}
        self._stored: dict[str, Row] = {}
        self._scanner, self._closed = run.scanner(), False
        self._survey: PrefectFuture[tuple[dict[str, str], list[Row]]] | None = None
        with suppress(TrainflowError):
            local = {checkpoint.name for checkpoint in self._scanner.complete(ended=True)}
            if local or any(attempt.last_step is not None for attempt in status.attempts):
                self._survey = survey_store(Destination.of(run), local)

    @property
    def is_over(self) -> bool:
        return self.status.phase.is_over or bool(self.problem)

    @property
    def is_settled(self) -> bool:
        """Whether nothing is left to publish or to hand to an evaluation."""
        return self._closed and all(not one.publishing and one.due_at is None for one in self.entries.values())

    @property
    def is_cancelled(self) -> bool:
        return self.status.phase is Phase.CANCELLED or self.status.wish is Wish.CANCEL

    def arrivals(self) -> list[Arrival]:
        """Look at the disk and at the tasks that have ended, and hand out what is due, newest first."""
        if self._survey:
            if not is_over(self._survey):
                return []
            found: Any = self._survey.result(raise_on_failure=False)
            self.published, stored = found if isinstance(found, tuple) else ({}, [])
            self._stored, self._survey = {row.name: row for row in stored}, None
        for entry in self.entries.values():
            if entry.publishing and all(map(is_over, entry.publishing.futures)):
                self._settle(entry, entry.publishing.outcomes())
        if not self._closed:
            self._scan()
        uploading = sum(bool(one.publishing and not is_over(one.publishing.upload)) for one in self.entries.values())
        due = list(self._due())
        new = [arrival for arrival in due if arrival.entry.state("upload") != "yes"]
        postponed = set(new[max(0, UPLOADS_AT_ONCE - uploading) :])
        return [self._hand_out(arrival) for arrival in due if arrival not in postponed]

    def problems(self) -> list[str]:
        """The side work that failed."""
        steps = {"upload": "not uploaded", "convert": "not converted", "upload_export": "its export was not uploaded"}
        found = [
            f"{self.run.name}/{name}: {steps[step]}. {outcome['error']}"
            for name, entry in self.entries.items()
            for step, outcome in entry.outcomes.items()
            if "error" in outcome
        ]
        scores = {(score.subject.name, score.evaluation): score for score in self.scoreboard.of(self.run)}
        for name, entry in self.entries.items() if not self.is_cancelled else ():
            for evaluation in sorted(entry.assigned):
                if not (score := scores.get((name, evaluation))) or score.state not in {"done", "gone"}:
                    reason = score.problem.partition("\n")[0] if score else ""
                    found.append(f"{self.run.name}/{name}: {evaluation} failed. {reason}".strip())
        return found

    def overview(self) -> dict[str, Any]:
        rows, url = dict(self._stored), self.run.store_url
        for name, entry in self.entries.copy().items():
            states = entry.state("convert"), entry.state("upload")
            places = [f"{url}/{escape(key)}" for key in (name, export_name(name))]
            exported = entry.state("upload_export") == "yes" or escape(export_name(name)) in self.published
            urls = places[0] if states[1] == "yes" else None, places[1] if exported else None
            rows[name] = Row(name, entry.checkpoint.step, entry.saved, *states, *urls, pruned=name not in self.local)
        return overview(self.run, self.status, list(rows.values()), self.scoreboard.of(self.run))

    def rescan(self) -> None:
        with suppress(TrainflowError):
            self.local = {checkpoint.name for checkpoint in self._scanner.complete(ended=self.is_over)}

    def _scan(self) -> None:
        try:
            checkpoints = self._scanner.complete(ended=self.status.phase.is_over)
        except TrainflowError as error:
            if self.is_over:
                self.problem, self._closed = self.problem or str(error), True
            return
        self.local = {checkpoint.name for checkpoint in checkpoints}
        for checkpoint in checkpoints:
            entry = self.entries.get(checkpoint.name)
            if not entry or (entry.state("upload") == "no" and entry.due_at is None and not entry.publishing):
                self.entries[checkpoint.name] = self._enter(checkpoint)
        if self.is_over and not any(entry.publishing for entry in self.entries.values()):
            self._close()

    def _enter(self, checkpoint: Checkpoint) -> Entry:
        """A checkpoint that is known to be published needs no task."""
        name, run, entry = checkpoint.name, self.run, Entry(checkpoint, saved_at(checkpoint))
        entry.fingerprint = _fingerprint(checkpoint)
        if is_uploaded(Destination.of(run), name, entry.fingerprint, run.folder, self.published):
            entry.outcomes["upload"] = {"status": "done"}
            if escape(export_name(name)) in self.published:
                entry.outcomes["convert"] = {"status": "done"}
            entry.due_at = 0 if run.experiment.checkpoints.convert and "convert" not in entry.outcomes else None
        return entry

    def _close(self) -> None:
        """The trainer is gone. Whatever failed gets a last try, as does a checkpoint that it saved over."""
        self._closed = True
        for name, entry in self.entries.items():
            if name in self.local and (fingerprint := _fingerprint(entry.checkpoint)) != entry.fingerprint:
                entry.fingerprint, entry.outcomes, entry.due_at = fingerprint, {}, 0
            elif entry.due_at is not None:
                entry.due_at = 0

    def _settle(self, entry: Entry, outcomes: Mapping[str, Outcome]) -> None:
        name, entry.outcomes, entry.publishing = entry.checkpoint.name, dict(outcomes), None
        for step, key in ("upload", name), ("upload_export", export_name(name)):
            if tag := outcomes.get(step, {}).get("tag"):
                self.published[escape(key)] = tag
        if any(outcome["status"] == "gone" for outcome in outcomes.values()):
            self._scanner = self.run.scanner()  # The trainer may have deleted only a part, and left it complete.
        failed = {step: outcome for step, outcome in outcomes.items() if "error" in outcome}
        for step, outcome in failed.items():
            log.error("%s/%s: %s failed: %s", self.run.name, name, step, outcome["error"])
        # Access to a store can be put right during a run. A checkpoint that cannot be converted stays so.
        if not self._closed and any(step != "convert" or outcome["can_pass"] for step, outcome in failed.items()):
            entry.due_at = time.monotonic() + min(FIRST_REST * 2 ** min(entry.rounds - 1, 10), LONGEST_REST)
            if "convert" in failed:
                entry.assigned.clear()

    def _due(self) -> Iterator[Arrival]:
        steps = {name: row.step for name, row in self._stored.items()}
        steps |= {name: entry.checkpoint.step for name, entry in self.entries.items()}
        names = sorted(steps, key=lambda name: (steps[name], name))
        evaluations = () if self.is_cancelled else self.run.experiment.evaluations
        has_last = self._closed and self.status.phase is not Phase.FAILED
        for place, name in reversed(list(enumerate(names, 1))):
            if not (entry := self.entries.get(name)) or entry.publishing:
                continue
            if name not in self.local:
                if entry.due_at is not None and entry.state("upload") == "no":
                    log.warning("%s/%s: not uploaded, since it was deleted first", self.run.name, name)
                entry.due_at = None
                continue
            wanted = [one for one in evaluations if is_due(one, place, last=has_last and name == names[-1])]
            pairs = [
                Pair(self.run, one, Subject(name, steps[name])) for one in wanted if one.name not in entry.assigned
            ]
            entry.assigned |= {pair.evaluation.name for pair in pairs if self.scoreboard.is_done(pair)}
            pairs = [pair for pair in pairs if pair.evaluation.name not in entry.assigned]
            if (pairs and entry.due_at is None) or (entry.due_at is not None and entry.due_at <= time.monotonic()):
                yield Arrival(self, entry, pairs)

    def _hand_out(self, arrival: Arrival) -> Arrival:
        entry = arrival.entry
        entry.due_at, entry.rounds = None, entry.rounds + 1
        entry.assigned |= {pair.evaluation.name for pair in arrival.pairs}
        return arrival


def _fingerprint(checkpoint: Checkpoint) -> str:
    try:
        return checkpoint.fingerprint()
    except (TrainflowError, OSError):
        return "unknown"
