"""From a document to a model, with errors that give the place, the key and the way out."""

import re
from collections.abc import Callable, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from trainflow.advice import option
from trainflow.config.document import Value
from trainflow.config.document import texts_in as texts_in
from trainflow.config.experiment import Experiment
from trainflow.config.fields import PathContext
from trainflow.config.params import with_params_as_typed
from trainflow.errors import InputError

Model = TypeVar("Model", bound=BaseModel)
Keys = tuple[str | int, ...]

_WRONG_SHAPE = {
    "model_type": "expected keys with values",
    "dict_type": "expected keys with values",
    "tuple_type": "expected a list",
}
_READ_FIRST = ["extends", "sweep"]
"""Keys of an experiment file that are taken off before the rest is validated."""


def validate(
    model: type[Model], document: Value, base: Path | None, is_resolved: Callable[[str], bool] = lambda path: False
) -> Model:
    """`base` and `is_resolved` are those of a `PathContext`."""
    if model is Experiment:
        document = with_params_as_typed(document)
    while True:
        try:
            return model.model_validate(document.plain(), context=PathContext(base, is_resolved))
        except ValidationError as invalid:
            errors = invalid.errors()
        before = document
        for error in errors:
            document = _reread(document, error)
        if document is before:
            raise InputError("\n".join(_explain(model, document, errors)))


def _find(document: Value, location: Keys) -> tuple[Keys, Value]:
    """Follow pydantic's location as far as the document has it, past the labels that it gives a union's members."""
    keys: Keys = ()
    for key in location:
        if found := document.get(key):
            keys, document = (*keys, key), found
    return keys, document


def _reread(document: Value, error: ErrorDetails) -> Value:
    """Only the key can tell that `2024` is a name, or that nothing after a colon leaves the key out."""
    keys, value = _find(document, error["loc"])
    if not keys or error["type"] in {"missing", "extra_forbidden"}:
        return document
    if value.content is None and isinstance(keys[-1], str):
        return document.set(keys, None)
    if error["type"] in {"string_type", "path_type"} and value.text is not None and value.content != value.text:
        return document.set(keys, Value(value.text, value.place, value.text))
    return document


def _explain(model: type[BaseModel], document: Value, errors: list[ErrorDetails]) -> Iterator[str]:
    lines: dict[Keys, str] = {}
    for error in errors:
        keys, value = _find(document, error["loc"])
        if error["type"] == "missing":
            keys, problem = (*keys, error["loc"][-1]), "is required. Add it."
        elif error["type"] in {"extra_forbidden", "invalid_key"}:
            problem = _unknown_key(model, keys, document)
        elif error["type"] == "value_error":
            problem = str(error["ctx"]["error"])
            problem += _other_files(value, problem)
        elif error["type"] == "string_type" and isinstance(value.content, dict):
            problem = 'expected text. Quote a placeholder, as in "{python}".'
        else:
            problem = _WRONG_SHAPE.get(error["type"], error["msg"].replace("Input should", "should"))
            problem += "." if value.text is None else f", not {value.text!r}."
        name = ".".join(map(str, keys))
        place = option("--set") if value.is_override else value.place
        lines.setdefault(keys, f"{place}: {name}: {problem}" if name else f"{place}: {problem}")
    # A wrong member of a list or a union is also reported as a fault of the whole.
    yield from (line for keys, line in lines.items() if not any(keys == other[: len(keys)] != other for other in lines))


def _unknown_key(model: type[BaseModel], keys: Keys, document: Value) -> str:
    kinds = _models_at(model, keys[:-1])
    known = [name for kind in kinds for name in kind.model_fields if name != keys[-1]]
    if alike := [name for kind in kinds if keys[-1] in kind.model_fields for name in kind.model_fields]:
        others = [name for name in known if name not in alike and document.at((*keys[:-1], name))]
        return f"unknown key beside {' and '.join(others) or 'the other keys'}. Remove one of them."
    if model is Experiment and keys[-1] in _READ_FIRST:
        return "this is read only at the top level of a file, before any override or sweep. Write it there."
    if model is Experiment and len(keys) == 1:
        known += _READ_FIRST
    close = get_close_matches(str(keys[-1]), known, n=1)
    return f"unknown key. Did you mean {close[0]}?" if close else f"unknown key. Use {', '.join(known)}."


def _other_files(section: Value, problem: str) -> str:
    """Where the keys that a section's problem names are set, if one of them comes from a shared file."""
    if not isinstance(section.content, dict) or section.is_override:
        return ""

    def is_shared(value: Value) -> bool:
        return not value.is_override and _file_of(value) != _file_of(section)

    found = {word: section.at(word.split(".")) for word in re.findall(r"\w+(?:[.-]\w+)*", problem)}
    named = {word: value for word, value in found.items() if value and value.content is not None}
    if any(map(is_shared, named.values())):
        places = ", and ".join(f"{word} is set at {value.place}" for word, value in named.items())
        return f" {places}. In a later file, null takes a key back."
    files = sorted({_file_of(value) for value in section.content.values() if is_shared(value)})
    return f" Some of these keys are set in {', '.join(files)}." if files and not named else ""


def _file_of(value: Value) -> str:
    return re.sub(r":\d+$", "", value.place)


def _models_at(model: type[BaseModel], keys: Keys) -> list[type[BaseModel]]:
    models = [model]
    for key in keys:
        if isinstance(key, str):
            fields = (model.model_fields[key] for model in models if key in model.model_fields)
            models = [inner for field in fields for inner in _models_in(field.annotation)]
    return models


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
