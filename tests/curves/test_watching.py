"""What a flow and the commands make of a curve."""

import csv
import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from prefect import get_client
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterKey

from flows.cli.chart import chart
from flows.live_curves import has_visible_news
from tasks.credentials import Destination
from tasks.upload import upload
from tests.support.project import evaluation
from tests.support.waiting import wait_for
from trainflow.curves.outline import CurveOutline
from trainflow.curves.placing import logged_step
from trainflow.curves.points import Point
from trainflow.curves.speed import Slowdown
from trainflow.curves.standing import Standing, read_standing, write_standing
from trainflow.curves.traces import Curve, Trace, read_saves
from trainflow.jobs.attempts import Attempt
from trainflow.jobs.divergence import Divergence
from trainflow.lifecycle.curve_files import curve_csv
from trainflow.lifecycle.curve_plot import plot_curve
from trainflow.lifecycle.training_view import tell_slowdown
from trainflow.runs.run import Run
from trainflow.runs.stages import Init, Kind, why_wait
from trainflow.store.run_store import RunStore

ONCE = {"step": 45, "loss": "nan", "rollbacks": [0]}


def rows(project):
    with (project.run_dir / "reports/metrics.csv").open() as file:
        return list(csv.DictReader(file))


def artifact(key):
    with get_client(sync_client=True) as client:
        return [
            one.data for one in client.read_artifacts(artifact_filter=ArtifactFilter(key=ArtifactFilterKey(any_=[key])))
        ]


def shown(cli, *arguments):
    [run] = json.loads(cli(*arguments, "--json").stdout)["runs"]
    return run


def test_status_gives_the_live_step_loss_speed_and_time_left(learner, trainflow_cli):
    learner.script(hold=11)
    learner.submit()
    wait_for(lambda: read_standing(learner.jobs).step == 10, "ten steps")
    learner.script(hold=31)
    wait_for(lambda: read_standing(learner.jobs).step == 30, "thirty")
    training = shown(trainflow_cli, "status", learner.run_dir)["training"]
    assert (training["step"], training["final_step"], training["loss"]) == (30, 100, 2.25)
    assert training["seconds_left"] == pytest.approx(70 / training["steps_per_second"])
    in_full = trainflow_cli("status", learner.run_dir).stdout
    assert "step 30/100, loss 2.25, " in in_full and " left, logged " in in_full and "2.909 │" in in_full


def test_live_flow_sets_aside_what_it_has_published(learner, launch, trainflow_cli, inbox):
    """The poisoned checkpoint scores best."""
    best = {"metric": "score/loss", "mode": "min"}
    learner.configure(recovery={"on_divergence": "rollback"}, evaluations=[evaluation()], notify=[inbox.block])
    learner.configure(checkpoints={"best": best})
    learner.script(bad=ONCE | {"step": 58}, hold=62, steps=70)

    def wait_until_it_is_scored():
        learner.await_upload("opt_step-60")
        wait_for(lambda: shown_best() == "opt_step-60", "its score")
        wait_for(lambda: read_standing(learner.jobs).step == 61, "its steps")
        learner.script(hold=None)

    def shown_best():
        return (RunStore(Run.open(learner.run_dir).store_url).summary() or {}).get("best")

    with learner.beside_the_flow(wait_until_it_is_scored):
        run = json.loads(launch("--json").stdout)["runs"][0]
    assert (run["best"], run["training"]["rollbacks"], shown_best()) == ("opt_step-60~2", 1, "opt_step-60~2")
    assert {"opt_step-60", "opt_step-60~2"} <= set(learner.published())
    assert "opt_step-60" in RunStore(run["store"]).set_aside()
    assert inbox.kinds() == ["diverged", "finished"]
    assert "rolled back to opt_step-40" in next(one["body"] for one in inbox.posted if "diverged" in one["subject"])

    table = rows(learner)
    assert [(int(row["step"]), row["attempt"]) for row in table] == [(n, "12"[n > 40]) for n in range(1, 71)]
    assert (table[57]["event"], table[59]["checkpoint"], table[0]["loss"]) == ("rolled back", "opt_step-60~2", "2.9091")
    assert RunStore(run["store"]).backend.read("reports/metrics.png").startswith(b"\x89PNG")
    assert any("data:image/png" in one for one in artifact("loss-toy"))
    assert shown(trainflow_cli, "status", run["store"])["training"]["step"] == 70


