import csv
import json
import math

import pytest
from markdown_it import MarkdownIt

from tests.support.waiting import wait_for
from trainflow.checkpoints.aside import SetAside
from trainflow.config.checkpoints import Best
from trainflow.curves.points import Save
from trainflow.curves.traces import SAVES, path_of, save_line
from trainflow.errors import InputError
from trainflow.evaluations.scores import DEFINITION, SCORE, CheckpointId, Score
from trainflow.jobs.watch import Phase, observe
from trainflow.lifecycle.ranking import Reach, common_step, criterion_for, last_step_of_all, ranks
from trainflow.lifecycle.ranking_table import escaped, rounded
from trainflow.records import write_record

NAN = math.nan
TRAINER = """
import sys
lr = float(sys.argv[1])
for step in range(5, 45, 5):
    if lr == 3 and step > 10:
        sys.exit(1)
    print(f"step {step}/40  loss {lr + 1 / step:.4f}", flush=True)
"""


@pytest.mark.parametrize(
    ("runs", "step"),
    [
        ({"finished": [[10, 20], [10, 20, 30]]}, 20),
        ({"finished": [[10, 20, 30], [10, 20, 30]], "failed": [[10]], "dropped": [[10, 20]], "queued": [[]]}, 30),
        ({"finished": [[10, 90]], "running": [[10]]}, 90),
        ({"finished": [[10, 60, 90]], "running": [[10, 60]]}, 60),
        ({"finished": [[10, 20, 90]], "running": [[10, 20], [10, 20]]}, 20),
        ({"finished": [[10, 90], [10, 90], [10]]}, 10),
        ({"finished": [[10, 20], [10, 20], [15]]}, 20),
        ({"failed": [[10, 20, 30], [10, 20], [1]], "dropped": [[10]]}, 20),
        ({"dropped": [[10, 20], [10]]}, 10),
    ],
)
def test_common_step(runs, step):
    assert common_step([Reach(Phase(phase), steps) for phase, own in runs.items() for steps in own]) == step


def test_training_loss_is_compared_where_the_shortest_run_that_counts_ends():
    assert last_step_of_all([Reach(Phase.FINISHED, [90]), Reach(Phase.RUNNING, [77]), Reach(Phase.FAILED, [50])]) == 77


@pytest.mark.parametrize(
    ("scores", "best", "asked", "chosen"),
    [
        (["a/n", "a/acc_stderr", "a/acc_norm", "a/loss"], None, (), ("a/acc_norm", "max")),
        (["a/loss", "a/x"], ("a/x", "max"), (), ("a/x", "max")),
        (["a/t/acc"], ("a/results/t/acc", "min"), (), ("a/t/acc", "min")),
        (["a/loss", "a/x"], ("a/x", "max"), ("loss",), ("a/loss", "min")),
        (["a/loss", "a/x"], ("a/x", "max"), ("x",), ("a/x", "max")),
        (["a/loss"], None, (None, "max"), ("a/loss", "max")),
        (["a/x"], ("a/y", "max"), (), ("training_loss", "min")),
        (["a/x"], None, ("a/x",), "Add --mode"),
        (["a/x", "b/x"], None, ("x",), "one of a/x, b/x"),
        (["a/x"], None, ("y",), "one of a/x, training_loss"),
    ],
)
def test_what_ranks(scores, best, asked, chosen):
    best = best and Best(metric=best[0], mode=best[1])
    if isinstance(chosen, str):
        with pytest.raises(InputError, match=chosen):
            criterion_for(scores, True, best, *asked)
    else:
        criterion = criterion_for(scores, True, best, *asked)
        assert (criterion.metric, criterion.mode) == chosen


def test_ties_share_a_rank_and_what_is_no_number_has_none():
    values = [2.0, NAN, 1.0, None, 1.0, -math.inf]
    assert ranks(values, "min") == [3, None, 1, None, 1, None] and ranks(values, "max") == [1, None, 2, None, 2, None]


@pytest.mark.parametrize(
    ("values", "apart", "cells"),
    [
        ([2.34567, 12.0, None, NAN], False, ["2.346", "12.000", "", "NaN"]),
        ([2.00001, 2.00002, 2.00002], False, ["2.000"] * 3),
        ([2.00001, 2.00002, 2.00002], True, ["2.00001", "2.00002", "2.00002"]),
        ([0.0, 0.25, 1e30], True, ["0.0000", "0.2500", "1.000e+30"]),
        ([1e-7, 0.5], True, ["1.000e-07", "5.000e-01"]),
        ([1000.0, 0.0], True, ["1000", "0"]),
    ],
)
def test_rounding(values, apart, cells):
    assert rounded(values, apart=apart) == cells


