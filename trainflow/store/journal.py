"""What the nodes of a job have got into the store so far, so that the next attempt need not read it again.

It only saves work. Its reader believes a line if the local file and the store still bear it out.
"""

import json
import secrets
import shutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainflow import disk
from trainflow.records import FORMAT


class Journal:
    """Without a folder, it keeps nothing. `request` tells the jobs of one request from those of an earlier one."""

    def __init__(self, folder: Path | None = None, request: str = "") -> None:
        self._folder, self.request = folder, request
        self._name = f"{secrets.token_hex(8)}.jsonl"  # On NFS, two that append to one file write over each other.
        self._lock = threading.Lock()

    def add(self, fields: Mapping[str, Any]) -> None:
        if not self._folder:
            return
        line = json.dumps({"format": FORMAT, "request": self.request, **fields})
        with self._lock, suppress(OSError):
            disk.make_folder(self._folder)
            with (self._folder / self._name).open("a") as file:  # Closing it sends the line to the file server.
                file.write(f"{line}\n")

    def lines(self) -> Iterator[dict[str, Any]]:
        """Less any that a lost node left torn."""
        with suppress(OSError):
            for entry in disk.entries(self._folder) if self._folder else []:
                with disk.afresh(lambda path: path.open("rb"), Path(entry)) as file:
                    yield from filter(None, map(_parsed, file))

    def clear(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


def _parsed(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError):
        if isinstance(fields := json.loads(line), dict) and fields.get("format") == FORMAT:
            return fields
    return None
