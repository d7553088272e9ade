"""Tell people and automations what needs attention, once each."""

from dataclasses import dataclass
from typing import Any

import httpx
from prefect import task
from prefect.blocks.abstract import NotificationBlock
from prefect.blocks.core import Block
from prefect.events import emit_event
from prefect.futures import PrefectFuture

from tasks.background import log, turn
from tasks.policy import recall, remembered, retrying, slug
from trainflow.errors import InputError, TransientError
from trainflow.runs.run import Run


@dataclass(frozen=True)
class Notice:
    kind: str
    """Ends the name of its event, `trainflow.run.KIND`."""
    occasion: str
    """Tells it from other notices of its kind."""
    text: str


@task(name="notify", task_run_name="notify {run.name}: {notice.kind}")
def _notify(run: Run, notice: Notice, block: str | None, key: str) -> bool:
    with turn("notify", f"{run.folder}/{key}", None, wait=True):
        if recall(run.folder / "results", key):
            return True
        if block is None:
            resource = {"prefect.resource.id": f"trainflow.run.{run.name}", "prefect.resource.name": run.name}
            payload = {"run": run.name, "folder": str(run.folder), "text": notice.text}
            emit_event(f"trainflow.run.{notice.kind}", resource=resource, payload=payload)
            return True
        notifier: Any = load_block(block)
        try:
            with notifier.raise_on_failure():
                notifier.notify(notice.text, subject=f"trainflow: {run.name}: {notice.kind}")
        except Exception as error:
            # The message would hold the webhook's URL, which is a secret.
            log.warning("%s did not take a notification (%s)", block, type(error).__name__)
            raise TransientError(f"{block} did not take the notification.") from None
    return True


def notify(run: Run, notice: Notice) -> list[PrefectFuture[bool]]:
    """Emit the notice's event and tell each of the run's blocks, unless some flow already has."""
    futures: list[PrefectFuture[bool]] = []
    for block in None, *run.experiment.notify:
        key = f"notify/v1/{notice.kind}/{slug(notice.occasion)}/{slug(block or 'event')}"
        if not recall(run.folder / "results", key):
            futures.append(
                retrying(remembered(_notify, run.folder / "results", key), 3).submit(run, notice, block, key)
            )
    return futures


def load_block(name: str) -> NotificationBlock:
    try:
        block = Block.load(name)
    except ValueError:
        raise InputError(
            f"notify: this Prefect server has no block {name}. Create it under Blocks in the UI, "
            "and name it with its type, as in slack-webhook/NAME."
        ) from None
    except httpx.HTTPError as error:
        raise TransientError(f"The Prefect server did not give the block {name}: {error}") from error
    if not isinstance(block, NotificationBlock):
        raise InputError(f"notify: {name} is not a notification block. Name one such as slack-webhook/NAME.")
    return block
