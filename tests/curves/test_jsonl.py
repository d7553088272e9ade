"""A file with a JSON object for each logged step."""

import json
import time

import pytest

from tests.support.curves import append, byte_by_byte, losses, read_all
from trainflow.curves.points import MOST_VALUES
from trainflow.curves.reading import open_reader, written_so_far
from trainflow.jobs.spec import CurveSource


def rows(*steps, loss=2.5):
    return "".join(json.dumps({"step": step, "loss": loss}) + "\n" for step in steps)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "out" / "log.jsonl"


@pytest.fixture
def attempt(file):
    def begin(resume_step=None, **keys):
        source = CurveSource(jsonl=str(file), **keys)
        return open_reader(source, [], began=time.time(), resume_step=resume_step, skip=written_so_far(source))

    return begin


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        ({"step": 3, "loss": 2.5, "learning_rate": 0.1, "note": "a", "done": False, "sizes": [1]}, {}),
        ({"Iteration": "3", "Train Loss": "2.5", "LR": 0.1}, {}),
        ({"_step": 3.0, "train": {"loss": 2.5, "lr": 0.1}}, {}),
        ({"step": 1, "global_step": 3, "loss": 9, "train/loss": 2.5, "lr": 0.1}, {}),
        ({"step": 1, "N": 3, "loss": 9, "a": {"nll": 2.5}, "lr": 0.1}, {"step": "n", "loss": "a.nll"}),
    ],
)
def test_keys_are_found(file, attempt, row, keys):
    reader = attempt(**keys)
    append(file, json.dumps(row) + "\n")
    [point] = reader.read()
    assert (point.step, point.loss, point.others["lr"]) == (3, 2.5, 0.1)
    assert point.others.keys() <= {"lr", "global_step"} and str(file) in reader.name


def test_null_beside_what_each_row_of_training_has_is_nan(file, attempt):
    reader = attempt()
    append(file, '{"step": 1, "loss": 2, "best_val_loss": 3}\n{"step": 2, "loss": null, "best_val_loss": 3}\n')
    assert losses(reader.read()) == [(1, 2), (2, "nan")]


def test_only_whole_rows_of_training_count(file, attempt):
    text = [
        '\ufeff{"step": 1, "loss": 2.5, "max_steps": 90}',
        "",
        '{"step": 2, "lo',
        "[1, 2]",
        "[" * 1500,
        '{"step": 2, "eval_loss": 3, "loss": null}',
        '{"step": 2, "split": "val", "loss": 3}',
        '{"step": 2.5, "loss": 3}',
        '{"step": true, "loss": 3}',
        '{"step": 1e30, "loss": 3}',
        '{"step": 3, "loss": NaN}',
        '{"step": 4, "loss": "nan"}',
        '{"step": 5, "loss": null}',
        '{"step": 6, "loss": 0.0, "grad_norm": NaN}',
        '{"step": 7, "train_loss": 3}',
        '{"step": 8, "loss": 1e-3}',
    ]
    reader = attempt()
    points = byte_by_byte(reader, file, "\r\n".join(text).encode())
    assert losses(points) == [(1, 2.5), (3, "nan"), (4, "nan"), (5, "nan"), (6, "nan"), (8, 0.001)]
    assert (reader.final_step, reader.problem) == (90, "")


@pytest.mark.parametrize("torn", ["", '{"step": 4, "lo'])
def test_rows_of_earlier_attempts_are_skipped(file, attempt, torn):
    append(file, rows(1, 2, 3) + torn)
    reader = attempt()
    append(file, rows(2, 3, loss=1))
    assert losses(reader.read()) == [(2, 1), (3, 1)]


@pytest.mark.parametrize("count", [1, 3, 30])
def test_file_that_is_written_anew_is_read_from_its_start(file, attempt, count):
    append(file, rows(1, 2, 3))
    reader = attempt()
    assert reader.read() == []
    file.write_text(rows(*range(4, 4 + count)))
    assert [point.step for point in reader.read()] == list(range(4, 4 + count))


def test_file_that_is_longer_again_by_the_first_poll_is_read_from_its_start(file, attempt):
    append(file, rows(1, 2))
    reader = attempt()
    file.write_text(rows(10, 20, 30))
    assert [point.step for point in reader.read()] == [10, 20, 30]


def test_rows_that_a_trainer_keeps_up_to_its_checkpoint_are_not_this_attempts(file, attempt):
    append(file, rows(1, 2, 3, 4))
    reader = attempt(resume_step=2)
    append(file.with_name("new"), rows(1, 2) + rows(3, loss=1)).replace(file)
    assert losses(reader.read()) == [(3, 1)]


def test_usual_values_are_among_those_kept(file, attempt):
    reader = attempt()
    append(file, json.dumps({"step": 1, "loss": 2, **{f"v{one}": one for one in range(50)}, "grad_norm": 3}))
    [point] = reader.read(is_last=True)
    assert len(point.others) == MOST_VALUES and point.others["grad_norm"] == 3


def test_file_with_no_loss_names_its_keys(file, attempt):
    reader = attempt()
    append(file, '{"step": 1, "nll": 2}\n')
    assert reader.read() == [] and not reader.problem
    append(file, '{"step": 2, "nll": 2}\n' * 100)
    assert read_all(reader) == [] and "'step', 'nll'" in reader.problem and "metrics.loss" in reader.problem


def test_file_that_never_comes_is_a_problem_after_a_while(file, attempt):
    young, old = attempt(), open_reader(CurveSource(jsonl=str(file)), [], began=time.time() - 3600)
    assert young.read() == old.read() == []
    assert not young.problem and f"there is no {file}" in old.problem
