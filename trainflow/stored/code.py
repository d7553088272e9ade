"""Each frozen copy of a run's code, as an archive in the store."""

import logging
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from pathspec import GitIgnoreSpec

from trainflow import disk
from trainflow.records import read_if_there, write_atomically, write_record
from trainflow.runs.code_archive import pack, unmask, unpack
from trainflow.runs.run import Run
from trainflow.store.content import LocalFile
from trainflow.store.owner import HISTORY
from trainflow.store.run_store import RunStore
from trainflow.stored.files import fetch, send_once
from trainflow.stored.records import StoredCode

log = logging.getLogger(__name__)

_ARCHIVE, _DIFF = "code.tar.gz", "code.diff"
_MOST_NAMES = 10


def store_code(store: RunStore, run: Run, stored: Mapping[str, StoredCode]) -> dict[str, StoredCode]:
    """Send the copies that are not among the `stored`, and return those."""
    unwanted, sent = GitIgnoreSpec.from_lines(run.experiment.store.logs.exclude), {}
    for copy in disk.glob(run.folder / "code", "[0-9]*/"):
        if unwanted.match_file(f"code/{copy.name}/") or not (record := read_if_there(copy.with_suffix(".json"))):
            continue
        # Two folders may each have made a copy of this number.
        folder = f"{HISTORY}/code/{copy.name}-{record['digest']}"
        if copy.name not in stored or stored[copy.name].key != f"{folder}/{_ARCHIVE}":
            sent[copy.name] = code = _send(store, copy, folder)
            _tell(f"{run.name}: left out of the stored code, since they may hold secrets", code.left_out)
            _tell(f"{run.name}: a secret is masked in the stored copy of", code.masked)
    return sent


def fetch_code(store: RunStore, code: StoredCode, copy: Path, source: Path | None) -> None:
    """Make the copy, whose record is in place. What was left out comes from `source`, if that has it."""
    with tempfile.TemporaryDirectory(dir=copy.parent, prefix=".") as scratch:
        fetch(store, code.key, archive := Path(scratch, _ARCHIVE))
        unpack(archive, copy, mode=code.mode)
    if code.has_diff:
        diff = store.backend.read(code.key.removesuffix(_ARCHIVE) + _DIFF)
        write_atomically(copy.with_suffix(".diff"), diff, code.mode & 0o666)
    lacking = []
    for name in code.left_out:
        if source and disk.is_file(source / name) and _is_in(copy, name):
            disk.make_folder((copy / name).parent)
            (copy / name).touch(0o600)
            shutil.copyfile(source / name, copy / name)
        else:
            lacking.append(name)
    _tell(f"The store does not have these files of code/{copy.name}. Put them there if the trainer reads them", lacking)
    masked = [name for name in code.masked if _is_in(copy, name) and disk.is_file(copy / name)]
    left = [name for name in masked if not unmask(copy / name, source and source / name)]
    _tell(
        f"These files of code/{copy.name} have a <secret:NAME> whose value is not here. Put it in if it is needed", left
    )
    names = [
        str(path.relative_to(copy)) for path in disk.glob(copy, "**/*") if disk.is_symlink(path) or disk.is_file(path)
    ]
    write_record(copy.with_suffix(".json"), (read_if_there(copy.with_suffix(".json")) or {}) | {"files": names})


def _is_in(copy: Path, name: str) -> bool:
    return (copy / name).resolve().is_relative_to(copy.resolve())


def _send(store: RunStore, copy: Path, folder: str) -> StoredCode:
    backend, key = store.backend, f"{folder}/{_ARCHIVE}"
    with tempfile.TemporaryDirectory(prefix="trainflow-") as scratch:
        packed = pack(copy, archive := Path(scratch, _ARCHIVE))
        backend.restrict(folder, packed.mode)
        if packed.diff:
            backend.write(f"{folder}/{_DIFF}", packed.diff, exclusive=True)
        send_once(store, key, LocalFile.at(archive))
    return StoredCode(key, packed.mode, bool(packed.diff), packed.left_out, packed.masked)


def _tell(what: str, names: Iterable[str]) -> None:
    if names := sorted(names):
        more = f" and {len(names) - _MOST_NAMES} more" if names[_MOST_NAMES:] else ""
        log.warning("%s: %s%s", what, ", ".join(names[:_MOST_NAMES]), more)
