"""Torch objects at any URL."""

import io
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainflow.config.connection import Connection
from trainflow.config.document import dump_document, parse_document
from trainflow.config.validation import validate
from trainflow.errors import InputError
from trainflow.store.backend import Access, Backend, Write
from trainflow.store.errors import NotFound, Overtaken
from trainflow.store.folder import Folder
from trainflow.store.urls import open_backend

Place = str | os.PathLike[str]
Settings = Mapping[str, Any] | None


def save(obj: object, url: Place, **options: Any) -> None:
    """`torch.save` to a path or URL, streamed and checked. If it fails, what was there stays as it was.

    The option `store` is ours, and has keys of the config's section of that name, such as `{"kms_key": "alias/lab"}`.
    """
    import torch

    backend, key = _split(url, options.pop("store", None))
    with backend.writer(key, _size_of(obj, options.get("pickle_module", pickle))) as write:
        sink = _Sink(write)
        try:
            torch.save(obj, sink, **options)  # type: ignore[arg-type]
        finally:
            if sink.failure:  # torch reports a failed write as "unexpected pos", or swallows it.
                raise sink.failure


def load(url: Place, map_location: Any = None, *, weights_only: bool = True, **options: Any) -> Any:
    """`torch.load` from a path or URL, streamed. Raises FileNotFoundError where there is nothing.

    With `weights_only=False` the file can run any code as you: pass it only for files that you trust.
    The option `store` is as for `save`.
    """
    import torch

    backend, key = _split(url, options.pop("store", None))
    if not (before := backend.stat(key)):
        raise NotFound(f"{url} does not exist.")
    if isinstance(backend, Folder):  # By its path, so that `mmap=True` works.
        return torch.load(backend.root / key, map_location, weights_only=weights_only, **options)
    with backend.reader(key) as file:
        try:
            return torch.load(file, map_location, weights_only=weights_only, **options)
        finally:
            if backend.stat(key) != before:  # Its ranges would be a mix of two versions.
                raise Overtaken(f"{url} was replaced while it was read. Load it again.")


def exists(url: Place, *, store: Settings = None) -> bool:
    """Whether there is a file at a path or URL. A store that cannot be asked is an error, never a "no"."""
    backend, key = _split(url, store)
    return backend.stat(key) is not None


def _split(url: Place, settings: Settings) -> tuple[Backend, str]:
    text = os.fspath(url)
    folder, _, key = (text if "://" in text else str(Path(text).expanduser().absolute())).rpartition("/")
    if not key or (folder.startswith("s3") and folder.endswith(":/")):
        raise InputError(f"{text} names no file. Write one such as s3://bucket/run/model.pt.")
    connection = validate(Connection, parse_document(dump_document(dict(settings or {})), "store"), None)
    if connection.credentials:
        raise InputError("store.credentials names a Prefect block, which only a flow reads. Use the AWS environment.")
    return open_backend(folder + "/" if not folder or folder.endswith(":/") else folder, Access(connection)), key


def _size_of(obj: object, pickle_module: Any) -> int:
    """About what `torch.save` will write, without touching a tensor's data. Parts are cut to fit it."""
    import torch

    storages: dict[tuple[object, int], int] = {}
    pickled: list[int] = []

    class Measurer(pickle_module.Pickler):  # type: ignore[misc]
        def persistent_id(self, one: Any) -> int | None:
            if not torch.is_storage(one):
                return None
            storage = getattr(one, "_untyped_storage", one)  # Its public methods warn that it is deprecated.
            storages[storage.device, storage.data_ptr()] = storage.nbytes()
            return 0

    Measurer(_Sink(lambda chunk: pickled.append(len(chunk)))).dump(obj)
    return sum(storages.values()) + sum(pickled)


class _Sink(io.RawIOBase):
    def __init__(self, write: Write) -> None:
        self._write = write
        self.failure: BaseException | None = None

    def writable(self) -> bool:
        return True

    def write(self, chunk: Any) -> int:
        view = memoryview(chunk).cast("B")
        try:
            if not self.failure:
                self._write(view)
        except BaseException as error:
            self.failure = error
            raise
        return len(view)
