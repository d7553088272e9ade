"""Evaluations that come later, from a file of their own, or for someone else's checkpoint."""

import json
import shutil
import signal

import pytest

from tests.support.project import evaluation
from tests.support.waiting import wait_for
from trainflow.config import load_experiment
from trainflow.config.document import dump_document
from trainflow.config.evaluation import Evaluation
from trainflow.config.resources import Resources
from trainflow.evaluations.pairs import settings_of
from trainflow.evaluations.scores import CheckpointId, Score
from trainflow.runs.run import Identity, Run
from trainflow.stored.stored_run import StoredRun
from trainflow.stored.summary import current_scores


def ran(project, **facts):
    return sorted(event["step"] for event in project.events("evaluate", **facts))


def trained(project):
    project.submit()
    project.await_end()


def test_live_flow_tells_of_an_added_evaluation_and_takes_up_a_later_launchs(project, prefect_server, trainflow_cli):
    project.configure(evaluations=[evaluation("old")])
    project.script(steps=4, hold=3, answers={"1": "wait"})
    first = project.start()
    wait_for(lambda: 1 in ran(project), "an evaluation that stays under way")
    project.await_hold()
    changed = evaluation("old", command=[*evaluation()["command"][:-1], "changed"])
    project.configure(evaluations=[changed, evaluation("new")])
    wait_for(lambda: "has gained new" in first.said() and "trainflow pretrain" in first.said(), "the advice")
    assert "will not get old, new" in trainflow_cli("evaluate", project.config, "--dry-run").stderr
    assert not ran(project, name="new")

    second = project.start()
    wait_for(lambda: "takes up old, new" in second.said() and "So does the flow" in second.said(), "the second flow")
    wait_for(lambda: "has added or changed new" in first.said(), "the first flow to take it up")
    second.send_signal(signal.SIGINT)
    second.wait()
    project.script(answers={})
    wait_for(lambda: "has added or changed old" in first.said(), "the first flow to take up the changed one")
    project.script(hold=None)
    assert first.wait() == 0
    assert ran(project, name="new") == ran(project, name="changed") == [1, 2, 3, 4]
    assert max(ran(project, name="old")) < 3


def test_someone_elses_checkpoint_is_shown_and_lands_nowhere(project, prefect_server, trainflow_cli, launch, tmp_path):
    project.script(steps=9)
    launch("--set", "name=other")
    theirs = shutil.copytree(project.folder / "runs/other/checkpoints/opt_step-9", tmp_path / "theirs/opt_step-9")
    project.script(steps=1)
    project.configure(evaluations=[evaluation()], checkpoints={"best": {"metric": "score/loss", "mode": "min"}})
    launch()
    for arguments in (
        [project.run_dir, "--set", f"checkpoints.dir={theirs.parent}"],
        [project.config, "--checkpoint", project.folder / "store/other/opt_step-9"],
        [project.config, "--checkpoint", theirs, "--set", "evaluations.0.env.ANOTHER=form"],
    ):
        done = trainflow_cli("evaluate", *arguments, "--csv", tmp_path / "asked.csv")
        assert done.returncode == 0 and "opt_step-9" in done.stdout and "opt_step-1" not in done.stdout, done.stderr
        assert (tmp_path / "asked.csv").read_text().count("opt_step-9,9,score,loss,0.111") == 1
    assert json.loads(trainflow_cli("status", project.run_dir, "--json").stdout)["runs"][0]["metrics"]
    assert "is opt_step-1" in trainflow_cli("evaluate", project.config).stdout
    store = project.folder / "store/toy"
    for place in project.run_dir, f"file://{store}":
        shown = trainflow_cli("status", place, "--csv", tmp_path / "own.csv").stdout
        assert (tmp_path / "own.csv").read_text().splitlines()[1:] == ["toy,opt_step-1,1,score,loss,1.0"]
        assert "opt_step-9" not in shown
    files = [path for path in (*store.rglob("*"), *project.run_dir.glob("reports/*")) if path.is_file()]
    assert not [path for path in files if "opt_step-9" in str(path) or b"opt_step-9" in path.read_bytes()]

    records = StoredRun.at(str(store), None).require_records()
    [own] = [name for name in records.files if name.endswith("score.json")]
    earlier = Score("toy", "score", CheckpointId("x-0123abcd", 9, str(theirs)), "done", {"loss": 0.1})
    records.files[own.replace("opt_step-1", "x-0123abcd")] = earlier.to_record()
    assert [score.checkpoint.name for score in current_scores(records)] == ["opt_step-1"]


