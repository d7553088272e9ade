"""`--set store.KEY=VALUE`, for a command that has a store's URL and no experiment file."""

from collections.abc import Sequence
from functools import reduce

from trainflow.config.connection import Connection
from trainflow.config.document import Value, apply_override, dump_document, parse_document
from trainflow.config.fields import Section
from trainflow.config.store import Store
from trainflow.config.validation import validate
from trainflow.errors import InputError


class _OnlyTheStore(Section):
    store: Connection = Connection()


class _WithResources(Section):
    store: Store = Store()


def is_of_resources(override: str) -> bool:
    return override.partition("=")[0].strip().split(".")[:2] == ["store", "resources"]


def store_from(overrides: Sequence[str]) -> Store:
    """For those that are `is_of_resources`."""
    return validate(_WithResources, reduce(apply_override, overrides, Value({}, "--set")), None).store


def is_of_connection(override: str) -> bool:
    """Whether it changes how the store is reached."""
    section, _, key = override.partition("=")[0].strip().partition(".")
    return section == "store" and key.partition(".")[0] in Connection.model_fields


def connection_from(overrides: Sequence[str], start: Connection | None = None) -> Connection:
    """An override of any other key is refused."""
    document = parse_document(
        dump_document({"store": (start or Connection()).connection.model_dump(mode="json")}), "--set"
    )
    for override in overrides:
        if "=" in override and not is_of_connection(override):
            keys = ", ".join(Connection.model_fields)
            raise InputError(f"--set {override.partition('=')[0]}: this takes only store.KEY, for one of {keys}.")
        document = apply_override(document, override)
    return validate(_OnlyTheStore, document, None).store
