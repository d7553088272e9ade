"""How a command's process ends after Ctrl-C."""

import os
import sys
import threading

from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker

from tasks.policy.slots import release_idle_slots

_SENDING_SECONDS = 10


def abandon_tasks(status: int) -> None:
    """End the process now, if a task's thread has outlived its flow. The next flow takes its work up.

    That happens when Ctrl-C comes while Prefect starts the thread, or waits for it. Python would wait out the task's
    retry delay, and the task would then restart Prefect's senders as OpenSSL is torn down, which can segfault.
    """
    release_idle_slots()
    if all(thread.daemon or thread is threading.main_thread() for thread in threading.enumerate()):
        return
    try:
        for sender in EventsWorker, APILogWorker:
            sender.drain_all(timeout=_SENDING_SECONDS)
        sys.stdout.flush()
    finally:
        os._exit(status)
