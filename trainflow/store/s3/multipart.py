"""Bytes on their way to S3: the checksums that go with them, and the multipart upload that carries them."""

import base64
import hashlib
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from awscrt.checksums import combine_crc32, combine_crc64nvme, crc64nvme

from trainflow.errors import TrainflowError, TransientError
from trainflow.store.backend import Level
from trainflow.store.errors import NotFound, Overtaken, Refused, patiently
from trainflow.store.s3.client import Chunks, Client
from trainflow.store.s3.refusals import Mismatch

_ALGORITHMS = {Level.CRC64NVME: "CRC64NVME", Level.CRC32: "CRC32"}


@dataclass(frozen=True)
class Sums:
    """The checksums of some bytes: the one for our manifest, and the one that the server checks."""

    level: Level
    size: int
    crc64: int
    crc32: int = 0
    md5: bytes = b""

    @classmethod
    def of(cls, chunks: Iterable[bytes | memoryview], level: Level) -> Self:
        size = crc64 = crc32 = 0
        md5 = None if level in _ALGORITHMS else hashlib.md5(usedforsecurity=False)
        for chunk in chunks:
            size, crc64 = size + len(chunk), crc64nvme(chunk, crc64)
            if level is Level.CRC32:
                crc32 = zlib.crc32(chunk, crc32)
            elif md5:
                md5.update(chunk)
        return cls(level, size, crc64, crc32, md5.digest() if md5 else b"")

    @classmethod
    def joined(cls, parts: Sequence["Sums"]) -> Self:
        crc64 = crc32 = 0
        for part in parts:
            crc64 = combine_crc64nvme(crc64, part.crc64, part.size)
            crc32 = combine_crc32(crc32, part.crc32, part.size)
        return cls(parts[0].level, sum(part.size for part in parts), crc64, crc32)

    @property
    def crc_field(self) -> dict[str, str]:
        """The CRC as S3 spells it in requests and replies, or nothing at a level that has none."""
        if self.level is Level.CRC64NVME:
            return {"ChecksumCRC64NVME": _base64(self.crc64.to_bytes(8))}
        return {"ChecksumCRC32": _base64(self.crc32.to_bytes(4))} if self.level is Level.CRC32 else {}

    @property
    def arguments(self) -> dict[str, Any]:
        checksum = {"ContentMD5": _base64(self.md5)} if self.level is Level.MD5 else self.crc_field
        return {"ContentLength": self.size, **checksum}

    def described_by(self, reply: Mapping[str, Any]) -> bool:
        """Whether a reply or a listing proves that the server has these bytes."""
        if self.crc_field:
            return self.crc_field.items() <= reply.items()
        return bool(reply.get("ETag", "").strip('"') == self.md5.hex())


def etag_of(parts: Sequence[Sums]) -> str:
    """What a store that goes by MD5 makes of these parts."""
    return f"{hashlib.md5(b''.join(part.md5 for part in parts), usedforsecurity=False).hexdigest()}-{len(parts)}"


def _base64(raw: bytes) -> str:
    return base64.b64encode(raw).decode()


@dataclass(frozen=True)
class SentPart:
    sums: Sums
    etag: str


