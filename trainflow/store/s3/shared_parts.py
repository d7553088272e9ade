"""A multipart upload that several machines add to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trainflow.store.backend import Entry, Level
from trainflow.store.content import Digest, LocalFile, Part
from trainflow.store.parts import TakenPart, Ticket
from trainflow.store.s3.multipart import Multipart, SentPart, Sums


@dataclass(frozen=True)
class SharedMultipart:
    """The `SharedParts` of a bucket."""

    upload: Multipart
    level: Level
    finish: Callable[[Digest, Sequence[SentPart], Callable[[], bool]], Entry]

    @property
    def ticket(self) -> Ticket:
        return Ticket(upload=self.upload.id, level=self.level, resumed=bool(self.upload.held))

    def send(self, source: LocalFile, part: Part) -> TakenPart:
        sent = self.upload.send(part.number, lambda: source.chunks(part.start, part.size))
        return TakenPart(sent.sums.crc64, sent.sums.crc32, sent.sums.md5.hex(), sent.etag)

    def has(self, part: Part, taken: TakenPart) -> bool:
        held = self.upload.held.get(part.number, {})
        return bool(taken.tag) and (held.get("Size"), held.get("ETag")) == (part.size, taken.tag)

    def complete(self, digest: Digest, parts: Sequence[TakenPart], read_back: Callable[[], bool]) -> str:
        sent = [
            SentPart(Sums(self.level, part.size, taken.crc64, taken.crc32, bytes.fromhex(taken.md5)), taken.tag)
            for (part, _), taken in zip(digest.parts(), parts, strict=True)
        ]
        return self.finish(digest, sent, read_back).tag
