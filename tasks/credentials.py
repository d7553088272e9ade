"""Where a run publishes, and the credentials for it: a prefect-aws block, or the usual AWS environment."""

import math
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import httpx

from trainflow.config.connection import Connection
from trainflow.config.store import Store
from trainflow.errors import InputError, TransientError
from trainflow.lifecycle.folder import CheckpointFolder
from trainflow.runs.run import Run
from trainflow.store.backend import Access, Credentials
from trainflow.store.run_store import RunStore

if TYPE_CHECKING:
    from trainflow.store.keys import KeySource

_BLOCK_TYPES = "aws-credentials", "minio-credentials"
_SHARED_SECONDS = 60


@dataclass(frozen=True)
class Destination:
    """One run's place in a store. It holds no secret, only a block's name."""

    store: Store
    name: str
    owner: str
    """Tells this run from another of the same name."""

    @classmethod
    def of(cls, run: Run | CheckpointFolder) -> Self:
        """Where a run publishes, or a folder that trainflow did not launch."""
        folder = CheckpointFolder.of(run) if isinstance(run, Run) else run
        return cls(folder.store, folder.name, folder.owner)

    @property
    def url(self) -> str:
        """`URL/NAME`."""
        return self.store.url_of(self.name)

    def open(self) -> RunStore:
        """Tasks that follow each other closely share a connection. After a minute the credentials are read again."""
        store: RunStore | None
        opened, store = self.__dict__.get("_opened", (-math.inf, None))
        if store is None or time.monotonic() - opened > _SHARED_SECONDS:
            if other := self.__dict__.get("_through"):
                store = RunStore(other.open().backend.at(self.url))
            else:
                store = RunStore(self.url, access_to(self.store))
            self.__dict__["_opened"] = time.monotonic(), store
        return store

    def through(self, other: "Destination") -> Self:
        """A copy that uses the connection of another place in the same store. A thousand would take a gigabyte."""
        copy = replace(self)
        copy.__dict__["_through"] = other
        return copy

    def __getstate__(self) -> dict[str, Any]:
        """A copy, or a cache key that Prefect makes of a task's arguments, leaves the connection out."""
        return {name: value for name, value in self.__dict__.items() if not name.startswith("_")}


def access_to(settings: Connection) -> Access:
    """With the keys of the block that the settings name."""
    return Access(settings.connection, _keys(settings.credentials))


def _keys(block: str | None) -> Credentials | None:
    """A role's keys are renewed before they expire. When the store refuses keys, the block is read again."""
    if block is None:
        return None
    read = reader_of(block)

    def client_options() -> Mapping[str, Any]:
        options, source = read()
        return {**options, "credentials": source.credentials()}

    return client_options


class BlockSettings(NamedTuple):
    """What a credentials block says."""

    options: Mapping[str, Any]
    """Those of a boto3 client, less its keys."""
    source: "KeySource"


def reader_of(block: str) -> Callable[[], BlockSettings]:
    """Reads the block each time. While the Prefect server is down it gives the last, so that an upload goes on."""
    loaded = None

    def read() -> BlockSettings:
        nonlocal loaded
        try:
            loaded = _load(block)
        except TransientError:
            if loaded is None:
                raise
        return _settings(loaded)

    return read


def _settings(block: Any) -> BlockSettings:
    from trainflow.store.keys import AccessKeys, KeySource, default_region

    if hasattr(block, "minio_root_user"):
        keys = AccessKeys(block.minio_root_user, block.minio_root_password.get_secret_value())
        source = KeySource(keys, region=block.region_name)
    else:
        key, secret = block.aws_access_key_id, block.aws_secret_access_key
        if bool(key) != bool(secret):
            raise InputError("store.credentials: the block has only half of an access key. Give its id and its secret.")
        source = KeySource(
            keys=AccessKeys(key, secret.get_secret_value(), block.aws_session_token or None) if key else None,
            profile=block.profile_name or None,
            region=block.region_name,
        )
        if role := getattr(block, "assume_role_arn", None):
            source = replace(source, role={"RoleArn": role, **block.assume_role_kwargs.get_params_override()})
    region = source.region or default_region(None if source.role else source.profile)  # As prefect-aws has it.
    return BlockSettings({"region_name": region, **block.aws_client_parameters.get_params_override()}, source)


def _load(name: str) -> Any:
    import prefect_aws  # noqa: F401  It registers the block types, and takes over a second.
    from prefect.blocks.core import Block

    kind, _, block_name = name.rpartition("/")
    if kind and kind not in _BLOCK_TYPES:
        raise InputError(f"store.credentials: {name} is not a block of the type {' or '.join(_BLOCK_TYPES)}.")
    for block_type in [kind] if kind else _BLOCK_TYPES:
        try:
            with suppress(ValueError):  # Prefect's word for "no such block".
                block: Any = Block.load(f"{block_type}/{block_name}")
                break
        except httpx.HTTPError as error:
            raise TransientError(f"The Prefect server did not give the block {name}: {error}") from error
    else:
        raise InputError(
            f"store.credentials: this Prefect server has no AWS Credentials or MinIO Credentials block named {name}. "
            "Create it under Blocks in the UI, or leave the key out to use the AWS environment."
        )
    endpoint = (
        block.aws_client_parameters.endpoint_url or os.getenv("AWS_ENDPOINT_URL") or os.getenv("AWS_ENDPOINT_URL_S3")
    )
    if block_type == "minio-credentials" and not endpoint:
        raise InputError(
            f"store.credentials: the block {name} names no endpoint, so its requests would go to AWS. "
            "Set Endpoint URL under its AWS Client Parameters."
        )
    return block
