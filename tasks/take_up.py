"""Bring the evaluations of a flow's runs up to date with their later launches. It is plain code, like a poll."""

from weakref import WeakKeyDictionary

from tasks.watch import Watch
from tasks.watched_folder import WatchedFolder
from trainflow.lifecycle.due import TaskName
from trainflow.lifecycle.later_evaluations import LaterEvaluations

_later: WeakKeyDictionary[WatchedFolder, LaterEvaluations] = WeakKeyDictionary()


def take_up_evaluations(watch: Watch) -> None:
    """For each run that may yet get a checkpoint."""
    under_way = [need for need in watch.running if need.task is TaskName.EVALUATE]
    for path, folder in watch.folders.items():
        if folder.is_closed or not (run := folder.inventory.folder.run):
            continue
        if folder not in _later:
            _later[folder] = LaterEvaluations(run, folder.inventory)
        begun = _later[folder].look({need.name for need in under_way if need.folder == path})
        for need in [need for need in folder.failures if need.task is TaskName.EVALUATE and need.name in begun]:
            del folder.failures[need]  # It was of the settings before.
