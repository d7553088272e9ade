"""Tell people and automations what needs attention, once each."""

import logging
from typing import Any

import httpx
from prefect import task
from prefect.blocks.abstract import NotificationBlock
from prefect.blocks.core import Block
from prefect.context import TaskRunContext

from tasks.events import emit_run_event
from tasks.policy.results import Results, remembered
from tasks.policy.retries import with_backoff
from tasks.policy.slots import slot
from trainflow.errors import InputError, TransientError
from trainflow.lifecycle.keys import notify_key
from trainflow.lifecycle.notices import Notice
from trainflow.runs.run import Run
from trainflow.secret_values import masked_text

log = logging.getLogger("trainflow")


def _key(context: TaskRunContext, arguments: dict[str, Any]) -> str:
    notice = arguments["notice"]
    key = notify_key(notice.kind, notice.occasion, arguments["block"])
    return Results(arguments["run"].folder).cache_key(context, key)


@task(name="notify", task_run_name="notify {run.name}: {notice.kind}", **remembered(_key), **with_backoff(3))
def notify(run: Run, notice: Notice, block: str | None) -> bool:
    """Tell a notification block, or with None emit the notice's event, unless some flow already has."""
    results, key = Results(run.folder), notify_key(notice.kind, notice.occasion, block)
    with slot("notify", str(run.folder)):
        if results.recall(key):
            return True
        text = masked_text(notice.text)
        if block:
            _send(block, f"trainflow: {run.name}: {notice.kind}", text)
        else:
            emit_run_event(f"trainflow.run.{notice.kind}", run.name, run.folder, {"text": text})
        results.write(key, True)
    return True


def _send(block: str, subject: str, text: str) -> None:
    notifier: Any = load_block(block)
    try:
        with notifier.raise_on_failure():
            notifier.notify(text, subject=subject)
    except Exception as error:
        # The message would hold the webhook's URL, which is a secret.
        log.warning("%s did not take a notification (%s)", block, type(error).__name__)
        raise TransientError(f"{block} did not take the notification.") from None


def load_block(name: str) -> NotificationBlock:
    """The notification block of this name, or an error that says how to make it."""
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
