"""The list of an upload's files and their checksums. Writing it is the commit."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from trainflow.export_check import Check
from trainflow.records import FORMAT
from trainflow.store.backend import Level
from trainflow.store.content import Digest, LocalFile
from trainflow.store.errors import StoreError

EXPORTS = "exports"


def export_name(checkpoint: str) -> str:
    """The name in the store of a checkpoint's export."""
    return f"{EXPORTS}/{checkpoint}"


def escape(name: str) -> str:
    """A file's name as a key. Control characters and bytes that are not UTF-8 cannot travel in S3's XML."""
    return re.sub("[\0-\x1f\x7f\udc80-\udcff\ufffe\uffff]", lambda match: f"%{ord(match[0]) % 256:02X}", name)


def is_inside(name: str) -> bool:
    """Whether a relative path stays in the folder that it is joined to."""
    return "\0" not in name and not {"", ".", ".."} & set(name.split("/"))


@dataclass(frozen=True)
class StoredFile:
    """One file of an upload, and the local file that it was read from."""

    digest: Digest
    tag: str
    """The store's tag for the object when it was checked. While that is the same, so are the bytes."""
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, source: LocalFile, digest: Digest, tag: str) -> Self:
        return cls(digest, tag, source.stat.st_mtime_ns, source.stat.st_ctime_ns)

    def came_from(self, source: LocalFile) -> bool:
        """Whether nothing has touched the local file since. If something has, only its bytes can tell."""
        stat = source.stat
        return (self.digest.size, self.mtime_ns, self.ctime_ns) == (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    def to_json(self) -> dict[str, Any]:
        digest = self.digest
        fields = {"size": digest.size, "crc64nvme": f"{digest.crc:016x}", "tag": self.tag}
        fields |= {"mtime_ns": self.mtime_ns, "ctime_ns": self.ctime_ns}
        if len(digest.part_crcs) > 1:
            fields |= {"part_size": digest.part_size, "parts": [f"{crc:016x}" for crc in digest.part_crcs]}
        return fields

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        size, whole = int(fields["size"]), fields["crc64nvme"]
        crcs = [int(crc, 16) for crc in fields.get("parts", [whole])]
        digest = Digest(size, int(fields.get("part_size", size or 1)), crcs)
        if size < 0 or len(crcs) != max(-(-size // digest.part_size), 1) or digest.crc != int(whole, 16):
            raise ValueError("a file's parts do not add up to the file")
        return cls(digest, str(fields["tag"]), int(fields["mtime_ns"]), int(fields["ctime_ns"]))


@dataclass(frozen=True)
class Manifest:
    """What one upload holds."""

    name: str
    """`CHECKPOINT`, or `exports/CHECKPOINT`."""
    step: int
    level: Level
    published: str
    """When, in ISO 8601."""
    files: Mapping[str, StoredFile]
    made_with: str = ""
    """For an export, a digest of the settings of its conversion. The first release wrote none."""
    check: Check | None = None
    """For an export, whether it was checked against its model. None counts as unchecked."""

    @property
    def size(self) -> int:
        return sum(file.digest.size for file in self.files.values())

    @property
    def saved(self) -> float:
        """When the last of its files was written."""
        return max(file.mtime_ns for file in self.files.values()) / 1e9

    @property
    def is_export(self) -> bool:
        return self.name.startswith(f"{EXPORTS}/")

    def key(self, file: str) -> str:
        return escape(f"{self.name}/{file}")

    def same_bytes(self, other: "Manifest") -> bool:
        same_names = self.files.keys() == other.files.keys()
        return same_names and all(file.digest.same_bytes(other.files[name].digest) for name, file in self.files.items())

    def to_json(self) -> dict[str, Any]:
        files = {name: file.to_json() for name, file in sorted(self.files.items())}
        about = {"name": self.name, "step": self.step, "level": self.level, "published": self.published}
        of_export = {"made_with": self.made_with, "check": self.check and self.check.to_json()}
        return {**about, **{name: value for name, value in of_export.items() if value}, "files": files}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        files = {name: StoredFile.from_json(file) for name, file in fields["files"].items()}
        if not files:
            raise ValueError("it lists no files")
        for name in fields["name"], *files:
            if not is_inside(name):
                raise ValueError(f"{name!r} leads out of its folder")
        level, published = Level(fields["level"]), str(fields["published"])
        made_with, check = str(fields.get("made_with", "")), fields.get("check") and Check.from_json(fields["check"])
        return cls(fields["name"], int(fields["step"]), level, published, files, made_with, check)


class DamagedRecord(StoreError):
    """A JSON file of ours in the store cannot be read."""


def encode(fields: Mapping[str, Any]) -> bytes:
    """One of our JSON files in the store."""
    return json.dumps({"format": FORMAT, **fields}, indent=1).encode() + b"\n"


def decode(content: bytes, place: str) -> dict[str, Any]:
    """The fields that `encode` was given. `place` is for the error."""
    try:
        fields = dict(json.loads(content))
        found = fields.pop("format")
    except (ValueError, TypeError, KeyError):
        raise DamagedRecord(f"{place} is damaged, or was not written by trainflow.") from None
    if found != FORMAT:
        raise StoreError(f"{place} has format {found}, and this trainflow reads {FORMAT}. Upgrade trainflow.")
    return fields
