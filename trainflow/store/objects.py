"""Torch objects at any URL."""

import io
import os
from pathlib import Path
from typing import Any

from trainflow.errors import InputError
from trainflow.store.backend import Backend, Write
from trainflow.store.errors import NotFound, Overtaken
from trainflow.store.folder import Folder
from trainflow.store.urls import open_backend


def save(obj: object, url: str | os.PathLike[str], **options: Any) -> None:
    """`torch.save` to a path or URL, streamed and checked. If it fails, what was there stays as it was."""
    import torch

    backend, key = _split(url)
    with backend.writer(key) as write:
        sink = _Sink(write)
        try:
            torch.save(obj, sink, **options)  # type: ignore[arg-type]
        finally:
            if sink.failure:  # torch reports a failed write as "unexpected pos", or swallows it.
                raise sink.failure


def load(url: str | os.PathLike[str], map_location: Any = None, *, weights_only: bool = True, **options: Any) -> Any:
    """`torch.load` from a path or URL, streamed. Raises FileNotFoundError where there is nothing.

    With `weights_only=False` the file can run any code as you: pass it only for files that you trust.
    """
    import torch

    backend, key = _split(url)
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


def exists(url: str | os.PathLike[str]) -> bool:
    """Whether there is a file at a path or URL. A store that cannot be asked is an error, never a "no"."""
    backend, key = _split(url)
    return backend.stat(key) is not None


def _split(url: str | os.PathLike[str]) -> tuple[Backend, str]:
    text = os.fspath(url)
    folder, _, key = (text if "://" in text else str(Path(text).expanduser().absolute())).rpartition("/")
    if not key or (folder.startswith("s3") and folder.endswith(":/")):
        raise InputError(f"{text} names no file. Write one such as s3://bucket/run/model.pt.")
    return open_backend(folder + "/" if not folder or folder.endswith(":/") else folder), key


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
