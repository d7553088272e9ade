"""`--set store.KEY=VALUE`, for a command that has a store's URL and no experiment file."""

from collections.abc import Sequence
from functools import reduce

from trainflow.config.connection import Connection
from trainflow.config.document import Value, apply_override
from trainflow.config.fields import Section
from trainflow.config.store import Store
from trainflow.config.validation import validate


class _OnlyTheStore(Section):
    store: Connection = Connection()


class _WithResources(Section):
    store: Store = Store()


def is_of_resources(override: str) -> bool:
    return override.partition("=")[0].strip().split(".")[:2] == ["store", "resources"]


def store_from(overrides: Sequence[str]) -> Store:
    """For those that are `is_of_resources`."""
    return validate(_WithResources, _document(overrides), None).store


def is_of_connection(override: str) -> bool:
    """Whether it changes how the store is reached."""
    section, _, key = override.partition("=")[0].strip().partition(".")
    return section == "store" and key.partition(".")[0] in Connection.model_fields


def connection_from(overrides: Sequence[str], start: Connection | None = None) -> Connection:
    """An override of any other key is refused."""
    given = validate(_OnlyTheStore, _document(overrides), None).store
    changes = {key: getattr(given, key) for key in given.model_fields_set}
    return start.connection.model_copy(update=changes) if start else given


def _document(overrides: Sequence[str]) -> Value:
    return reduce(apply_override, overrides, Value({}, "--set"))
