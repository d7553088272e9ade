"""What an endpoint really enforces. Many accept a checksum or a condition, and ignore it."""

import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from trainflow.errors import TrainflowError, TransientError
from trainflow.store.backend import Level
from trainflow.store.errors import NotFound, Overtaken, Refused, patiently
from trainflow.store.s3.client import Client
from trainflow.store.s3.multipart import Multipart, Sums
from trainflow.store.s3.refusals import Mismatch

PROBE = ".trainflow-probe-"
_CONTENT = b"trainflow checks here which checksums this store enforces. Safe to delete.\n"


@dataclass(frozen=True)
class Abilities:
    level: Level
    conditional: bool
    """Whether `If-None-Match` stops a write."""


_known: dict[tuple[str, str], Abilities] = {}
_probing = threading.Lock()


def abilities(client: Client, prefix: str) -> Abilities:
    """Found once in each process, with a few small requests under `prefix`."""
    with client.turn(prefix) as boto:
        endpoint = boto.meta.endpoint_url, client.bucket
    with _probing:
        if endpoint not in _known:
            _known[endpoint] = _probe(client, prefix + PROBE + secrets.token_hex(8))
        return _known[endpoint]


def _probe(client: Client, key: str) -> Abilities:
    try:
        levels = (level for level in (Level.CRC64NVME, Level.CRC32, Level.MD5) if _enforces(client, key, level))
        level = next(levels, Level.READ_BACK)
        # Whatever stops these plain writes, such as denied access, is an error and no reason to step down.
        right = {"Key": key, "Body": _CONTENT, **Sums.of([_CONTENT], level).arguments}
        if level is Level.READ_BACK:  # Or the object is there already.
            client.request("put_object", **right)
        if not (conditional := _fails_with(Overtaken, lambda: client.once("put_object", IfNoneMatch="*", **right))):
            client.request("put_object", **right)
    except Refused as error:
        raise Refused(str(error).replace(key, key.partition(PROBE)[0]), error.code) from error
    with suppress(TrainflowError):
        client.request("delete_object", Key=key)
    return Abilities(level, conditional)


def _enforces(client: Client, key: str, level: Level) -> bool:
    """A level holds if wrong bytes are refused, and right ones come through a multipart upload with their checksum."""
    right = Sums.of([_CONTENT], level)
    wrong = replace(right, crc64=right.crc64 ^ 1, crc32=right.crc32 ^ 1, md5=bytes(16))
    if not _fails_with(Mismatch, lambda: client.once("put_object", Key=key, Body=_CONTENT, **wrong.arguments)):
        return False
    try:
        upload = Multipart.start(client, key, level)
    except Refused:
        return False
    try:
        if not _fails_with(Mismatch, lambda: upload.send_once(1, lambda: [_CONTENT], wrong)):
            return False
        part = upload.send(1, lambda: [_CONTENT])
        with suppress(Overtaken):  # A lost reply: the object tells.
            upload.complete([part], {})
        return not right.crc_field or right.described_by(client.request("head_object", Key=key, ChecksumMode="ENABLED"))
    except (Refused, NotFound):
        return False
    except TransientError as error:
        if isinstance(
            error.__cause__, Mismatch
        ):  # It refuses the right checksum too, so it means another by this name.
            return False
        raise
    finally:
        upload.abort()


def _fails_with(expected: type[TrainflowError], request: Callable[[], Any]) -> bool:
    def once() -> bool:
        try:
            request()
        except expected:
            return True
        except Refused:
            pass
        return False

    return patiently(once)
