"""What a job does about a divergence, with no flow alive."""

import json
import math
import os
import shutil
import signal
from dataclasses import replace

import psutil
import pytest

from tests.support.waiting import wait_for
from trainflow.curves.standing import read_standing
from trainflow.curves.traces import read_saves, read_traces
from trainflow.jobs.attempts import Attempt, Outcome, reason_to_give_up
from trainflow.jobs.divergence import Divergence, GoodCheckpoint
from trainflow.jobs.folder import End, Wish
from trainflow.jobs.spec import Limits, Training
from trainflow.jobs.watch import VANISHED, Phase, phase_after
from trainflow.node.recording import gives_up_on_a_nan
from trainflow.node.rollback import why_wait_for_a_flow
from trainflow.runs.run import Run

ROLLBACK = {"on_divergence": "rollback"}
ONCE = {"step": 45, "loss": "nan", "rollbacks": [0]}


def train(project, recovery=ROLLBACK, **script):
    project.configure(recovery=recovery)
    project.script(**script)
    project.submit()
    return project.await_end()


def resumed(project):
    return [start["resumed"] for start in project.starts()]


def scanner(project):
    return Run.open(project.run_dir).scanner()


def names(project):
    return [one.name for one in scanner(project).complete(ended=True)]


def curve(project):
    rows = ((trace, index) for trace in read_traces(project.jobs) for index in range(trace.surviving))
    return [(trace.steps[index], trace.losses[index]) for trace, index in rows]


def is_healthy(project, steps=100):
    return (
        [step for step, loss in curve(project) if loss < 3]
        == [step for step, _ in curve(project)]
        == [*range(1, steps + 1)]
    )


def release_after_rollback(project):
    """The first attempt waits at its `hold`, so only the job can end it."""
    wait_for(lambda: project.starts(attempt=2), "the second attempt")
    project.script(hold=None)
    return project.await_end()


@pytest.mark.parametrize(("loss", "hold"), [("nan", 70), ("inf", 70), (9.5, 95)])
def test_live_trainer_is_rolled_back_and_its_later_checkpoints_keep_their_names(learner, loss, hold):
    learner.configure(recovery=ROLLBACK)
    learner.script(bad=ONCE | {"loss": loss}, hold=hold)
    learner.submit()
    assert release_after_rollback(learner).phase is Phase.FINISHED
    assert (learner.outcomes(), resumed(learner)) == (["diverged", "finished"], [0, 40])
    assert [(one["rollbacks"], one["diverged_steps"]) for one in learner.starts()] == [("0", ""), ("1", "45-45")]
    assert len({one["run_id"] for one in learner.starts()}) == 1
    assert is_healthy(learner)
    assert all(json.loads((one.path / "state.json").read_text())["bad"] is None for one in scanner(learner).complete())


def test_trainer_that_finishes_on_nan_has_not_finished(learner):
    assert train(learner, bad=ONCE | {"step": 98}).phase is Phase.FINISHED
    assert (resumed(learner), names(learner)[-2:]) == ([0, 80], ["opt_step-80", "opt_step-100~2"])
    aside = scanner(learner).aside
    assert list(aside.set_aside()) == ["opt_step-100"]
    assert json.loads((aside.place_of("opt_step-100") / "state.json").read_text())["bad"] == "nan"


@pytest.mark.parametrize(("skipped", "told"), [([1, 2, 30, 31, 32, 60, 100], []), ([100], ["notify"])])
def test_skipped_steps_are_not_rolled_back_even_at_the_end(learner, skipped, told):
    assert train(learner, skipped=skipped).phase is Phase.FINISHED
    assert (learner.outcomes(), names(learner)[-1]) == (["finished"], "opt_step-100")
    assert [one.action for one in read_standing(learner.jobs).divergences] == told


@pytest.mark.slow
def test_on_slurm_it_is_rolled_back_in_the_same_job(learner_on_slurm):
    project = learner_on_slurm
    project.configure(recovery=ROLLBACK)
    project.script(bad=ONCE, hold=70)
    project.submit()
    assert release_after_rollback(project).phase is Phase.FINISHED
    assert resumed(project) == [0, 40] and project.jobs.attempt(2).began_in_place and is_healthy(project)


@pytest.mark.slow
def test_rollback_on_a_network_disk_with_a_fault_in_each_kind_of_call(nfs, learner_on_slurm):
    project = learner_on_slurm
    nfs.set(faults=True, lead=600)
    project.configure(recovery=ROLLBACK)
    project.script(bad=ONCE, hold=70)
    project.submit()
    assert release_after_rollback(project).phase is Phase.FINISHED
    assert (project.outcomes(), resumed(project)) == (["diverged", "finished"], [0, 40]) and is_healthy(project)
    assert list(scanner(project).aside.set_aside()) == ["opt_step-60"]
    assert [role for role, _, _ in nfs.faults()].count("record") >= 5


