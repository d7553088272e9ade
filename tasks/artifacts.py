"""What the Prefect UI shows of a flow's runs. Each artifact is updated in place, so weeks of them do not pile up."""

import base64
import json
import re
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any
from uuid import UUID

from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterFlowRunId
from prefect.runtime import flow_run

from tasks.policy.history import may_have_run_before
from tasks.policy.settings import impatient_client
from trainflow.evaluations.scores import Score
from trainflow.jobs.watch import Status
from trainflow.lifecycle import tables
from trainflow.lifecycle.triage import Finding, by_urgency
from trainflow.runs.goodput import Goodput
from trainflow.runs.sweeps import Swept, labels
from trainflow.secret_values import masked_text, masked_texts

_MOST_ROWS, _MOST_CULPRITS = 1000, 20


class Artifacts:
    """The artifacts of one flow run. `subject` ends their keys, so the UI lists a run's under one name."""

    def __init__(self, subject: str, of: UUID | None = None) -> None:
        self._subject = re.sub("[^a-z0-9]+", "-", subject.lower())
        self.flow_run = str(of or flow_run.id or "")
        self._shown: dict[str, tuple[UUID, Any]] = {}
        self._has_earlier = bool(of) or may_have_run_before()
        """After a Retry or a Resume, the flow run has its artifacts already."""
        self._reading = threading.Lock()
        self._plotted: Sequence[Score] = ()
        self._showing_curve = threading.Lock()

    def attention(self, found: Sequence[Finding], has_ended: bool) -> None:
        """Show what needs doing, and why."""
        if not found and self._key("attention") not in self._known():
            return
        when = f"As this flow run left it, on {tables.clock(time.time())}." if has_ended else ""
        text = "\n\n".join(filter(None, [*map(_finding, found[:_MOST_CULPRITS]), when]))
        if found:
            self._show("attention", "markdown", text, f"**{_plain(found[0].label)}**: why, and what to do.")
        else:
            self._show("attention", "markdown", "Nothing needs you.", "Nothing needs you.")

    def outdate(self, statuses: Sequence[Status]) -> None:
        """For the flow run of a flow that was killed."""
        now = tables.clock(time.time())
        rows = [{"run": one.folder.path.name, "state": str(one), "as of": now} for one in statuses]
        note = f"This flow run was found dead on {now}. Its state table is of that moment, and the rest is older."
        for key in [key for key in self._known() if key.startswith("state-")]:
            self._subject = key.removeprefix("state-")
            self._table("state", rows, "The job, and why it waits or ended.")
            self._show("attention", "markdown", note, "Its flow has died.")

    def runs(self, runs: Sequence[tables.Overview], fraction_done: float | None) -> None:
        """Show how the runs stand, with their checkpoints and attempts."""
        if fraction_done is not None:
            self.progress("progress", fraction_done, "How much of the plan is saved in checkpoints.")
        self._table("state", tables.runs_table(by_urgency(runs))[:_MOST_ROWS], "The job, and why it waits or ended.")
        newest_first = sorted(tables.checkpoints_table(runs), key=lambda row: -int(row["step"]))[:_MOST_ROWS]
        self._table("checkpoints", newest_first, "What has become of each checkpoint.")
        self._table("attempts", tables.attempts_table(runs), "Each start of the trainer, and why it ended.")
        if culprits := [masked_text(f"{run['name']}. {text}") for run in runs if (text := tables.last_culprit(run))]:
            shown = "\n\n".join(map(fenced, culprits[:_MOST_CULPRITS]))
            self._show("culprit", "markdown", shown, "The rank that made the last failed attempt fail.")
        if warnings := [f"{run['name']}: {text}" for run in runs for text in tables.training_warnings(run)]:
            shown = "\n\n".join(fenced(masked_text(text)) for text in warnings[:_MOST_CULPRITS])
            self._show("training", "markdown", shown, "The last divergence and slowdown.")
        self._table("history", tables.history_table(runs), "What it came from, and each change of its settings.")

    def output(self, text: str, description: str = "The end of rank 0's log.") -> None:
        """Show the end of the trainer's output."""
        if text:
            self._show("output", "markdown", fenced(masked_text(text)[-(2**14) :]), description)

    def curve(self, image: bytes | None) -> None:
        """Show the training loss, of one run or of all the members of a sweep."""
        with self._showing_curve:  # The last report's waits for one that is under way, and so comes after it.
            if image:
                self._picture("loss", image, "The training loss against steps.")

    def timeline(self, goodput: Goodput, image: bytes) -> None:
        """Show where a run's time went."""
        from trainflow.lifecycle.report import findings, goodput_table  # matplotlib takes a second to import.

        self._picture("timeline", image, "Each attempt, and the evaluation curves.", "\n\n".join(findings(goodput)))
        self._table("goodput", goodput_table(goodput), "Where the wall time went.")

    def scores(
        self,
        scores: Sequence[Score],
        set_aside: Collection[tuple[str, str]] = (),
        swept: Mapping[str, Swept] | None = None,
    ) -> None:
        """Show the scores, and their curves. Those leave out what is `set_aside`, by its run and its name."""
        self._table("scores", tables.scores_table(scores, swept), "What each checkpoint scored.")
        done = [one for one in scores if one.state == "done" and (one.run, one.checkpoint.name) not in set_aside]
        if len(done) != len(self._plotted) or any(a is not b for a, b in zip(done, self._plotted, strict=True)):
            from trainflow.evaluations.plot import plot_scores  # matplotlib takes a second to import.

            if image := plot_scores(done, labels(swept or {})):
                self._picture("curves", image, "Each metric against steps.")
            self._plotted = done

    def markdown(self, name: str, text: str, description: str) -> None:
        self._show(name, "markdown", text, description)

    def progress(self, name: str, fraction: float, description: str) -> None:
        self._show(name, "progress", round(100 * fraction, 1), description)

    def _show(self, name: str, kind: str, data: Any, description: str) -> None:
        known, shown = self._known().get(key := self._key(name), (None, None))
        if (data, description) == shown:
            return
        with impatient_client() as client:
            if known:
                client.update_artifact(known, ArtifactUpdate(data=data, description=description))
            else:
                fields = {"key": key, "type": kind, "description": description, "data": data}
                new = ArtifactCreate.model_validate({**fields, "flow_run_id": self.flow_run or None})
                known = client.create_artifact(new).id
        self._shown[key] = known, (data, description)

    def _key(self, name: str) -> str:
        return f"{name}-{self._subject}" if self._subject else name

    def _known(self) -> dict[str, tuple[UUID, Any]]:
        """By key, each artifact's id, and what it was last given here."""
        with self._reading:
            if self._has_earlier:
                own = ArtifactFilter(flow_run_id=ArtifactFilterFlowRunId(any_=[UUID(self.flow_run)]))
                with impatient_client() as client:
                    self._shown = {
                        one.key: (one.id, None) for one in client.read_artifacts(artifact_filter=own) if one.key
                    }
                self._has_earlier = False
        return self._shown

    def _table(self, name: str, table: tables.Table, description: str) -> None:
        if table:
            rows = tables.without_empty_columns(table[-_MOST_ROWS:])
            self._show(name, "table", json.dumps(masked_texts(rows)), description)

    def _picture(self, name: str, image: bytes, description: str, text: str = "") -> None:
        link = f"![{name}](data:image/png;base64,{base64.b64encode(image).decode()})"
        self._show(name, "markdown", f"{link}\n\n{masked_text(text)}".strip(), description)


def fenced(text: str) -> str:
    """Markdown in which the text stays text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _finding(one: Finding) -> str:
    return "\n\n".join([f"**{_plain(one.title)}**", *map(_plain, one.lines)])


def _plain(text: str) -> str:
    """Markdown in which a line stays text, and still wraps."""
    return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", text.strip())
