"""The bytes of one upload, as its first node has them read, compared and sent. One node is a team of one."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from trainflow.store import upload_chores as chores
from trainflow.store.backend import Entry, Level
from trainflow.store.content import Digest, LocalFile
from trainflow.store.errors import Overtaken
from trainflow.store.manifest import StoredFile, escape
from trainflow.store.parts import SharedParts, TakenPart
from trainflow.store.run_store import RunStore
from trainflow.store.shares import FilePiece, pieces_of
from trainflow.store.team import Team
from trainflow.store.upload_chores import Expected, Sending, seen
from trainflow.store.workers import Progress, Workers

Sources = Mapping[str, LocalFile]


@dataclass
class Transferred:
    """Files that are in the store, and checked."""

    sent: dict[str, StoredFile] = field(default_factory=dict)
    adopted: dict[str, StoredFile] = field(default_factory=dict)
    """Those that were there without a manifest, and proved to be right."""

    @property
    def files(self) -> dict[str, StoredFile]:
        return self.adopted | self.sent


@dataclass(frozen=True)
class Transfer:
    store: RunStore
    name: str
    team: Team

    def digests(self, sources: Sources) -> dict[str, Digest]:
        """Read the local files."""
        with self.store.backend.workers() as workers:
            return self._digests(sources, workers)

    def _digests(self, sources: Sources, workers: Workers) -> dict[str, Digest]:
        pieces = [FilePiece(file, 0, source.size, source.part_size) for file, source in sources.items()]
        details = {file: seen(source) for file, source in sources.items()}
        crcs: dict[str, list[int]] = defaultdict(list)
        for piece, found in self.team.share(chores.hash_parts, self.store, workers, pieces, details):
            crcs[piece.file] += found
        for source in sources.values():
            source.require_unchanged()
        return {file: Digest(source.size, source.part_size, crcs[file]) for file, source in sources.items()}

    def copies(
        self, sources: Sources, entries: Mapping[str, Entry], workers: Workers, *, by_checksum: bool = False
    ) -> dict[str, StoredFile]:
        """The files whose bytes these objects have: by reading them back, or where allowed by the store's checksum."""
        there = {file: entries[key] for file in sources if (key := self._key(file)) in entries}
        as_large = {file: sources[file] for file in there if there[file].size == sources[file].size}
        digests = self._digests(as_large, workers)

        def has_the_checksum(file: str) -> bool:
            if not by_checksum or self.store.backend.known_crc(self._key(file)) != digests[file].crc:
                return False
            workers.advance(digests[file].size)
            return True

        proofs = workers.files(has_the_checksum, digests)
        unproved = {file: digests[file] for file, is_proved in zip(digests, proofs, strict=True) if not is_proved}
        right = digests.keys() - self._unlike(unproved, workers)
        return {file: StoredFile.of(sources[file], digests[file], there[file].tag) for file in right}

    def get_in(
        self, sources: Sources, *, force: bool, damaged: Collection[str], published: bool, progress: Progress | None
    ) -> Transferred:
        """Get each file into the store. No object is adopted with `force`, nor that of a `damaged` file."""
        backend = self.store.backend
        entries = backend.entries(escape(self.name))
        sound = {file: source for file, source in sources.items() if file not in damaged}
        done = self._done_earlier(sound, entries, force)
        left = sources.keys() - done.files.keys()
        trusted = {} if force else {file: source for file, source in sound.items() if file in left}

        def sending(file: str) -> Sending:
            entry = entries.get(self._key(file))
            return Sending(
                name=self.name,
                source=seen(sources[file]),
                replacing=entry,
                unvouched=entry is not None and file in trusted,
                published=published,
                ticket=None,
            )

        with backend.workers(sum(sources[file].size for file in left), progress) as workers:
            # A checksum that the store keeps but never checked is only the uploader's word.
            adopted = self.copies(trusted, entries, workers, by_checksum=backend.level is Level.CRC64NVME)
            self._note("adopted", adopted)
            sent = self._send(sources, {file: sending(file) for file in sorted(left - adopted.keys())}, workers)
        return Transferred(done.sent | sent, done.adopted | adopted)

    def _send(self, sources: Sources, sendings: Mapping[str, Sending], workers: Workers) -> dict[str, StoredFile]:
        uploads = self._open_uploads(sendings, workers)
        taken = self._parts_taken_earlier(sources, uploads)
        pieces = [FilePiece.whole(file, sources[file].size) for file in sendings if file not in uploads]
        for file, upload in uploads.items():
            sendings[file]["ticket"] = upload.ticket
            lacking = (part for part in sources[file].parts() if part.number not in taken[file])
            pieces += pieces_of(file, lacking, sources[file].part_size)

        sent: dict[str, StoredFile] = {}
        for piece, result in self.team.share(chores.send, self.store, workers, pieces, sendings):
            if piece.file in uploads:
                parts = zip(piece.parts(), result, strict=True)
                taken[piece.file] |= {part.number: TakenPart(*fields) for part, fields in parts}
            else:
                sent[piece.file] = StoredFile.from_json(result)

        to_read_back: dict[str, Digest] = {}

        def complete(file: str) -> StoredFile:
            source = sources[file]
            parts = [taken[file][part.number] for part in source.parts()]
            digest = Digest(source.size, source.part_size, [part.crc64 for part in parts])

            def read_back_later() -> bool:
                to_read_back[file] = digest
                return True

            source.require_unchanged()
            chores.require_replaceable(self.store, self._key(file), sendings[file])
            return StoredFile.of(source, digest, uploads[file].complete(digest, parts, read_back_later))

        completed = dict(zip(uploads, workers.files(complete, uploads), strict=True))
        wrong = self._unlike(to_read_back, workers)
        self._note("sent", {file: stored for file, stored in completed.items() if file not in wrong})
        if wrong:
            raise Overtaken(f"{self.store.url_of(f'{self.name}/{min(wrong)}')} does not have the bytes that were sent.")
        return sent | completed

    def _open_uploads(self, sendings: Mapping[str, Sending], workers: Workers) -> dict[str, SharedParts]:
        """For the files that several nodes may send."""
        backend = self.store.backend
        if self.team.nodes == 1 or not backend.takes_parts:
            return {}

        def open_upload(file: str) -> SharedParts:
            return backend.shared_parts(self._key(file), chores.entry_replaced(sendings[file]))

        large = [file for file, one in sendings.items() if one["source"]["size"] > one["source"]["part_size"]]
        return dict(zip(large, workers.files(open_upload, large), strict=True))

    def _unlike(self, digests: Mapping[str, Digest], workers: Workers) -> set[str]:
        """Read these files' objects back, and tell which have other bytes."""
        pieces = [FilePiece(file, 0, digest.size, digest.part_size) for file, digest in digests.items()]
        details = {
            file: Expected(key=self._key(file), size=digest.size, crcs=list(digest.part_crcs))
            for file, digest in digests.items()
        }
        verdicts = self.team.share(chores.read_back, self.store, workers, pieces, details)
        return {piece.file for piece, is_right in verdicts if not is_right}

    def _done_earlier(self, sources: Sources, entries: Mapping[str, Entry], force: bool) -> Transferred:
        """What an earlier attempt checked, where neither the file nor its object has been touched since."""
        done = Transferred()
        for line in self.team.journal.lines():
            if "part" in line or (file := line["file"]) not in sources:
                continue
            if force and ("adopted" in line or line["request"] != self.team.journal.request):
                continue
            stored = StoredFile.from_json(line.get("sent") or line["adopted"])
            is_there = stored.tag and entries.get(self._key(file)) == Entry(stored.digest.size, stored.tag)
            if is_there and stored.came_from(sources[file]) and file not in done.sent and file not in done.adopted:
                (done.sent if "sent" in line else done.adopted)[file] = stored
        return done

    def _parts_taken_earlier(
        self, sources: Sources, uploads: Mapping[str, SharedParts]
    ) -> dict[str, dict[int, TakenPart]]:
        """By their numbers: those that an earlier attempt sent, of this very file, and that the store still has."""
        taken: dict[str, dict[int, TakenPart]] = {file: {} for file in uploads}
        parts = {file: sources[file].parts() for file in uploads}
        for line in self.team.journal.lines() if uploads else ():
            if "part" not in line or not (upload := uploads.get(file := line["file"])):
                continue
            number, part = line["part"], TakenPart(*line["taken"])
            is_of_this = (line["source"], line["upload"]) == (seen(sources[file]), upload.ticket["upload"])
            if is_of_this and upload.has(parts[file][number - 1], part):
                taken[file][number] = part
        return taken

    def _note(self, how: str, files: Mapping[str, StoredFile]) -> None:
        for file, stored in files.items():
            self.team.journal.add({"file": file, how: stored.to_json()})

    def _key(self, file: str) -> str:
        return escape(f"{self.name}/{file}")
