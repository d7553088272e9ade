from dataclasses import replace

import pytest

from tests.support.made_up_run import MadeUpRun
from trainflow.config.metrics import Metrics
from trainflow.config.recovery import Recovery
from trainflow.jobs.attempts import Outcome
from trainflow.jobs.divergence import Divergence
from trainflow.lifecycle.report import findings
from trainflow.runs.goodput import Use
from trainflow.runs.goodput.advice import InUse, largest_losses

BAD_NODE = {"outcome": Outcome.LOST, "bad_nodes": {"a": "down"}}
FIRST_NODE = BAD_NODE | {"detail": "the job's first node was lost"}
CRASH, WARNED = {"outcome": Outcome.CRASHED}, {"outcome": Outcome.INTERRUPTED}
NAN = {"outcome": Outcome.DIVERGED, "divergence": Divergence(1, "NaN", 210, 211, 1000)}


def twice(end, no_job=0, **second):
    run = MadeUpRun().start(nodes=["a", "b"]).train(1000, save_every=100).end(**end).wait(no_job)
    return run.start(**second).train(100).end()


def unsaved(end):
    return MadeUpRun().start().train(4000, save_every=2500).end(**end)


def hang(longest_silence):
    run = MadeUpRun().start().train(100).save().wait(900)
    return run.end(Outcome.HUNG, quiet_since=run.clock - 900, longest_silence=longest_silence)


def slow_nodes(*nodes):
    run = MadeUpRun().start(nodes=["a", "b"]).train(1000).save().end(Outcome.STOPPED)
    return run.start(nodes=list(nodes)).train(500, pace=2).end()


def recovery(**settings):
    return InUse(Recovery(**settings))


@pytest.mark.parametrize(
    ("run", "in_use", "use", "setting", "words"),
    [
        (twice(BAD_NODE, queued=900), InUse(), Use.QUEUED, "recovery.spare_nodes", "spare_nodes: 1"),
        (twice(BAD_NODE, queued=900), recovery(spare_nodes=2), Use.QUEUED, "recovery.spare_nodes", "spare_nodes: 4"),
        (twice(FIRST_NODE, queued=900), recovery(spare_nodes=2), Use.QUEUED, "resources.partition", "less busy"),
        (twice(CRASH, queued=900), recovery(in_place=False), Use.QUEUED, "recovery.in_place", "true"),
        (twice(WARNED, queued=900), InUse(time_limit=1200), Use.QUEUED, "resources.time", "from 20m"),
        (twice(WARNED, queued=900), InUse(time_limit=86400), Use.QUEUED, "resources.qos", "preempted"),
        (twice(BAD_NODE, queued=900), InUse(on_slurm=False), Use.QUEUED, None, "local executor"),
        (twice(CRASH, startup=900), InUse(), Use.STARTING, "code.node_local", "true"),
        (twice(CRASH, startup=900), InUse(node_local=True), Use.STARTING, None, "compiles"),
        (twice(BAD_NODE, startup=900), InUse(), Use.STARTING, "recovery.health_check", "bad node"),
        (twice(CRASH, no_job=900), InUse(), Use.NO_JOB, "recovery.max_failures", "max_failures: 6"),
        (twice(NAN, no_job=900), InUse(), Use.NO_JOB, "recovery.on_divergence", "rollback"),
        (twice({"outcome": Outcome.STOPPED}, no_job=900), InUse(), Use.NO_JOB, None, "launched again"),
        (twice(NAN | {"back_to": 200}), InUse(), Use.ROLLED_BACK, "metrics.patience", "patience: 20"),
        (twice(NAN | {"back_to": 200}), InUse(metrics=Metrics(patience=10)), Use.ROLLED_BACK, None, "10 of these"),
        (twice(CRASH, back_to=200), InUse(), Use.ROLLED_BACK, None, "save more often"),
        (unsaved(CRASH), InUse(), Use.LOST, None, "save every 201s (201 steps)"),
        (unsaved(WARNED), InUse(), Use.LOST, "recovery.grace", "from 2m"),
        (MadeUpRun().start().train(999, save_every=10).end(), InUse(), Use.SAVING, None, "and not every 15s"),
        (hang(longest_silence=35), InUse(), Use.HUNG, "recovery.hang_timeout", "hang_timeout: 2m"),
        (hang(longest_silence=35), recovery(hang_timeout="2m"), Use.HUNG, "recovery.health_check", "Set"),
        (hang(longest_silence=290), recovery(health_check=["true"]), Use.HUNG, None, "No shorter timeout"),
        (slow_nodes("a", "c"), InUse(), Use.SLOW, "resources.exclude", "attempt 2. No attempt at full speed had c,"),
        (slow_nodes("a", "b"), InUse(), Use.SLOW, "recovery.health_check", "lasting"),
        (MadeUpRun().start().train(50).wait(900).train(50).end(), InUse(), Use.SLOW, None, "pauses"),
    ],
)
def test_largest_loss_comes_with_what_would_cut_it(run, in_use, use, setting, words):
    remedy = largest_losses(run.goodput(), in_use)[0]
    assert (remedy.use, remedy.setting) == (use, setting) and words in remedy.advice


def test_three_largest_losses_are_in_the_lines_and_the_json():
    found = twice(BAD_NODE, no_job=400, queued=900).goodput()
    found = replace(found, remedies=largest_losses(found, InUse()))
    losses = [(one["use"], one["seconds"]) for one in found.to_json()["largest_losses"]]
    assert losses == [("queued", 900), ("no job", 400), ("starting", 60)]
    assert findings(found)[1].startswith("Productive: 43.8%.")
    assert findings(found)[3].startswith("1. queued, 15 min 0 s (35.9%). Set recovery.spare_nodes: 1")
