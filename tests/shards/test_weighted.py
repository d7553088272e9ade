import tempfile
from fractions import Fraction
from itertools import count, cycle
from pathlib import Path

import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from tests.shards.sources import column, plan, steps, warning
from trainflow.errors import InputError


@st.composite
def requests(draw):
    sources = draw(st.integers(1, 4))
    world_size = draw(st.integers(1, 3))
    shards = st.lists(st.integers(8, 60), min_size=1, max_size=60)
    even_shards = st.builds(lambda size, length: [size] * length, st.integers(8, 60), st.integers(1, 200))
    weights = st.lists(st.sampled_from([0, 0.01, 0.1, 0.2, 0.7, 1, 9]), min_size=sources, max_size=sources)
    return [draw(shards | even_shards) for _ in range(sources)], {
        "weights": draw(weights.filter(any)),
        "world_size": world_size,
        "workers": draw(st.integers(1, 3)),
        "global_batch_size": world_size * draw(st.integers(1, 8)),
        "samples_per_checkpoint": draw(st.integers(1, 1500)),
        "checkpoints": draw(st.integers(1, 8)),
        "multi_pass": draw(st.booleans()),
        "seed": draw(st.none() | st.integers(0, 9)),
    }


def row(url):
    return int(Path(url).stem)


def steps_of_real_loaders(segment, sizes, world_size, workers, batch_size):
    """Deal the shards out to ranks and then to workers, and take batches in turn until some worker has none."""
    held = [
        [
            sum(
                sizes[source][row(url)]
                for source, entry in enumerate(segment["sources"])
                for url in entry["shards"][rank::world_size][worker::workers]
            )
            for worker in range(workers)
        ]
        for rank in range(world_size)
    ]
    for step, worker in zip(count(), cycle(range(workers))):
        for rank in held:
            rank[worker] -= batch_size // world_size
            if rank[worker] < 0:
                return step
    raise AssertionError


@given(requests())
@settings(max_examples=200)
def test_weighted_rules_hold(request):
    sizes, asked = request
    weights = [Fraction(str(weight)) for weight in asked["weights"]]
    wanted = [w / sum(weights) * asked["samples_per_checkpoint"] * asked["checkpoints"] for w in weights]
    round_size = asked["workers"] * asked["world_size"]
    with tempfile.TemporaryDirectory() as folder:
        try:
            document = plan(Path(folder), *sizes, **asked)
        except InputError:
            # Only a single pass may be refused, and only where a source's share reaches into its last round.
            assert not asked["multi_pass"]
            assert any(w and w > sum(s) - round_size * max(s) for w, s in zip(wanted, sizes, strict=True))
            reject()

    for source, (shards, use) in enumerate(zip(sizes, document["sources"], strict=True)):
        rows = []
        for segment in document["segments"]:
            entry = segment["sources"][source]
            rows += map(row, entry["shards"])
            assert len(entry["shards"]) % round_size == 0
            assert entry["samples"] == sum(shards[row(url)] for url in entry["shards"])
            assert entry["next"] == len(rows)
        for start in range(0, len(rows), len(shards)):
            one_pass = rows[start : start + len(shards)]
            assert len(set(one_pass)) == len(one_pass), "a shard repeats within a pass, so another is skipped"
        assert asked["multi_pass"] or len(rows) <= len(shards)
        assert wanted[source] or not rows
        assert use["samples"] == sum(shards[index] for index in rows)
        assert abs(use["samples"] - wanted[source]) <= round_size * max(shards)
        assert use["unused_samples"] == sum(size for index, size in enumerate(shards) if index not in rows)

    assert len(document["segments"]) <= asked["checkpoints"]
    previous = 0
    for segment in document["segments"]:
        real = steps_of_real_loaders(segment, sizes, asked["world_size"], asked["workers"], asked["global_batch_size"])
        assert 0 < segment["step"] - previous == real - real % asked["workers"]
        assert segment["tokens"] == segment["step"] * asked["global_batch_size"] * 8
        previous = segment["step"]


def test_90_10_trains_as_90_10(tmp_path):
    document = plan(tmp_path, [100] * 200, [100] * 200, weights=[90, 10], samples_per_checkpoint=4000)
    assert column(document, "samples") == [[3600, 400]] * 3
    assert document["warnings"] == []


def test_shares_are_exact(tmp_path):
    document = plan(tmp_path, *[[100] * 21] * 3, weights=[0.7, 0.2, 0.1], samples_per_checkpoint=1000)
    assert column(document, "samples") == [[700, 200, 100]] * 3


