import itertools
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

from tests.convert.exports import assert_same_bits, convert, converted, cut_short
from trainflow.convert import Unconvertible
from trainflow.convert.dcp import tiles

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

WEIGHTS = {
    "embed.weight": torch.arange(35.0).view(5, 7),
    "head.weight": torch.arange(6.0).view(2, 3).t().bfloat16(),
    "steps": torch.tensor(7),
    "nothing": torch.empty(0, 3),
}
OPTIMIZER = {"state": {"embed.weight": {"exp_avg": torch.ones(5, 7)}}, "param_groups": [{"lr": 0.1}]}


def save(state, folder, **options):
    dcp.save(state, checkpoint_id=folder, no_dist=True, **options)
    return folder


def edit_metadata(folder, edit):
    metadata = dcp.FileSystemReader(folder).read_metadata()
    edit(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize(
    "state",
    [
        {"model": WEIGHTS, "optimizer": OPTIMIZER, "step": 3},
        {"app": {"model": WEIGHTS, "optim": OPTIMIZER}},
        {**WEIGHTS, "optimizer": OPTIMIZER, "train_state": {"step": torch.tensor(3)}, "dataloader": {"rank": b"x"}},
        {"model": {f"_orig_mod.{name}": tensor for name, tensor in WEIGHTS.items()}},
        WEIGHTS,
    ],
    ids=["model", "tutorial", "torchtitan", "compiled", "bare"],
)
def test_weights_are_found_and_nothing_else_is_exported(state, tmp_path):
    assert_same_bits(converted(save(state, tmp_path / "step-3"), tmp_path / "out"), WEIGHTS)


def test_a_models_own_model_prefix_stays(tmp_path):
    weights = {"model.embed.weight": torch.ones(2), "lm_head.weight": torch.zeros(2)}
    assert_same_bits(converted(save(weights, tmp_path / "bare"), tmp_path / "a"), weights)
    assert_same_bits(converted(save({"model": weights}, tmp_path / "nested"), tmp_path / "b"), weights)


def test_optimizer_state_is_never_read(tmp_path):
    writer = dcp.FileSystemWriter(tmp_path / "in", single_file_per_rank=False)
    dcp.save({"model": WEIGHTS, "optimizer": OPTIMIZER}, storage_writer=writer, no_dist=True)
    places = dcp.FileSystemReader(tmp_path / "in").read_metadata().storage_data
    files = [place.relative_path for index, place in places.items() if index.fqn.startswith("optimizer")]
    assert len(files) == 2
    for file in files:
        (tmp_path / "in" / file).unlink()
    assert_same_bits(converted(tmp_path / "in", tmp_path / "out"), WEIGHTS)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda folder: cut_short(folder / "__0_0.distcp"), "__0_0.distcp is truncated"),
        (lambda folder: (folder / "__0_0.distcp").unlink(), "__0_0.distcp is missing"),
        (lambda folder: (folder / ".metadata").unlink(), "did not finish"),
        (lambda folder: cut_short(folder / ".metadata"), ".metadata is damaged"),
        (lambda folder: (folder / ".metadata").write_bytes(pickle.dumps([1])), "is damaged"),
    ],
)
def test_damaged_checkpoint_is_refused(damage, reason, tmp_path):
    damage(save({"model": WEIGHTS}, tmp_path / "in"))
    with pytest.raises(Unconvertible, match=reason):
        convert(tmp_path / "in", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_tensor_that_its_chunks_do_not_cover_is_refused(tmp_path):
    def grow(metadata):
        metadata.state_dict_metadata["embed.weight"].size = torch.Size([10, 7])

    edit_metadata(save(WEIGHTS, tmp_path / "in"), grow)
    with pytest.raises(Unconvertible, match=r"chunks of embed\.weight do not cover it"):
        convert(tmp_path / "in", tmp_path / "out")


def test_metadata_cannot_name_a_file_outside_the_checkpoint(tmp_path):
    def redirect(metadata):
        for place in metadata.storage_data.values():
            place.relative_path = "../other/__0_0.distcp"

    save(WEIGHTS, tmp_path / "other")
    edit_metadata(save(WEIGHTS, tmp_path / "in"), redirect)
    with pytest.raises(Unconvertible, match="outside the checkpoint"):
        convert(tmp_path / "in", tmp_path / "out")


def test_metadata_that_asks_for_code_is_refused_unrun(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            import os

            return os.mkdir, (str(tmp_path / "ran"),)

    edit_metadata(save(WEIGHTS, tmp_path / "in"), lambda metadata: setattr(metadata, "version", MakesFolder()))
    with pytest.raises(Unconvertible, match=r"\.metadata: its pickle asks for posix\.mkdir"):
        convert(tmp_path / "in", tmp_path / "out")
    assert not (tmp_path / "ran").exists()


pairs = st.tuples(st.integers(0, 2), st.integers(0, 2))


@given(st.lists(st.tuples(pairs, pairs), max_size=4))
def test_tiling_check_agrees_with_counting_cells(boxes):
    cells = [
        cell for (x, y), (wide, high) in boxes for cell in itertools.product(range(x, x + wide), range(y, y + high))
    ]
    assert tiles((2, 2), boxes) == (sorted(cells) == [(0, 0), (0, 1), (1, 0), (1, 1)])


def test_an_overlap_does_not_make_up_for_a_hole():
    assert tiles((4,), [((0,), (3,)), ((3,), (1,))])
    assert not tiles((4,), [((0,), (3,)), ((2,), (1,))])
