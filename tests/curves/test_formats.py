"""The lines of the usual trainers, with nothing set."""

import math

import pytest

from tests.support.curves import SAMPLES, append, byte_by_byte, losses, read_all
from trainflow.curves.points import MOST_VALUES
from trainflow.curves.reading import open_reader
from trainflow.jobs.spec import CurveSource


def megatron(step, loss="lm loss: 7.250000E+00 | ", norm="1.500", skipped=0, nans=0):
    return (
        f" [2025-03-01 10:00:00] iteration {step:8}/{500:8} | consumed samples: {step * 64:12} | "
        "elapsed time per iteration (ms): 812.4 | learning rate: 3.000000E-04 | global batch size:    64 | "
        f"{loss}loss scale: 4096.0 | grad norm: {norm} | number of skipped iterations: {skipped:3} | "
        f"number of nan iterations: {nans:3} |\n"
    )


def titan(step, loss, lead=""):
    return (
        f"[rank0]:[titan] 2025-03-01 10:00:00,123 - root - INFO - \x1b[31m{lead}step: {step:2}  "
        f"\x1b[32mloss: {loss:8.5f}  \x1b[38;2;180;60;0mgrad_norm:  1.2500  \x1b[36mmemory:  1.39GiB(1.46%)  "
        "\x1b[34mtps: 12,345  \x1b[36mtflops: 1,020.50  \x1b[35mmfu: 41.50%\x1b[39m\n"
    )


def open_lm(epoch, samples, loss):
    return (
        f"2025-03-01,10:00:00 | INFO | Train Epoch: {epoch} [{samples:>4}/1600 ({samples // 16}%)] Loss: {loss} "
        "Data (t): 0.010 Batch (t): 0.400, 81920.0/s, 10240.0/s/gpu LR: 0.000300 \n"
    )


def bar(step, total=50, name=""):
    return f"\r{name}{100 * step // total:3}%|██▍       | {step}/{total} [00:01<00:09,  4.00it/s]"


def hf4(loss, norm=1.5):
    return f"\r      \r{{'loss': {loss}, 'grad_norm': {norm}, 'learning_rate': 5e-05, 'epoch': 0.1}}\n"


@pytest.fixture
def log(tmp_path):
    return tmp_path / "rank-0.log"


@pytest.fixture
def taken(log):
    def take(text, **options):
        reader = open_reader(CurveSource(), [append(log, text)], **options)
        return read_all(reader, is_last=True), reader

    return take


@pytest.mark.parametrize(
    ("text", "trainer", "final_step", "others"),
    [
        (megatron(8), "Megatron", 500, {"lr": 3e-4, "grad_norm": 1.5, "step_ms": 812.4, "loss_scale": 4096}),
        ("total steps 90 (warmup 2)\n" + titan(8, 7.25), "torchtitan", 90, {"tps": 12345, "mfu": 41.5}),
        ("step:  8  loss:  7.2500  memory:  1.39GiB(1.46%)  wps: 900  mfu: N/A\n", "torchtitan", None, {"tps": 900}),
        ("iter 8: loss 7.2500, time 20.50ms, mfu -100.00%\n", "nanoGPT", None, {"step_ms": 20.5}),
        (bar(7) + hf4(7.25) + bar(8), "Hugging Face Trainer", 50, {"lr": 5e-5, "grad_norm": 1.5, "epoch": 0.1}),
        ("step 8/256  loss 7.2500\n", "the starter", 256, {}),
    ],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_usual_line_gives_a_point(taken, text, trainer, final_step, others, line_end):
    points, reader = taken(text.replace("\n", line_end))
    assert losses(points) == [(8, 7.25)] and others.items() <= points[0].others.items()
    assert (reader.name, reader.final_step) == (f"{trainer}'s lines in the log of rank 0", final_step)
    assert not reader.problem


@pytest.mark.parametrize(
    "text",
    [
        " validation loss at iteration 100 | lm loss value: 7.1E+00 | lm loss PPL: 1.2E+03 |\n",
        titan(8, 7.25, lead="validate "),
        titan(8, -1),
        "step 250: train loss 1.9000, val loss 2.0000\n",
        "Train Epoch: 1 [640/60000 (1%)]\tLoss: 1.500000\n",
        "Training exiting due to NaN value\n",
        "{'eval_loss': 2.0, 'epoch': 1.0}\n" + bar(8),
        "{'train_runtime': 9.0, 'train_loss': 2.0}\n" + bar(50),
        hf4(2.0) + bar(0, 7) + bar(3, 7),
        hf4(2.0) + bar(3, 7, "Loading checkpoint shards: "),
    ],
)
def test_what_is_no_training_loss_gives_no_point(taken, text):
    points, reader = taken(text)
    assert (points, reader.name, reader.problem) == ([], "", "")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("plain", [(2, 3.038), (4, 3.044), (6, 3.021), (8, 3.034), (10, 3.028), (12, 3.031)]),
        ("resumed", [(8, 3.034), (10, 3.028), (12, 3.031)]),
        ("nan", [(2, 3.038), (4, 3.044), (6, 3.021), (8, "nan"), (10, "nan"), (12, "nan")]),
    ],
)
def test_real_hugging_face_output_gives_one_curve_wherever_it_is_cut(log, name, expected):
    sample = SAMPLES / f"hf-{name}.log"
    assert losses(read_all(open_reader(CurveSource(), [sample]), is_last=True)) == expected
    reader = open_reader(CurveSource(), [log])
    assert losses(byte_by_byte(reader, log, sample.read_bytes())) == expected
    assert (reader.final_step, reader.problem) == (12, "")


