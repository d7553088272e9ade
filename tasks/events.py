"""The events that users' automations can wait for."""

from collections.abc import Mapping
from pathlib import Path

from prefect.events import emit_event

from trainflow.secret_values import hidden


def emit_run_event(event: str, run: str, folder: Path, payload: Mapping[str, object]) -> None:
    """Emit an event whose resource is `trainflow.run.NAME`."""
    resource = {"prefect.resource.id": f"trainflow.run.{run}", "prefect.resource.name": run}
    emit_event(event, resource=resource, payload={"run": run, "folder": str(folder), **hidden(dict(payload))})