@pytest.mark.parametrize("text", ["a|b", r"a\|b", "*a* _b_ c_d", "<b>&amp;", "[a](b) `c` ~~d~~", "__a__", "\\"])
def test_text_stays_text_in_a_markdown_table(text):
    tokens = MarkdownIt("js-default", {"html": True}).parse(f"| a | b |\n|---|---|\n| {escaped(text)} | end |\n")
    cells = [[(one.type, one.content) for one in token.children] for token in tokens if token.type == "inline"]
    assert cells[2:] == [[("text", text)], [("text", "end")]]


def give_score(run, step, name=None, origin="", **metrics):
    """As a run has it that was scored before it moved."""
    pair = run.folder / "evaluations" / "val" / "form" / (name or f"step-{step}")
    write_record(pair.parent / DEFINITION, {"used": 1, "settings": {}})
    write_record(
        pair / SCORE, Score(run.name, "val", CheckpointId(pair.name, step, origin), "done", metrics).to_record()
    )
    (pair / "jobs").mkdir()


def test_report_ranks_a_sweep_at_one_step_and_says_who_is_left_out(project, trainflow_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINFLOW_HOME", str(tmp_path / "home"))
    (project.folder / "train.py").write_text(TRAINER)
    trainer = {"command": ["{python}", "-S", "train.py", "0"]}
    project.configure(trainer=trainer, sweep={"trainer.command.3": [2, 1, 3, 4]}, recovery={"max_failures": 1})
    two, one, crashed, diverged = runs = project.submit()
    wait_for(lambda: all(status.phase.is_over for status in observe([run.jobs for run in runs])), "the sweep")

    def report(*arguments):
        done = trainflow_cli("report", project.config, *arguments, "--json")
        found = json.loads(done.stdout)
        rows = [(row["rank"], row["swept"]["trainer.command.3"], row["training_loss"]) for row in found["runs"]]
        return found["metric"], found["step"], rows

    assert report() == ("training_loss", 40, [(1, "1", 1.025), (2, "2", 2.025), (3, "4", 4.025), (None, "3", None)])
    assert report("--step", "9")[2][2] == (3, "3", 3.2)
    assert "training_loss_step" in (two.reports / "ranking.md").read_text()

    # The checkpoints count epochs, of 20 steps each.
    for run, losses in (two, [5, 1.23456]), (one, [4, 2.5]), (crashed, [0.1]), (diverged, [3, NAN]):
        for epoch, loss in enumerate(losses, 1):
            give_score(run, epoch, loss=loss, **{"a|b": 1})
            with path_of(run.jobs, 1, SAVES).open("a") as saves:
                saves.write(save_line(Save(f"step-{epoch}", epoch, epoch, 20 * epoch)))
    give_score(crashed, 2, "theirs", origin="/elsewhere", loss=0)
    give_score(crashed, 2, loss=0)
    crashed.scanner().aside.add(SetAside("step-2", 2, "it diverged"))
    shown = trainflow_cli("report", "toy", "--csv", tmp_path / "table.csv").stdout
    assert "Ranked by val/loss at step 2, lowest first" in shown and "2 of 4 have no rank" in shown
    assert list(csv.reader((tmp_path / "table.csv").read_text().splitlines())) == [
        [
            "rank",
            "run",
            "command.3",
            "step",
            "val/loss",
            "val/a|b",
            "training_loss",
            "training_loss_step",
            "state",
            "note",
        ],
        ["1", two.name, "2", "2", "1.23456", "1.0", "2.025", "40", "finished", ""],
        ["2", one.name, "1", "2", "2.5", "1.0", "1.025", "40", "finished", ""],
        ["", crashed.name, "3", "2", "", "", "", "", "failed", "no val/loss at step 2; its last is at step 1"],
        ["", diverged.name, "4", "2", "NaN", "1.0", "4.025", "40", "finished", "val/loss is NaN"],
    ]
    assert f"| 1 | {two.name} | 2 | **1.235** | 1 | 2.025 | 40 |  |" in (two.reports / "ranking.md").read_text()
    by_loss = json.loads(trainflow_cli("report", one.name, two.name, "--metric", "training_loss", "--json").stdout)
    assert [(row["name"], row["scores"]["val/loss"]) for row in by_loss["runs"]] == [
        (one.name, 2.5),
        (two.name, 1.23456),
    ]
    for flags, error in (["--step", 7], "nearest are 1, 2"), (["--csv", tmp_path / "no/a"], "not a folder"):
        done = trainflow_cli("report", "toy", *flags)
        assert done.returncode == 2 and error in done.stderr
