"""The flow, through its command, on a real Prefect server."""

import json
import shutil

import pytest
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId

from flows.pretrain import pretrain
from tests.support.project import evaluation
from tests.support.waiting import wait_for
from trainflow.errors import FlowFailed
from trainflow.lifecycle import due
from trainflow.store.run_store import RunStore

pytestmark = pytest.mark.usefixtures("prefect_server")
ALL = ["opt_step-1", "opt_step-2", "opt_step-3"]


def modified(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_each_task_is_in_prefect_by_name_and_a_second_launch_repeats_nothing(project, launch):
    project.configure(checkpoints={"convert": {"dtype": "fp32"}}, evaluations=[evaluation()])
    state = pretrain(project.config, return_state=True)
    [run] = state.result()["runs"]
    assert [row["metrics"] for row in run["checkpoints"]] == [{"score/loss": 1 / step} for step in (1, 2, 3)]
    assert project.published() == [*(f"exports/{name}" for name in ALL), *ALL]
    store = project.folder / "store" / "toy"
    assert "saved step 3" in (store / "logs/attempt-1/rank-0.log").read_text()
    assert {"evaluations.csv", "evaluations.png", "timeline.png"} <= {
        path.name for path in (store / "reports").iterdir()
    }

    with get_client(sync_client=True) as client:
        ours = FlowRunFilter(id=FlowRunFilterId(any_=[state.state_details.flow_run_id]))
        names = {"prepare", "submit toy", "await a checkpoint of toy", "sync logs of toy"}
        names |= {"upload toy/opt_step-2", "convert toy/opt_step-2", "upload toy/exports/opt_step-2"}
        wait_for(lambda: names <= {task.name for task in client.read_task_runs(flow_run_filter=ours)})
        artifacts = {one.key.partition("-")[0]: one.data for one in client.read_artifacts(flow_run_filter=ours)}
    assert {"state", "attempts", "scores", "curves", "output", "timeline", "goodput"} <= artifacts.keys()
    rows = json.loads(artifacts["checkpoints"])
    assert [(row["converted"], row["uploaded"], row["evaluated"], row["pruned"]) for row in rows] == [
        ("yes", "yes", "yes", "no")
    ] * 3

    before = modified(store / "manifests") | modified(project.run_dir / "results")
    again = json.loads(launch("--json").stdout)
    assert again["runs"][0]["checkpoints"] == run["checkpoints"]
    assert modified(store / "manifests") | modified(project.run_dir / "results") == before
    assert (len(project.starts()), len(project.events("evaluate"))) == (1, 3)

    shutil.rmtree(store / "opt_step-2")
    (store / "manifests" / "opt_step-2.json").unlink()
    launch()
    assert (store / "opt_step-2" / "finished-saving").exists() and "opt_step-2" in project.published()


def test_crashes_are_retried_until_they_bring_nothing_and_retry_takes_the_fix(project, launch):
    project.configure(recovery={"max_failures": 2})
    project.script(crash={"step": 3})
    said = launch(status=1).stderr
    assert project.outcomes() == ["crashed"] * 3 and project.published() == ALL[:2]
    assert "rank 0 is out of luck" in said and "resume from step 2 crashed" in said and "--from 1" in said

    (project.folder / "version.txt").write_text("fixed")
    project.script(crash=None)
    launch(status=1)
    assert len(project.starts()) == 3
    launch("--retry")
    assert [start["version"] for start in project.starts()] == ["one", "one", "one", "fixed"]
    assert project.starts()[-1]["resumed"] == 2 and project.published() == ALL


def test_trainer_that_exits_short_of_its_plan_stopped_early(project, launch):
    rows = [json.dumps({"shard": f"{n:04}", "num_sequences": 2}) for n in range(8)]
    (project.folder / "manifest.jsonl").write_text("\n".join(rows))
    data = {"sources": ["manifest.jsonl"], "samples_per_checkpoint": 4, "checkpoints": 3}
    project.configure(data=data | {"global_batch_size": 4, "seq_len": 8})
    project.script(quit=3)
    assert "stopped early" in launch(status=1).stderr
    assert project.starts()[0]["env"]["TRAINFLOW_PLAN"] == str(project.run_dir / "plan.json")


def test_failed_side_work_stops_nothing_but_fails_the_flow(project, launch):
    convert = {
        "command": ["sh", "-c", 'test {step} != 1 && cp "$0"/unwrapped_model/* "$1"', "{checkpoint}", "{output_dir}"]
    }
    project.configure(checkpoints={"convert": convert}, evaluations=[evaluation()])
    project.script(answers={"2": "crash"})
    done = launch("--json", status=1)
    [run] = json.loads(done.stdout)["runs"]
    assert run["state"] == "finished"
    rows = [(row["uploaded"], row["converted"], row["evaluations"]["score"]) for row in run["checkpoints"]]
    assert rows == [("yes", "failed", "failed"), ("yes", "yes", "failed"), ("yes", "yes", "done")]
    assert "the evaluation's last words" in done.stderr


def test_upload_that_failed_is_never_reported_as_done_and_is_made_up_for_while_training_goes_on(
    project, monkeypatch, caplog
):
    monkeypatch.setattr(due, "FIRST_REST", 0.5)
    blocker = project.folder / "store" / "toy" / "opt_step-1"
    blocker.parent.mkdir(parents=True)
    blocker.touch()  # A file, where the upload needs a folder.
    project.configure(store={"retries": 0})
    with pytest.raises(FlowFailed, match="opt_step-1: not uploaded") as failure:
        pretrain(project.config)
    assert [row["uploaded"] for row in failure.value.summary["runs"][0]["checkpoints"]] == ["failed", "yes", "yes"]
    assert project.published() == ALL[1:]

    project.script(hold=2)
    shutil.copytree(
        blocker.parent, blocker.parent.with_name("other"), ignore=lambda _, names: set(names) - {blocker.name}
    )

    def mend():
        wait_for(lambda: "other/opt_step-1: not uploaded" in caplog.text, "the failure")
        (project.folder / "store" / "other" / "opt_step-1").unlink()
        wait_for(lambda: project.published(project.run_dir.with_name("other")), "the second try")

    with project.beside_the_flow(mend):
        pretrain(project.config, ["name=other"])
    assert project.published(project.run_dir.with_name("other")) == ALL


def test_other_settings_are_refused_with_the_difference_and_fresh_makes_a_new_run(project, launch, trainflow_cli):
    project.configure(trainer={"params": {"lr": 0.1, "log_every": 1}}, signature_exclude=["trainer.params.log_*"])
    launch()
    launch("--set", "trainer.params.log_every=5", "--set", "recovery.max_failures=9")
    assert "trainer.params.lr: 0.1 -> 0.2" in launch("--set", "trainer.params.lr=0.2", status=2).stderr
    assert len(project.starts()) == 1

    project.configure(trainer={"params": {"lr": 0.2}})
    fresh = json.loads(launch("--fresh", "--json").stdout)["runs"][0]["name"]
    assert json.loads(launch("--json").stdout)["runs"][0]["name"] == fresh != "toy"
    rerun = json.loads(launch("--replace-done", "--json").stdout)["runs"][0]["name"]
    assert [(start["run"], start["resumed"]) for start in project.starts()] == [("toy", 0), (fresh, 0), (rerun, 0)]
    assert {path.name for path in (project.folder / "store").iterdir()} == {"toy", fresh, rerun}
    assert json.loads(trainflow_cli("status", project.config, "--json").stdout)["runs"][0]["name"] == rerun


@pytest.mark.parametrize("where", ["here", "only in the store"])
def test_rolling_back_makes_a_new_run_and_destroys_nothing(project, launch, where):
    launch()
    if where != "here":
        shutil.rmtree(project.run_dir / "checkpoints" / "opt_step-1")
    before = modified(project.run_dir / "checkpoints") | modified(project.folder / "store" / "toy")
    assert "The nearest are 1, 2, 3" in launch("--from", "7", status=2).stderr
    assert [path.name for path in project.run_dir.parent.iterdir()] == ["toy"]
    [run] = json.loads(launch("--from", "1", "--set", "trainer.params.lr=0.01", "--json").stdout)["runs"]
    assert project.starts(run=run["name"])[0]["resumed"] == 1
    assert sorted(RunStore(run["store"]).published()) == ALL
    after = modified(project.run_dir / "checkpoints") | modified(project.folder / "store" / "toy")
    assert after.pop(project.folder / "store/toy/manifests/1.start")
    assert after == before


def test_run_whose_folder_was_purged_resumes_from_the_store(project, launch, minio):
    project.configure(store={"url": f"s3://{minio.new_bucket()}/runs"})
    project.script(steps=4, crash={"step": 4})
    launch("--set", "recovery.final_exit_statuses=[3]", status=1)
    shutil.rmtree(project.run_dir)
    assert "trainer.params.lr: (not set) -> 1" in launch("--set", "trainer.params.lr=1", status=2).stderr
    project.script(crash=None)
    launch()
    shutil.rmtree(project.run_dir)
    launch()  # It has finished, so it gets no job.
    assert [start["resumed"] for start in project.starts()] == [0, 3]
    assert project.published() == [*ALL, "opt_step-4"]


def test_missing_bucket_is_found_before_anything_is_written_or_submitted(project, launch, minio):
    project.configure(store={"url": "s3://no-such-bucket/runs"})
    assert "no-such-bucket" in launch(status=1).stderr
    assert not project.run_dir.parent.exists()


def test_retention_keeps_the_newest_and_the_best_and_every_counts_checkpoints(project, launch, trainflow_cli):
    best = {"metric": "score/loss", "mode": "max"}
    project.configure(checkpoints={"keep_last": 1, "best": best}, evaluations=[evaluation(every=2)])
    project.script(steps=7, answers={"2": '{"loss": NaN}'})
    [run] = json.loads(launch("--json").stdout)["runs"]
    assert sorted(event["step"] for event in project.events("evaluate")) == [2, 4, 6, 7]
    assert sorted(path.name for path in (project.run_dir / "checkpoints").iterdir()) == ["opt_step-4", "opt_step-7"]
    assert run["best"] == "opt_step-4" and len(project.published()) == 7
    assert json.loads(trainflow_cli("status", project.run_dir, "--json").stdout)["runs"] == [run]
    assert "NaN" in trainflow_cli("status", project.run_dir).stdout


def test_local_executor_refuses_a_cluster_sized_config(project, launch):
    assert "one node, not 16" in launch("--set", "resources.nodes=16", status=2).stderr
    assert not project.run_dir.parent.exists()


def test_checkpoint_that_the_trainer_deletes_under_an_evaluation_fails_nothing(project, launch):
    script = 'test {step} = 3 || { rm -r "$0"; exit 1; }; echo \'{"a": 1}\' >"$1/metrics.json"'
    command = ["sh", "-c", script, "{checkpoint}", "{output_dir}"]
    project.configure(evaluations=[evaluation(command=command)])
    done = launch("--json")
    rows = json.loads(done.stdout)["runs"][0]["checkpoints"]
    assert [row["evaluations"]["score"] for row in rows] == ["gone", "gone", "done"]
    assert "was deleted first" in done.stderr


def test_a_run_that_saved_only_weights_of_an_unknown_layout_fails_and_the_layout_mends_it(project, launch):
    save = 'mkdir -p "$0/step_7" && touch "$0/step_7/model.safetensors"'
    project.configure(trainer={"command": ["sh", "-c", save, "{checkpoint_dir}"]})
    layout = '{pattern: "step_{step}", complete: "model.safetensors"}'
    assert f"Set checkpoints.layout to '{layout}'" in launch(status=1).stderr
    launch("--set", f"checkpoints.layout={layout}")
    assert project.published() == ["step_7"]
