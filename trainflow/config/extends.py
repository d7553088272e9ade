"""`extends`: the settings of shared files, laid under those of an experiment file."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainflow import disk
from trainflow.config.document import LARGEST, MOST_VALUES, Value, read_document
from trainflow.config.paths import absolute, escape, existing_path, location, naming
from trainflow.errors import InputError

log = logging.getLogger(__name__)

PATH_KEYS = {
    *("run_dir", "config_dir", "code.root", "store.url", "checkpoints.dir", "checkpoints.convert.assets"),
    *("data.sources.N", "data.sources.N.manifest"),
}
"""The keys that take a path. N is any place in a list."""
_MOST_FILES = 100


def extended(document: Value, path: Path) -> Value:
    """The document of the file at `path`, with all that it extends merged in, and without the key."""
    if not document.get("extends"):
        return document
    shared = _SharedFiles()
    shared.add_those_of(document, (path,))
    merged = Value({}, document.place)
    for layer in *shared.layers.values(), document:
        merged = _merged(_without_replaced_axes(merged, layer), layer)
    return merged.set(["extends"], None)


class _SharedFiles:
    """Reads each file once, and puts it after those that it extends. So one that two others extend undoes neither."""

    def __init__(self) -> None:
        self.layers: dict[Path, Value] = {}
        self._files = self._bytes = self._values = 0

    def add_those_of(self, document: Value, chain: tuple[Path, ...]) -> None:
        """`chain` has the files that led to this document, and its own last."""
        for entry in _entries(document):
            path = _named_file(entry, chain[-1])
            if (real := path.resolve()) in self.layers:
                continue
            if real in (one.resolve() for one in chain):
                circle = " extends ".join(map(str, (*chain, path)))
                raise InputError(f"{entry.place}: extends: these files go in a circle: {circle}. Remove this one.")
            base = self._read(path, entry.place)
            self.add_those_of(base, (*chain, path))
            self.layers[real] = _with_absolute_paths(base, absolute(path).parent)

    def _read(self, path: Path, place: str) -> Value:
        self._files += 1
        self._bytes += disk.current_stat(path).st_size
        self._require_room(place)
        document = read_document(path)
        if not isinstance(document.content, dict):
            raise InputError(f"{place}: extends: {path} holds no keys with values. Name a file of settings.")
        self._values += _count(document)
        self._require_room(place)
        return document

    def _require_room(self, place: str) -> None:
        if self._files > _MOST_FILES or self._bytes > LARGEST or self._values > MOST_VALUES:
            most = f"{_MOST_FILES} files, {LARGEST // 2**20} MiB or {MOST_VALUES:,} values"
            raise InputError(f"{place}: extends: the shared files come to over {most}. Extend fewer, or smaller ones.")


def _entries(document: Value) -> list[Value]:
    given = document.get("extends")
    if not given or given.content is None:
        return []
    entries: list[Value] = given.content if isinstance(given.content, list) else [given]
    for entry in entries:
        if not entry.text:
            raise InputError(f"{entry.place}: extends: name a file, or a list of files, as in extends: [cluster.yaml].")
    return list({entry.text: entry for entry in entries}.values())


def _named_file(entry: Value, named_in: Path) -> Path:
    """Errors show it as a relative path if the file that names it was given as one."""
    with naming(f"{entry.place}: extends"):
        found = existing_path(str(entry.text), absolute(named_in).parent)
    try:
        is_file = disk.is_file(found)
    except OSError as error:
        raise InputError(f"{entry.place}: extends: {found}: {error.strerror}.") from None
    if not is_file:
        raise InputError(
            f"{entry.place}: extends: there is no file {found}. Write its path from the folder of {named_in.name}."
        )
    short = Path(os.path.normpath(named_in.parent / str(entry.text)))
    return short if absolute(short) == found else found


def _count(value: Value) -> int:
    return 1 + sum(_count(part) for _, part in _parts(value))


def _parts(value: Value) -> Iterator[tuple[str | int, Value]]:
    if isinstance(value.content, dict):
        yield from value.content.items()
    elif isinstance(value.content, list):
        yield from enumerate(value.content)


def _with_absolute_paths(document: Value, folder: Path) -> Value:
    """A relative path starts at the file that it is written in, which is no longer known once the files are merged."""
    document = _anchored(document, "", folder)
    for key, axis in _axes(document).items():
        if isinstance(axis.content, list):
            pattern = ".".join("N" if part.isdecimal() else part for part in str(key).split("."))
            values = [_anchored(value, pattern, folder) for value in axis.content]
            document = document.set(["sweep", key], replace(axis, content=values))
    return document


def _anchored(value: Value, key: str, folder: Path) -> Value:
    is_path = key in PATH_KEYS or (key == "init_from" and _names_a_path(value.text or "", folder))
    if is_path and value.text and value.content is not None:
        with suppress(ValueError):  # Validation reports it, unless a later file replaces it.
            text = escape(location(value.text, folder))
            return Value(text, value.place, text)
    prefix = f"{key}." if key else ""
    if not any(path_key.startswith(prefix) for path_key in PATH_KEYS):
        return value
    if isinstance(value.content, dict):
        return replace(
            value, content={name: _anchored(part, f"{prefix}{name}", folder) for name, part in _parts(value)}
        )
    if isinstance(value.content, list):
        return replace(value, content=[_anchored(part, f"{prefix}N", folder) for part in value.content])
    return value


def _names_a_path(text: str, folder: Path) -> bool:
    """`init_from` also takes a run's name."""
    return "/" in text or os.path.lexists(folder / text) or os.path.lexists(folder / text.partition("@")[0].strip())


