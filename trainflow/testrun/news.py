"""A test suite's progress as log lines, for a reader who does not see the tests' own output."""

import logging
import time

from trainflow.testrun.summary import Summary

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 30
_MOST_FAILURES = 50


class SuiteNews:
    """Tells of each failure once, and of the count now and then."""

    def __init__(self) -> None:
        self._told: set[str] = set()
        self._done, self._next_count = 0, 0.0

    def tell(self, summary: Summary) -> None:
        for failure in summary.failures(_MOST_FAILURES):
            if failure.name not in self._told:
                self._told.add(failure.name)
                log.error("%s", failure)
        if summary.done != self._done and (
            time.monotonic() >= self._next_count or summary.done == len(summary.results)
        ):
            self._done, self._next_count = summary.done, time.monotonic() + _PROGRESS_SECONDS
            log.info("%s", summary.progress)
