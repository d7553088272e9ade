"""The scalars in a TensorBoard event file, read with neither TensorBoard nor protobuf.

A record is its length in 8 bytes, a checksum of those in 4, an `Event` message, and a checksum of that in 4.
"""

import os
import re
import struct
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from trainflow import disk
from trainflow.curves.lines import CHUNK_BYTES

_HEADER = struct.Struct("<QI")
_CHECKSUM_BYTES = 4
_LARGEST_RECORD = 2**16
"""A larger one holds an image or a graph, and is stepped over."""
_LIKE_A_HEADER = re.compile(rb"(?=(?!\0\0)..\0{6}....)", re.DOTALL)

# Field numbers, in Event, Summary, Summary.Value and TensorProto.
_WALL_TIME, _STEP, _SUMMARY = 1, 2, 5
_VALUE = 1
_TAG, _SIMPLE_VALUE, _TENSOR = 1, 2, 8
_DTYPE, _CONTENT, _FLOATS, _DOUBLES = 1, 4, 5, 6
_DTYPES = {1: "<f", 2: "<d", 3: "<i", 9: "<q", 19: "<e"}
_FIXED_BYTES = {1: 8, 5: 4}


class ScalarEvent(NamedTuple):
    time: float
    step: int
    scalars: dict[str, float]


class EventFile:
    """It is opened for each read, since NFS shows what another node wrote only then."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_behind = False
        self.modified = 0.0
        self._offset = 0

    def read(self) -> list[ScalarEvent]:
        """Every whole event since the last read, also those with no scalar. After an error, nothing counts as read."""
        try:
            status, data = disk.afresh(self._fetch, self.path)
        except FileNotFoundError:
            self.is_behind = False
            return []
        records, used = _records(data)
        self.is_behind = used > 0 and max(used, len(data)) < status.st_size - self._offset
        self.modified = status.st_mtime
        self._offset += used
        return [event for record in records if (event := _event(record))]

    def _fetch(self, path: Path) -> tuple[os.stat_result, bytes]:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            unread = max(status.st_size - self._offset, 0)
            return status, os.pread(descriptor, min(unread, CHUNK_BYTES), self._offset)
        finally:
            os.close(descriptor)


def _records(data: bytes) -> tuple[list[bytes], int]:
    """The sound records, and where the next starts. That is past the end of `data` after a large one."""
    records, at = [], 0
    while at + _HEADER.size <= len(data):
        length, checksum = _HEADER.unpack_from(data, at)
        if checksum != _length_checksum(data[at : at + 8]):
            at = _next_header(data, at + 1)
            continue
        start = at + _HEADER.size
        end = start + length + _CHECKSUM_BYTES
        if length <= _LARGEST_RECORD:
            if end > len(data):
                break
            record = data[start : start + length]
            if _checksum(record) == int.from_bytes(data[start + length : end], "little"):
                records.append(record)
        at = end
    return records, at


def _next_header(data: bytes, start: int) -> int:
    """After damage. The last few bytes may begin one."""
    found = _LIKE_A_HEADER.search(data, start)
    return found.start() if found else len(data) - _HEADER.size + 1


def _event(record: bytes) -> ScalarEvent | None:
    try:
        event = dict(_fields(record))
        values = (dict(_fields(value)) for number, value in _fields(event.get(_SUMMARY, b"")) if number == _VALUE)
        scalars = {
            value[_TAG].decode(errors="replace"): scalar for value in values if (scalar := _scalar(value)) is not None
        }
        step, _ = _varint(event.get(_STEP, b"\0"), 0)
        return ScalarEvent(struct.unpack("<d", event[_WALL_TIME])[0], step, scalars)
    except (LookupError, struct.error):
        return None


def _scalar(value: dict[int, bytes]) -> float | None:
    if _SIMPLE_VALUE in value:
        layout, data = "<f", value[_SIMPLE_VALUE]
    else:
        tensor = dict(_fields(value.get(_TENSOR, b"")))
        layout = _DTYPES.get(tensor.get(_DTYPE, b"\0")[0], "")
        data = tensor.get(_CONTENT) or tensor.get(_FLOATS) or tensor.get(_DOUBLES, b"")
    if not layout or len(data) != struct.calcsize(layout):
        return None
    (number,) = struct.unpack(layout, data)
    return float(f"{number:.7g}" if layout == "<f" else number)  # Further digits come only from widening it.


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """The number and the bytes of each field of a protobuf message."""
    at = 0
    while at < len(message):
        key, start = _varint(message, at)
        if key & 7 == 0:
            _, at = _varint(message, start)
        elif key & 7 == 2:
            length, start = _varint(message, start)
            at = start + length
        else:
            at = start + _FIXED_BYTES[key & 7]
        yield key >> 3, message[start:at]


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = shift = 0
    while (byte := data[at]) & 0x80:
        value |= (byte & 0x7F) << shift
        shift, at = shift + 7, at + 1
    return value | byte << shift, at + 1


def _checksum(data: bytes) -> int:
    """CRC-32C, rotated and offset as TensorFlow's records have it."""
    crc, table = 0xFFFFFFFF, _crc_table()
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


_length_checksum = lru_cache(maxsize=256)(_checksum)


@cache
def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [crc >> 1 ^ (0x82F63B78 if crc & 1 else 0) for crc in table]
    return table