class Multipart:
    def __init__(self, client: Client, key: str, level: Level, upload_id: str, held: Mapping[int, Any]) -> None:
        self._client, self._level, self._held = client, level, held
        self._which = {"Key": key, "UploadId": upload_id}
        self._is_complete = False

    @classmethod
    def start(cls, client: Client, key: str, level: Level) -> Self:
        whole = {"ChecksumAlgorithm": _ALGORITHMS[level], "ChecksumType": "FULL_OBJECT"} if level in _ALGORITHMS else {}
        return cls(client, key, level, client.request("create_multipart_upload", Key=key, **whole)["UploadId"], {})

    @classmethod
    def resume(cls, client: Client, key: str, level: Level) -> Self:
        """Go on with the unfinished upload of this key that got furthest, or else start one."""
        wanted = {f"Checksum{_ALGORITHMS[level]}"} if level in _ALGORITHMS else set()
        found = []
        for upload in unfinished(client, key):
            if upload["Key"] == key and (held := _parts(client, key, upload["UploadId"])):
                # An upload keeps the kind of checksum that it began with, and another tool may have begun this one.
                first = next(iter(held.values()))
                if {field for field, value in first.items() if field.startswith("Checksum") and value} == wanted:
                    found.append(cls(client, key, level, upload["UploadId"], held))
        return max(found, key=lambda upload: len(upload._held)) if found else cls.start(client, key, level)

    def send(self, number: int, chunks: Chunks) -> SentPart:
        """Send a part, unless the server already has these very bytes."""

        def once() -> SentPart:
            sums = Sums.of(chunks(), self._level)
            held = self._held.get(number)
            if held and held["Size"] == sums.size and sums.described_by(held):
                return SentPart(sums, held["ETag"])
            return self.send_once(number, chunks, sums)

        return patiently(once)

    def send_once(self, number: int, chunks: Chunks, sums: Sums) -> SentPart:
        reply = self._client.once("upload_part", PartNumber=number, Body=chunks, **sums.arguments, **self._which)
        return SentPart(sums, reply["ETag"])

    def complete(self, parts: Sequence[SentPart], condition: Mapping[str, str]) -> Mapping[str, Any]:
        """Raises `Overtaken` where the upload is no more, which after a lost reply can mean that it went well."""
        whole = Sums.joined([part.sums for part in parts])
        listed = [{"PartNumber": n, "ETag": part.etag, **part.sums.crc_field} for n, part in enumerate(parts, 1)]
        full_object = {"ChecksumType": "FULL_OBJECT", "MpuObjectSize": whole.size}
        checks = {**whole.crc_field, **full_object} if whole.crc_field else {}
        arguments = {"MultipartUpload": {"Parts": listed}, **checks, **condition, **self._which}
        try:
            reply: Mapping[str, Any] = self._client.request("complete_multipart_upload", **arguments)
        except TransientError as error:
            if isinstance(error.__cause__, Mismatch):
                self.abort()  # Or every later try would resume it, and fail alike.
            raise
        self._is_complete = True
        return reply

    @classmethod
    def join(cls, client: Client, key: str, level: Level, upload_id: str, *, resumed: bool) -> Self:
        """One that another machine has started, or has `resumed`."""
        return cls(client, key, level, upload_id, _parts(client, key, upload_id) if resumed else {})

    @property
    def id(self) -> str:
        return self._which["UploadId"]

    @property
    def held(self) -> Mapping[int, Any]:
        """The parts that the server listed when it was resumed, by their numbers."""
        return self._held

    def abort(self) -> None:
        if not self._is_complete:
            abort(self._client, self._which["Key"], self._which["UploadId"])


def abort(client: Client, key: str, upload_id: str) -> None:
    with suppress(TrainflowError):  # Only tidying, which a later upload repeats.
        client.request("abort_multipart_upload", Key=key, UploadId=upload_id)


def unfinished(client: Client, prefix: str) -> list[Any]:
    """Unfinished uploads, or none for those who may not list them."""
    uploads: list[Any] = []
    markers: dict[str, str] = {}
    with suppress(Refused, NotFound):
        while True:
            page = client.request("list_multipart_uploads", Prefix=prefix, **markers)
            uploads += page.get("Uploads", [])
            following = {"KeyMarker": page.get("NextKeyMarker"), "UploadIdMarker": page.get("NextUploadIdMarker")}
            if not page.get("IsTruncated") or following == markers:
                break
            markers = following
    return uploads


def _parts(client: Client, key: str, upload_id: str) -> dict[int, Any]:
    parts: dict[int, Any] = {}
    with suppress(Refused, NotFound, Overtaken):
        while True:
            page = client.request("list_parts", Key=key, UploadId=upload_id, PartNumberMarker=max(parts, default=0))
            parts |= {part["PartNumber"]: part for part in page.get("Parts", [])}
            if not page.get("IsTruncated") or not page.get("Parts"):
                break
    return parts
