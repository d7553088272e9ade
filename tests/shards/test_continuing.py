"""A plan that goes on from the segments of an earlier one."""

import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, reject
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from tests.shards.sources import column, plan, settings, steps
from tests.shards.test_weighted import requests, steps_of_real_loaders
from trainflow.config.data import Data
from trainflow.errors import InputError
from trainflow.shards import make_plan


def continued(folder, earlier, kept, *sizes, world_size=1, **overrides):
    earlier = {**earlier, "segments": earlier["segments"][:kept]}
    return make_plan(settings(folder, *sizes, **overrides), world_size, earlier).to_json()


def order(document, source=0):
    return [shard for segment in column(document, "shards") for shard in segment[source]]


@given(requests(), st.integers(0, 8), st.integers(1, 4), st.integers(1, 5))
@hypothesis_settings(max_examples=60)
def test_each_source_goes_on_where_it_was_whatever_the_ranks_and_the_length(request, kept, ranks, more):
    sizes, asked = request
    asked |= {"global_batch_size": 12}
    changed = asked | {"world_size": ranks, "checkpoints": asked["checkpoints"] + more}
    with tempfile.TemporaryDirectory() as folder:
        try:
            old = plan(Path(folder), *sizes, **asked)
            new = continued(Path(folder), old, kept, *sizes, **changed)
        except InputError:
            reject()
    kept = min(kept, len(old["segments"]))
    assert new["segments"][:kept] == old["segments"][:kept] and len(new["segments"]) > kept
    for source, shards in enumerate(sizes):
        before, after = order(old, source), order(new, source)
        assert before[: len(after)] == after[: len(before)]
        assert column(new, "next")[-1][source] == len(after)
        for start in range(0, len(after), len(shards)):
            assert max(Counter(after[start : start + len(shards)]).values()) == 1
    for segment, start in list(zip(new["segments"], [0, *steps(new)], strict=False))[kept:]:
        delivered = steps_of_real_loaders(segment, sizes, ranks, asked["workers"], 12)
        assert segment["step"] - start == delivered - delivered % asked["workers"]
        assert segment["tokens"] == segment["step"] * 12 * 8


def test_shards_that_are_added_join_the_pass_that_is_under_way(tmp_path):
    old = plan(tmp_path, [100] * 8, checkpoints=5, multi_pass=True)
    new = continued(tmp_path, old, 5, [100] * 12, checkpoints=7, multi_pass=True)
    assert len(set(order(new)[16:28])) == 12


def test_shards_of_the_same_names_in_another_folder_are_refused_unless_they_are_said_to_be_others(tmp_path):
    old = plan(tmp_path / "a", [100] * 12)
    with pytest.raises(InputError, match="keep the earlier path"):
        continued(tmp_path / "b", old, 1, [100] * 12)
    sources = [{"manifest": str(tmp_path / f"{one}/source0/manifest.jsonl"), "weight": int(one == "b")} for one in "ab"]
    data = Data(**{**dict(settings(tmp_path / "b", [100] * 12)), "sources": sources})
    new = make_plan(data, 1, {**old, "segments": old["segments"][:1]}).to_json()
    assert column(new, "samples") == [[400], [0, 400], [0, 400]]


def test_tokens_go_on_from_the_total_when_the_batch_size_changes(tmp_path):
    new = continued(tmp_path, plan(tmp_path, [100] * 12), 1, [100] * 12, global_batch_size=20)
    assert [(one["step"], one["tokens"]) for one in new["segments"]] == [(40, 3200), (60, 6400), (80, 9600)]


def test_open_lms_rules_go_on_from_its_cursors(tmp_path):
    sizes = [100] * 40, [100] * 40
    new = continued(tmp_path, plan(tmp_path, *sizes, rules="open_lm"), 3, *sizes, rules="open_lm", checkpoints=5)
    assert new == plan(tmp_path, *sizes, rules="open_lm", checkpoints=5)
    with pytest.raises(InputError, match="have to stay the same"):
        continued(tmp_path, new, 3, sizes[0], rules="open_lm", checkpoints=5)


@pytest.mark.parametrize("rules", ["weighted", "open_lm"])
def test_a_run_that_has_had_all_it_asks_for_is_told_so(rules, tmp_path):
    with pytest.raises(InputError, match=r"Raise (it|data.checkpoints)"):
        continued(tmp_path, plan(tmp_path, [100] * 40, rules=rules), 3, [100] * 40, rules=rules, checkpoints=2)
