"""Checks for trainers whose completion file does not tell the whole story, or that have none."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainflow import disk
from trainflow.checkpoints.torchfile import is_cut_short, is_whole, look_up, peek

# How long to wait for ranks that write without a barrier, where nothing shows that the last one is through.
STRAGGLER_SECONDS = 60
_LONGEST_HEADER = 32 * 2**20
_LAST_OF_ACCELERATE = re.compile(r"(random_states|custom_checkpoint)_\d+\.pkl")


class Unsettled(Exception):
    """It will count as complete once it has lain still for long enough."""


def hf_finished(folder: Path) -> bool:
    """The main process writes trainer_state.json in place, and does not wait for the other ranks' RNG states."""
    state = folder / "trainer_state.json"
    try:
        json.loads(state.read_bytes())
    except (ValueError, RecursionError):
        return False
    if any(is_cut_short(file) for file in folder.iterdir() if file.suffix in (".pt", ".pth", ".bin")):
        return False
    arguments = folder / "training_args.bin"
    if _is_settled(state, folder.parent) or not (disk.exists(arguments) and disk.exists(folder / "scheduler.pt")):
        return True
    ranks = peek(arguments, "distributed_state", "num_processes") or 1
    return len(disk.glob(folder, "rng_state*.pth")) >= ranks or _once_settled([state], folder.parent)


def deepspeed_finished(folder: Path) -> bool:
    """Every rank's files are there and whole. Old versions write `latest` without waiting for the other ranks."""
    models = disk.glob(folder, "*_model_states.pt")
    if not models or not all(is_whole(file) for file in disk.glob(folder, "*_states.pt")):
        return False
    names = [file.name for file in disk.glob(folder, "*zero_pp_rank_*")]
    if not names:
        is_zero = look_up(models[0], "param_shapes")  # Recorded only there.
        return not is_zero and len(models) >= (peek(models[0], "mp_world_size") or 1)
    ranks = (peek(models[0], "dp_world_size") or 1) * (peek(models[0], "mp_world_size") or 1)
    optimizers = sum(name.endswith("_optim_states.pt") for name in names)
    return optimizers >= ranks and len(names) - optimizers in (0, optimizers)


def deepspeed_at_rest(folder: Path) -> bool:
    """While a tag is saved again, whole files of two steps lie side by side. `latest` is written after them all."""
    now = disk.now(folder.parent)
    times = [disk.current_stat(file).st_mtime for file in disk.glob(folder, "*_states.pt")] or [now]
    if now - max(times) > STRAGGLER_SECONDS:
        return True
    if disk.is_file(latest := folder.with_name("latest")):
        return disk.current_stat(latest).st_mtime >= max(times)
    return max(times) - min(times) < STRAGGLER_SECONDS


def deepspeed_step(folder: Path) -> int | None:
    model = min(disk.glob(folder, "*_model_states.pt"), default=None)
    return (peek(model, "global_steps") or None) if model else None  # It stays 0 where the engine takes no steps.


def file_finished(path: Path) -> bool:
    """For a file with no marker. Torch's and safetensors' show their own end, and any other has to lie still."""
    if not disk.is_file(path) or is_cut_short(path):
        return False
    if path.suffix == ".safetensors":
        return safetensors_header(path) is not None
    return is_whole(path) or _once_settled([path], path.parent)


def dcp_finished(folder: Path) -> bool:
    if disk.exists(folder / ".metadata"):
        return True
    if disk.exists(index := folder / "model.safetensors.index.json"):  # torchtitan's last step, on request
        return index_parts(index) is not None
    # Saved without collectives: each rank commits its own part, and none records how many ranks there are.
    ranks = {match[1] for file in folder.iterdir() if (match := re.fullmatch(r"__(\d+)_\d+\.distcp", file.name))}
    return bool(ranks) and _once_settled([folder / f"__{rank}.metadata" for rank in range(len(ranks))], folder.parent)