def test_share_of_less_than_a_round_carries_over(tmp_path):
    document = plan(tmp_path, *[[100] * 200] * 2, weights=[9, 1], workers=2, checkpoints=10)
    assert [minority for _, minority in column(document, "samples")] == [0, 0, 200, 0, 0, 0, 0, 200, 0, 0]
    assert steps(document) == list(range(40, 401, 40))


def test_sources_that_fall_due_together_are_spread_over_the_segments(tmp_path):
    document = plan(tmp_path, *[[100] * 4] * 6, samples_per_checkpoint=200)
    assert steps(document) == [20, 40, 60]


def test_small_source_starts_again_alone_and_skips_nothing(tmp_path):
    document = plan(tmp_path, [100] * 40, [100] * 4, samples_per_checkpoint=600, multi_pass=True, seed=None)
    assert column(document, "next") == [[3, 3], [6, 6], [9, 9]]
    assert [list(map(row, small)) for _, small in column(document, "shards")] == [[0, 1, 2], [3, 0, 1], [2, 3, 0]]
    assert [source["passes"] for source in document["sources"]] == [9 / 40, 9 / 4]


def test_each_seed_source_and_pass_has_its_own_order(tmp_path):
    def orders(seed):
        document = plan(tmp_path, *[[10] * 20] * 2, checkpoints=2, multi_pass=True, seed=seed)
        return [tuple(map(row, shards)) for segment in column(document, "shards") for shards in segment]

    assert orders(0) == orders(0)
    assert len({*orders(0), *orders(1), *orders(None)}) == 9


def test_steps_are_the_slowest_workers(tmp_path):
    assert steps(plan(tmp_path, [100, 100, 100, 20], samples_per_checkpoint=320, checkpoints=1, workers=2)) == [24]


def test_source_of_weight_0_draws_nothing_and_may_be_anything(tmp_path):
    document = plan(tmp_path, [100] * 12, [0], weights=[1, 0], workers=4)
    assert column(document, "shards")[0][1] == []
    assert document["warnings"] == []


def test_source_too_slight_for_one_round_is_warned_of(tmp_path):
    document = plan(tmp_path, *[[100] * 12] * 2, weights=[99, 1], workers=4)
    assert "100/0, not the 99/1 asked for" in warning(document, "The mix")


def test_segments_smaller_than_a_round_are_merged_with_a_warning(tmp_path):
    document = plan(tmp_path, [100] * 12, samples_per_checkpoint=100, checkpoints=8, workers=4)
    assert steps(document) == [40, 80]
    assert "2 checkpoints, not the 8 asked for" in warning(document, "The run makes")


def test_run_smaller_than_a_round_gets_one_with_a_warning(tmp_path):
    document = plan(tmp_path, [100] * 12, samples_per_checkpoint=10, checkpoints=1, workers=4)
    assert "400 samples, not the 10 asked for" in warning(document, "The run trains")


def test_running_out_is_refused_with_remedies_that_work(tmp_path):
    with pytest.raises(InputError, match=r"has 10 shards .* needs 12 shards.*multi_pass.*data.checkpoints to 2\."):
        plan(tmp_path, [100] * 10, workers=4)
    assert steps(plan(tmp_path, [100] * 12, workers=4)) == [40, 80, 120]
    assert steps(plan(tmp_path, [100] * 10, workers=4, multi_pass=True)) == [40, 80, 120]
    assert steps(plan(tmp_path, [100] * 10, workers=4, checkpoints=2)) == [40, 80]


@pytest.mark.parametrize(
    ("sizes", "overrides", "message"),
    [
        ([100] * 12, {"samples_per_checkpoint": 401}, "needs 13 shards: 1,203 samples"),
        ([100] * 3, {"workers": 4, "samples_per_checkpoint": 10}, "has 3 shards .* needs 4 shards"),
        ([100] * 12, {"samples_per_checkpoint": 10**30}, "would run out"),
        ([100] * 12, {"workers": 4, "global_batch_size": 128}, "Segment 1 .*zero steps.* gets 100 samples.* takes 128"),
        ([100, 0] * 12, {"workers": 2, "seed": None}, "zero steps.* gets 0 samples"),
    ],
)
def test_run_that_cannot_be_trained_is_refused(tmp_path, sizes, overrides, message):
    with pytest.raises(InputError, match=message):
        plan(tmp_path, sizes, **overrides)
