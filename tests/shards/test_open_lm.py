"""`open_lm_plans.json` holds the answers of open_lm's own functions, run unmodified. Its `format` says how."""

import json
import math
import random
import shlex
import subprocess
from pathlib import Path

import fsspec
import numpy as np
import pytest
from braceexpand import braceexpand
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry

from tests.shards.sources import column, plan, steps, warning, write_rows, write_sizes
from trainflow.config.data import Data
from trainflow.errors import InputError
from trainflow.shards import make_plan, open_lm
from trainflow.shards.open_lm import get_shards_for_chunk, get_string_for_epoch

CASES = json.loads(Path(__file__).with_name("open_lm_plans.json").read_text())["cases"]
ERRORS = {
    "exhausted": IndexError,
    "pass_too_small": ValueError,
    "weights_length": AssertionError,
    "passes_not_synced": AssertionError,
}


def cases(kind):
    return pytest.mark.parametrize("case", [pytest.param(c, id=c["id"]) for c in CASES if c["kind"] == kind])


@pytest.fixture
def serve(monkeypatch):
    """Put rows at any path or s3:// URL, in memory."""

    class Anywhere(MemoryFileSystem):
        cachable = False

    Anywhere.store, Anywhere.pseudo_dirs = {}, [""]
    Anywhere._strip_protocol = classmethod(lambda _, path: "/" + path.removeprefix("s3://").lstrip("/"))
    for protocol in "file", "s3":
        monkeypatch.setitem(_registry, protocol, Anywhere)

    def serve(*sources):
        for source in sources:
            with fsspec.open(source["path"], "w") as file:
                file.writelines(json.dumps(row) + "\n" for row in source["manifest"])
        return [source["path"] for source in sources]

    return serve


def expand(string):
    """As WebDataset does."""
    return [url for part in string.split("::") for url in braceexpand(part)]


def urls(string):
    return [shlex.split(url)[3] if url.startswith("pipe:") else url for url in expand(string)]


def epoch(args, paths, starts):
    rest = (args[key] for key in ("weights", "workers", "world_size", "multi_epoch", "seed"))
    return get_string_for_epoch(args["num_samples"], starts, paths, *rest)


@cases("epoch")
def test_epoch_is_open_lms(case, serve):
    args, expected, paths = case["args"], case["expected"], serve(*case["sources"])
    if "error" in expected:
        with pytest.raises(ERRORS[expected["error"]]):
            epoch(args, paths, args["starting_points"])
    else:
        answer = epoch(args, paths, args["starting_points"])
        assert json.dumps(answer) == json.dumps([expected["shard_strings"], expected["samples"], expected["next"]])


@cases("chunk")
def test_chunk_is_open_lms(case, serve):
    args, (path,) = case["args"], serve(*case["sources"])
    answer = get_shards_for_chunk(args["num_samples"], args["chunk"], path, args["seed"])
    assert answer == (case["expected"]["shards"], case["expected"]["samples"])


@cases("schedule")
def test_whole_run_is_open_lms(case, serve):
    args, expected, paths = case["args"], case["expected"]["checkpoints"], serve(*case["sources"])
    cursors = [0] * len(paths)
    for checkpoint in expected:
        strings, samples, cursors = epoch(args, paths, cursors)
        assert (strings, samples, cursors) == (checkpoint["shard_strings"], checkpoint["samples"], checkpoint["next"])

    data = Data(
        sources=[{"manifest": p, "weight": w} for p, w in zip(paths, args["weights"] or [1] * len(paths), strict=True)],
        samples_per_checkpoint=args["num_samples"],
        checkpoints=args["epochs"],
        multi_pass=args["multi_epoch"],
        rules="open_lm",
        **{key: args[key] for key in ("global_batch_size", "seq_len", "workers", "seed")},
    )
    if "error" in case["expected"]:
        with pytest.raises(
            InputError, match=f"segment {len(expected) + 1} would run out.*step {expected[-1]['steps']} "
        ):
            make_plan(data, args["world_size"])
        return
    document = make_plan(data, args["world_size"]).to_json()
    assert [(s["step"], s["tokens"]) for s in document["segments"]] == [(c["steps"], c["tokens"]) for c in expected]
    assert column(document, "shards") == [list(map(urls, c["shard_strings"])) for c in expected]
    assert column(document, "samples") == [c["samples"] for c in expected]
    assert column(document, "next") == [c["next"] for c in expected]


