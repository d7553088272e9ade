"""A store in an S3 bucket."""

import base64
import io
import re
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any, BinaryIO

from botocore.utils import parse_timestamp

from trainflow.config.connection import ARCHIVES
from trainflow.errors import InputError, TrainflowError, TransientError
from trainflow.store.backend import Access, Backend, Entry, Level, Write
from trainflow.store.content import MIB, Digest, LocalFile, Part
from trainflow.store.errors import Hiccup, NotFound, Overtaken, Refused, patiently
from trainflow.store.parts import SharedParts, Ticket
from trainflow.store.s3 import multipart
from trainflow.store.s3.client import Client
from trainflow.store.s3.multipart import Multipart, SentPart, Sums
from trainflow.store.s3.probe import PROBE, Abilities, abilities
from trainflow.store.s3.refusals import DENIED
from trainflow.store.s3.shared_parts import SharedMultipart
from trainflow.store.s3.small import SMALL
from trainflow.store.s3.streams import PartWriter, RangeReader
from trainflow.store.staging import STAGED
from trainflow.store.workers import Workers

_SOONEST_ARCHIVED = 90 * 86400


class Bucket(Backend):
    """The `Backend` of an `s3://` URL."""

    def __init__(self, url: str, access: Access | None = None) -> None:
        super().__init__(url, access)
        bucket, *folders = url.partition("://")[2].split("/")
        if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII) or {".", ".."} & set(folders):
            raise InputError(f"{url} is not an S3 location. Write s3://bucket/prefix.")
        self._prefix = "".join(f"{folder}/" for folder in folders if folder)
        self._client = Client(bucket, self.access)
        self.link = self._client.link

    def at(self, url: str) -> Backend:
        """It shares this one's connections: a client takes 20 ms to make."""
        other = Bucket(url, self.access)
        other._client = self._client
        return other

    @cached_property
    def _abilities(self) -> Abilities:
        return abilities(self._client, self._prefix)

    @property
    def level(self) -> Level:
        return self._abilities.level

    def entries(self, folder: str) -> dict[str, Entry]:
        listed = self._list(self._prefix + (folder and f"{folder}/"))
        return {item["Key"].removeprefix(self._prefix): _listed(item) for item in listed}

    def folders(self, start: str = "") -> list[str]:
        listed = self._list(self._prefix + start, "CommonPrefixes", Delimiter="/")
        return [item["Prefix"].removeprefix(self._prefix).removesuffix("/") for item in listed]

    def stat(self, key: str) -> Entry | None:
        if not (head := self._head(key)):
            return None
        is_archived = head.get("StorageClass") in ARCHIVES or bool(head.get("ArchiveStatus"))
        return Entry(head["ContentLength"], _tag(head), is_archived)

    def known_crc(self, key: str) -> int | None:
        # Not `self.level`, since finding that out takes the right to write, which a reader may lack.
        with suppress(Refused):
            checksum = (self._head(key, ChecksumMode="ENABLED") or {}).get("ChecksumCRC64NVME", "")
            if re.fullmatch(r"[\w+/]{11}=", checksum):
                return int.from_bytes(base64.b64decode(checksum))
        return None

    def read(self, key: str) -> bytes:
        def once() -> bytes:
            with self._client.turn(self._prefix + key) as boto:
                reply = boto.get_object(Bucket=self._client.bucket, Key=self._prefix + key, ChecksumMode="ENABLED")
                return bytes(reply["Body"].read())

        with self._missing_though_denied(key):
            return patiently(once)

    def chunks(self, key: str, start: int, size: int) -> Iterator[memoryview]:
        return self._client.chunks(self._prefix + key, start, size) if size else iter(())

    def reader(self, key: str) -> BinaryIO:
        if not (entry := self.stat(key)):
            raise NotFound(f"{self.url_of(key)} does not exist.")
        return io.BufferedReader(RangeReader(self, key, entry.size), MIB)

    def write(self, key: str, content: bytes, *, exclusive: bool = False) -> None:
        if exclusive and not self._abilities.conditional and self.stat(key):
            return
        sums = Sums.of([content], self.level)
        condition = self._condition(None) if exclusive else {}

        def once() -> None:
            self._client.once("put_object", Key=self._prefix + key, Body=content, **sums.arguments, **condition)
            if self.level is Level.READ_BACK and self.read(key) != content:
                self.delete(key)
                raise Hiccup(f"{self.url_of(key)} did not read back as it was written.")

        with suppress(Overtaken):
            patiently(once)

    def put(self, key: str, source: LocalFile, workers: Workers, replacing: Entry | None) -> tuple[Digest, Entry]:
        self._require_still(key, replacing)
        send = self._put_whole if source.size <= source.part_size else self._put_parts
        try:
            parts, reply = send(self._prefix + key, source, workers, self._condition(replacing))
        except TransientError:
            source.require_unchanged()  # If it changed, that is why the checksums did not match.
            raise
        digest = Digest(source.size, source.part_size, [part.crc64 for part in parts])
        return digest, self._confirm(key, digest, parts, reply)

    def _put_whole(self, key: str, source: LocalFile, workers: Workers, condition: Mapping[str, str]) -> "_Sent":
        def once() -> _Sent:
            content = b"".join(map(bytes, source.chunks(0, source.size))) if source.size <= SMALL else None
            sums = Sums.of(source.chunks(0, source.size) if content is None else [content], self.level)
            source.require_unchanged()
            body = partial(source.chunks, 0, source.size) if content is None else content
            try:
                return [sums], self._client.once("put_object", Key=key, Body=body, **sums.arguments, **condition)
            except (Overtaken, NotFound):
                return [sums], None

        outcome = patiently(once)
        workers.advance(source.size)
        return outcome

    def _put_parts(self, key: str, source: LocalFile, workers: Workers, condition: Mapping[str, str]) -> "_Sent":
        upload = Multipart.resume(self._client, key, self.level)

        def send(part: Part) -> SentPart:
            source.require_unchanged()
            sent = upload.send(part.number, lambda: source.chunks(part.start, part.size))
            workers.advance(part.size)
            return sent

        parts = workers.parts(send, source.parts())
        source.require_unchanged()
        return [part.sums for part in parts], self._complete(upload, parts, condition)

    def _confirm(
        self,
        key: str,
        digest: Digest,
        parts: Sequence[Sums],
        reply: Mapping[str, Any] | None,
        read_back: Callable[[], bool] | None = None,
    ) -> Entry:
        """Compare the object with what was sent. No reply means that it is ours only if a lost request made it."""
        whole, etag = Sums.joined(parts), multipart.etag_of(parts)
        is_proven = bool(reply and (whole.described_by(reply) if whole.crc_field else self.level is Level.MD5))
        if reply and is_proven and _tag(reply):  # Ceph leaves a multipart upload's ETag out of its reply.
            return Entry(digest.size, _tag(reply))
        head = self._head(key, **({"ChecksumMode": "ENABLED"} if whole.crc_field else {}))
        if head and head["ContentLength"] == digest.size:
            if is_proven and not whole.crc_field and _tag(head) == etag:
                return Entry(digest.size, etag)
            with self.workers() as readers:
                read_back = read_back or (lambda: self.holds(key, digest, readers))
                if (whole.crc_field and whole.described_by(head)) or read_back():
                    return Entry(digest.size, _tag(head))
        if reply:
            raise TransientError(f"{self.url_of(key)} does not have the bytes that were sent.")
        raise Overtaken(f"{self.url_of(key)} was written by another process meanwhile.")

    @contextmanager
    def writer(self, key: str, size: int = 0) -> Iterator[Write]:
        # Bytes that can only be checked by reading them back must not take the old object's place before that.
        target = key if self.level is not Level.READ_BACK else STAGED + secrets.token_hex(8)
        upload = Multipart.start(self._client, self._prefix + target, self.level)
        try:
            with ThreadPoolExecutor(thread_name_prefix="store-part") as pool:
                stream = PartWriter(upload, pool, size)
                yield stream.write
                parts = stream.finish()
            try:
                reply = upload.complete(parts, {})
            except Overtaken:
                reply = None
            whole = Sums.joined(sums := [part.sums for part in parts])
            self._confirm(target, Digest(whole.size, whole.size or 1, [whole.crc64]), sums, reply)
            if target != key:
                patiently(lambda: self._copy(target, key))
        except BaseException:
            upload.abort()
            raise
        finally:
            if target != key:
                with suppress(TrainflowError):
                    self.delete(target)

    def _copy(self, source: str, key: str) -> None:
        from boto3.s3.transfer import TransferConfig, create_transfer_manager

        # boto3's CRT mode would ignore the endpoint.
        config, bucket = TransferConfig(preferred_transfer_client="classic"), self._client.bucket
        with self._client.turn(self._prefix + key) as boto, create_transfer_manager(boto, config) as manager:
            manager.copy({"Bucket": bucket, "Key": self._prefix + source}, bucket, self._prefix + key).result()

    @property
    def takes_parts(self) -> bool:
        return True

    def shared_parts(self, key: str, replacing: Entry | None, ticket: Ticket | None = None) -> SharedParts:
        own = self.level  # Each node probes, since that also shows whether parts need the policy's headers.
        level = Level(ticket["level"]) if ticket else own
        if ticket:
            upload = Multipart.join(
                self._client, self._prefix + key, level, ticket["upload"], resumed=ticket["resumed"]
            )
        else:
            upload = Multipart.resume(self._client, self._prefix + key, level)

        def finish(digest: Digest, parts: Sequence[SentPart], read_back: Callable[[], bool]) -> Entry:
            self._require_still(key, replacing)
            reply = self._complete(upload, parts, self._condition(replacing))
            return self._confirm(key, digest, [part.sums for part in parts], reply, read_back)

        return SharedMultipart(upload, level, finish)

    def _require_still(self, key: str, replacing: Entry | None) -> None:
        """For a store that ignores the condition of a write."""
        if not self._abilities.conditional and self.stat(key) != replacing:
            raise Overtaken(f"{self.url_of(key)} was written by another process meanwhile.")

    def _complete(
        self, upload: Multipart, parts: Sequence[SentPart], condition: Mapping[str, str]
    ) -> Mapping[str, Any] | None:
        try:
            return upload.complete(parts, condition)
        except (Overtaken, NotFound):
            upload.abort()
            return None

    def delete(self, key: str) -> None:
        with suppress(NotFound):
            self._client.request("delete_object", Key=self._prefix + key)

    def clean(self, folder: str, older_than: float = 0) -> None:
        prefix = self._prefix + (folder and f"{folder}/")
        # MinIO finds uploads by their exact key or with no prefix at all, but not by folder.
        for upload in multipart.unfinished(self._client, prefix) or multipart.unfinished(self._client, ""):
            if upload["Key"].startswith(prefix) and (not older_than or _age(upload["Initiated"]) > older_than):
                multipart.abort(self._client, upload["Key"], upload["UploadId"])
        if older_than:
            for item in self._list(prefix + PROBE):
                if _age(item["LastModified"]) > older_than:
                    self.delete(item["Key"].removeprefix(self._prefix))

    def _condition(self, replacing: Entry | None) -> dict[str, str]:
        """Only a write that expects nothing is guarded: `If-Match` is ignored or refused by too many stores."""
        return {"IfNoneMatch": "*"} if self._abilities.conditional and replacing is None else {}

    def _head(self, key: str, **options: str) -> Any:
        try:
            with self._missing_though_denied(key):
                return self._client.request("head_object", Key=self._prefix + key, **options)
        except NotFound:
            return None

    @contextmanager
    def _missing_though_denied(self, key: str) -> Iterator[None]:
        """Ceph answers 403 for a missing key to those who may list only under a prefix. A listing tells which it is."""
        try:
            yield
        except Refused as denial:
            if denial.code not in DENIED:
                raise
            try:
                first = self._client.request("list_objects_v2", Prefix=self._prefix + key, MaxKeys=1)
            except Refused as also:
                raise (denial if also.code in DENIED else also) from None  # The reply to a HEAD gives no reason.
            if [item["Key"] for item in first.get("Contents", [])] == [self._prefix + key]:
                raise
            raise NotFound(f"{self.url_of(key)} does not exist.") from None

    def _list(self, prefix: str, kind: str = "Contents", **options: str) -> Iterator[Any]:
        page = self._client.request("list_objects_v2", Prefix=prefix, **options)
        yield from page.get(kind, [])
        while page.get("IsTruncated"):
            page = self._client.request(
                "list_objects_v2", Prefix=prefix, ContinuationToken=page["NextContinuationToken"], **options
            )
            yield from page.get(kind, [])


_Sent = tuple[list[Sums], Mapping[str, Any] | None]


def _tag(described: Mapping[str, Any]) -> str:
    return str(described.get("ETag", "")).strip('"')


def _listed(item: Mapping[str, Any]) -> Entry:
    kind = item.get("StorageClass")
    # Only a HEAD shows which tier this class has moved an object to.
    may_have_moved = kind == "INTELLIGENT_TIERING" and _age(item["LastModified"]) > _SOONEST_ARCHIVED
    return Entry(item["Size"], _tag(item), kind in ARCHIVES or may_have_moved)


def _age(moment: str) -> float:
    return float(time.time() - parse_timestamp(moment).timestamp())