def _axes(document: Value) -> dict[str | int, Value]:
    sweep = document.get("sweep")
    return sweep.content if sweep and isinstance(sweep.content, dict) else {}


def _without_replaced_axes(under: Value, over: Value) -> Value:
    """A sweep is applied last, so a shared one would beat the value that a later file gives its key."""
    axes, kept = _axes(under), {}
    sweep = over.get("sweep")
    for key, axis in axes.items():
        if not (own := _replacement(over, tuple(str(key).split(".")))):
            kept[key] = axis
        elif axis.content is not None and key not in _axes(over) and not (sweep and sweep.text):
            log.warning(
                "%s: this replaces the sweep over %s at %s, so that key is not varied.", own.place, key, axis.place
            )
    return under.set(["sweep"], replace(under.content["sweep"], content=kept)) if axes else under


def _replacement(over: Value, keys: tuple[str, ...]) -> Value | None:
    """What a file puts in place of the value at `keys`, or of a section that holds it."""
    for depth in range(1, len(keys)):
        section = over.at(keys[:depth])
        if section and not isinstance(section.content, dict) and not _keeps_section(section, keys[:depth]):
            return section
    return over.at(keys)


def _keeps_section(over: Value, keys: tuple[str, ...]) -> bool:
    """A section whose lines are all commented out is no wish to drop the shared ones. Nor is `convert: true`."""
    return (over.content is None and over.text == "") or (over.content is True and keys == ("checkpoints", "convert"))


def _layout_kinds(layout: Value) -> set[str]:
    return {key for key in ("rolling", "pattern") if (value := layout.get(key)) and value.content is not None}


def _merged(under: Value | None, over: Value, keys: tuple[str, ...] = ()) -> Value:
    if not under or not isinstance(under.content, dict):
        return over
    if _keeps_section(over, keys):
        return under
    if not isinstance(over.content, dict):
        return over
    if keys == ("checkpoints", "layout") and _layout_kinds(under) and _layout_kinds(over) - _layout_kinds(under):
        return replace(over, content={key: value for key, value in _parts(over) if value.content is not None})
    own = {key: _merged(under.get(key), value, (*keys, key)) for key, value in over.content.items()}
    return Value(under.content | own, over.place)
