"""What a sweep varies, and each member's values.

Each launch of a sweep's file leaves them in the members' `sweep.json`. A member that has none, since an earlier
release launched it, is compared with the other members.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from trainflow import disk
from trainflow.config.loading import Member
from trainflow.errors import TrainflowError
from trainflow.records import read_if_there, write_record
from trainflow.runs.entries import entries, entries_folder, entry_file
from trainflow.runs.run import RECORD, Run
from trainflow.secret_values import markers_in

Swept = dict[str, Any]
"""A member's values, by dotted key, as JSON takes them. A secret is its marker, and a key that it lacks is None."""

SWEEP = "sweep.json"
_MEMBER = re.compile(r"(.+)-[0-9a-f]{8}")
_COMPARED = "trainer", "data", "init_from"
_MOST_DIFFERENCES = 12
"""Files that differ in more are separate experiments, which their names tell apart."""
_LONGEST_IN_A_LABEL = 24


def swept_values(run: Run) -> Swept:
    """The keys that its sweep varies, with its own values. Empty for a run that is no member."""
    try:
        record = read_if_there(run.folder / SWEEP)
        keys = list(record["values"]) if record else _keys_without_a_record(run)
    except (TrainflowError, OSError):
        return {}  # They only describe it, so they keep no command from its work.
    present = values_at(run, keys)
    if not record:
        return present
    # A launch of its folder may have set one since.
    return {key: record["values"][key] if now == record["resolved"][key] else now for key, now in present.items()}


def swept_by_name(runs: Iterable[Run]) -> dict[str, Swept]:
    """Of those that are members."""
    return {run.name: values for run in runs if (values := swept_values(run))}


def values_at(run: Run, keys: Collection[str]) -> Swept:
    """Any of its settings, as they were resolved."""
    settings = run.experiment.resolved() if keys else {}
    return {key: _for_json(_at(settings, key)) for key in keys}


def values_of_members(members: Sequence[Member]) -> list[Swept]:
    """Of the runs of one file. Where that lists files, the keys in which those differ count too."""
    is_a_list = len({member.file for member in members}) > 1
    if not is_a_list and not members[0].swept:
        return [{} for _ in members]
    resolved = [member.experiment.resolved() for member in members]
    keys = keys_of(member.swept for member in members)
    keys += differing_keys(resolved, beyond=keys) if is_a_list else []
    pairs = zip(members, resolved, strict=True)
    return [{key: _as_written(member, key, _at(settings, key)) for key in keys} for member, settings in pairs]


def write_swept(run: Run, values: Swept) -> None:
    record = {"values": values, "resolved": values_at(run, values)}
    if values and read_if_there(run.folder / SWEEP) != record:
        write_record(run.folder / SWEEP, record)


def differing_keys(settings: Sequence[Mapping[str, Any]], beyond: Collection[str] = ()) -> list[str]:
    """The trainer's and the data's keys in which these settings differ, other than those that `beyond` covers."""
    beyond = {*beyond, "trainer.params_as_typed"}  # It only spells the params.
    found = [key for name in _COMPARED for key in _differences([one.get(name) for one in settings], name, beyond)]
    return found if len(found) <= _MOST_DIFFERENCES else []


def keys_of(members: Iterable[Mapping[str, Any]]) -> list[str]:
    """All that any of them has, in the order of their sweeps."""
    return list(dict.fromkeys(key for values in members for key in values))


def column_names(keys: Iterable[str], taken: Collection[str] = ()) -> dict[str, str]:
    """By key, the shortest end of it that no other key has and that is not `taken`: `lr` for `trainer.params.lr`."""
    endings = {key: _endings(key) for key in keys}
    uses = Counter(ending for own in endings.values() for ending in own)
    names = {}
    for key, own in endings.items():
        free = (one for one in own if one not in taken and (uses[one] == 1 or one == key))
        names[key] = next(free, f"sweep.{key}")
    return names


