"""What `publish` says of each checkpoint: before its work, with the reason, and after."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, Literal

from trainflow.advice import is_for_a_form, option
from trainflow.checkpoints import Checkpoint, CheckpointGone
from trainflow.errors import FlowFailed, TrainflowError
from trainflow.lifecycle.due import Failure, Need, TaskName
from trainflow.lifecycle.inventory import CheckpointState, InStore, Inventory
from trainflow.store.manifest import escape

log = logging.getLogger("trainflow.publish")

Standing = Literal["publishing", "published", "skipped", "busy", "failed", "waiting", "unfinished"]
_ALREADY, _DELETED = "already published", "deleted meanwhile"
_UNMARKED = "nothing shows that it is complete; name the file that is written last, as `complete` in the layout"


class PublishSummary:
    """Each checkpoint's status and reason, newest first."""

    def __init__(self, inventory: Inventory, *, ended: bool, force: bool, require_converted: bool) -> None:
        """Log what is to be done with each, and mark in the inventory those that are to be left alone."""
        self._inventory, self._rows = inventory, dict[str, tuple[Standing, str]]()
        scanner = inventory.scanner
        unfinished = scanner.incomplete(ended)
        complete, self._unknown = scanner.complete(ended=True), inventory.folder.unknown_weights(scanner, ended)
        self._refusal = self._warning = ""
        if self._unknown and complete:
            self._warning = f"{self._unknown} They are not published."
        elif self._unknown:
            directory = "`directory`" if is_for_a_form() else "the directory"
            folder_setting = "checkpoints.dir" if inventory.folder.run else directory
            self._refusal = f"{self._unknown} {self._unknown.remedy(folder_setting, option('--layout'))}"
        elif not complete and not unfinished:
            self._warning = f"{scanner.directory} has {scanner.describe()}"
        if self._warning:
            log.warning("%s", self._warning)
        for checkpoint in complete:
            if not ended and checkpoint.written_ns is not None and checkpoint.name not in inventory.checkpoints:
                reason = f"the trainer overwrites it in place, so it waits for the end ({option('--ended')})"
                self._add(checkpoint.name, "skipped", reason)
        has_marker = not isinstance(layout := inventory.folder.layout, Mapping) or layout.get("complete", True)
        for name in reversed(unfinished):
            self._add(name, "skipped", "not finished saving" if has_marker else _UNMARKED)
        for state in reversed(inventory.local()):
            standing, reason = self._plan(state, force, require_converted)
            state.passed_over = standing != "publishing"
            self._add(state.name, standing, reason)

    @property
    def to_publish(self) -> set[str]:
        """The checkpoints that it set out to publish."""
        return {name for name, (standing, _) in self._rows.items() if standing == "publishing"}

    def rows(self, failures: Mapping[Need, Failure], sent: Collection[str]) -> list[dict[str, str]]:
        """Once the flow has done all that it could, given the checkpoints that it `sent`."""
        own: dict[str, dict[TaskName, Failure]] = {}
        for need, failure in failures.items():
            own.setdefault(need.checkpoint, {})[need.task] = failure
        rows = []
        for name, (standing, reason) in self._rows.items():
            if standing == "publishing":
                standing, reason = _result(own.get(name, {}), reason if name in sent else None)
            rows.append({"name": name, "status": standing, "reason": reason})
        return rows

    def rows_so_far(
        self, failures: Mapping[Need, Failure], sent: Collection[str], running: Collection[str] | None
    ) -> list[dict[str, str]]:
        """While these checkpoints have tasks `running`. That is None once the flow has been interrupted."""
        rows, planned = self.rows(failures, sent), self.to_publish
        for row in rows:
            name = row["name"]
            is_open = name in planned and not self._is_in_the_store(self._inventory.checkpoints[name])
            if not is_open or any(need.checkpoint == name for need in failures):
                continue
            if running is None:
                row.update(status="unfinished", reason="the flow ended first; the next one goes on with it")
            else:
                row.update(status="publishing" if name in running else "waiting", reason=self._rows[name][1])
        return rows

    def notes(self, failures: Mapping[Need, Failure]) -> list[str]:
        """What is wrong, other than with one checkpoint."""
        unsynced = f"Logs were not synced: {sync.problem}" if (sync := _failed_sync(failures)) else ""
        return list(filter(None, [self._refusal, self._warning, unsynced]))

    def conclude(self, failures: Mapping[Need, Failure], sent: Collection[str], synced: list[str]) -> dict[str, Any]:
        """What the flow returns, given the checkpoints that it `sent`. Raises `FlowFailed` with it."""
        rows, url, sync = self.rows(failures, sent), self._inventory.folder.url, _failed_sync(failures)
        summary = {"url": url, "checkpoints": rows, "synced": synced, "sync_error": sync.problem if sync else None}
        if self._unknown:
            summary["unknown"] = self._unknown.names
        counts = Counter(row["status"] for row in rows)
        log.info("%s: %s", url, ", ".join(f"{n} {status}" for status, n in counts.items()) or "no checkpoints")
        problems = [self._refusal] if self._refusal else []
        if failed := [row["name"] for row in rows if row["status"] == "failed"]:
            where = "in the logs and the artifacts" if is_for_a_form() else "above"
            problems.append(f"Not published: {', '.join(failed)}. The reasons are {where}.")
        if sync:
            problems.append(f"Logs were not synced: {sync.problem}")
        if problems:
            raise FlowFailed(" ".join(problems), summary)
        return summary

    def _add(self, name: str, standing: Standing, reason: str) -> None:
        self._rows[name] = standing, reason
        log.log(logging.ERROR if standing == "failed" else logging.INFO, "%s: %s: %s", name, standing, reason)

    def _is_in_the_store(self, state: CheckpointState) -> bool:
        has_export = not self._inventory.folder.convert or not state.export_uploaded.is_owed
        return not state.uploaded.is_owed and has_export

    def _plan(self, state: CheckpointState, force: bool, require_converted: bool) -> tuple[Standing, str]:
        is_uploaded = not state.uploaded.is_owed
        if self._is_in_the_store(state):
            return "skipped", "it was thinned from the store" if state.uploaded is InStore.THINNED else _ALREADY
        try:
            if require_converted and state.local and not _holds_a_model(state.local):
                return "skipped", "it has no converted model yet"
        except CheckpointGone:
            return "skipped", _DELETED
        except (TrainflowError, OSError) as error:
            return "failed", str(error)
        if force:
            return "publishing", "forced"
        if state.uploaded is InStore.DAMAGED:
            return "publishing", "its copy in the store is damaged"
        if is_uploaded and state.export_uploaded is InStore.DAMAGED:
            return "publishing", "its export in the store is damaged"
        if is_uploaded and state.export_uploaded is InStore.CHANGED:
            return "publishing", "its export in the store is not known to have these settings"
        if is_uploaded:
            return "publishing", "its export is not in the store"
        if escape(state.name) in self._inventory.tags:
            return "publishing", "to be compared with the store's copy"
        return "publishing", "not in the store"


def _failed_sync(failures: Mapping[Need, Failure]) -> Failure | None:
    return next((failure for need, failure in failures.items() if need.task is TaskName.SYNC_LOGS), None)


def _holds_a_model(checkpoint: Checkpoint) -> bool:
    from trainflow.convert import existing_export  # With numpy, which a flow has no other use for.

    return existing_export(checkpoint) is not None


def _result(failures: Mapping[TaskName, Failure], why_sent: str | None) -> tuple[Standing, str]:
    if errors := [f"{task}: {failure.problem}" for task, failure in failures.items() if failure.problem]:
        return "failed", " ".join(errors)
    if any(not failure.was_busy for failure in failures.values()):
        return "skipped", _DELETED
    if failures:
        return "busy", "another flow is publishing it"
    return ("published", why_sent) if why_sent else ("skipped", _ALREADY)
