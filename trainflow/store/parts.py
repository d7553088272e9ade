"""An object whose parts come from several machines, where a store can take that."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypedDict

from trainflow.store.content import Digest, LocalFile, Part


class Ticket(TypedDict):
    """What another machine needs to add parts."""

    upload: str
    level: str
    resumed: bool


class TakenPart(NamedTuple):
    """A part that the store has taken."""

    crc64: int
    crc32: int
    md5: str
    tag: str


class SharedParts(Protocol):
    """An unfinished upload. Nothing shows under its key until it is completed."""

    @property
    def ticket(self) -> Ticket: ...

    def send(self, source: LocalFile, part: Part) -> TakenPart:
        """Unless the store already has these very bytes."""

    def has(self, part: Part, taken: TakenPart) -> bool:
        """Whether the store had this part when the upload was opened."""

    def complete(self, digest: Digest, parts: Sequence[TakenPart], read_back: Callable[[], bool]) -> str:
        """Returns the object's tag. `read_back` is asked where nothing else proves its bytes."""
