"""What a job gets of a credentials block: options for its request, secrets for its environment, and later keys."""

import hashlib
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tasks.credentials import reader_of
from tasks.policy.stopping import Stopped, repeating
from trainflow import disk
from trainflow.errors import TrainflowError
from trainflow.home import home
from trainflow.records import write_record

if TYPE_CHECKING:
    from trainflow.store.keys import AccessKeys, KeySource

LOOK_SECONDS = 60.0
_RENEWED_BEFORE = 1200
"""Well before a job would look for fresh keys."""
_LONGEST_LIFE = 36 * 3600
"""Of any of AWS's temporary keys."""


def client_for_job(block: str | None) -> dict[str, Any]:
    """The block's client options, which hold no secret. They are part of the name of an upload's folder."""
    options = reader_of(block)().options if block else {}
    plain: dict[str, Any] = {
        key: value if isinstance(value, bool) else str(value) for key, value in options.items() if value is not None
    }
    if config := options.get("config"):
        plain["config"] = {"s3": config.s3}
    return plain


@contextmanager
def keys_for_job(block: str | None, place: Path) -> Iterator[dict[str, str]]:
    """Gives the secrets of the job in this folder. While the block runs, temporary keys are kept fresh for it."""
    if block is None:
        yield {}
        return
    from trainflow.store.keys import job_variables

    fresh = _FreshKeys(block, home() / "keys" / f"{hashlib.sha256(os.fsencode(place)).hexdigest()[:16]}.json")
    keys, source = fresh.renew()
    try:
        with repeating(fresh.look, LOOK_SECONDS):
            yield job_variables(keys, source, fresh.path) if keys else {}
    except TrainflowError as error:
        if not isinstance(error, Stopped):  # An interruption leaves the job in the queue.
            fresh.remove()
        raise
    fresh.remove()


class _FreshKeys:
    """A file for a job whose node cannot make keys. It is outside the run's folder, which others may read or sync."""

    def __init__(self, block: str, path: Path) -> None:
        self._read, self.path = reader_of(block), path
        self._keys: AccessKeys | None = None
        self._source: KeySource | None = None
        self._writing, self._is_removed = threading.Lock(), False

    def remove(self) -> None:
        """For good, also if a look is still under way."""
        with self._writing, suppress(OSError):
            self._is_removed = True
            self.path.unlink()

    def look(self) -> float:
        self.renew()
        return LOOK_SECONDS

    def renew(self) -> tuple["AccessKeys | None", "KeySource"]:
        from trainflow.store.keys import AccessKeys

        source, keys = self._read().source, self._keys
        if source != self._source or not keys or not keys.expires or keys.expire_within(_RENEWED_BEFORE):
            keys = AccessKeys.of(found) if (found := source.credentials()) else None
        with self._writing, suppress(OSError):  # The job may do without.
            if keys != self._keys and not self._is_removed:
                self._write(keys)
            self._keys, self._source = keys, source
        return keys, source

    def _write(self, keys: "AccessKeys | None") -> None:
        for entry in disk.entries(self.path.parent):
            with suppress(FileNotFoundError):
                if time.time() - entry.stat().st_mtime > _LONGEST_LIFE:
                    Path(entry).unlink()
        if keys and keys.token:
            write_record(self.path, asdict(keys), mode=0o600)
        else:  # Long-lived keys are never written down.
            self.path.unlink(missing_ok=True)
