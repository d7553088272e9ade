"""Which files of a run, besides its checkpoints, are kept in the store."""

from collections.abc import Sequence
from pathlib import Path

from trainflow.checkpoints import Scanner
from trainflow.runs.event_files import event_files, event_files_in_code
from trainflow.runs.run import OWN_FOLDERS, is_run_folder, pair_folders_of_others
from trainflow.store.run_store import RunStore
from trainflow.store.sync import select


def run_files(
    store: RunStore, folder: Path, scanner: Scanner, include: Sequence[str], exclude: Sequence[str], *, ended: bool
) -> dict[str, Path]:
    """What to sync of a run. Trainers also log beside their checkpoints, so that folder is laid over the run's."""
    checkpoints, incomplete = scanner.survey(ended=True)
    skip = [one.path.with_name(name) for one in checkpoints for name in (one.path.name, *one.companions)]
    skip += [scanner.directory / name for name in incomplete]
    skip += [Path(store.url), Path(store.url).parent]
    files: dict[str, Path] = {}
    if is_run_folder(folder):
        files |= event_files_in_code(folder, exclude, skip)
        skip += [folder / name for name in OWN_FOLDERS]
        skip += pair_folders_of_others(folder)
    files |= select(folder, include, exclude, ended=ended, skip=[*skip, scanner.directory])
    files |= event_files(folder, exclude, [*skip, scanner.directory])
    if scanner.directory.resolve() != folder.resolve():
        beside = select(scanner.directory, include, exclude, ended=ended, skip=[*skip, folder])
        beside |= event_files(scanner.directory, exclude, [*skip, folder], known_as="checkpoints/")
        for name, path in beside.items():
            files[f"checkpoints/{name}" if name in files else name] = path
    return files
