"""What about a run needs its user, why, and what to do: for `status` and for the Prefect UI alike.

A notice tells once of something that has happened. A concern holds for as long as it is true.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from enum import StrEnum

from trainflow.advice import command, evaluation_of, is_for_a_form, launch_of, option, publish_of, retry_of
from trainflow.curves.standing import Standing
from trainflow.jobs.attempts import FAILURES, Attempt, fruitless_failures
from trainflow.jobs.folder import Wish
from trainflow.jobs.watch import JUST_SUBMITTED, Phase, Status
from trainflow.lifecycle.due import TaskName
from trainflow.lifecycle.failing import FailedWork
from trainflow.lifecycle.inventory import InStore, Inventory
from trainflow.lifecycle.queueing import explain_wait
from trainflow.lifecycle.tables import some_of
from trainflow.lifecycle.training_view import tell_divergence
from trainflow.runs.run import Run
from trainflow.runs.training import remedy
from trainflow.secret_values import masked_text

_FAILING = {
    TaskName.UPLOAD: "uploads fail",
    TaskName.CONVERT: "conversions fail",
    TaskName.UPLOAD_EXPORT: "uploads of exports fail",
}


class Urgency(StrEnum):
    TROUBLE = "trouble"
    """It needs its user."""
    WAIT = "wait"
    """It ends by itself."""
    NOTE = "note"
    """Its user has asked for it."""


@dataclass(frozen=True)
class Concern:
    """One thing about one run."""

    label: str
    """A few words, such as `uploads fail`."""
    cause: str
    remedy: str
    level: Urgency = Urgency.TROUBLE
    gist: str = ""
    """Its cause without what differs from run to run. Concerns with one label and gist are told together."""
    error: str = ""
    """Where a rank has failed, that rank and its error in one line."""

    def to_json(self) -> dict[str, str]:
        return {name: masked_text(str(text)) for name, text in asdict(self).items()}


@dataclass(frozen=True)
class Care:
    """How a run is being looked after, which its own records do not say."""

    is_watched: bool | None = True
    """Whether a flow is at work on it. None where that cannot be told, as of another user's run."""
    failed: Sequence[FailedWork] = field(default_factory=list)
    store_error: str = ""
    is_superseded: bool = False
    """Another run has been made in its place."""
    problem: str = ""
    """Why its flow gives it no other job, although its records would allow one."""
    is_paused: bool = False
    """Its flow run is, in Prefect."""
    unseen: str = ""
    """What its trainer saves that is taken for no checkpoint, with the way out."""


def concerns(run: Run, status: Status, inventory: Inventory, standing: Standing, care: Care) -> list[Concern]:
    """The gravest first."""
    of_publishing = list(_of_publishing(run, status, inventory, care))
    if status.phase is Phase.DROPPED or (care.is_superseded and status.phase.is_over):
        return of_publishing
    if care.problem:
        return [
            Concern("cannot go on", care.problem, f"Once that is put right: {retry_of(run.folder)}"),
            *of_publishing,
        ]
    return [
        *_of_training(run, status, inventory),
        *([Concern("its saves are not recognised", care.unseen, "")] if care.unseen else []),
        *of_publishing,
        *_of_its_flow(run, status, care),
        *_of_results(run, status, inventory, standing),
        *_of_waiting(run, status),
        *_of_its_end(run, status, inventory, care),
    ]


def _of_training(run: Run, status: Status, inventory: Inventory) -> Iterator[Concern]:
    last = status.attempts[-1] if status.attempts else None
    if status.phase in {Phase.FAILED, Phase.STOPPED_EARLY}:
        advice = remedy(run, status, [state.id.step for state in inventory.resumable()])
        if last and last.outcome in FAILURES:
            yield Concern(
                str(last.outcome), _why(last), f"{_to_its_log(run)}{advice}", gist=_gist(last), error=_error(last)
            )
        else:
            yield Concern(str(status.phase), status.detail, advice, gist=status.detail)
    elif status.error or (status.phase is Phase.UNKNOWN and status.detail != JUST_SUBMITTED):
        advice = "It gets no other job until that is known. Look again once this has been put right, or has passed."
        yield Concern("state unknown", status.detail, advice, gist=status.detail)
    elif not status.phase.is_over and len(failures := _failures_in_a_row(status, inventory)) > 1:
        cause = f"{len(failures)} attempts in a row have failed with no new checkpoint. {_why(failures[-1])}"
        advice = f"{_to_its_log(run)}Once its code is put right: {launch_of(run.folder, option('--replace'))}"
        yield Concern("keeps failing", cause, advice, gist=_gist(failures[-1]), error=_error(failures[-1]))


def _failures_in_a_row(status: Status, inventory: Inventory) -> list[Attempt]:
    """The live attempt's record does not say what it has saved."""
    last = status.attempts[-1] if status.attempts else None
    if last and last.ended is None and inventory.newest_step > (last.resume_step or 0):
        return []
    return fruitless_failures(status.series)


def _why(attempt: Attempt) -> str:
    if not (culprit := attempt.culprit):
        return f"Attempt {attempt.number}: {attempt.detail or attempt.outcome}"
    evidence = culprit.headline or culprit.error.strip().rpartition("\n")[2] or attempt.detail
    return f"Attempt {attempt.number}, {culprit.label}: {evidence}"


def _gist(attempt: Attempt) -> str:
    return (attempt.culprit and attempt.culprit.headline) or attempt.detail


def _error(attempt: Attempt) -> str:
    rank = attempt.culprit.rank if attempt.culprit else None
    return _gist(attempt) if rank is None else f"rank {rank}: {_gist(attempt)}"


