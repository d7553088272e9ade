"""Keeping what the Prefect UI shows of a flow's runs true: its name and its artifacts, up to however it ends."""

import logging
import textwrap
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress

from prefect.exceptions import Pause
from prefect.runtime import deployment

from tasks.naming import show_name
from tasks.policy.stopping import at_most
from tasks.watch import Watch
from trainflow.advice import for_a_form
from trainflow.errors import TrainflowError
from trainflow.jobs.attempts import FAILURES
from trainflow.jobs.folder import Wish, tail
from trainflow.jobs.watch import Status, observe
from trainflow.lifecycle.concerns import Care, Urgency
from trainflow.lifecycle.failing import failed_work
from trainflow.lifecycle.overview import overview
from trainflow.lifecycle.tables import Overview
from trainflow.lifecycle.triage import Finding, findings
from trainflow.progress import waiting_for
from trainflow.runs.flow_records import flow_records
from trainflow.runs.goodput import measure
from trainflow.runs.run import Run
from trainflow.runs.sweeps import swept_by_name

log = logging.getLogger("trainflow")

_LAST_LOOK_SECONDS = 5
_CANCEL_SECONDS = 15
"""How long a cancelled job is waited for. A worker kills its flow 30 s after the Cancel."""
_PAUSED_SECONDS = 60
"""For the last artifacts of a flow that nobody is about to kill."""
_MOST_NOTES, _LONGEST_ERROR = 3, 100


def title_of(runs: Sequence[Run]) -> str:
    """A run's own name, or a sweep's with its size."""
    if len(runs) == 1:
        return runs[0].name
    first, *others = dict.fromkeys(run.experiment.name for run in runs)
    return f"{first}{' and others' if others else ''}, {len(runs)} runs"


def draw(watch: Watch, *, has_ended: bool = False) -> None:
    """Bring the name and the artifacts up to date."""
    with watch.drawing:
        has_ended = watch.has_ended = watch.has_ended or has_ended
        folders, artifacts = list(watch.folders.values()), watch.artifacts
        inventories = [folder.inventory for folder in folders]
        if watch.jobs:
            # The UI has Retry only for a deployment's flow runs.
            with for_a_form() if deployment.id else nullcontext():
                runs = _overviews(watch, has_ended)
            found, jobs = findings(runs), list(watch.jobs.of.values())
            notes = _notes(found, len(runs), has_ended)
            is_trouble = not has_ended and any(one.level is Urgency.TROUBLE for one in found)
            show_name(title_of([job.run for job in jobs]), notes, is_trouble)
            artifacts.attention(found, has_ended)
            artifacts.runs(runs, watch.fraction_done())
            if shown := next((job for job in jobs if _has_just_failed(job.status)), jobs[0] if not jobs[1:] else None):
                _show_output(watch, shown.run, shown.status)
        else:
            show_name(f"evaluate {title_of([one.folder.run for one in inventories if one.folder.run])}")
        swept = swept_by_name(one.folder.run for one in inventories if one.folder.run and one.scores)
        set_aside = {(one.folder.name, name) for one in inventories for name in one.scanner.set_aside}
        artifacts.scores([score for one in inventories for score in one.all_scores()], set_aside, swept)


@contextmanager
def shown_to_the_end(watch: Watch) -> Iterator[None]:
    """After a Cancel, a Pause, Ctrl-C or an error, look at the runs once more. Put it around `supervised`."""
    try:
        yield
    except BaseException as ending:
        is_second_ctrl_c = all(isinstance(one, KeyboardInterrupt) for one in (ending, ending.__context__))
        if not is_second_ctrl_c:
            with suppress(TrainflowError, OSError):
                watch.is_paused = isinstance(ending, Pause)
                _see_it_end(watch)
        raise


def _see_it_end(watch: Watch) -> None:
    def look_and_draw() -> None:
        _look(watch)
        draw(watch, has_ended=True)

    at_most(_LAST_LOOK_SECONDS, look_and_draw)
    jobs = list(watch.jobs.of.values()) if watch.jobs else []
    if not (ending := [job for job in jobs if job.status.wish in {Wish.STOP, Wish.CANCEL}]):
        return
    grace = max(job.run.experiment.recovery.grace for job in ending)
    deadline = time.monotonic() + _CANCEL_SECONDS + (grace if watch.is_paused else 0)
    with waiting_for("the trainer to save and exit" if watch.is_paused else "the job to end"):
        while any(job.status.phase.is_live for job in ending) and time.monotonic() < deadline:
            time.sleep(1)
            _look(watch)
    for one in findings(_overviews(watch, has_ended=True)):
        log.warning("%s", "\n".join([one.title, *one.lines]))

    def draw_all() -> None:
        draw(watch, has_ended=True)
        if watch.goal.draws_timeline and ending[0].status.attempts:
            _draw_timeline(watch, ending[0].run, ending[0].status)

    at_most(_PAUSED_SECONDS if watch.is_paused else 2 * _LAST_LOOK_SECONDS, draw_all)


def _look(watch: Watch) -> None:
    folders = [(folder, folder.job) for folder in watch.folders.values() if folder.job]
    for (folder, job), status in zip(folders, observe([job.run.jobs for _, job in folders]), strict=True):
        job.update(status)
        with suppress(TrainflowError, OSError):
            folder.inventory.scan(ended=status.phase.is_over)


def _overviews(watch: Watch, has_ended: bool) -> list[Overview]:
    activity = {need: "failed" for need, failure in watch.failures.items() if failure.problem}
    activity |= dict.fromkeys([] if has_ended else watch.running.copy(), "running")
    others = [one for one in flow_records() if one.flow_run != watch.artifacts.flow_run] if has_ended else []
    elsewhere = {run for record in others if record.shows_life() for run in record.runs}
    runs: list[Overview] = []
    for folder in watch.folders.values():
        if job := folder.job:
            is_watched = not has_ended or str(folder.path) in elsewhere
            care = Care(is_watched, failed_work(folder.failures.copy()), problem=job.problem, is_paused=watch.is_paused)
            runs.append(overview(job.run, job.status, folder.inventory, activity, care))
    return runs


def _notes(found: Sequence[Finding], size: int, has_ended: bool) -> list[str]:
    """For the flow run's name, which is all that its first page has room for. An ended one keeps only its failure."""
    counts = Counter[str]()
    for one in found:
        if one.error or (one.level is not Urgency.NOTE and not has_ended):
            error = one.error and size == 1 and textwrap.shorten(one.error, _LONGEST_ERROR, placeholder="...")
            counts[f"{one.label}, {error}" if error else one.label] += len(one.runs)
    return [note if size == 1 else f"{note}: {count}" for note, count in counts.items()][:_MOST_NOTES]


def _has_just_failed(status: Status) -> bool:
    return bool(status.attempts) and status.attempts[-1].outcome in FAILURES


def _show_output(watch: Watch, run: Run, status: Status) -> None:
    rank = (status.attempts[-1].failed_rank or 0) if _has_just_failed(status) else 0
    text = tail(run.jobs.rank_log(len(status.attempts), rank), lines=50)
    watch.artifacts.output(text, f"The end of the log of {run.name}, rank {rank}.")


def _draw_timeline(watch: Watch, run: Run, status: Status) -> None:
    from trainflow.lifecycle.report import write_timeline  # matplotlib takes a second to import.

    goodput, scores = measure(run, status), watch.folders[run.folder].inventory.all_scores()
    watch.artifacts.timeline(goodput, write_timeline(run, goodput, scores))
