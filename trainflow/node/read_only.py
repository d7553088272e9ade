"""Making folders read-only for this process and all that it starts, without privileges. Linux has two ways.

Sites switch off user namespaces, and older kernels lack Landlock, so neither alone would do.
"""

import ctypes
import os
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_RDONLY, _REMOUNT, _BIND, _RECURSIVE, _SLAVE = 1, 32, 4096, 16384, 1 << 19
_NOSUID_NODEV_NOEXEC = 2 | 4 | 8

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_NO_NEW_PRIVILEGES = 38
_FIRST_WITH_TRUNCATE = 3
_WRITE_A_FILE = 1 << 1 | 1 << 14
_WRITE_A_FOLDER = _WRITE_A_FILE | 0b11_1111_1111 << 4


def make_read_only(folders: Sequence[Path], but: Path) -> bool:
    """Returns False where this machine offers no way. All paths are resolved."""
    if sys.platform != "linux":
        return False
    for way in by_mounts, by_landlock:
        if _works(way, folders, but):
            way(folders, but)
            return True
    return False


def by_mounts(folders: Sequence[Path], but: Path) -> None:
    user, group = os.getuid(), os.getgid()
    try:
        _call("unshare", _NEW_MOUNTS)
    except PermissionError:
        _call("unshare", _NEW_USER | _NEW_MOUNTS)
        for name, text in ("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1"):
            Path("/proc/self", name).write_text(text)
    _call("mount", None, b"/", None, _RECURSIVE | _SLAVE, None)
    for path in but, *folders:
        _call("mount", bytes(path), bytes(path), None, _BIND | _RECURSIVE, None)
        if path != but:
            kept = os.statvfs(path).f_flag & _NOSUID_NODEV_NOEXEC  # The kernel refuses to drop these.
            _call("mount", None, bytes(path), None, _BIND | _REMOUNT | _RDONLY | kept, None)


def by_landlock(folders: Sequence[Path], but: Path) -> None:
    """Landlock can only allow. So nothing new can be made directly in a folder above these, either."""
    if _call("syscall", _CREATE_RULESET, None, 0, 1) < _FIRST_WITH_TRUNCATE:
        raise OSError("This Landlock would let a file be emptied.")
    rules = _call("syscall", _CREATE_RULESET, struct.pack("=Q", _WRITE_A_FOLDER), 8, 0)
    for path in but, *_beside(folders):
        with suppress(OSError):
            place = os.open(path, os.O_PATH | os.O_NOFOLLOW)
            try:
                rights = _WRITE_A_FOLDER if os.path.isdir(path) else _WRITE_A_FILE  # noqa: PTH112  It never raises.
                _call("syscall", _ADD_RULE, rules, 1, struct.pack("=Qi", rights, place), 0)
            finally:
                os.close(place)
    _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _call("syscall", _RESTRICT_SELF, rules, 0)
    os.close(rules)


def _beside(folders: Sequence[Path]) -> Iterator[Path]:
    """All the rest of the file system."""
    above = {parent for folder in folders for parent in folder.parents}
    for parent in above:
        if not any(map(parent.is_relative_to, folders)):
            with suppress(OSError):
                yield from set(parent.iterdir()) - above - set(folders)


def _works(way: Callable[[Sequence[Path], Path], None], folders: Sequence[Path], but: Path) -> bool:
    """Tried in a child, since a way that fails halfway cannot be undone."""
    if not (child := os.fork()):
        try:
            way(folders, but)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def _call(function: str, *arguments: bytes | int | None) -> int:
    wide = [ctypes.c_long(one) if isinstance(one, int) else one for one in arguments]
    if (result := int(getattr(ctypes.CDLL(None, use_errno=True), function)(*wide))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