def one_shard_at_a_time(sizes, needs, starts, round_size, seed):
    """The lock step in its plainest form. Indexing past a source's end raises the IndexError."""
    orders = [[source[row] for row in np.random.default_rng(seed).permutation(len(source))] for source in sizes]
    taken = [[] for _ in sizes]
    while len(taken[0]) < round_size or any(sum(got) < need for got, need in zip(taken, needs, strict=True)):
        for got, order, start in zip(taken, orders, starts, strict=True):
            got.append(order[start + len(got)])
    kept = len(taken[0]) // round_size * round_size
    return [sum(got[:kept]) for got in taken], [start + kept for start in starts]


def test_lock_step_agrees_with_taking_one_shard_at_a_time(tmp_path):
    rng, outcomes = random.Random(0), set()
    sizes = [[rng.choice([0, 1, 7, 50, 50, 50]) for _ in range(length)] for length in (30, 22, 40)]
    paths = [write_sizes(tmp_path / str(index), source) for index, source in enumerate(sizes)]
    for seed in range(400):
        weights, starts = [rng.choice([1, 2]), rng.choice([0, 1]), rng.choice([-0.5, 3])], rng.choices(range(20), k=3)
        samples, workers = rng.randrange(900), rng.randint(1, 4)
        needs = [math.ceil(weight * samples / sum(weights)) for weight in weights]
        try:
            expected = one_shard_at_a_time(sizes, needs, starts, workers, seed)
        except IndexError:
            outcomes.add("ran out")
            with pytest.raises(IndexError):
                get_string_for_epoch(samples, starts, paths, weights, workers, 1, shard_shuffle_seed=seed)
        else:
            outcomes.add("planned")
            assert get_string_for_epoch(samples, starts, paths, weights, workers, 1, False, seed)[1:] == expected
    assert outcomes == {"ran out", "planned"}


ODD_NAMES = ["x$(touch marker)", "`touch marker`", "a;touch marker", "it's", 'a "b"', "a,b", "{1..3}", "a::b", "a\\b"]


@pytest.mark.parametrize("count", [1, len(ODD_NAMES) - 1, len(ODD_NAMES)])
@pytest.mark.parametrize("suffix", [".tar", ".tgz"])
def test_no_name_becomes_shell_syntax(tmp_path, serve, count, suffix):
    rows = [{"shard": name + suffix, "num_sequences": 1} for name in ODD_NAMES]
    paths = serve({"path": "s3://bucket/my data/manifest.jsonl", "manifest": rows})
    (string,), _, _ = get_string_for_epoch(count, [0], paths, None, 1, 1)

    commands = [url.removeprefix("pipe:") for url in expand(string)]
    script = "\n".join(["""aws() { echo "$#" && printf '%s\\n' "$3"; }""", *commands])
    lines = subprocess.run(["sh", "-c", script], cwd=tmp_path, capture_output=True, text=True).stdout.splitlines()
    assert lines == [line for name in ODD_NAMES[:count] for line in ("4", f"s3://bucket/my data/{name}{suffix}")]
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("count", [len(ODD_NAMES) - 1, len(ODD_NAMES)])
def test_odd_local_names_survive_brace_expansion(tmp_path, count):
    path = write_rows(tmp_path / "manifest.jsonl", [{"shard": name, "num_sequences": 1} for name in ODD_NAMES])
    (string,), _, _ = get_string_for_epoch(count, [0], [path], None, 1, 1)
    assert expand(string) == [f"{tmp_path}/{name}.tar" for name in ODD_NAMES[:count]]