@pytest.mark.parametrize(
    ("layout", "setting"), [("m4", "auto"), ("megatron", "auto"), ("rolling", {"rolling": "state.json"})]
)
@pytest.mark.parametrize(("step", "back_to"), [(45, 40), (5, 0)])
def test_trainer_that_finds_its_own_checkpoint_goes_back_too(learner, layout, setting, step, back_to):
    learner.configure(checkpoints={"layout": setting}, metrics={"patience": 400})  # So that it saves to its end.
    assert train(learner, layout=layout, bad=ONCE | {"step": step}).phase is Phase.FINISHED
    assert resumed(learner) == [0, back_to] and is_healthy(learner)
    assert [name.endswith("~2") for name in names(learner)] == [saved > back_to for saved in range(20, 101, 20)]
    assert len(scanner(learner).aside.set_aside()) == (100 - back_to) // 20


def test_checkpoint_that_has_the_fault_in_it_is_given_up_at_the_second_rollback(learner):
    assert train(learner, bad=ONCE | {"step": 40, "late": True}).phase is Phase.FINISHED
    assert resumed(learner) == [0, 40, 20] and is_healthy(learner)
    assert "opt_step-40~2" in names(learner)


def test_rollbacks_that_bring_nothing_stop_the_run_and_leave_no_bad_checkpoint(learner):
    status = train(learner, ROLLBACK | {"max_rollbacks": 2}, bad={"step": 45, "loss": "nan"})
    assert (status.phase, resumed(learner)) == (Phase.FAILED, [0, 40, 40])
    assert status.detail.startswith("2 rollbacks in a row have not got it past step 54: the loss has been NaN")
    assert names(learner) == ["opt_step-20", "opt_step-40"]


def test_stop_ends_the_run_with_its_last_good_checkpoint(learner):
    status = train(learner, {"on_divergence": "stop"}, bad=ONCE, hold=70)
    assert (status.phase, learner.outcomes()) == (Phase.FAILED, ["diverged"])
    assert "recovery.on_divergence is stop" in status.detail and names(learner)[-1] == "opt_step-40"


def test_notify_changes_nothing_and_records_it_once_across_a_restart(learner):
    status = train(learner, {}, bad=ONCE, crash={"step": 85, "error": "out of luck"})
    assert (status.phase, resumed(learner), len(names(learner))) == (Phase.FINISHED, [0, 80], 5)
    [found] = read_standing(learner.jobs).divergences
    assert (found.last_good, found.first_bad, found.checkpoint.name) == (44, 45, "opt_step-40")
    assert [step for step, _ in curve(learner)] == [*range(1, 101)]


def test_nan_that_began_in_the_attempt_before_is_rolled_back_to_before_that(learner):
    crash = {"step": 63, "error": "CUDA error: an illegal memory access was encountered"}
    assert train(learner, bad=ONCE | {"step": 58}, crash=crash).phase is Phase.FINISHED
    assert (learner.outcomes(), resumed(learner)) == (["crashed", "diverged", "finished"], [0, 60, 40])
    assert is_healthy(learner)


@pytest.mark.parametrize(("error", "outcome"), [("found NaN in local forward loss", "diverged"), ("banana", "crashed")])
def test_trainer_that_gives_up_on_a_nan_has_diverged(learner, error, outcome):
    train(learner, crash={"step": 45, "error": error})
    assert (learner.outcomes(), resumed(learner)) == ([outcome, "finished"], [0, 40]) and is_healthy(learner)


@pytest.mark.parametrize(
    ("headline", "expected"),
    [
        ("RuntimeError: Rank 3: found NaN in local grad norm for bucket #0", True),
        ("RuntimeError: The total norm of order 2.0 for gradients from `parameters` is non-finite, so", True),
        ("ValueError: Loss is nan.", True),
        ("RuntimeError: Function 'MulBackward0' returned nan values in its 0th output.", True),
        ("ValueError: NaN/Inf detected in loss", True),
        ("AssertionError: loss is inf/nan", True),
        ("AssertionError: invalid loss: -nan", True),
        ("ValueError: eval_loss is NaN", False),
        ("ValueError: validation loss is nan", False),
        ("FileNotFoundError: '/home/nan/loss/7.tar'", False),
        ("FileNotFoundError: 'nan.grad.txt'", False),
        ("ValueError: Input contains NaN.", False),
        ("ValueError: cannot convert float NaN to integer", False),
    ],
)
def test_only_a_nan_of_the_training_counts_in_an_error(headline, expected):
    assert gives_up_on_a_nan(headline) is expected


@pytest.mark.parametrize("in_place", [True, False])
def test_job_does_not_go_on_from_further_back_than_the_store_may_allow(learner, in_place):
    learner.configure(recovery=ROLLBACK | {"in_place": in_place})
    learner.script(bad=ONCE | {"step": 65}, hold=61)
    learner.submit()
    wait_for(lambda: len(read_saves(learner.jobs)) == 3, "their records")
    for name in "opt_step-40", "opt_step-60":
        shutil.rmtree(learner.run_dir / "checkpoints" / name)
    learner.script(hold=None)
    assert (learner.await_end().phase, resumed(learner), names(learner)) == (Phase.RETRYING, [0], ["opt_step-20"])
    assert all(one.step > 60 for one in scanner(learner).aside.set_aside().values())


