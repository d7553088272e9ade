import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.convert.exports import ZERO, ZERO_CASES, assert_same_bits, convert, converted, copy_zero, cut_short
from trainflow.convert import Unconvertible

STAGE2, STAGE3 = "stage2-ws3-fp32", "stage3-ws3-fp32-subgroups"


def edit_model_file(file, **changes):
    torch.save(torch.load(file, weights_only=True) | changes, file)


@pytest.mark.parametrize("case", ZERO_CASES, ids=lambda case: case["name"])
def test_every_case_equals_the_live_model_and_deepspeeds_script(case, tmp_path):
    folder = ZERO / case["name"]
    actual, live = converted(folder, tmp_path / "out"), load_file(folder / "live.safetensors")

    assert {tensor.dtype for tensor in actual.values() if tensor.is_floating_point()} == {torch.float32}
    assert_same_bits({name: tensor.to(live[name].dtype) for name, tensor in actual.items()}, live)
    if case["has_expected"]:
        shared = {name: tensor for name, tensor in actual.items() if name not in case["missing_from_expected"]}
        assert_same_bits(shared, load_file(folder / "expected.safetensors"))


@pytest.mark.parametrize("case", [case["name"] for case in ZERO_CASES if "bf16" in case["name"]])
def test_cast_gives_the_weights_that_were_trained_with(case, tmp_path):
    live = load_file(ZERO / case / "live.safetensors")
    expected = {name: tensor.bfloat16() if tensor.is_floating_point() else tensor for name, tensor in live.items()}
    assert_same_bits(converted(ZERO / case, tmp_path / "out", dtype="bf16"), expected)


@pytest.mark.parametrize("part", ["", "accelerator_state", "accelerator_state/pytorch_model"])
def test_m4_checkpoint_converts_from_any_level_with_its_config_and_tokenizer(part, tmp_path):
    step = tmp_path / "opt_step-3"
    copy_zero("stage3-ws2-bf16-m4tag", step / "accelerator_state")
    for name in "unwrapped_model/config.json", "tokenizer/tokenizer.json", "resume_run_infos.json", "finished-saving":
        (step / name).parent.mkdir(exist_ok=True)
        (step / name).write_text("{}")

    actual = converted(step / part, tmp_path / "out")

    assert_same_bits(actual, load_file(ZERO / "stage3-ws2-bf16-m4tag/expected.safetensors"))
    assert {file.name for file in (tmp_path / "out").iterdir()} == {
        "config.json",
        "model.safetensors",
        "tokenizer.json",
    }


@pytest.mark.parametrize("part", ["", "zero_pp_rank_1_mp_rank_00_model_states.pt"])
def test_tag_folder_converts_without_latest_and_a_rank_file_stands_for_it(part, tmp_path):
    tag = shutil.copytree(ZERO / STAGE3 / "global_step3", tmp_path / "global_step3")
    assert_same_bits(converted(tag / part, tmp_path / "out"), load_file(ZERO / STAGE3 / "expected.safetensors"))


@pytest.mark.parametrize("damage", [cut_short, lambda file: file.unlink()], ids=["truncated", "missing"])
@pytest.mark.parametrize(
    ("case", "file"),
    [
        (STAGE2, "zero_pp_rank_0_mp_rank_00_optim_states.pt"),
        (STAGE2, "zero_pp_rank_2_mp_rank_00_optim_states.pt"),
        (STAGE2, "mp_rank_00_model_states.pt"),
        (STAGE3, "zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        (STAGE3, "zero_pp_rank_2_mp_rank_00_model_states.pt"),
    ],
)
def test_damaged_rank_file_is_refused_by_name(case, file, damage, tmp_path):
    root = copy_zero(case, tmp_path / "in")
    damage(root / "global_step3" / file)
    with pytest.raises(Unconvertible, match=file):
        convert(root, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [root]


@pytest.mark.parametrize(
    ("file", "kind"),
    [
        ("mp_rank_01_model_states.pt", "tensor-parallel"),
        ("layer_01-model_00-model_states.pt", "pipeline-parallel"),
        ("layer_0_expert_3_mp_rank_00_model_states.pt", "MoE"),
        ("expp_rank_0_mp_rank_00_optim_states.pt", "MoE"),
        ("offloaded_tensors", "NVMe"),
        ("zero_pp_rank_3_mp_rank_00_optim_states.pt", "two saves are mixed"),
    ],
)
def test_unsupported_files_are_refused_by_kind(file, kind, tmp_path):
    root = copy_zero(STAGE2, tmp_path / "in")
    (root / "global_step3" / file).touch()
    with pytest.raises(Unconvertible, match=kind):
        convert(root, tmp_path / "out")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"mp_world_size": 2}, "tensor-parallel"),
        ({"checkpoint_parallel_dimensions": {"pp_degree": 2}}, "pipeline-parallel"),
        ({"ds_autoep_layers": [{}]}, "MoE"),
        ({"ds_version": "0.9.5"}, "DeepSpeed 0.9.5"),
        ({"param_shapes": [dict.fromkeys("abc", (1,)), dict.fromkeys("defgh", (1,))]}, "shapes call for 3"),
        ({"param_shapes": [{"a": torch.Size([3])}]}, "disagree about the parameter groups"),
        ({"param_shapes": None}, "does not record its shapes"),
    ],
)
def test_model_file_that_rules_out_right_weights_is_refused(changes, reason, tmp_path):
    root = copy_zero(STAGE2, tmp_path / "in")
    edit_model_file(root / "global_step3/mp_rank_00_model_states.pt", **changes)
    with pytest.raises(Unconvertible, match=reason):
        convert(root, tmp_path / "out")


@pytest.mark.parametrize(
    ("rank", "changes", "reason"),
    [(1, {"global_steps": 2}, "two saves are mixed"), (0, {"frozen_param_shapes": None}, "no values for frozen")],
)
def test_stage_3_with_a_stale_rank_or_an_unsaved_weight_is_refused(rank, changes, reason, tmp_path):
    root = copy_zero(STAGE3, tmp_path / "in")
    edit_model_file(root / f"global_step3/zero_pp_rank_{rank}_mp_rank_00_model_states.pt", **changes)
    with pytest.raises(Unconvertible, match=reason):
        convert(root, tmp_path / "out")


def test_ranks_are_joined_in_numeric_order(tmp_path):
    weight, ranks = torch.arange(35.0).view(5, 7), 12
    model = {"module": {}, "param_shapes": [{"weight": weight.shape}], "global_steps": 1, "ds_version": "0.20.3"}
    for rank, share in enumerate(torch.cat([weight.view(-1), torch.zeros(1)]).chunk(ranks)):
        optimizer = {"partition_count": ranks, "fp32_flat_groups": [share.clone()]}
        torch.save({"optimizer_state_dict": optimizer}, tmp_path / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        torch.save(model, tmp_path / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
    assert_same_bits(converted(tmp_path, tmp_path / "out"), {"weight": weight})


def test_conversion_imports_neither_torch_nor_prefect(tmp_path):
    script = (
        "import sys; from flows.cli import main; print(main(sys.argv[1:]), {'torch', 'prefect'} & set(sys.modules))"
    )
    arguments = ["convert", ZERO / STAGE3, tmp_path / "out", "--dtype", "bf16", "--format", "bin"]
    output = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    assert output.stdout.splitlines()[-1] == "0 set()"