@pytest.mark.parametrize("folder", ["", "./x/", "s3_mirror/"])
def test_relative_manifest_gives_relative_local_shards(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    write_sizes(tmp_path / folder, [100, 100])
    answer = get_string_for_epoch(200, [0], [f"{folder}manifest.jsonl"], None, 1, 1)
    assert answer == ([folder + "{00000000,00000001}.tar"], [200], [2])


def test_manifest_is_parsed_again_only_when_it_has_changed(tmp_path, monkeypatch):
    reads, read = [], open_lm.read_manifest
    monkeypatch.setattr(open_lm, "read_manifest", lambda path: reads.append(path) or read(path))
    path = write_sizes(tmp_path, [100, 100])
    assert [get_string_for_epoch(1, [start], [path], None, 1, 1)[1] for start in (0, 1)] == [[100], [100]]
    write_sizes(tmp_path, [7])
    assert get_shards_for_chunk(1, 0, path, None) == (["00000000"], 7)
    assert len(reads) == 2


@pytest.mark.parametrize(("start", "weights", "workers"), [(-1, None, 1), (0, [0], 1), (0, None, 0)])
def test_senseless_arguments_are_refused(tmp_path, start, weights, workers):
    with pytest.raises(ValueError, match=r"starting point|weights|at least 1"):
        get_string_for_epoch(1, [start], [write_sizes(tmp_path, [100])], weights, workers, 1)


def predicted(folder, *sizes, **overrides):
    return plan(folder, *sizes, **({"rules": "open_lm", "checkpoints": 1, "seed": None} | overrides))


def test_plan_that_is_as_asked_has_no_warning(tmp_path):
    assert predicted(tmp_path, [100] * 12, workers=2, checkpoints=3)["warnings"] == []


@pytest.mark.parametrize(("weights", "wanted"), [([90, 10], "90/10"), ([1, 0], "100/0")])
def test_lock_step_is_kept_with_a_warning(tmp_path, weights, wanted):
    document = predicted(tmp_path, [100] * 40, [100] * 40, weights=weights, samples_per_checkpoint=4000)
    assert column(document, "samples") == [[3600, 3600] if weights[1] else [4000, 4000]]
    assert f"The mix is 50/50, not the {wanted} asked for" in warning(document, "lock step")


def test_short_segments_are_kept_with_a_warning(tmp_path):
    document = predicted(tmp_path, [100] * 40, samples_per_checkpoint=1500, workers=8)
    assert column(document, "samples") == [[800], [800]]
    assert "as few as 800 of the 1,500" in warning(document, "short")
    assert "2 checkpoints, not the 1 asked for" in warning(document, "The run makes")


def test_float_round_up_is_kept_with_a_warning(tmp_path):
    document = predicted(tmp_path, *[[100] * 9] * 3, weights=[0.7, 0.2, 0.1], samples_per_checkpoint=1000)
    assert column(document, "next") == [[8, 8, 8]]
    assert "source0" in warning(document, "from 700 to 701")


def test_restart_of_the_large_source_is_kept_with_a_warning(tmp_path):
    document = predicted(tmp_path, [100] * 40, [100] * 4, samples_per_checkpoint=600, checkpoints=2, multi_pass=True)
    assert column(document, "next") == [[3, 3], [43, 7]]
    assert "source0" in warning(document, "skip 37 shards")


def test_overestimated_steps_are_kept_with_a_warning(tmp_path):
    document = predicted(tmp_path, [100, 100, 100, 20], samples_per_checkpoint=320, workers=2)
    assert steps(document) == [32]
    assert "320 samples, and its workers can deliver 280. It fails" in warning(document, "overestimates")


@pytest.mark.parametrize(
    ("sizes", "overrides", "message"),
    [
        ([[100] * 10], {"workers": 4, "checkpoints": 3}, "has 10 shards, and the run needs 12 shards"),
        ([[100] * 7], {"workers": 4, "samples_per_checkpoint": 750}, "has 7 shards, and the run needs 8 shards"),
        ([[100] * 3], {"multi_pass": True}, "does not fill one checkpoint. That takes 4 shards"),
        ([[100] * 40, [100] * 4], {"samples_per_checkpoint": 800, "checkpoints": 2, "multi_pass": True}, "not synced"),
        ([[100] * 40], {"workers": 4, "global_batch_size": 128, "multi_pass": True}, "zero steps.* 400 .* needs 512"),
        ([[100] * 40], {"global_batch_size": 512}, "zero steps.* 400 samples.* 512"),
    ],
)
def test_run_that_open_lm_could_not_finish_is_refused(tmp_path, sizes, overrides, message):
    with pytest.raises(InputError, match=message):
        predicted(tmp_path, *sizes, **overrides)