def test_file_with_no_trainer_scores_any_checkpoint_or_a_runs_own(project, prefect_server, trainflow_cli, launch):
    trained(project)
    file = project.folder / "scoring.yaml"
    file.write_text(dump_document({"name": "toy", "evaluations": [evaluation()]}))
    done = trainflow_cli("evaluate", file, "--json")
    assert [score["checkpoint"] for score in json.loads(done.stdout)["scores"]] == ["opt_step-3"], done.stderr
    assert not (project.run_dir / "exports").exists()
    done = trainflow_cli("pretrain", file)
    assert done.returncode == 2 and "trainer: is required" in done.stderr

    file.write_text(dump_document({"evaluations": [evaluation()]}))
    done = trainflow_cli("evaluate", file)
    assert done.returncode == 2 and "runs/scoring/checkpoints" in done.stderr and "--checkpoint PATH" in done.stderr
    for step in 1, 2:
        checkpoint = project.run_dir / f"checkpoints/opt_step-{step}"
        assert trainflow_cli("evaluate", file, "--set", "name=later", "--checkpoint", checkpoint).returncode == 0
    assert (project.folder / "runs/later/reports/evaluations.csv").read_text().count("score,loss") == 2
    launch("--set", "name=later")
    assert "score/loss" not in trainflow_cli("status", project.folder / "runs/later").stdout


def test_like_trainer_gives_its_setup_and_its_variables(project, prefect_server, trainflow_cli):
    env = {"A": "{params.lr}", "B": "9"}
    project.configure(trainer={"env": env, "params": {"lr": 1}}, resources={"setup": ["export C=3"]})
    trained(project)
    script = """echo "{\\"all\\": ${A:-0}$B${C:-0}$1}" >"$0/metrics.json\""""
    own = {"command": ["sh", "-c", script, "{output_dir}", "{params.lr}"], "params": {"lr": 4}, "env": {"B": "2"}}
    project.configure(evaluations=[evaluation("like", **own, like_trainer=True)])
    done = trainflow_cli("evaluate", project.config, "--json")
    assert [score["metrics"] for score in json.loads(done.stdout)["scores"]] == [{"all": 1234}], done.stderr


def test_like_trainer_takes_the_container_and_not_the_size_and_changes_no_other_digest(project):
    arguments = ["--gpus-per-task=8", "--container-image", "a.sqsh", "--mpi=pmix", "wrap", "-x"]
    training = Resources(nodes=4, setup=["a"], python="/p", srun_args=arguments)
    given = Evaluation(**evaluation(resources={"setup": ["b"], "gpus": 1}), like_trainer=True).resources_beside(
        training
    )
    assert given == Resources(gpus=1, setup=["a", "b"], python="/p", srun_args=[*arguments[1:3], "wrap", "-x"])
    project.configure(evaluations=[evaluation()])
    experiment = load_experiment(project.config)
    assert settings_of(Run(experiment, Identity.of(experiment)), experiment.evaluations[0]).keys() == {"command"}
    assert "like_trainer" not in experiment.resolved()["evaluations"][0]


def test_dry_run_shows_each_pair_and_changes_nothing(project, trainflow_cli, fake_command):
    trained(project)
    fake_command("sbatch", "exit 1")
    there = evaluation("there", resources={"executor": "slurm", "time": 7})
    there["command"] += ["--password={params.password}"]
    project.configure(evaluations=[evaluation(), there | {"params": {"password": "hunter2"}}])
    before = sorted(project.folder.rglob("*"))
    done = trainflow_cli("evaluate", project.config, "--dry-run", "--checkpoint", "all")
    for text in "#SBATCH --time=7", "--array=0-2", "opt_step-3' there", "this machine":
        assert text in done.stdout, done.stderr
    pairs = json.loads(trainflow_cli("evaluate", project.config, "--dry-run", "--json").stdout)["pairs"]
    assert [(pair["step"], pair["action"], pair["executor"]) for pair in pairs] == [
        (3, "run", "local"),
        (3, "run", "slurm"),
    ]
    assert "hunter2" not in done.stdout and sorted(project.folder.rglob("*")) == before


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_evaluate_refuses_a_script_that_is_not_there(project, trainflow_cli, flags):
    project.configure(evaluations=[evaluation(command=["{python}", "toy_evalaution.py"])])
    done = trainflow_cli("evaluate", project.config, *flags)
    assert done.returncode == 2 and "Did you mean toy_evaluation.py?" in done.stderr
