"""A run's numbered, frozen copies of its code."""

import os
import secrets
import shutil
import stat
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from trainflow import disk
from trainflow.config.experiment import Experiment
from trainflow.errors import InputError
from trainflow.jobs.folder import Submission
from trainflow.records import read_if_there, write_atomically, write_record
from trainflow.runs.copied_files import holds_one_of
from trainflow.runs.modes import PRIVATE, mode_in_group, narrow, open_to, reachable
from trainflow.runs.sources import Sources, find_sources
from trainflow.secret_rules import Secret
from trainflow.secret_values import hidden_in_file, secrets_in


class Freezer:
    """Freezes the code of several runs. It reads each source once, and equal copies share their files by hard links."""

    def __init__(self, experiments: Sequence[Experiment]) -> None:
        self._outputs = {folder for experiment in experiments for folder in _outputs(experiment)}
        self._sources: dict[object, Sources] = {}
        self._first_copy: dict[object, Path] = {}
        self._holders: dict[object, set[str]] = {}

    def sources(self, experiment: Experiment) -> Sources:
        if experiment.code not in self._sources:
            self._sources[experiment.code] = find_sources(experiment.code, self._outputs)
        return self._sources[experiment.code]

    def freeze(self, experiment: Experiment) -> Path:
        """The run's copy of the code as it is now: a new one, unless nothing has changed since the last."""
        sources, folder = self.sources(experiment), experiment.run_dir / "code"
        last = last_copy(experiment.run_dir)
        if last and (read_if_there(last.with_suffix(".json")) or {}).get("digest") == sources.digest:
            with suppress(OSError):  # The source's folder may have been closed since.
                narrow(last, _top_mode(sources, last.stat().st_gid))
            return last
        staged, own_secrets = folder / f".{secrets.token_hex(4)}", frozenset(experiment.secrets())
        try:
            private = disk.patiently(self._holding, experiment, own_secrets)
            modes = disk.patiently(_copy, sources, staged, self._first_copy.get(experiment.code), private)
            copy = _number(staged, _last_number(folder) + 1)
        except OSError as error:
            raise InputError(f"Cannot copy the code to {folder}: {error}") from None
        finally:
            shutil.rmtree(staged, ignore_errors=True)
        if sources.diff:
            write_atomically(copy.with_suffix(".diff"), sources.diff, _diff_mode(sources, copy, own_secrets))
        about: dict[str, object] = {"root": str(sources.root), "time": time.time(), "commit": sources.commit}
        about |= {"untracked": sources.untracked, "digest": sources.digest, "files": list(sources.files)}
        write_record(copy.with_suffix(".json"), {**about, "modes": modes})
        self._first_copy.setdefault(experiment.code, copy)
        return copy

    def _holding(self, experiment: Experiment, own_secrets: frozenset[Secret]) -> set[str]:
        """The files that hold one of these."""
        if (key := (experiment.code, own_secrets)) not in self._holders:
            sources = self.sources(experiment)
            files = [name for name, file in sources.files.items() if own_secrets and stat.S_ISREG(file.st_mode)]
            self._holders[key] = {name for name in files if holds_one_of(sources.root / name, own_secrets)}
        return self._holders[key]


def last_copy(run_dir: Path) -> Path | None:
    copies = [path for path in disk.glob(run_dir / "code", "[0-9]*") if path.name.isdigit()]
    return max(copies, key=lambda path: int(path.name), default=None)


def copy_in_use(run_dir: Path, submission: Submission | None) -> Path | None:
    """The one that this job started in, or else the last. It need not be there any more."""
    number = submission and Path(submission.spec.work_dir).name
    return run_dir / "code" / number if number else last_copy(run_dir)


def _last_number(folder: Path) -> int:
    """A run that comes from its store may have the record of a copy, and not the copy. That number stays taken."""
    return max((int(path.stem) for path in disk.glob(folder, "[0-9]*") if path.stem.isdecimal()), default=0)


