"""A log as the store is to have it: with stars over each known secret."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from trainflow.records import warn_once
from trainflow.secret_rules import SHORTEST_MASKED
from trainflow.secret_values import masked_forms
from trainflow.store.content import MIB, LocalFile
from trainflow.store.errors import patiently

_STEP = MIB // 2
_SAMPLE = 2**13
# These may begin with much text.
_BINARY_NAME = re.compile(r"tfevents|\.(safetensors|pt|pth|ckpt|bin|npy|npz|pkl|pb|wandb|tar|pdf|db|sqlite3?)$")
# Not NUL: NFS leaves runs of it in a log that two machines append to.
_NOT_TEXT = re.compile("[\x01-\x06\x0e-\x1a\x1c-\x1f\ufffd]")


@dataclass(frozen=True)
class _MaskedFile(LocalFile):
    values: tuple[bytes, ...] = field(default=(), repr=False)

    def chunks(self, start: int, size: int) -> Iterator[memoryview]:
        for window, own, is_last in self._windows(start, size):
            starred = bytearray(window)
            for begin, end in self._places(window, is_last):
                starred[begin:end] = b"*" * (end - begin)
            yield memoryview(starred)[own]

    def holds_a_value(self, start: int) -> bool:
        windows = self._windows(start, self.size - start)
        return any(value in window for window, _, _ in windows for value in self.values)

    def unsettled(self) -> int:
        """How many of its last bytes may be the beginning of a value."""
        size = min(self.size, max(map(len, self.values)) - 1)
        end = b"".join(map(bytes, super().chunks(self.size - size, size)))
        return max((n for value in self.values for n in range(1, len(value)) if end.endswith(value[:n])), default=0)

    def _windows(self, start: int, size: int) -> Iterator[tuple[bytes, slice, bool]]:
        """Each step with enough on either side to see a value across its borders, and whether that ends the file."""
        margin, end = max(map(len, self.values)) - 1, start + size
        for begin in range(start, end, _STEP):
            stop = min(begin + _STEP, end)
            first, last = max(0, begin - margin), max(stop, min(self.size, stop + margin))
            window = b"".join(map(bytes, super().chunks(first, last - first)))
            yield window, slice(begin - first, stop - first), last == self.size

    def _places(self, window: bytes, is_last: bool) -> Iterator[tuple[int, int]]:
        for value in self.values:
            at = -1
            while (at := window.find(value, at + 1)) >= 0:
                yield at, at + len(value)
            if is_last and self.growing:  # Its writer may be in the middle of one.
                lengths = range(SHORTEST_MASKED, len(value))
                yield from ((len(window) - n, len(window)) for n in lengths if window.endswith(value[:n]))


def masked(source: LocalFile, *, weak: bool = True, clean_before: int = 0) -> LocalFile | None:
    """None for a binary file that holds a secret, since stars would corrupt it. Raises as reading the source does.

    Without `weak`, a value that may as well be a word or a number stays.
    A binary file is searched only from `clean_before` on.
    """
    if not (values := tuple(map(os.fsencode, masked_forms(weak=weak)))):
        return source
    starred = _MaskedFile(source.path, source.stat, source.growing, values)
    if not patiently(lambda: _is_binary(source)):
        return starred
    strong = tuple(map(os.fsencode, masked_forms(weak=False)))
    if not strong or not patiently(lambda: replace(starred, values=strong).holds_a_value(clean_before)):
        return source
    warn_once(f"{source.path} is not stored: it holds a secret, and masking would corrupt it.")
    return None


def secret_forms() -> frozenset[bytes]:
    """What `masked` looks for just now."""
    return frozenset(map(os.fsencode, masked_forms()))


def settled_size(source: LocalFile) -> int:
    """Of a file that `masked` gave: up to where its stars stay as they are, whatever is added to it."""
    return source.size - source.unsettled() if isinstance(source, _MaskedFile) else source.size


def _is_binary(source: LocalFile) -> bool:
    if _BINARY_NAME.search(source.path.name):
        return True
    if source.path.suffix in {".log", ".out", ".err", ".txt"}:
        return False
    head = b"".join(map(bytes, source.chunks(0, min(source.size, _SAMPLE))))
    text = head.replace(b"\0", b"").decode(errors="replace")
    return len(_NOT_TEXT.findall(text)) > len(text) / 20
