"""Any other store that fsspec knows.

fsspec's `rm`, `cat`, `copy` and `put` read `[`, `*` and `?` as patterns, so only its one-file methods are used.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from posixpath import basename, dirname
from typing import Any, BinaryIO, cast

import fsspec

from trainflow.errors import InputError, TrainflowError
from trainflow.store.backend import Access, Backend, Entry, Write
from trainflow.store.content import MIB
from trainflow.store.errors import Hiccup, NotFound, StoreError, os_errors, patiently
from trainflow.store.staging import StagingBackend, is_staged
from trainflow.store.workers import under_way

# Each file system has its own word for "this version of the file".
_VERSION_FIELDS = "etag", "ETag", "generation"
_TIME_FIELDS = "mtime", "last_modified", "modify", "created"


class FileSystem(StagingBackend):
    def __init__(self, url: str, access: Access | None = None) -> None:
        super().__init__(url, access)
        try:
            self._fs, root = fsspec.core.url_to_fs(self.url, skip_instance_cache=True, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise InputError(f"{url}: {error}. Give an s3:// URL, a folder, or a URL that fsspec knows.") from None
        except OSError as error:
            raise Hiccup(f"{url}: {error}") from error
        self._root: str = root.rstrip("/") + "/"

    def at(self, url: str) -> Backend:
        return FileSystem(url, self.access)

    def entries(self, folder: str) -> dict[str, Entry]:
        return {key: _entry(info) for key, info in self._find(folder).items() if not is_staged(key)}

    def folders(self, start: str = "") -> list[str]:
        try:
            listed = self._ask("ls", "", detail=True)
        except NotFound:
            return []
        names = (basename(info["name"].rstrip("/")) for info in listed if info["type"] == "directory")
        return [name for name in names if name.startswith(start)]

    def stat(self, key: str) -> Entry | None:
        try:
            info = self._ask("info", key)
        except NotFound:
            return None
        return _entry(info) if info["type"] == "file" else None

    def read(self, key: str) -> bytes:
        return bytes(self._ask("cat_file", key))

    def chunks(self, key: str, start: int, size: int) -> Iterator[memoryview]:
        for offset in range(start, start + size, 4 * MIB):
            with self._errors(key):
                chunk = self._fs.cat_file(self._root + key, start=offset, end=min(offset + 4 * MIB, start + size))
            under_way(self.link, len(chunk))
            yield memoryview(chunk)

    def reader(self, key: str) -> BinaryIO:
        return cast(BinaryIO, self._ask("open", key, mode="rb"))

    def delete(self, key: str) -> None:
        if self.stat(key):
            with suppress(NotFound):
                self._ask("rm_file", key)

    def clean(self, folder: str, older_than: float = 0) -> None:
        for key, info in self._find(folder).items():
            written = _first(info, _TIME_FIELDS)
            old = isinstance(written, int | float) and time.time() - written > older_than
            if is_staged(key) and (old or not older_than):
                self.delete(key)

    @contextmanager
    def _create(self, key: str) -> Iterator[Write]:
        self._ask("makedirs", dirname(key), exist_ok=True)
        file = self._ask("open", key, mode="wb")

        def write(chunk: bytes | memoryview) -> None:
            with self._errors(key):
                file.write(bytes(chunk))

        try:
            yield write
        finally:
            with self._errors(key):
                file.close()

    def _rename(self, staged: str, key: str, *, exclusive: bool = False) -> None:
        if exclusive and self.stat(key):
            return
        renames = type(self._fs).mv is not fsspec.AbstractFileSystem.mv
        with self._errors(staged):
            (self._fs.mv if renames else self._fs.cp_file)(self._root + staged, self._root + key)

    def _find(self, folder: str) -> dict[str, Mapping[str, Any]]:
        try:
            found = self._ask("find", folder, detail=True)
        except NotFound:
            return {}
        return {path.lstrip("/").removeprefix(self._root.lstrip("/")): info for path, info in found.items()}

    def _ask(self, method: str, key: str, **options: Any) -> Any:
        def once() -> Any:
            with self._errors(key):
                return getattr(self._fs, method)(self._root + key, **options)

        return patiently(once)

    @contextmanager
    def _errors(self, key: str) -> Iterator[None]:
        try:
            with os_errors(self.url_of(key)):
                yield
        except TrainflowError:
            raise
        except NotImplementedError:
            raise StoreError(f"{self.url}: this kind of store is read-only, or cannot rename files.") from None
        except Exception as error:  # Each file system raises its own client's errors, and most of them pass.
            raise Hiccup(f"{self.url_of(key)}: {type(error).__name__}: {error}") from error


def _entry(info: Mapping[str, Any]) -> Entry:
    return Entry(info["size"], str(_first(info, _VERSION_FIELDS + _TIME_FIELDS) or ""))


def _first(info: Mapping[str, Any], fields: tuple[str, ...]) -> Any:
    """One file system may give a time as a number in listings, and as a date elsewhere."""
    value = next((info[field] for field in fields if info.get(field)), None)
    return value.timestamp() if isinstance(value, datetime) else value
