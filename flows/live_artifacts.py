"""The artifacts of `publish` and `test-parallel`. While a flow runs they bear the time, so a kill leaves them true."""

import textwrap
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tasks.artifacts import Artifacts, fenced
from tasks.policy.stopping import last_rounds_awaited, repeating
from tasks.watch import Watch
from trainflow.advice import is_for_a_form
from trainflow.lifecycle.publish_summary import PublishSummary
from trainflow.secret_values import masked_text
from trainflow.testrun.news import SuiteNews
from trainflow.testrun.session import Session

_SHORTEST_PAUSE, _LONGEST_PAUSE = 2, 30
_MOST_ROWS, _MOST_FAILURES, _MOST_IN_BRIEF = 1000, 20, 3
_LONGEST_DETAIL, _COLUMNS = 6000, 72


@contextmanager
def kept_fresh(draw: Callable[[bool], None]) -> Iterator[None]:
    """Call `draw(False)` now and then while the block runs, and `draw(True)` once it has ended, in whatever way."""
    began, drawing, ended = time.monotonic(), threading.Lock(), threading.Event()

    def once() -> float:
        started = time.monotonic()
        with drawing:
            if not ended.is_set():
                draw(False)
        paced = min(max(_SHORTEST_PAUSE, (started - began) / 20), _LONGEST_PAUSE)
        return max(paced, 10 * (time.monotonic() - started))

    with last_rounds_awaited():
        try:
            with repeating(once, first_delay=_SHORTEST_PAUSE):
                yield
        finally:
            ended.set()
            with drawing, suppress(Exception):  # A server that is down changes nothing of how the work went.
                draw(True)


class PublishArtifacts(Artifacts):
    """What has become of each checkpoint."""

    def __init__(self, summary: PublishSummary, watch: Watch) -> None:
        super().__init__(watch.name)
        self._summary, self._watch = summary, watch
        [self._watched] = watch.folders.values()

    def draw(self, has_ended: bool) -> None:
        watch, watched, summary = self._watch, self._watched, self._summary
        if has_ended and watch.is_over:
            rows, state = summary.rows(watch.failures, watched.sent), "Ended"
        else:
            running = None if has_ended else {need.checkpoint for need in watch.running.copy()}
            rows = summary.rows_so_far(watch.failures, watched.sent, running)
            state = "Ended early" if has_ended else _as_of_now()
        counts = Counter(row["status"] for row in rows)
        headline = f"{state}: {', '.join(f'{n} {status}' for status, n in counts.items()) or 'no checkpoints'}."
        failed = [f"{row['name']}: {row['reason']}" for row in rows if row["status"] == "failed"]
        notes = list(map(_wrapped, [*summary.notes(watch.failures), *failed[:_MOST_FAILURES]]))
        brief = "\n\n".join([headline, *map(_as_text, notes[:_MOST_IN_BRIEF])])
        text = "\n\n".join([f"**{headline}**", "To:", _as_text(watched.inventory.folder.url), *map(_as_text, notes)])
        self._show("publish", "markdown", text, brief)
        table = [{"checkpoint": row["name"], "status": row["status"], "why": row["reason"]} for row in rows]
        self._table("publish-checkpoints", table[:_MOST_ROWS], "Each checkpoint, newest first.")
        if planned := summary.to_publish:
            done = sum(row["name"] in planned and row["status"] in {"published", "skipped"} for row in rows)
            self.progress("publish-progress", done / len(planned), "Missing checkpoints that are done.")


class SuiteArtifacts:
    """How far a test suite has come, and why each test failed."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._news = SuiteNews() if is_for_a_form() else None  # A terminal has the tests' own output.
        self._artifacts = Artifacts("")

    def draw(self, has_ended: bool) -> None:
        summary = self._session.so_far()
        if self._news:
            self._news.tell(summary)
        if not has_ended:
            headline = f"{_as_of_now()}: {summary.progress}"
        else:
            headline = summary.headline if self._session.is_over else f"Ended early. {summary.headline}"
        failures = summary.failures(_MOST_FAILURES)
        details = [_as_text(f"{one}\n\n{masked_text(one.detail)[-_LONGEST_DETAIL:]}") for one in failures]
        brief = "\n\n".join([headline, *(_as_text(str(one)) for one in failures[:_MOST_IN_BRIEF])])
        self._artifacts.markdown("test-summary", masked_text(summary.markdown(headline, details)), brief)
        share = summary.done / len(summary.results)
        self._artifacts.progress("test-progress", share, "Test files with a result.")


def _as_of_now() -> str:
    return time.strftime("As of %Y-%m-%d %H:%M %Z")


def _wrapped(text: str) -> str:
    """The UI breaks no line of a fenced block."""
    lines = masked_text(text).splitlines()
    return "\n".join(textwrap.fill(line, _COLUMNS, break_long_words=False, break_on_hyphens=False) for line in lines)


def _as_text(text: str) -> str:
    return fenced(masked_text(text).encode(errors="backslashreplace").decode())
