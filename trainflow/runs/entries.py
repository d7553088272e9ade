"""The list of the user's runs, in `~/.trainflow`: each one's folder, and the sweep file that listed it."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from trainflow import disk
from trainflow.home import home
from trainflow.records import read_if_there


def entries_folder() -> Path:
    return home() / "runs"


def entry_file(folder: Path) -> Path:
    return entries_folder() / f"{hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:16]}.json"


def entries() -> Iterator[tuple[Path, str | None]]:
    """Each run's folder, with its sweep file."""
    found = {path: read_if_there(path) for path in disk.glob(entries_folder(), "*.json")}
    yield from ((Path(fields["folder"]), fields["sweep"]) for fields in found.values() if fields)
    if torn := {path for path, fields in found.items() if not fields}:
        places = filter(None, map(read_if_there, disk.glob(home() / "places", "*.json")))
        folders = {Path(place["folder"]) for place in places}
        yield from ((folder, None) for folder in folders if entry_file(folder) in torn)
