"""What `await_checkpoint` returns: the work that is due, with all that its tasks are to be given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefect.futures import PrefectFuture
from prefect.utilities.annotations import quote

from tasks.convert import Converted, converted
from tasks.credentials import Destination
from tasks.evaluate import RunCheckpoint
from trainflow.checkpoints import Checkpoint
from trainflow.lifecycle.due import Need, TaskName
from trainflow.lifecycle.inventory import CheckpointState, Inventory
from trainflow.lifecycle.notices import Notice
from trainflow.runs.launch import Launch
from trainflow.store.manifest import export_name

Future = PrefectFuture[Any]


@dataclass(frozen=True)
class PublishedExport:
    """An export that is whole in the store. A user's task is given one."""

    run: str
    checkpoint: str
    step: int
    url: str
    path: Path | None
    """Its folder on the disk, if it is still there."""


class _HasNeeds:
    def __init__(self, needs: Sequence[Need]) -> None:
        self._needs = needs

    def needs(self, task: TaskName) -> list[Need]:
        """What is due of this task. Give these to `Watch.track`, with its future."""
        return [need for need in self._needs if need.task is task]


class DueCheckpoint(_HasNeeds):
    """A checkpoint that has work due."""

    def __init__(
        self,
        needs: Sequence[Need],
        inventory: Inventory,
        state: CheckpointState,
        destination: Destination,
        earlier: Mapping[TaskName, Future],
    ) -> None:
        super().__init__(needs)
        self.folder, self.destination, self.work_dir = inventory.folder, destination, state.work_dir
        self.step, self.must_convert = state.id.step, state.must_convert
        self.earlier = earlier
        """The futures of its tasks that have succeeded in this flow, or whose results the due ones wait for."""
        self._inventory, self._state, self._local = inventory, state, state.local

    @property
    def checkpoint(self) -> Checkpoint:
        """Its files. Only a user's task can be due for one that is no longer on the disk."""
        assert self._local
        return self._local

    @property
    def export(self) -> Any:
        """What `convert` has made of it or is making. None means that the checkpoint itself is the model."""
        if conversion := self.earlier.get(TaskName.CONVERT):
            return conversion
        # Prefect draws an edge from any task that has returned one of the same strings, unless they are quoted.
        if export := self._state.export:
            return quote(converted(export, self.folder.convert))
        # A listing of the store may have discarded it a moment ago. The work is then due again, after a conversion.
        return quote(Converted(status="gone")) if self.folder.convert else None

    @property
    def published_export(self) -> PublishedExport:
        """Its export in the store."""
        state = self._state
        url = self._inventory.url_of(export_name(state.name))
        return PublishedExport(self.folder.name, state.name, state.id.step, url, state.export)

    @property
    def to_score(self) -> RunCheckpoint:
        """It, with the evaluations that are due."""
        assert self.folder.run
        names = [need.name for need in self.needs(TaskName.EVALUATE)]
        return RunCheckpoint(self.folder.run, self.checkpoint, names, self._state.id)


class DueFolder(_HasNeeds):
    """A run, or a folder being published, that has work due which is no one checkpoint's."""

    def __init__(
        self,
        needs: Sequence[Need],
        inventory: Inventory,
        destination: Destination,
        *,
        follows: Sequence[Future],
        notices: Mapping[Need, tuple[Notice, str | None]],
        ended: bool,
    ) -> None:
        super().__init__(needs)
        self.folder, self.inventory, self.destination = inventory.folder, inventory, destination
        self.follows = follows
        """The task runs whose ends have made this due."""
        self.notices = notices
        """Each with the block that is to be told, or None for its event."""
        self.ended = ended
        """Whether no trainer is running."""

    @property
    def run(self) -> Any:
        """Its `Run`. Unquoted, that would draw an edge from `prepare_runs` across the whole graph for each task."""
        assert self.folder.run  # Only a run has notices, is pruned, or gets a report.
        return quote(self.folder.run)


class DueWork(_HasNeeds):
    """All that is to be submitted now. What a flow leaves out is not offered again."""

    def __init__(
        self,
        needs: Sequence[Need] = (),
        relaunches: Sequence[Launch] = (),
        checkpoints: Sequence[DueCheckpoint] = (),
        folders: Sequence[DueFolder] = (),
    ) -> None:
        super().__init__(needs)
        self.relaunches = relaunches
        """For `submit_job`: the runs whose jobs ended badly, and that may have another."""
        self.checkpoints, self.folders = checkpoints, folders
