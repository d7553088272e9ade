"""`--set store.KEY=VALUE`, for a command that has a store's URL and no experiment file."""

from collections.abc import Collection, Sequence

from trainflow.config.connection import Connection
from trainflow.config.document import apply_override, dump_document, parse_document
from trainflow.config.fields import Section
from trainflow.config.store import Store
from trainflow.config.validation import validate
from trainflow.errors import InputError

TO_REACH = tuple(Connection.model_fields)
TO_TRANSFER = (*TO_REACH, "resources")


class _OnlyTheStore(Section):
    store: Store


def changes(override: str, keys: Collection[str] = TO_REACH) -> bool:
    """Whether it is for one of these keys of `store`."""
    section, _, key = override.partition("=")[0].strip().partition(".")
    return section == "store" and key.partition(".")[0] in keys


def store_with(overrides: Sequence[str], start: Store | None = None, keys: Collection[str] = TO_REACH) -> Store:
    """An override of any other key is refused, since it would have no effect."""
    start = start or Store()
    if not overrides:
        return start
    given = start.model_dump(mode="json", include=set(keys), exclude_defaults=True)
    document = parse_document(dump_document({"store": given}), "--set")
    for override in overrides:
        if "=" in override and not changes(override, keys):
            raise InputError(
                f"--set {override.partition('=')[0]}: this takes only store.KEY, for one of {', '.join(keys)}."
            )
        document = apply_override(document, override)
    changed = validate(_OnlyTheStore, document, None).store
    return start.model_copy(update={key: getattr(changed, key) for key in keys})
