"""`{params.NAME}`: one of a program's params, as text in its command or its environment."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from trainflow.config.document import Value, dump_document, read_scalar, texts_in
from trainflow.config.program import Program
from trainflow.placeholders import PARAM, fill

_AS_TYPED = "params_as_typed"
_FILLED_KEYS = "command", "start_args", "resume_args", "env"
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")


def words_of(program: Program) -> dict[str, str]:
    """The texts that placeholders are filled into, by their dotted keys."""
    return {f"{key}.{part}": word for key in _FILLED_KEYS for part, word in _parts(getattr(program, key, None))}


def filled_params(params: Any, values: Mapping[str, str]) -> Any:
    """With `values` filled into the texts among them."""
    if isinstance(params, dict):
        return {key: filled_params(item, values) for key, item in params.items()}
    if isinstance(params, list | tuple):
        return [filled_params(item, values) for item in params]
    return fill(params, values) if isinstance(params, str) else params


def param_values(program: Program, values: Mapping[str, str]) -> dict[str, str]:
    """The text of each `{params.NAME}` that it uses and has. `values` are filled in as in its file `{params}`."""
    names = {name for word in words_of(program).values() for name in PARAM.findall(word)}
    if not names:
        return {}
    params = dict(by_name(filled_params(program.params, values)))
    return {name: _text(params[name], name, program.params_as_typed) for name in sorted(names & params.keys())}


def by_name(params: Any, name: str = "params") -> Iterator[tuple[str, Any]]:
    """Each param however deep, as `params.optim.betas.0`."""
    for key, item in _parts(params):
        yield f"{name}.{key}", item
        yield from by_name(item, f"{name}.{key}")


def with_params_as_typed(experiment: Value) -> Value:
    """Note how each param that a placeholder names was typed. A run's stored settings have 0.001 for 1e-3."""
    evaluations = experiment.get("evaluations")
    places = [("trainer",), *(("evaluations", place) for place, _ in _parts(evaluations and evaluations.content))]
    for keys in places:
        if (program := experiment.at(keys)) and isinstance(program.content, dict):
            typed = {name: Value(text, program.place, text) for name, text in _as_typed(program)}
            experiment = experiment.set([*keys, _AS_TYPED], Value(typed, program.place) if typed else None)
    return experiment


def _as_typed(program: Value) -> Iterator[tuple[str, str]]:
    words = texts_in([value.plain() for key in _FILLED_KEYS if (value := program.get(key))])
    used = tuple(f"{name}." for word in words for name in PARAM.findall(word))
    if not used or not (params := program.get("params")):
        return
    for name, value in _scalars(params, "params"):
        if not f"{name}.".startswith(used) or isinstance(value.content, str):
            continue
        usual, noted = _usual(value.content), program.at([_AS_TYPED, name])
        if value.text and value.text != usual:
            yield name, value.text
        elif noted and noted.text and not value.is_override and _usual(read_scalar(noted.text)) == usual:
            yield name, noted.text


def _scalars(value: Value, name: str) -> Iterator[tuple[str, Value]]:
    if not isinstance(value.content, dict | list):
        yield name, value
    for key, item in _parts(value.content):
        yield from _scalars(item, f"{name}.{key}")


def _parts(content: Any) -> Iterator[tuple[str | int, Any]]:
    if isinstance(content, dict):
        yield from content.items()
    elif isinstance(content, list | tuple):
        yield from enumerate(content)


def _usual(scalar: Any) -> str:
    """As stored settings spell it."""
    return dump_document(scalar).partition("\n")[0]


def _text(value: Any, name: str, as_typed: Mapping[str, str]) -> str:
    if isinstance(value, dict | list):
        return _json(value, name, as_typed)
    return value if isinstance(value, str) else as_typed.get(name) or _usual(value)


def _json(value: Any, name: str, as_typed: Mapping[str, str]) -> str:
    items = {key: _json(item, f"{name}.{key}", as_typed) for key, item in _parts(value)}
    if isinstance(value, dict):
        return "{" + ",".join(f"{json.dumps(str(key), ensure_ascii=False)}:{item}" for key, item in items.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(items.values())}]"
    typed = as_typed.get(name, "")
    return typed if _JSON_NUMBER.fullmatch(typed) else json.dumps(value, ensure_ascii=False)