def value_text(value: Any) -> str:
    """A swept value in a cell."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def labels(swept: Mapping[str, Swept]) -> dict[str, str]:
    """By run, for a legend: `lr=0.001, width=512`. Runs that would read the same have their names too."""
    names = column_names(keys_of(swept.values()))
    texts = {
        run: ", ".join(f"{names[key]}={_shortened(value_text(value))}" for key, value in values.items())
        for run, values in swept.items()
    }
    uses = Counter(texts.values())
    return {run: text if uses[text] == 1 else f"{text} ({run})" for run, text in texts.items()}


def _endings(key: str) -> list[str]:
    """Shortest first. A place in a list says nothing by itself."""
    parts = key.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts))) if not parts[start].isdecimal()]


def _shortened(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _LONGEST_IN_A_LABEL else f"...{text[3 - _LONGEST_IN_A_LABEL :]}"


def _as_written(member: Member, key: str, resolved: Any) -> Any:
    """`2h` and `a.jsonl` say more than what they resolve to."""
    written = member.swept.get(key)
    if not written or written.text == resolved or markers_in(resolved):
        return _for_json(resolved)
    return _for_json(written.plain())


def _at(settings: Any, key: str) -> Any:
    for part in key.split("."):
        settings = _parts(settings).get(part)
    return settings


def _parts(value: Any) -> dict[str, Any]:
    pairs = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return {str(name): part for name, part in pairs}


def _for_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name): _for_json(part) for name, part in value.items()}
    if isinstance(value, list):
        return list(map(_for_json, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _differences(values: Sequence[Any], key: str, beyond: Collection[str]) -> Iterator[str]:
    if key in beyond or len({json.dumps(_for_json(value), sort_keys=True) for value in values}) < 2:
        return
    parts = list(map(_parts, values))
    names = keys_of(parts)
    are_mappings = all(isinstance(value, dict | None) for value in values)
    are_like_lists = all(isinstance(value, list) and len(value) == len(names) for value in values)
    # No dotted key reaches a name that has a dot.
    if names and (are_mappings or are_like_lists) and not any("." in name for name in names):
        for name in names:
            yield from _differences([one.get(name) for one in parts], f"{key}.{name}", beyond)
    else:
        yield key


def _keys_without_a_record(run: Run) -> Sequence[str]:
    """The time of a folder tells when the list of members has to be read again."""
    base = Path(run.identity.base)
    named = _MEMBER.fullmatch(base.name)
    if named and base.name != run.experiment.name and base.parent == run.folder.parent:
        return _keys_beside(base.parent, named[1], disk.current_stat(base.parent).st_mtime_ns)
    if (entry := read_if_there(entry_file(run.folder))) and entry["sweep"]:
        return _keys_listed_by(entry["sweep"], disk.current_stat(entries_folder()).st_mtime_ns)
    return ()


@lru_cache(maxsize=64)
def _keys_beside(parent: Path, stem: str, _changed: int) -> Sequence[str]:
    named = (_MEMBER.fullmatch(entry.name) for entry in disk.entries(parent))
    return _keys_among(parent / one[0] for one in named if one and one[1] == stem)


@lru_cache(maxsize=64)
def _keys_listed_by(file: str, _changed: int) -> Sequence[str]:
    return _keys_among(folder for folder, sweep in entries() if sweep == file)


def _keys_among(folders: Iterable[Path]) -> list[str]:
    settings = []
    for folder in folders:
        with suppress(TrainflowError, OSError, KeyError, yaml.YAMLError):
            if record := read_if_there(folder / RECORD):
                # Stored settings mean the same to libyaml, which is many times faster than our own reader.
                settings.append(yaml.load(record["settings"], getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    # A later release spells out the defaults of its new keys, which is no difference.
    for section in "trainer", "data":
        found = [one[section] for one in settings if one.get(section)]
        for name in [name for name in keys_of(found) if not all(name in one for one in found)]:
            for one in found:
                one.pop(name, None)
    return differing_keys(settings)
