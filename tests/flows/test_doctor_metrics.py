"""What `trainflow doctor` shows of the curve."""

import json

import pytest

from flows.cli.doctor_metrics import check_last_attempt
from tests.support.curves import SAMPLES, append
from trainflow.curves import pattern
from trainflow.drill.verdicts import Grade
from trainflow.runs.run import Run

PATTERN = r"it=(?P<step>\d+) L=(?P<loss>\S+)"


def test_sample_needs_no_config(trainflow_cli, tmp_path):
    log = append(tmp_path / "a.log", "".join(f"step {step}/20  loss {step / 4}\n" for step in range(1, 11)))
    done = trainflow_cli("doctor", "--sample", log, "--json")
    [row] = json.loads(done.stdout)["checks"]
    assert done.returncode == 0 and row["text"].splitlines() == [
        "10 points from the starter's lines, of a run that ends at step 20",
        *["step 1  loss 0.25", "step 2  loss 0.5", "step 3  loss 0.75", "..."],
        *["step 8  loss 2", "step 9  loss 2.25", "step 10  loss 2.5"],
    ]


@pytest.mark.parametrize(
    ("metrics", "text", "status", "words"),
    [
        ({"pattern": PATTERN + r" g=(?P<g>\S+)"}, "it=1 L=2.5 g=7", 0, "step 1  loss 2.5  g 7"),
        ({"jsonl": "{run_dir}/a.jsonl"}, '{"step": 1, "loss": 2.5}', 0, "1 point from the keys 'step' and 'loss'"),
        ({"jsonl": "a.jsonl"}, '{"step": 1, "nll": 2.5}\n' * 2, 1, "It has 'step', 'nll'"),
        ({"jsonl": "a.jsonl"}, '{"step": 1, "loss": 2.5}\n{"step": 2,', 0, "are left out: 1"),
        ({"pattern": PATTERN}, "step 1/9  loss 2.5", 1, "metrics.pattern takes no point"),
        ({"pattern": "(a+)+ " + PATTERN}, "a it=1 L=2\n" + "a" * 60, 1, "too slow"),
        ({}, "hello", 1, "set metrics.pattern"),
        ({"tensorboard": "tb"}, "hello", 2, "is no folder"),
    ],
)
def test_sample_is_read_as_the_config_says(trainflow_cli, project, monkeypatch, tmp_path, metrics, text, status, words):
    monkeypatch.setattr(pattern, "CPU_SECONDS", 0.05)
    project.configure(metrics=metrics)
    done = trainflow_cli("doctor", project.config, "--sample", append(tmp_path / "sample", text))
    assert done.returncode == status and words in done.stdout + done.stderr


def test_sample_may_be_tensorboards_folder(trainflow_cli, project):
    project.configure(metrics={"tensorboard": "{run_dir}/tb"})
    done = trainflow_cli("doctor", project.config, "--sample", SAMPLES)
    assert done.returncode == 0 and "5 points from the tag 'train/loss'" in done.stdout


@pytest.mark.parametrize("name", ["none.log", "."])
def test_sample_that_is_no_file_is_bad_input(trainflow_cli, tmp_path, name):
    done = trainflow_cli("doctor", "--sample", tmp_path / name)
    assert done.returncode == 2 and "--sample" in done.stderr


@pytest.mark.parametrize(
    ("metrics", "text", "grade_before"),
    [
        ({}, "step 7/9  loss 2.5\n", Grade.OK),
        ({"pattern": PATTERN}, "it=7 L=2.5\n", Grade.WARNING),
        ({"jsonl": "{run_dir}/logs/attempt-{attempt}/rank-0.log"}, '{"step": 7, "loss": 2.5}\n', Grade.WARNING),
    ],
)
def test_last_attempt_is_shown_and_is_no_failure(project, metrics, text, grade_before):
    project.configure(metrics=metrics)
    project.submit()
    project.await_end()
    run, log = Run.open(project.run_dir), project.jobs.rank_log(1, 0)
    log.write_text("hello\n")
    assert check_last_attempt(run).grade is grade_before
    append(log, text)
    result = check_last_attempt(run)
    assert result.grade is Grade.OK and "step 7  loss 2.5" in result.text
    for path in log.parent.glob("rank-*.log"):
        path.unlink()
    assert check_last_attempt(run) is None
