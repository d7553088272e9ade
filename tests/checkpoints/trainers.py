"""For each layout, the files of one save in the order in which its trainer writes them."""

import io
import json
import pickle
import zipfile


def torch_file(value):
    """What `torch.save` makes of an object without tensors. These tests, like the scanner, do without torch."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("archive/data.pkl"), pickle.dumps(value, protocol=2))
    return buffer.getvalue()


DATA = torch_file({})
TWO_RANKS = torch_file({"dp_world_size": 2, "mp_world_size": 1, "param_shapes": [{}]})

SAVES = {
    "m4": lambda n: {f"opt_step-{n}/accelerator_state/pytorch_model/a.pt": DATA, f"opt_step-{n}/finished-saving": b""},
    "hf": lambda n: {
        f"checkpoint-{n}/optimizer.pt": DATA,
        f"checkpoint-{n}/trainer_state.json": json.dumps({"global_step": n}).encode(),
    },
    # As in 0.15, which does not wait for the other ranks before it writes `latest`.
    "deepspeed": lambda n: {
        f"global_step{n}/mp_rank_00_model_states.pt": TWO_RANKS,
        f"global_step{n}/zero_pp_rank_0_mp_rank_00_optim_states.pt": DATA,
        "latest": f"global_step{n}".encode(),
        f"global_step{n}/zero_pp_rank_1_mp_rank_00_optim_states.pt": DATA,
    },
    "dcp": lambda n: {f"step-{n}/__0_0.distcp": DATA, f"step-{n}/.metadata": b""},
    "megatron": lambda n: {
        f"iter_{n:07}/mp_rank_00/model_optim_rng.pt": DATA,
        "latest_checkpointed_iteration.txt": str(n).encode(),
    },
    "lightning": lambda n: {f"epoch=0-step={n}.ckpt": torch_file({"global_step": n})},
    "open_lm": lambda n: {f"epoch_{n}.pt": DATA, f"optimizer_{n}.pt": DATA, f"stats_{n}.pt": torch_file({"step": n})},
    "vjepa": lambda n: {f"e{n - 1}.pt": torch_file({"epoch": n})},
    "custom folder": lambda n: {f"run.{n}/weights": DATA, f"run.{n}/meta/DONE": b""},
    "custom folder, marker beside": lambda n: {f"run.{n}/weights": DATA, f"run.{n}.ok": b""},
    "custom file": lambda n: {f"w{n}-loss1.5.npz": DATA, f"w{n}-loss1.5.npz.ok": b""},
}
CUSTOM = {
    "custom folder": {"pattern": "run.{step}", "complete": "meta/DONE"},
    "custom folder, marker beside": {"pattern": "run.{step}", "complete": "{name}.ok"},
    "custom file": {"pattern": "w{step}-*", "complete": "{name}.ok"},
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def save(folder, trainer, *steps):
    for step in steps:
        write(folder, SAVES[trainer](step))


def unfinished_states(trainer, step):
    """Each state that a crash can leave a save in."""
    files = list(SAVES[trainer](step).items())
    for done, (name, content) in enumerate(files):
        if done:
            yield dict(files[:done])
        if "/" in name or not name.startswith("latest"):
            for size in {0, len(content) // 2, len(content) - 1} if content else ():
                yield dict(files[:done]) | {name: content[:size]}
