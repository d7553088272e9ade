"""Those of Prefect's log lines that mislead in our flows, put right."""

import logging
from functools import cache

from prefect.context import FlowRunContext, TaskRunContext

from tasks.policy.retries import most_retries
from tasks.policy.stopping import Stopped
from trainflow.errors import TrainflowError

log = logging.getLogger("trainflow")

_RETRY = "Task run failed with %s: %r - Retry %s/%s will start %s"
_SAYS_NOTHING = (
    "Finished in state Completed()",  # Half of the log would be these.
    "Finished in state Failed('Task run encountered an exception Stopped:",
)
_BY_A_SIGNAL = "Crash detected! Execution was aborted by a"


@cache
def reword_what_prefect_tells() -> None:
    """Before the masking, which then has our words to look through."""
    logging.getLogger("prefect.task_runs").addFilter(_tell_of_retry)
    for name in "prefect.flow_runs", "prefect.task_runs":
        logging.getLogger(name).addFilter(_make_plain)


def _tell_of_retry(record: logging.LogRecord) -> bool:
    """Prefect's line gives the most retries that any config may have, and is not shown in a terminal."""
    context = TaskRunContext.get()
    if record.msg != _RETRY or not context or not isinstance(record.args, tuple):
        return True
    _, error, number, _, delay = record.args
    if not isinstance(error, TrainflowError | OSError):
        return True
    when = f"in {float(str(delay).split()[0]):.0f} s" if str(delay)[0].isdigit() else delay
    most, cause = most_retries(context.task, context.parameters), f" {error}" if number == 1 else ""
    log.info("%s failed. Retry %s of %s starts %s.%s", context.task_run.name, number, most, when, cause)
    return False


def _make_plain(record: logging.LogRecord) -> bool:
    """A Cancel, a Pause or Ctrl-C is no crash, and an error of ours is a message that needs no traceback."""
    error = record.exc_info[1] if record.exc_info else None
    if record.name == "prefect.task_runs" and str(record.msg).startswith(_SAYS_NOTHING) and _is_our_flow():
        return False
    if isinstance(error, Stopped) or str(record.msg).startswith(_BY_A_SIGNAL):
        record.msg, record.args, record.exc_info = "Interrupted.", (), None
        record.levelno, record.levelname = logging.INFO, "INFO"
    elif isinstance(error, TrainflowError):
        record.msg, record.args, record.exc_info = "%s", (str(error),), None
    return True


def _is_our_flow() -> bool:
    context = FlowRunContext.get()
    return bool(context and context.flow and context.flow.fn.__module__.startswith("flows."))