def test_follow_up_jobs_that_leave_a_rollback_to_a_flow_use_up_no_budget():
    divergence = Divergence(1, "NaN", 44, 45, 54, checkpoint=GoodCheckpoint("good", 40))
    why = why_wait_for_a_flow(divergence, 20, Training("out", "auto"))
    attempts = [Attempt(number, 1, 1, "7", 0, outcome=Outcome.NOT_STARTED, detail=why) for number in range(2, 7)]
    assert reason_to_give_up(attempts, Limits(max_rollbacks=3)) is None


@pytest.mark.parametrize(("newest", "waits"), [(40, True), (60, False)])
def test_rollback_to_before_a_change_of_the_plan_is_left_to_a_flow(newest, waits):
    divergence = Divergence(1, "NaN", newest, newest + 1, 70, checkpoint=GoodCheckpoint("good", newest))
    assert bool(why_wait_for_a_flow(divergence, newest, Training("out", "auto", planned_from=60))) is waits


def test_job_that_left_no_trace_after_a_rollback_is_not_taken_for_cancelled():
    last = Attempt(1, 1, 1, "7", 0, outcome=Outcome.DIVERGED, divergence=Divergence(1, "NaN", 44, 45, 54))
    assert phase_after(End(VANISHED), [last], Wish.RUN, Limits(max_rollbacks=3))[0] is Phase.RETRYING


def test_leader_that_dies_before_it_has_rolled_back_is_made_up_for(learner):
    train(learner, {}, bad=ONCE, steps=80)
    [found], first = read_standing(learner.jobs).divergences, learner.jobs.attempt(1)
    learner.jobs.write_attempt(replace(first, outcome=Outcome.DIVERGED, divergence=found))
    submission = learner.jobs.submission(1)
    limits = replace(submission.spec.limits, max_rollbacks=3)
    (learner.jobs.records / "submission-1.json").unlink()
    learner.jobs.add_submission(replace(submission, spec=replace(submission.spec, limits=limits)))
    assert train(learner).phase is Phase.FINISHED
    assert resumed(learner) == [0, 40] and is_healthy(learner, steps=80)


def test_jsonl_that_is_appended_to_in_each_attempt(learner):
    learner.configure(metrics={"jsonl": "log.jsonl"})
    assert train(learner, bad=ONCE, line="working", jsonl="log.jsonl").phase is Phase.FINISHED
    assert resumed(learner) == [0, 40] and is_healthy(learner)
    assert read_traces(learner.jobs)[-1].others["lr"][0] == 0.1


def test_pattern_that_never_ends_costs_only_the_curve(learner):
    learner.configure(metrics={"pattern": r"(a+)+b(?P<step>\d+)(?P<loss>\d)"})
    assert train(learner, line="a" * 60, steps=40).phase is Phase.FINISHED
    assert "pattern" in read_standing(learner.jobs).problem and not read_traces(learner.jobs)


def test_recorder_that_is_killed_is_told_of_and_the_trainer_goes_on(learner):
    learner.script(hold=50)
    learner.submit()
    wait_for(lambda: read_standing(learner.jobs).step == 49, "the steps so far")
    leader = psutil.Process(learner.jobs.claim().process.pid)
    [recorder] = [child for child in leader.children() if "record" in child.cmdline()]
    os.kill(recorder.pid, signal.SIGKILL)
    wait_for(lambda: "recorder ended" in read_standing(learner.jobs).problem, "word of it")
    learner.script(hold=None)
    assert (learner.await_end().phase, learner.outcomes()) == (Phase.FINISHED, ["finished"])


def test_trainer_without_a_loss_leaves_no_record_of_one(project):
    project.submit()
    project.await_end()
    assert (read_standing(project.jobs).step, read_traces(project.jobs), read_saves(project.jobs)) == (None, [], [])


@pytest.mark.parametrize(
    ("divergences", "most", "gives_up"),
    [
        ([(44, 54)], 0, True),
        ([(44, 54)], 1, False),
        ([(44, 54), (44, 54)], 1, True),
        ([(44, 54), (50, 60), (30, 40)], 2, True),
        ([(44, 54), (44, 54), (54, 64), (54, 64)], 2, False),
        ([(44, 54), (44, 54), None], 1, False),
    ],
)
def test_only_rollbacks_in_a_row_that_get_no_further_end_a_run(divergences, most, gives_up):
    found = [one and Divergence(1, "NaN", one[0], one[0] + 1, one[1]) for one in divergences]
    attempts = [Attempt(number, 1, 1, "7", math.nan, divergence=one) for number, one in enumerate(found, 1)]
    assert bool(reason_to_give_up(attempts, Limits(max_rollbacks=most))) is gives_up
