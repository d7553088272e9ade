"""File modes under which a copy has no reader that its source lacks."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path

PRIVATE = 0o600


def mode_in_group(source: os.stat_result, group: int) -> int:
    """The source's mode, for a copy in this group. Of another group's members, it is not known which were let in."""
    mode = stat.S_IMODE(source.st_mode)
    if source.st_gid == group:
        return mode
    both = mode & (mode >> 3) & 0o7
    return (mode & 0o700) | both << 3 | both


def reachable(folder: Path, group: int) -> int:
    """A mask without the group, or the others, if a folder above this one keeps them out."""
    return _mask((mode_in_group(parent.stat(), group) for parent in folder.resolve().parents), 0o1)


def open_to(folders: Iterable[int], files: Iterable[int]) -> int:
    """A mask without the group, or the others, unless they can read all that has these modes."""
    return _mask(folders, 0o5) & _mask(files, 0o4)


def narrow(path: Path, mask: int) -> None:
    """Take away the permissions that the mask lacks. A folder keeps its setgid bit."""
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & 0o777 & ~mask:
        path.chmod(mode & (mask | stat.S_ISGID))


def _mask(modes: Iterable[int], needed: int) -> int:
    mask = 0o777
    for mode in modes:
        for shift in 0, 3:
            if (mode >> shift) & needed != needed:
                mask &= ~(0o7 << shift)
    return mask