def _to_its_log(run: Run) -> str:
    return "" if is_for_a_form() else f"To read its output: {command('logs', run.folder, '--tail 50')}\n"


def _of_publishing(run: Run, status: Status, inventory: Inventory, care: Care) -> Iterator[Concern]:
    def gist(problem: str, checkpoint: str = "") -> str:
        return problem.replace(inventory.url_of(checkpoint), "").replace(run.store_url, "")

    has_flow = care.is_watched is not False and not status.phase.is_over
    by_hand = f"Once that is put right: {publish_of(run.folder)}"
    for task, label in _FAILING.items():
        if not (failed := [one for one in care.failed if one.task is task]):
            continue
        last, names = failed[-1], some_of([one.checkpoint for one in reversed(failed)])
        is_retried = has_flow and not last.needs_a_person
        advice = "Once that is put right, its flow tries again by itself." if is_retried else by_hand
        if task is not TaskName.CONVERT and not is_for_a_form():
            advice = f"To test the store: {command('doctor', run.folder)}\n{advice}"
        yield Concern(label, f"{names}: {last.problem}", advice, gist=gist(last.problem, last.checkpoint))
        if task is TaskName.UPLOAD:
            return  # The rest follows from it.
    if care.store_error:
        advice = f"Whether its checkpoints are uploaded is not known. To test it: {command('doctor', run.folder)}"
        yield Concern("store not read", care.store_error, advice, gist=gist(care.store_error))
    elif damaged := sorted(inventory.damaged):
        advice = f"To see what is wrong: {command('verify', run.store_url)}\n"
        advice += f"To mend what is still on the disk: {publish_of(run.folder)}"
        yield Concern("damaged in the store", f"Not whole in {run.store_url}: {some_of(damaged)}", advice)
    elif status.phase.is_over and care.is_watched is False and (newest := not_uploaded(inventory)):
        cause = f"It is {status.phase}, and its newest checkpoint, {newest}, is only on the disk."
        if care.is_paused:
            yield Concern("not uploaded", cause, "A worker starts a flow for that within minutes.", Urgency.WAIT)
        else:
            yield Concern("not uploaded", cause, f"To upload it: {publish_of(run.folder)}")


def not_uploaded(inventory: Inventory) -> str | None:
    """The newest checkpoint, unless the store is known to have it."""
    newest = next(reversed(inventory.in_use()), None)
    return newest.name if newest and newest.local and newest.uploaded is not InStore.YES else None


def _of_its_flow(run: Run, status: Status, care: Care) -> Iterator[Concern]:
    if care.is_watched is not False or status.phase.is_over or status.phase is Phase.NEW:
        return
    if status.wish in {Wish.STOP, Wish.CANCEL}:
        return  # It is about to end.
    how = "You detached from it" if status.wish is Wish.DETACH else "Its flow is gone, as after a dropped ssh session"
    cost = "it gets no job" if status.phase.needs_job else "nothing is uploaded, evaluated or pruned"
    advice = f"To attach one: {launch_of(run.folder)}"
    yield Concern("no flow is watching", f"{how}, so {cost}.", advice, gist=how + cost)


def _of_results(run: Run, status: Status, inventory: Inventory, standing: Standing) -> Iterator[Concern]:
    if status.phase not in {Phase.RUNNING, Phase.QUEUED, Phase.FINISHED}:
        return
    if standing.is_left_diverged and standing.divergences:
        divergence = standing.divergences[-1]
        cause, _, advice = tell_divergence(run, divergence).partition(" It was not stopped")
        yield Concern("diverged", cause, f"It was not stopped{advice}", gist=cause)
    wanted = {evaluation.name for evaluation in run.experiment.evaluations}
    newest = {one.evaluation: one for one in inventory.all_scores() if one.state in {"done", "failed"}}
    for name, score in newest.items():
        if score.state == "failed" and name in wanted and not score.checkpoint.origin:
            problem = score.problem.partition("\n")[0]
            cause = f"{name} of {score.checkpoint.name}: {problem}"
            advice = f"Once that is put right: {evaluation_of(run.folder)}"
            yield Concern("an evaluation fails", cause, advice, gist=name)


def _of_waiting(run: Run, status: Status) -> Iterator[Concern]:
    if status.phase in {Phase.QUEUED, Phase.WAITING} and status.wish in {Wish.RUN, Wish.DETACH}:
        wait = explain_wait(run, status, time.time())
        level = Urgency.TROUBLE if wait.needs_a_person else Urgency.WAIT
        yield Concern(str(status.phase), wait.cause, wait.remedy, level, gist=status.detail)


def _of_its_end(run: Run, status: Status, inventory: Inventory, care: Care) -> Iterator[Concern]:
    if status.phase not in {Phase.STOPPED, Phase.CANCELLED}:
        return
    steps = [state.id.step for state in inventory.resumable()]
    saved = f"Its newest checkpoint is of step {steps[-1]}." if steps else "It has no checkpoint."
    # An administrator's scancel, or a job that has vanished, is news to its user.
    is_asked_for = status.wish in {Wish.STOP, Wish.CANCEL}
    cause = saved if is_asked_for else f"{status.detail[:1].upper()}{status.detail[1:]}. {saved}".removeprefix(". ")
    level = Urgency.NOTE if is_asked_for else Urgency.TROUBLE
    advice = "To go on: press Resume" if care.is_paused else remedy(run, status, steps)
    yield Concern(str(status.phase), cause, advice, level, gist=status.detail)
