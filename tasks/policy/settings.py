"""Changing Prefect's settings for a block of code."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.context import SettingsContext, get_settings_context


def changed_settings(**changes: Any) -> SettingsContext:
    """As `temporary_settings`, less the 70 ms in which that validates all of them again.

    A section's changes are a mapping, as in `client={"max_retries": 2}`. Values must have their fields' types.
    """
    context = get_settings_context()
    for name, change in changes.items():
        if isinstance(change, Mapping):
            changes[name] = getattr(context.settings, name).model_copy(update=change)
    return SettingsContext(profile=context.profile, settings=context.settings.model_copy(update=changes))


@contextmanager
def impatient_client() -> Iterator[SyncPrefectClient]:
    """For requests that the work can do without, and so must not wait minutes for a server that is down."""
    with changed_settings(client={"max_retries": 2}), get_client(sync_client=True) as client:
        yield client
