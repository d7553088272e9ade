"""Keeping secrets out of Prefect's database: its parameters, log lines and state messages."""

import logging
import re
from functools import cache
from typing import Any

import prefect.states
from prefect.context import FlowRunContext
from prefect.logging.handlers import APILogHandler

from trainflow.config.markers import hidden_override
from trainflow.secret_values import hidden, masked_text


class MaskingHandler(APILogHandler):
    """Sends log lines to the UI. Other handlers get the record as it was."""

    def format(self, record: logging.LogRecord) -> str:
        return masked_text(super().format(record))


def hidden_parameters(parameters: dict[str, Any]) -> dict[str, Any]:
    """A flow of a user's own may take overrides under any name."""
    return dict(hidden({name: _with_hidden_overrides(value) for name, value in parameters.items()}))


def hide_stored_parameters() -> None:
    """A form or a deployment made this flow run, so the server has its parameters as they were typed."""
    context = FlowRunContext.get()
    if context and (run := context.flow_run) and (shown := hidden_parameters(run.parameters)) != run.parameters:
        context.client.update_flow_run(run.id, parameters=shown)


@cache
def mask_what_prefect_tells() -> None:
    """It logs each error of a flow or a task, with the traceback, and makes the error's text the state's message."""
    for name in "prefect.flow_runs", "prefect.task_runs":
        logging.getLogger(name).addFilter(_mask)
    # Prefect has no hook between an error and its state, and this is the one function that words the message.
    wording = prefect.states.format_exception
    prefect.states.format_exception = lambda *args, **kwargs: masked_text(wording(*args, **kwargs))


def _with_hidden_overrides(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_hidden_overrides(item) for item in value]
    return hidden_override(value) if isinstance(value, str) and re.match(r"\s*\w[\w.-]*\s*=", value) else value


def _mask(record: logging.LogRecord) -> bool:
    try:
        text = logging.Formatter().format(record)
    except (TypeError, ValueError):  # Its arguments do not fit, which a handler reports.
        return True
    if (shown := masked_text(text)) != text:
        record.msg, record.args = shown, ()
        record.exc_info = record.exc_text = record.stack_info = None
    return True
