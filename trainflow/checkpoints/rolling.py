"""What a file that its trainer overwrites in place shows of itself: whether it is whole, and its step."""

import json
import pickletools
import zipfile
import zlib
from collections.abc import Mapping
from enum import Enum, auto
from pathlib import Path

from trainflow import disk
from trainflow.checkpoints.completion import file_finished, safetensors_header
from trainflow.checkpoints.torchfile import fields_of, is_cut_short, is_whole, look_up

_STEP_KEYS = (
    *("global_step", "global_steps", "iter_num", "step", "steps", "iteration", "iter", "it", "num_updates"),
    *("completed_steps", "train_step", "train_steps", "current_step", "n_iter", "epoch"),
)
_STEP_HOLDERS = "train_state", "trainer_state", "training_state", "trainer", "meta", "metadata", "extra_state"
_LARGEST_PARSED = 256 * 2**20
"""Of a file that has to be read whole to find its step."""
_CHUNK = 2**24


class Wholeness(Enum):
    WHOLE = auto()
    TORN = auto()
    UNKNOWN = auto()
    """Its format does not show where it ends."""


def wholeness(path: Path) -> Wholeness:
    """Zips, as torch and NumPy write, safetensors, pickles and JSON show their own end."""
    if is_cut_short(path) or path.stat().st_size < 2:
        return Wholeness.TORN
    if is_whole(path):
        return Wholeness.WHOLE
    if path.suffix == ".safetensors":
        return Wholeness.WHOLE if safetensors_header(path) is not None else Wholeness.TORN
    if path.suffix == ".json":
        return Wholeness.WHOLE if _json(path) is not None else Wholeness.TORN
    return _pickle_wholeness(path)


def is_whole_file(path: Path) -> bool:
    return disk.is_file(path) and wholeness(path) is Wholeness.WHOLE


def may_be_whole(path: Path) -> bool:
    """As `is_whole_file`, but one in any other format passes once it has lain still."""
    if not disk.is_file(path):
        return False
    return file_finished(path) if (found := wholeness(path)) is Wholeness.UNKNOWN else found is Wholeness.WHOLE


def has_its_checksums(path: Path) -> bool:
    """A zip can have its end and not its middle: another node's cache may be behind, or two saves may be mixed."""
    if not is_whole(path):
        return True
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                if member.CRC:  # torch can be told to write none.
                    with archive.open(member) as content:
                        while content.read(_CHUNK):
                            pass
    except (zipfile.BadZipFile, zlib.error, EOFError):
        return False
    return True


def is_same_version(one: Path, other: Path) -> bool:
    """By their times, or by their checksums: many trainers save their last step twice."""
    first, second = disk.current_stat(one), disk.afresh(Path.stat, other)
    if first.st_size != second.st_size:
        return False
    return first.st_mtime_ns == second.st_mtime_ns or bool((sums := _checksums(one)) and sums == _checksums(other))


def saved_step(path: Path, key: str | None = None) -> int | None:
    """The number under `key`, which may have dots, or else under one of the usual keys."""
    content = _content(path)
    usual = [(name,) for name in _STEP_KEYS] + [(holder, name) for holder in _STEP_HOLDERS for name in _STEP_KEYS]
    for keys in [tuple(key.split("."))] if key else sorted(usual, key=lambda keys: keys[-1] == "epoch"):
        value = content
        for name in keys:
            value = fields_of(value).get(name)
        if isinstance(value, str) and value.isdecimal() and len(value) < 20:  # safetensors' metadata is all text.
            return int(value)
        if type(value) is int and value >= 0:
            return value
    return None


def _content(path: Path) -> object:
    if is_whole(path):
        return look_up(path)
    if path.suffix == ".safetensors":
        return (safetensors_header(path) or {}).get("__metadata__")
    if path.stat().st_size > _LARGEST_PARSED:
        return None
    return _json(path) if path.suffix == ".json" else look_up(path)


def _json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return None


def _pickle_wholeness(path: Path) -> Wholeness:
    """Its instructions are counted off, and not run. Torch's old format is several pickles and then raw bytes."""
    with path.open("rb") as file:
        if file.read(2) not in {b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"} or path.suffix == ".joblib":
            return Wholeness.UNKNOWN
        file.seek(0)
        try:
            for _ in pickletools.genops(file):
                pass
        except (ValueError, MemoryError, OverflowError):
            # joblib, for one, puts raw bytes between the instructions.
            return Wholeness.UNKNOWN if file.read(1) else Wholeness.TORN
        return Wholeness.UNKNOWN if file.read(1) else Wholeness.WHOLE


def _checksums(path: Path) -> Mapping[str, tuple[int, int]] | None:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return None
    if any(member.file_size and not member.CRC for member in members):
        return None
    return {member.filename: (member.CRC, member.file_size) for member in members}
