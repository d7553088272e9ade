import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from trainflow import starter
from trainflow.config import load_experiment
from trainflow.errors import InputError
from trainflow.jobs.watch import Phase
from trainflow.runs.launch import Mode, Request, action_for, decide, require_same_run
from trainflow.runs.preparing import prepare
from trainflow.runs.registry import find_run, find_runs
from trainflow.runs.run import Identity, Run

TABLE = """
              | launch | attach | retry    | replace | replace-done | fresh
new           | submit | submit | resubmit | submit  | submit       | new run
queued        | attach | attach | attach   | replace | attach       | new run
running       | attach | attach | attach   | replace | attach       | new run
unknown       | attach | attach | attach   | replace | attach       | new run
retrying      | submit | submit | resubmit | replace | submit       | new run
waiting       | attach | attach | resubmit | replace | attach       | new run
finished      | attach | attach | attach   | attach  | new run      | new run
stopped early | attach | attach | resubmit | attach  | attach       | new run
stopped       | submit | attach | resubmit | replace | submit       | new run
cancelled     | attach | attach | resubmit | attach  | attach       | new run
failed        | attach | attach | resubmit | attach  | attach       | new run
dropped       | attach | attach | attach   | attach  | attach       | attach
"""


def test_what_each_mode_does_to_each_phase():
    (_, *modes), *rows = [[cell.strip() for cell in line.split("|")] for line in TABLE.strip("\n").splitlines()]
    assert rows == [[phase, *(action_for(phase, Mode(mode)) for mode in modes)] for phase in Phase]


def prepared(*arguments, **options):
    decision = decide(Request(*arguments, **options))
    for launch in decision.launches:
        prepare(launch, None, decision.freezer)
    return decision.launches[0].run


def test_of_two_launches_that_decided_at_once_the_second_meets_the_firsts_run(project):
    late = decide(Request([project.config], ["trainer.params.lr=2"]))
    prepared([project.config])
    with pytest.raises(InputError, match="holds a run with other settings"):
        prepare(late.launches[0], None, late.freezer)
    late = decide(Request([project.config], mode=Mode.FRESH))
    prepared([project.config], mode=Mode.FRESH)
    with pytest.raises(InputError, match="Another launch has just made a new run"):
        prepare(late.launches[0], None, late.freezer)


def test_two_runs_never_share_a_checkpoint_folder(project):
    project.configure(checkpoints={"dir": "../saves"})
    prepared([project.config])
    with pytest.raises(InputError, match="belongs to the run"):
        decide(Request([project.config], ["name=other"]))
    with pytest.raises(InputError, match=r"checkpoints\.dir: .*saves -> "):
        decide(Request([project.config], ["checkpoints.dir=../elsewhere"]))
    assert prepared([project.config], mode=Mode.FRESH).experiment.checkpoint_dir.name.startswith("saves-20")


def test_users_own_config_in_the_run_folder_is_not_overwritten(project):
    project.run_dir.mkdir(parents=True)
    (project.run_dir / "config.yaml").write_text("mine")
    with pytest.raises(InputError, match="would overwrite"):
        decide(Request([project.config]))


def test_runs_are_found_by_config_folder_name_and_signature_and_a_name_must_be_plain(project, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINFLOW_HOME", str(tmp_path / "home"))
    old, new = prepared([project.config]), prepared([project.config], mode=Mode.FRESH)
    for text in project.config, new.folder, new.name, "toy", new.identity.signature:
        assert find_run(str(text)).folder == new.folder
    assert find_run(str(old.folder)).folder == old.folder
    moved = new.folder.rename(tmp_path / "moved")
    assert find_run(str(moved)).experiment.checkpoint_dir == moved / "checkpoints"
    prepared([project.config], [f"run_dir={tmp_path}/here/twin", "name=twin"])
    prepared([project.config], [f"run_dir={tmp_path}/there/twin", "name=twin"])
    with pytest.raises(InputError, match="could mean 2 runs"):
        find_runs("twin")


def test_dry_run_shows_everything_and_changes_nothing(tmp_path, trainflow_cli, fake_command):
    fake_command("sbatch", "exit 1")
    config = starter.create(tmp_path / "starter")
    before = sorted(tmp_path.rglob("*"))
    arguments = "pretrain", config, "--dry-run", "--set", "resources.executor=auto", "--time", "12:00:00"
    shown, document = trainflow_cli(*arguments).stdout, json.loads(trainflow_cli(*arguments, "--json").stdout)
    for text in "lr: 0.006", "1,048,576", "#SBATCH --time=720", f"{config.parent}/store/starter", "executor is slurm":
        assert text in shown
    assert document["scripts"][0].strip() in shown and document["runs"][0]["plan"]["segments"][-1]["step"] == 256
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("arguments", [["--help"], ["pretrain", "--help"], ["pretrain", "bad.yaml"], ["status"]])
def test_help_and_config_errors_need_no_heavy_import_even_beside_a_users_tasks_py(tmp_path, arguments):
    (tmp_path / "bad.yaml").write_text("name: a\ntrainer: {comand: [x]}\n")
    (tmp_path / "tasks.py").write_text("raise SystemExit('the wrong tasks')")
    command = [sys.executable, "-X", "importtime", f"{sys.prefix}/bin/trainflow", *arguments]
    done = subprocess.run(command, cwd=tmp_path, env={"TRAINFLOW_HOME": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == (2 if "bad.yaml" in arguments else 0) and "Traceback" not in done.stderr
    assert not re.search(r"\| +(prefect|torch|matplotlib)$", done.stderr, re.MULTILINE)


def test_a_plan_for_gpus_that_were_not_counted_goes_on_but_not_with_others(project):
    project.configure(resources={"executor": "slurm", "sbatch": {"gres": "gpu:4"}})
    first = load_experiment(project.config)
    stored = replace(Identity.of(first), world_size=1, steps=[10])
    require_same_run(Run(first, stored))
    with pytest.raises(InputError, match="ranks, which its plan is made for: 1 -> 8"):
        require_same_run(Run(load_experiment(project.config, ["resources.sbatch.gres=gpu:8"]), stored))
