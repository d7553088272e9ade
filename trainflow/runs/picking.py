"""Naming a sweep's members by their values, as `SWEEP:lr=1e-3,width=512`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from trainflow.config.document import parse_document
from trainflow.errors import InputError
from trainflow.runs.run import Run
from trainflow.runs.sweeps import Swept, column_names, keys_of, swept_values, value_text

BY_VALUES = re.compile(r"(?P<sweep>.+?):(?P<values>[\w.-]+=.*)", re.DOTALL)
_MOST_NAMED = 20


def pick(runs: Sequence[Run], wanted: str, place: str) -> list[Run]:
    """Those that have every one of these values. `place` is the argument that asks."""
    members = [(run, swept_values(run)) for run in runs]
    keys = keys_of(values for _, values in members)
    for condition in re.split(r",\s*(?=[\w.-]+=)", wanted):
        name, _, text = condition.partition("=")
        key = _key(name, keys, place)
        if not (matching := [member for member in members if _has(member[1], key, text)]):
            known = list(dict.fromkeys(value_text(values[key]) for _, values in members if key in values))
            shown = ", ".join(known[:_MOST_NAMED]) + ", ..." * (len(known) > _MOST_NAMED)
            raise InputError(f"{place}: no member has {name}={text}. They have {shown or 'no such key'}.")
        members = matching
    return [run for run, _ in members]


def _key(name: str, keys: Sequence[str], place: str) -> str:
    found = [name] if name in keys else [key for key in keys if key.endswith(f".{name}")]
    if len(found) == 1:
        return found[0]
    if not keys:
        raise InputError(f"{place}: that is no sweep, so it has no swept values. Leave out the colon and what follows.")
    raise InputError(f"{place}: {name} is not one swept key. Write one of {', '.join(column_names(keys).values())}.")


def _has(values: Swept, key: str, text: str) -> bool:
    """`1e-3` finds 0.001, also where that is a word of a command."""
    if key not in values:
        return False
    own, wanted = _meaning(value_text(values[key])), _meaning(text)
    return text == value_text(values[key]) or (own == wanted and isinstance(own, bool) == isinstance(wanted, bool))


def _meaning(text: str) -> Any:
    with suppress(InputError):
        return parse_document(text, "").plain()
    return text