def accelerate_finished(folder: Path) -> bool:
    """`save_state` writes in place, and the main process's random states come after the model and the optimizer."""
    if not disk.exists(folder / "random_states_0.pkl") or disk.exists(folder / "training_args.bin"):
        return False
    for file in disk.glob(folder, "**/*"):
        if file.suffix in (".bin", ".pkl", ".pt") and disk.is_file(file) and is_cut_short(file):
            return False
        if file.suffix == ".safetensors" and safetensors_header(file) is None:
            return False
        if file.suffix == ".distcp" and not disk.exists(file.with_name(".metadata")):
            return False
    return True


def accelerate_has_all(folder: Path, earlier: Path | None, later: Path | None) -> bool:
    """Registered objects and other ranks' random states may be still to come. The save before it tells which."""
    files = {entry.name for entry in disk.entries(folder)}
    before = {entry.name for entry in disk.entries(earlier)} if earlier else set()
    missing = set(filter(_LAST_OF_ACCELERATE.fullmatch, before)) - files
    if any(name.startswith("custom") for name in missing) or not accelerate_finished(folder):
        return False
    if later or ("random_states_0.pkl" in before and not missing):
        return True
    return _once_settled([folder / name for name in files], folder.parent)  # It is the first, or has fewer ranks.


def orbax_finished(folder: Path) -> bool:
    """Orbax renames a finished folder into place. Where it cannot, it writes a file last."""
    if disk.exists(folder / "commit_success.txt"):
        return True
    try:
        return bool(json.loads((folder / "_CHECKPOINT_METADATA").read_bytes())["commit_timestamp_nsecs"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return False


def megatron_finished(folder: Path) -> bool:
    """The tracker vouches only for the step that it names: an earlier folder may be left over from a crash."""
    if ranks := disk.glob(folder, "mp_rank_*"):
        files = [disk.glob(rank, "*.pt") for rank in ranks]
        return all(files) and not any(is_cut_short(file) for rank in files for file in rank)
    # torch_dist, which has a common.pt, writes metadata.json after DCP's own file.
    is_plain_dcp = not disk.exists(folder / "common.pt") and disk.exists(folder / ".metadata")
    return disk.exists(folder / "metadata.json") or is_plain_dcp


def lightning_finished(path: Path) -> bool:
    if disk.is_file(path):
        return is_whole(path)
    if disk.exists(path / "latest"):
        return deepspeed_finished(path / "checkpoint")
    return disk.exists(path / ".metadata") and is_whole(path / "meta.pt")


def lightning_step(path: Path) -> int | None:
    if disk.is_dir(path):
        path = min(disk.glob(path, "checkpoint/*_model_states.pt"), default=path / "meta.pt")
    return peek(path, "global_step")


def open_lm_step(path: Path) -> int | None:
    """The number in the name counts epochs. The step is in the stats file, which is small, or in the weights."""
    stats = path.with_name(path.name.replace("epoch", "stats"))
    return peek(stats if disk.exists(stats) else path, "step")


def index_parts(index: Path) -> list[Path] | None:
    """The files that a Hugging Face index names, if it parses and they are all beside it."""
    try:
        parts = [index.with_name(name) for name in sorted(set(weight_map(index).values()))]
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    return parts if parts and all(disk.is_file(part) for part in parts) else None


def weight_map(index: Path) -> dict[str, str]:
    """The file of each tensor, as a Hugging Face index has it."""
    return dict(json.loads(index.read_bytes())["weight_map"])


def safetensors_header(path: Path) -> dict[str, Any] | None:
    """None unless the file is as long as its header says."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            header = dict(json.loads(file.read(min(length, _LONGEST_HEADER))))
            ends = [int(entry["data_offsets"][1]) for name, entry in header.items() if name != "__metadata__"]
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            return None
    return header if 8 + length + max(ends, default=0) == path.stat().st_size else None


def _once_settled(files: Sequence[Path], directory: Path) -> bool:
    if all([_is_settled(file, directory) for file in files]):  # noqa: C419  One that is missing is an error.
        return True
    raise Unsettled


def _is_settled(file: Path, directory: Path) -> bool:
    """By the file server's clock, which is read in `directory`, since nothing is written inside a checkpoint."""
    return disk.now(directory) - disk.current_stat(file).st_mtime > STRAGGLER_SECONDS
