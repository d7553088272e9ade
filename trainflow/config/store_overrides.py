"""`--set store.KEY=VALUE`, for a command that has a store's URL and no experiment file."""

from collections.abc import Sequence

from trainflow.config.connection import Connection
from trainflow.config.document import Value, apply_override
from trainflow.config.fields import Section
from trainflow.config.validation import validate


class _OnlyTheStore(Section):
    store: Connection = Connection()


def is_of_connection(override: str) -> bool:
    """Whether it changes how the store is reached."""
    section, _, key = override.partition("=")[0].strip().partition(".")
    return section == "store" and key.partition(".")[0] in Connection.model_fields


def connection_from(overrides: Sequence[str], start: Connection | None = None) -> Connection:
    """An override of any other key is refused."""
    document = Value({}, "--set")
    for override in overrides:
        document = apply_override(document, override)
    given = validate(_OnlyTheStore, document, None).store
    changes = {key: getattr(given, key) for key in given.model_fields_set}
    return start.connection.model_copy(update=changes) if start else given