def test_hugging_face_without_a_bar_says_how_to_get_one(taken):
    points, reader = taken((SAMPLES / "hf-nobar.log").read_bytes())
    assert not points and "disable_tqdm=False" in reader.problem


def test_hugging_face_point_does_not_wait_for_the_bars_next_redraw(log):
    reader = open_reader(CurveSource(), [append(log, bar(0) + hf4(2.0) + bar(30))])
    assert losses(reader.read()) == [(30, 2.0)]


def test_hugging_face_bar_may_have_a_ranks_prefix(taken):
    text = (hf4(2.0) + bar(3)).replace("\r", "\n[default0]:")
    assert losses(taken(text)[0]) == [(3, 2.0)]


def test_hugging_face_skipped_fp16_step_keeps_its_loss(taken):
    text = hf4(2.0, "nan") + bar(1) + hf4(0.0, 0.0) + bar(2) + hf4(0.0, "nan") + bar(3)
    assert losses(taken(text)[0]) == [(1, 2.0), (2, 0.0), (3, "nan")]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (megatron(2, "", skipped=1), []),
        (megatron(2, "lm loss: 0.000000E+00 | ", skipped=1), []),
        (megatron(2, skipped=1, nans=1), [(2, 7.25)]),
        (megatron(2, "", skipped=1, nans=1), [(2, "nan")]),
        (megatron(2, "", norm="nan"), [(2, "nan")]),
        (megatron(2, "z_loss: 1.0E-02 | ", norm="nan"), [(2, "nan")]),
        (megatron(2)[:150], []),
        (megatron(2, "lm loss: INF | "), [(2, math.inf)]),
    ],
)
def test_megatron_tells_a_skipped_iteration_from_nan(taken, line, expected):
    assert losses(taken(megatron(1) + line)[0]) == [(1, 7.25), *expected]


def test_megatron_that_skips_every_iteration_has_no_loss_left(taken):
    text = megatron(1) + "".join(megatron(step, "", skipped=1) for step in range(2, 34))
    assert losses(taken(text)[0]) == [(1, 7.25), (32, "nan"), (33, "nan")]


def test_megatron_loss_of_another_name_is_not_taken_for_nan(taken):
    assert losses(taken(megatron(1, "sft loss: 2.0 | "))[0]) == [(1, 2.0)]


def test_megatron_lines_with_no_known_loss_give_no_point(taken):
    assert not taken("".join(megatron(step, "mse: 2.0 | ") for step in range(1, 50)))[0]


def test_megatron_line_that_never_has_a_loss_gives_no_point(taken):
    assert taken(megatron(1, "reward: 2.0 | "))[0] == []


def test_only_a_few_values_are_kept_and_only_numbers(taken):
    fields = "lm loss: 2.0 | eta: 1:02:03 | mode: fast | " + "".join(f"v{one}: {one} | " for one in range(40))
    [point], _ = taken(megatron(1, fields))
    assert len(point.others) == MOST_VALUES and point.others["grad_norm"] == 1.5
    assert not any(name.startswith(("eta", "mode")) for name in point.others)


@pytest.mark.parametrize(("resume_step", "before"), [(None, 200), (207, 207)])
def test_open_lm_step_is_worked_out(taken, resume_step, before):
    lines = [open_lm(2, 16, 5.0), open_lm(2, 336, 4.0), open_lm(2, 1600, 3.0), open_lm(3, 16, 2.0)]
    lines += [open_lm(3, 336, "nan"), "2025-03-01,10:00:09 | INFO | Training exiting due to NaN value\n"]
    points, _ = taken("".join(lines), resume_step=resume_step)
    expected = [(1, 5.0), (21, 4.0), (100, 3.0), (101, 2.0), (121, "nan"), (122, "nan")]
    assert losses(points) == [(before + step, loss) for step, loss in expected]


@pytest.mark.parametrize(
    ("text", "loss"), [("nan", "nan"), ("NaN", "nan"), ("-inf", -math.inf), ("Infinity", math.inf), ("1e-3", 0.001)]
)
def test_spellings_of_a_loss(taken, text, loss):
    assert losses(taken(f"iter 3: loss {text}, time 1.00ms\n")[0]) == [(3, loss)]