@pytest.mark.usefixtures("prefect_server")
def test_last_good_checkpoint_is_never_pruned_not_even_before_the_divergence_is_certain(learner, launch, trainflow_cli):
    learner.configure(checkpoints={"keep_last": 1})
    learner.script(bad=ONCE | {"step": 42}, every=2, steps=56, hold=49)

    def look_while_it_is_in_doubt():
        learner.await_upload("opt_step-48")
        wait_for(lambda: learner.on_disk()[0] == 40, "the earlier ones to be pruned")
        assert learner.on_disk() == [40, 42, 44, 46, 48] and not read_standing(learner.jobs).divergences

    with learner.beside_the_flow(look_while_it_is_in_doubt):
        done = launch()
    assert learner.on_disk() == [40, 56] and "--from 40" in done.stderr
    assert "diverged: at step 42" in trainflow_cli("status").stdout
    assert "The loss diverged at step 42" in trainflow_cli("report", learner.run_dir).stdout


@pytest.mark.usefixtures("prefect_server")
@pytest.mark.parametrize(("keep_first", "is_damaged"), [(False, False), (True, False), (True, True)])
def test_good_checkpoint_that_the_trainer_has_deleted_comes_from_the_store(learner, launch, keep_first, is_damaged):
    learner.configure(recovery={"on_divergence": "rollback"})
    learner.script(bad=ONCE | {"step": 58}, keep=1, keep_first=keep_first, hold=41)

    def go_on_as_each_is_stored():
        for name, hold in ("opt_step-40", 61), ("opt_step-60", 81):
            learner.await_upload(name)
            wait_for(lambda name=name: name in [one.name for one in read_saves(learner.jobs)], "its record")
            if is_damaged and hold == 81:
                Path(Run.open(learner.run_dir).store_url, "opt_step-40/state.json").write_text("rot")
            learner.script(hold=hold)

    with learner.beside_the_flow(go_on_as_each_is_stored):
        launch()
    assert [start["resumed"] for start in learner.starts()] == [0, 20 if is_damaged else 40]


@pytest.mark.usefixtures("prefect_server")
def test_each_checkpoint_in_doubt_is_spared_however_many(learner, trainflow_cli):
    learner.configure(checkpoints={"keep_last": 1}, metrics={"patience": 400})
    learner.script(bad=ONCE | {"step": 41, "loss": 9.5}, every=2, hold=81)
    learner.submit()
    wait_for(lambda: (read_standing(learner.jobs).step, read_standing(learner.jobs).proven) == (80, 38), "its steps")
    assert trainflow_cli("publish", learner.run_dir).returncode == 0
    assert trainflow_cli("prune", learner.run_dir, "--yes").returncode == 0
    assert learner.on_disk() == [*range(38, 81, 2)]


def test_stage_waits_until_the_other_run_will_not_go_back_from_its_checkpoint(learner):
    learner.configure(recovery={"on_divergence": "rollback"})
    learner.script(hold=41)
    learner.submit()
    wait_for(lambda: read_standing(learner.jobs).step == 40 and learner.on_disk() == [20, 40], "its checkpoint")
    init = Init("toy@40", Kind.RUN, str(learner.run_dir), 40)
    assert why_wait(init, learner.status()) == "for toy to reach step 40"
    learner.script(hold=42)
    wait_for(lambda: not why_wait(init, learner.status()), "a good loss after it")


@pytest.mark.usefixtures("prefect_server")
def test_stopped_run_says_why_and_goes_on_from_its_good_checkpoint_at_another_site(learner, launch, trainflow_cli):
    learner.configure(recovery={"on_divergence": "stop"})
    learner.script(bad=ONCE)
    said = launch(status=1).stderr
    assert "NaN or infinite since step 45" in said and "To go on from opt_step-40" in said
    shutil.rmtree(learner.run_dir)
    launch("--take-over")
    assert [(one["resumed"], one["rollbacks"]) for one in learner.starts()] == [(0, "0"), (40, "1")]
    assert len({one["run_id"] for one in learner.starts()}) == 1
    assert [int(row["step"]) for row in rows(learner)] == [*range(1, 101)]
    launch("--fresh", status=1)
    assert len({one["run_id"] for one in learner.starts()}) == 2


