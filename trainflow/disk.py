"""Asking a file system that may be a network's.

NFS remembers for up to a minute that a name is missing, fails now and then, and has a clock of its own. pathlib's
`exists`, `is_dir`, `is_file` and `glob` take an error for a no, in some versions of Python or in all. Their namesakes
here ask the server before they say no, ride out a passing error, and raise a lasting one.
"""

import errno
import os
import stat
import tempfile
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import IO, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_PASSING = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ESHUTDOWN}  # Lustre gives the last to a client it evicts.
_FULL = {errno.ENOSPC, errno.EDQUOT}
_ABSENT = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP}
_PAUSES = 0.01, 0.1, 0.5, 1.5
_CLOCK_SECONDS = 3600
_leads: dict[int, tuple[float, float]] = {}
"""By device: how far its clock is ahead of ours, and when that was measured."""


def is_passing(error: object) -> bool:
    """Whether this error, or one that led to it, is of the kind that a file server gives once and not again."""
    return _comes_of(error, _PASSING)


def is_full(error: object) -> bool:
    """Whether this error, or one that led to it, says that the disk or the quota is full."""
    return _comes_of(error, _FULL)


def patiently(work: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    """Do work that is safe to repeat, and repeat it for two seconds while it meets a passing error."""
    for pause in _PAUSES:
        try:
            return work(*args, **kwargs)
        except Exception as error:
            if not is_passing(error):
                raise
        time.sleep(pause)
    return work(*args, **kwargs)


def afresh(work: Callable[[Path], R], path: Path) -> R:
    """`work(path)`, patiently. If that finds no such file, the server is asked before it is believed."""
    try:
        return patiently(work, path)
    except FileNotFoundError:
        if path.parent == path:
            raise
        current_stat(path.parent)
    return patiently(work, path)


def current_stat(path: Path) -> os.stat_result:
    """A `stat` that no cache answers. For a folder, it also ends the misses that are remembered in it."""
    return afresh(_open_and_stat, path)


def exists(path: Path, *, follow_links: bool = True) -> bool:
    return bool(_mode(path, follow_links))


def is_dir(path: Path) -> bool:
    return stat.S_ISDIR(_mode(path))


def is_file(path: Path) -> bool:
    return stat.S_ISREG(_mode(path))


def is_symlink(path: Path) -> bool:
    return stat.S_ISLNK(_mode(path, follow_links=False))


def allows(path: Path, mode: int) -> bool:
    """`os.access`, which tells no error from a no, and so is asked twice."""
    with suppress(PermissionError):
        return os.access(path, mode) or (exists(path) and os.access(path, mode))
    return False


def scandir(folder: Path) -> list[os.DirEntry[str]]:
    """What is in a folder that has to be there."""
    return afresh(lambda path: list(os.scandir(path)), folder)


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """What is in a folder, by name. One that is not there has nothing in it."""
    try:
        return sorted(scandir(folder), key=lambda entry: entry.name)
    except (FileNotFoundError, NotADirectoryError):
        return []


def glob(folder: Path, pattern: str) -> list[Path]:
    """As `Path.glob`, sorted. A pattern that ends in a slash finds folders, and `**` follows no links."""
    first, slash, rest = pattern.partition("/")
    try:
        listed = entries(folder)
    except PermissionError:
        return []
    if first == "**":
        inner = [Path(entry) for entry in listed if entry.is_dir(follow_symlinks=False)]
        return sorted([*glob(folder, rest), *(path for one in inner for path in glob(one, pattern))])
    found = [Path(entry) for entry in listed if fnmatchcase(entry.name, first)]
    if rest:
        return [path for one in found for path in glob(one, rest)]
    return list(filter(is_dir, found)) if slash else found


def make_folder(path: Path, *, parents: bool = True) -> None:
    """Make it, unless it is there."""
    if not is_dir(path):
        patiently(path.mkdir, parents=parents, exist_ok=True)


def sync_folder(path: Path) -> None:
    """Make a new name in it outlast a power cut, where the file system can."""
    with suppress(OSError):
        descriptor = patiently(os.open, path, os.O_RDONLY)
        try:
            patiently(os.fsync, descriptor)
        finally:
            os.close(descriptor)


def lead(folder: Path) -> float:
    """How far the clock that dates the files there is ahead of this host's. Finding out takes the right to write."""
    with suppress(OSError):
        return sure_lead(folder)
    return 0


def sure_lead(folder: Path) -> float:
    """The same, for a result that is kept. It raises where asking again later would tell more."""
    device = patiently(folder.stat).st_dev
    if device in _leads and time.monotonic() - _leads[device][1] <= _CLOCK_SECONDS:
        return _leads[device][0]
    try:
        ahead = patiently(_measure_lead, folder)
    except OSError as error:
        if device in _leads:
            ahead = _leads[device][0]
        elif is_passing(error) or is_full(error):
            raise
        else:
            return 0
    _leads[device] = ahead, time.monotonic()
    return ahead


def now(folder: Path) -> float:
    """The time that a file written there would get."""
    return time.time() + lead(folder)


def _measure_lead(folder: Path) -> float:
    """A probe without a name changes nothing. But a server may refuse to delete a file that is open."""
    probe: IO[bytes]
    try:
        probe = tempfile.TemporaryFile(dir=folder, prefix=".trainflow-")  # noqa: SIM115
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        probe = tempfile.NamedTemporaryFile(dir=folder, prefix=".trainflow-")  # noqa: SIM115
    with probe:
        ahead = os.fstat(probe.fileno()).st_mtime - time.time()
    return ahead if abs(ahead) > 2 else 0  # Less may be the call itself, or times in whole seconds.


def _open_and_stat(path: Path) -> os.stat_result:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except PermissionError:
        return path.stat()
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


def _mode(path: Path, follow_links: bool = True) -> int:
    try:
        return afresh(partial(os.stat, follow_symlinks=follow_links), path).st_mode
    except ValueError:  # No file has a name with a NUL.
        return 0
    except OSError as error:
        if error.errno in _ABSENT:
            return 0
        raise


def _comes_of(error: object, numbers: Collection[int]) -> bool:
    while isinstance(error, BaseException):
        if isinstance(error, OSError) and error.errno in numbers:
            return True
        error = error.__cause__ or error.__context__
    return False
