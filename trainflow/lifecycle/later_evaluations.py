"""The evaluations that a run gets while a flow is watching it."""

import logging
import shlex
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from trainflow import disk
from trainflow.advice import is_for_a_form
from trainflow.config.evaluation import Evaluation
from trainflow.config.experiment import Experiment
from trainflow.config.loading import evaluation_names
from trainflow.config.store import Store
from trainflow.errors import TrainflowError
from trainflow.evaluations.pairs import scores_of, settings_of
from trainflow.lifecycle.inventory import Inventory
from trainflow.records import warn_once
from trainflow.runs.run import CONFIG, Run

log = logging.getLogger(__name__)

LOOK_SECONDS = 2.0


class LaterEvaluations:
    """Takes up those of a later launch, and tells of those that are only in the experiment file.

    A file may be saved halfway through a thought, so nothing is run on its word alone.
    """

    def __init__(self, run: Run, inventory: Inventory) -> None:
        self._run, self._inventory = run, inventory
        self._versions: dict[Path, object] = {}
        self._launched: Experiment | None = None
        """The last launch's settings, until all its evaluations are taken up."""
        self._next_look = 0.0

    def look(self, under_way: Collection[str]) -> list[str]:
        """Returns the names of those that have begun anew. `under_way` are those that have a task just now."""
        run = self._run
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + LOOK_SECONDS
            if self._has_changed(run.folder / CONFIG):
                self._read_last_launch()
            if run.launched_from and self._has_changed(run.launched_from):
                self._tell_of_file(run.launched_from)
        with suppress(TrainflowError, OSError):  # The next look tries again.
            return self._take_up(self._launched, under_way) if self._launched else []
        return []

    def _has_changed(self, path: Path) -> bool:
        with suppress(OSError):
            stat = disk.current_stat(path)
            version = stat.st_mtime_ns, stat.st_size, stat.st_ino
            before, self._versions[path] = self._versions.get(path, version), version
            return before != version
        return False

    def _read_last_launch(self) -> None:
        try:
            last = Run.open(self._run.folder)
        except (TrainflowError, OSError):
            self._versions[self._run.folder / CONFIG] = None  # So it is read again.
        else:
            self._launched = last.experiment if last.identity.owner == self._run.identity.owner else None

    def _take_up(self, launched: Experiment, under_way: Collection[str]) -> list[str]:
        """One that has changed rests until its tasks have ended, or their scores would pass for the new one's."""
        run = self._run
        new = [one for one in launched.evaluations if not has_had(run, one)]
        resting = [one for one in new if one.name in under_way]
        begun = [one for one in new if one not in resting]
        names = [one.name for one in begun]
        self._inventory.replace_scores(names, scores_of(run, begun))
        # `best` spares a checkpoint from those that `keep_last` lets go, and so does an evaluation that is resting.
        keeping = {name: getattr(launched.checkpoints, name) for name in ("best", "keep_last", "keep_every")}
        keeping |= {"keep_last": None, "keep_every": None} if resting else {}
        checkpoints = run.experiment.checkpoints.model_copy(update=keeping)
        evaluations = tuple(one for one in launched.evaluations if one not in resting)
        changes = {"evaluations": evaluations, "checkpoints": checkpoints, "store": self._store(launched, resting)}
        run.experiment = run.experiment.model_copy(update=changes)
        self._launched = launched if resting else None
        if names:
            log.info("%s: a later launch has added or changed %s. This flow takes that up.", run.name, ", ".join(names))
        return names

    def _store(self, launched: Experiment, resting: Collection[Evaluation]) -> Store:
        """It thins as the last launch says, and not at all if that names another store."""
        store = self._run.experiment.store
        if resting or launched.store.url != store.url:
            return store.model_copy(update={"keep_last": None, "keep_every": None})
        names = "keep_last", "keep_every", "keep_exports"
        return store.model_copy(update={name: getattr(launched.store, name) for name in names})

    def _tell_of_file(self, file: Path) -> None:
        known = {one.name for one in (self._launched or self._run.experiment).evaluations}
        with suppress(TrainflowError, OSError):
            if added := [name for name in evaluation_names(file) if name not in known]:
                warn_once(f"{file} has gained {', '.join(added)}, which no flow runs yet. {how_to_take_up(file)}")


def has_had(run: Run, evaluation: Evaluation) -> bool:
    """Whether its settings have this evaluation, whatever it runs on and how often."""
    alike = (one for one in run.experiment.evaluations if one.name == evaluation.name)
    return any(settings_of(run, one) == settings_of(run, evaluation) for one in alike)


def how_to_take_up(file: Path) -> str:
    how = "run `pretrain` again, with the same parameters" if is_for_a_form() else "launch again as before"
    command = "" if is_for_a_form() else f": trainflow pretrain {shlex.quote(str(file))}"
    return f"To have each checkpoint scored, {how}, which attaches to the job{command}"
