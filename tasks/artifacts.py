"""What the Prefect UI shows of a flow's runs. Each artifact is updated in place, so weeks of them do not pile up."""

import base64
import json
import re
import threading
from collections.abc import Collection, Sequence
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.runtime import flow_run

from tasks.policy.settings import changed_settings
from trainflow.evaluations.scores import Score
from trainflow.lifecycle import tables
from trainflow.runs.goodput import Goodput
from trainflow.secret_values import masked_text, masked_texts

_MOST_ROWS, _MOST_CULPRITS = 1000, 20


class Artifacts:
    """The artifacts of one flow run. `subject` ends their keys, so the UI lists a run's under one name."""

    def __init__(self, subject: str) -> None:
        self._subject, self._flow_run = re.sub("[^a-z0-9]+", "-", subject.lower()), flow_run.id and UUID(flow_run.id)
        self._shown: dict[str, tuple[UUID, Any]] = {}
        self._plotted: Sequence[Score] = ()
        self._showing_curve = threading.Lock()

    def runs(self, runs: Sequence[tables.Overview], fraction_done: float | None) -> None:
        """Show how the runs stand, with their checkpoints and attempts."""
        if fraction_done is not None:
            percent = round(100 * fraction_done, 1)
            self._show("progress", "progress", percent, "How much of the plan is saved in checkpoints.")
        self._table("state", tables.runs_table(runs), "The job, and why it waits or ended.")
        self._table("checkpoints", tables.checkpoints_table(runs), "What has become of each checkpoint.")
        self._table("attempts", tables.attempts_table(runs), "Each start of the trainer, and why it ended.")
        if culprits := [masked_text(f"{run['name']}. {text}") for run in runs if (text := tables.last_culprit(run))]:
            shown = "\n\n".join(map(_fenced, culprits[:_MOST_CULPRITS]))
            self._show("culprit", "markdown", shown, "The rank that made the last failed attempt fail.")
        if warnings := [f"{run['name']}: {text}" for run in runs for text in tables.training_warnings(run)]:
            shown = "\n\n".join(_fenced(masked_text(text)) for text in warnings[:_MOST_CULPRITS])
            self._show("training", "markdown", shown, "The last divergence and slowdown.")
        self._table("history", tables.history_table(runs), "What it came from, and each change of its settings.")

    def output(self, text: str) -> None:
        """Show the end of the trainer's output."""
        if text:
            self._show("output", "markdown", _fenced(masked_text(text)[-(2**14) :]), "The end of rank 0's log.")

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

    def scores(self, scores: Sequence[Score], set_aside: Collection[tuple[str, str]] = ()) -> None:
        """Show the scores, and their curves. Those leave out what is `set_aside`, by its run and its name."""
        self._table("scores", tables.scores_table(scores), "What each checkpoint scored.")
        done = [one for one in scores if one.state == "done" and (one.run, one.checkpoint.name) not in set_aside]
        if len(done) != len(self._plotted) or any(a is not b for a, b in zip(done, self._plotted, strict=True)):
            from trainflow.evaluations.plot import plot_scores  # matplotlib takes a second to import.

            if image := plot_scores(done):
                self._picture("curves", image, "Each metric against steps.")
            self._plotted = done

    def _show(self, name: str, kind: str, data: Any, description: str) -> None:
        known, shown = self._shown.get(name, (None, None))
        if data == shown:
            return
        # The last sync of the logs comes after these, and must not wait minutes for a server that is down.
        with changed_settings(client={"max_retries": 2}), get_client(sync_client=True) as client:
            if known:
                client.update_artifact(known, ArtifactUpdate(data=data))
            else:
                fields = {"key": f"{name}-{self._subject}", "type": kind, "description": description}
                new = ArtifactCreate.model_validate({**fields, "data": data, "flow_run_id": self._flow_run or None})
                known = client.create_artifact(new).id
        self._shown[name] = known, data

    def _table(self, name: str, table: tables.Table, description: str) -> None:
        if table:
            rows = tables.without_empty_columns(table[-_MOST_ROWS:])
            self._show(name, "table", json.dumps(masked_texts(rows)), description)

    def _picture(self, name: str, image: bytes, description: str, text: str = "") -> None:
        link = f"![{name}](data:image/png;base64,{base64.b64encode(image).decode()})"
        self._show(name, "markdown", f"{link}\n\n{masked_text(text)}".strip(), description)


def _fenced(text: str) -> str:
    """Markdown in which the text stays text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