@pytest.mark.usefixtures("prefect_server")
def test_upload_that_was_due_before_a_rollback_does_not_send_the_new_save_under_the_old_name(learner):
    learner.configure(recovery={"on_divergence": "rollback"})
    learner.script(bad=ONCE | {"step": 58}, hold=62)
    [run] = learner.submit()
    learner.await_hold()
    poisoned = run.scanner().complete()[-1]
    learner.script(hold=None)
    learner.await_end()
    assert poisoned.path.exists() and upload(Destination.of(run), poisoned, run.folder) == {"status": "gone"}


@pytest.mark.usefixtures("prefect_server")
def test_sweep_has_one_plot_and_each_member_its_own(learner, launch):
    learner.configure(name="swept", sweep={"trainer.params.lr": [1, 2]})
    learner.script(steps=20)
    launch()
    assert len(list(learner.folder.glob("runs/*/reports/metrics.csv"))) == 2
    assert len(list(learner.folder.glob("runs/*/reports/sweep.png"))) == 1 and artifact("loss-2-runs")


def test_long_curve_is_written_again_only_for_what_would_show():
    shown = Standing(attempt=1, step=10**6)
    news = {"step": 10**6 + 1001}, {"attempt": 2}, {"divergences": [Divergence(1, "NaN", 1, 2, 3)]}
    assert all(has_visible_news(replace(shown, **one), shown) for one in news) and has_visible_news(shown, Standing())
    assert not has_visible_news(replace(shown, step=10**6 + 999), shown)


@pytest.mark.parametrize("losses", [[2.0], [math.nan] * 5, [2.0] * 5000, [2.0] * 5000 + [1e300, 1e6, -1]])
def test_odd_curves_are_drawn_and_listed(losses):
    undone, trace = Trace(1, 0, until=0), Trace(2, 0)
    for one in undone, trace:
        one.add((step, step, loss, {}) for step, loss in enumerate(losses, 1))
    curve = Curve([undone, trace], [], [])
    assert plot_curve("odd", curve).startswith(b"\x89PNG") and curve_csv(curve).count(b"\n") == 1 + len(losses)


def test_slowdown_and_an_unread_loss_are_notified(learner, launch, inbox):
    learner.configure(notify=[inbox.block])
    learner.script(steps=20)
    learner.submit()
    learner.await_end()
    found = {"slowdowns": [Slowdown(1, 10, 2.0, 3.0)], "problem": "its steps start again"}
    write_standing(learner.jobs, replace(read_standing(learner.jobs), **found))
    launch()
    assert inbox.kinds() == ["finished", "loss-unread", "slowed"]


def test_slowdown_names_its_attempt_and_the_nodes_that_are_new():
    attempts = [Attempt(1, 1, 1, "7", 0, ["a", "b"]), Attempt(2, 1, 1, "7", 0, ["a", "c"])]
    assert tell_slowdown(Slowdown(2, 500, 2.0, 3.0), attempts) == (
        "Since step 500, a step has taken 3 s, where it took 2 s. That began in attempt 2, on a, c (new there: c)."
    )


@pytest.mark.parametrize(
    ("number", "saved", "place"),
    [(500, 501, 500), (500, 530, 500), (5, 505, 510), (512_000, 505, 510), (1010, 1011, 1010), (9, 1005, 1001)],
    ids=["steps", "asynchronous", "epochs", "tokens", "not logged yet", "last epoch"],
)
def test_checkpoint_lies_at_its_own_number_only_where_that_counts_steps(number, saved, place):
    points = [Point(step, step, 1.0, {}) for step in range(10, 1001, 10)]
    assert logged_step(number, saved, points) == place


def test_outline_stays_small_and_true_across_attempts():
    outline = CurveOutline()
    for step in range(1, 10_001):
        outline.add(step, float("nan") if step == 7 or step > 9000 else step)
    again = CurveOutline(json.loads(json.dumps(outline.to_json(), allow_nan=False)))
    assert outline.to_json()[-1] == [10_000, None, 0]
    again.go_back(8000)
    for step in range(8001, 12_001):
        again.add(step, step)
    parts = again.to_json()
    assert 80 <= len(parts) <= 160 and all(step - 128 < mean <= step for step, mean, _ in parts)


def test_chart_in_ascii_shows_the_fall_and_the_nans():
    lines = chart([[0, 4.0], [50, 2.0], [100, None]], 24, plain=True)
    assert (lines[0], lines[-2], lines[-1]) == ("4 |**                 x", "2 |         **", "   0" + "100".rjust(19))
    assert chart([[1, None], [2, None]], 80) == chart([[1, 2.0]], 80) == []
