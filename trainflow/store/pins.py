"""The steps of a run that must stay in its store. Anyone who may write there can add one, from any site."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

from trainflow.store.backend import Backend, Entry
from trainflow.store.manifest import encode
from trainflow.store.removing import delete_or_empty

# Among the manifests, so that their listing shows them. The first release takes only `.json` there for a manifest.
# Not in a folder of their own: another user's pin would make that with a mode which keeps the run's owner out.
_FOLDER = "manifests"


class PinKind(StrEnum):
    BY_HAND = "pinned"
    START = "start"
    """Another run starts from it."""


@dataclass(frozen=True)
class Pins:
    """One run's, by step."""

    by_hand: frozenset[int] = frozenset()
    starts: frozenset[int] = frozenset()

    @classmethod
    def among(cls, entries: Mapping[str, Entry]) -> Self:
        def steps(kind: PinKind) -> frozenset[int]:
            found = (re.fullmatch(rf"{_FOLDER}/([0-9]+)\.{kind}", key) for key, one in entries.items() if one.size)
            return frozenset(int(match[1]) for match in found if match)

        return cls(steps(PinKind.BY_HAND), steps(PinKind.START))

    def reason(self, step: int) -> str | None:
        """Why the checkpoint of this step stays, if a pin says so."""
        if step in self.by_hand:
            return "it is pinned"
        return "another run starts from it" if step in self.starts else None


def read_pins(backend: Backend) -> Pins:
    return Pins.among(backend.entries(_FOLDER))


def why_pinned(backend: Backend, step: int) -> str | None:
    """As `Pins.reason`, without listing a thousand manifests."""
    keys = [_key(step, kind) for kind in PinKind]
    entries = {key: entry for key in keys if (entry := backend.stat(key))}
    return Pins.among(entries).reason(step)


def add_pin(backend: Backend, step: int, kind: PinKind, by: str) -> None:
    """`by` is the person or the run. The first stays on record."""
    if not ((entry := backend.stat(key := _key(step, kind))) and entry.size):
        backend.write(key, encode({"step": step, "by": by}))


def remove_pin(backend: Backend, step: int, kind: PinKind) -> None:
    delete_or_empty(backend, _key(step, kind))


def _key(step: int, kind: PinKind) -> str:
    return f"{_FOLDER}/{step}.{kind}"
