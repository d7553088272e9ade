"""Following a text file that grows."""

import os
from pathlib import Path
from typing import NamedTuple

from trainflow import disk

CHUNK_BYTES = 2**18
"""What is read at once. A line may be dropped if it is longer."""
_OVERLAP_BYTES = 256


class NewLines(NamedTuple):
    text: str
    """Whole lines, each with a line feed at its end. A carriage return, with which a bar redraws, ends one too."""
    unfinished: str
    """The line that is being written. It comes again."""
    modified: float
    """The file's time, by its disk's clock."""
    share: float
    """How much of what was unread this is."""


class GrowingFile:
    """It is opened for each read, since NFS shows what another node wrote only then."""

    def __init__(self, path: Path, skip: int = 0) -> None:
        self.path = path
        self.is_behind = False
        self.was_rewritten = False
        """Whether it is being read from its start again, and its end has not been reached since."""
        self._offset = skip
        self._overlap = b""
        """The last bytes that were read. If they change, the file was written anew, whatever its size is now."""
        self._unfinished = b""
        self._is_in_long_line = False

    def read(self, is_last: bool = False) -> NewLines:
        """After an error, nothing counts as read."""
        try:
            status, start, data = disk.afresh(self._fetch, self.path)
        except FileNotFoundError:
            self.is_behind = False
            return NewLines("", "", 0, 1)
        self.was_rewritten = start < self._offset or (self.was_rewritten and self.is_behind)
        if start < self._offset:
            self._offset, self._overlap, self._unfinished, self._is_in_long_line = 0, b"", b"", False
        new = data[min(self._offset, _OVERLAP_BYTES) :]
        unread = status.st_size - self._offset
        self._offset += len(new)
        self._overlap = data[-_OVERLAP_BYTES:]
        self.is_behind = 0 < len(new) < unread
        whole = self._whole_lines(new + b"\n" if is_last and not self.is_behind else new)
        share = len(new) / unread if self.is_behind else 1
        return NewLines(_decoded(whole), _decoded(self._unfinished), status.st_mtime, share)

    def _fetch(self, path: Path) -> tuple[os.stat_result, int, bytes]:
        """Returns where the new bytes start, and those with the overlap before them."""
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if (unread := status.st_size - self._offset) >= 0:
                overlap = min(self._offset, _OVERLAP_BYTES)
                data = os.pread(descriptor, overlap + min(unread, CHUNK_BYTES), self._offset - overlap)
                if self._goes_on(data, overlap):
                    return status, self._offset, data
            return status, 0, os.pread(descriptor, min(status.st_size, CHUNK_BYTES), 0)
        finally:
            os.close(descriptor)

    def _goes_on(self, data: bytes, overlap: int) -> bool:
        if self._overlap or not overlap:
            return data.startswith(self._overlap)
        # What was skipped is unknown. It ended a line, or was torn and has a new JSON object after it.
        return data[overlap - 1 : overlap] == b"\n" or data[overlap : overlap + 1] in b"{\r\n"

    def _whole_lines(self, new: bytes) -> bytes:
        new = new.replace(b"\r", b"\n")
        if self._is_in_long_line:
            _, end, new = new.partition(b"\n")
            self._is_in_long_line = not end
        whole, end, self._unfinished = (self._unfinished + new).rpartition(b"\n")
        if len(self._unfinished) > CHUNK_BYTES:
            self._unfinished, self._is_in_long_line = b"", True
        return whole + end


def _decoded(data: bytes) -> str:
    return data.decode(errors="replace")