def _outputs(experiment: Experiment) -> list[Path]:
    url = experiment.store.url or ""
    store = [Path(url.removeprefix("file://"))] if url.startswith(("/", "file://")) else []
    # The store's folder may well hold the project, as in `url: ..`, so only then is it not all left out.
    store = [
        folder / experiment.run_dir.name if experiment.code.root.is_relative_to(folder) else folder for folder in store
    ]
    return [experiment.run_dir, experiment.checkpoint_dir, *store]


def _copy(sources: Sources, dest: Path, twin: Path | None, private: Collection[str]) -> dict[str, int]:
    """Returns the modes that the `private` files would have without their secrets."""
    shutil.rmtree(dest, ignore_errors=True)  # What an earlier try left.
    dest.mkdir(parents=True)
    made = dest.stat()
    narrow(dest, 0o700)  # Until all in it has its mode.
    for folder in sorted(_folders(sources)):
        (dest / folder).mkdir()
        narrow(dest / folder, mode_in_group((sources.root / folder).stat(), made.st_gid) | 0o700)
    modes = {name: mode_in_group(file, made.st_gid) for name, file in sources.files.items()}
    for name, file in sources.files.items():
        mode = modes[name] & 0o700 if name in private else modes[name]
        if stat.S_ISLNK(file.st_mode):
            (dest / name).symlink_to(_link_target(sources, name))
        elif not (twin and _link(twin / name, dest / name, mode, made.st_gid)):
            shutil.copy2(sources.root / name, dest / name)
            if mode != stat.S_IMODE(file.st_mode):
                narrow(dest / name, mode)
    dest.chmod(stat.S_IMODE(made.st_mode) & (_top_mode(sources, made.st_gid) | stat.S_ISGID))
    return {name: modes[name] for name in sorted(private)}


def _folders(sources: Sources) -> set[Path]:
    holders = {Path(name).parent for name in sources.files}
    return {folder for holder in holders for folder in (holder, *holder.parents)} - {Path()}


def _top_mode(sources: Sources, group: int) -> int:
    """It also stands for the folders above the source."""
    return mode_in_group(sources.root.stat(), group) & reachable(sources.root, group) | 0o700


def _diff_mode(sources: Sources, copy: Path, own_secrets: Collection[Secret]) -> int:
    """It may quote any file, and also a secret that has been replaced."""
    text, top = os.fsdecode(sources.diff), copy.stat()
    if hidden_in_file(text, own_secrets, is_code=False) != text or secrets_in(text):
        return PRIVATE
    folders = [top.st_mode, *((copy / folder).stat().st_mode for folder in _folders(sources))]
    files = [mode_in_group(file, top.st_gid) for file in sources.files.values()]
    if sources.recorded_digest:
        files.append(mode_in_group(sources.root.with_suffix(".diff").stat(), top.st_gid))
    return 0o666 & open_to(folders, files)


def _link(twin: Path, path: Path, mode: int, group: int) -> bool:
    """Two names of one file have one mode and one group."""
    try:
        found = twin.stat()
        if (stat.S_IMODE(found.st_mode), found.st_gid) != (mode, group):
            return False
        path.hardlink_to(twin)
    except OSError:
        return False
    return True


def _link_target(sources: Sources, name: str) -> Path:
    """A relative link to something that is not copied would dangle."""
    link = sources.root / name
    inside = os.path.normpath(Path(name).parent / link.readlink())
    is_copied = inside in sources.files or any(other.startswith(f"{inside}/") for other in sources.files)
    return link.readlink() if is_copied else Path(os.path.realpath(link))


def _number(staged: Path, number: int) -> Path:
    while True:
        try:
            return staged.rename(staged.with_name(str(number)))
        except OSError:
            if not disk.exists(staged.with_name(str(number))):
                raise
            number += 1  # Another launch took it.
