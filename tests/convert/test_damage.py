"""A damaged checkpoint converts or is refused. It never ends in a traceback, or in an export that does not open."""

import io
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.convert.exports import ZERO_CASES, convert, copy_zero, load_export
from trainflow.errors import TrainflowError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

WEIGHTS = {"a.weight": torch.arange(6.0).reshape(2, 3).T, "b": torch.ones(4, dtype=torch.bfloat16)[1:]}
CHANGES = st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 2), st.binary(max_size=2)), min_size=1, max_size=2)


def damaged(content, changes):
    for place, length, put in changes:
        start = place % len(content)
        content = content[:start] + put + content[start + length :]
    return content


def with_damaged_pickle(content, changes):
    """The zip's checksums are right, so that the damage reaches our reader."""
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(result := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, damaged(old.read(name), changes) if name.endswith("/data.pkl") else old.read(name))
    return result.getvalue()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    (folder / "torch").mkdir()
    torch.save({"model": WEIGHTS, "step": 3}, folder / "torch/model.pt")
    dcp.save({"model": WEIGHTS}, checkpoint_id=folder / "dcp", no_dist=True)
    copy_zero(ZERO_CASES[0]["name"], folder / "zero")
    return folder


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("torch/model.pt", damaged),
        ("torch/model.pt", with_damaged_pickle),
        ("dcp/.metadata", damaged),
        ("dcp/*.distcp", damaged),
        ("zero/*/*_model_states.pt", with_damaged_pickle),
        ("zero/*/*_optim_states.pt", with_damaged_pickle),
    ],
)
@settings(max_examples=150)
@given(changes=CHANGES)
def test_any_damage_converts_or_is_refused(saved, pattern, damage, changes):
    file = min(saved.glob(pattern))
    whole = file.read_bytes()
    file.write_bytes(damage(whole, changes))
    try:
        export = convert(saved / pattern.partition("/")[0], saved / "out")
    except TrainflowError:
        return
    finally:
        file.write_bytes(whole)
    assert load_export(export)
