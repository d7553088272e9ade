"""Where a run publishes, and the credentials for it: a prefect-aws block, or the usual AWS environment."""

import math
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import httpx

from trainflow.config.connection import Connection
from trainflow.config.store import Store
from trainflow.errors import InputError, TransientError
from trainflow.lifecycle.folder import CheckpointFolder
from trainflow.runs.run import Run
from trainflow.store.backend import Access, Credentials
from trainflow.store.run_store import RunStore

_BLOCK_TYPES = "aws-credentials", "minio-credentials"
_SHARED_SECONDS = 60
_KEYS = "aws_access_key_id", "aws_secret_access_key", "aws_session_token"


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
    """The block is read again whenever its keys expire, which renews an assumed role and picks up rotated keys."""
    if block is None:
        return None
    loaded = None

    def client_options() -> Mapping[str, Any]:
        nonlocal loaded
        try:
            loaded = _load(block)
        except TransientError:
            if loaded is None:  # Otherwise an upload goes on while the Prefect server is down.
                raise
        options: dict[str, Any] = loaded.aws_client_parameters.get_params_override()
        session = loaded.get_boto3_session()
        if found := session.get_credentials():
            keys = found.get_frozen_credentials()
            options |= zip(_KEYS, (keys.access_key, keys.secret_key, keys.token), strict=True)
        return {"region_name": session.region_name, **options}

    return client_options


def for_job(block: str | None) -> tuple[dict[str, Any], dict[str, str]]:
    """A block as the client options that a job may read from a file, and the secrets for its environment."""
    options = dict(found()) if (found := _keys(block)) else {}
    secrets = {key.upper(): options.pop(key) or "" for key in _KEYS if key in options}
    plain = {
        key: value if isinstance(value, bool) else str(value) for key, value in options.items() if value is not None
    }
    if config := options.get("config"):
        plain["config"] = {"s3": config.s3}  # type: ignore[assignment]
    return plain, secrets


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
