"""Save and load `step-N/` folders with torch.distributed.checkpoint (DCP)."""

import json
import shutil
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import Optimizer

from model import GPT


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def save(checkpoint_dir: Path, step: int, model: GPT, optimizer: Optimizer) -> Path:
    """DCP writes `.metadata` last, and trainflow takes that as "complete". So all our own files go in first."""
    folder = checkpoint_dir / f"step-{step}"
    if dist.get_rank() == 0:
        if folder.exists():  # from an attempt that died while saving
            (folder / ".metadata").unlink(missing_ok=True)
            shutil.rmtree(folder)
        folder.mkdir(parents=True)
        # trainflow copies these into the export, which makes it a whole Hugging Face model.
        for name, content in {"config.json": model.config, **tokenizer_files()}.items():
            (folder / name).write_text(json.dumps(content, indent=1))
    dist.barrier()
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    return folder


def load(folder: Path, model: GPT, optimizer: Optimizer) -> None:
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments}
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def tokenizer_files() -> dict[str, dict]:
    """A tokenizer whose ids are the bytes of the UTF-8 text. Byte 0 ends a document."""
    end = "<|endoftext|>"
    vocab = {end: 0} | {f"<0x{byte:02X}>": byte for byte in range(1, 256)}
    return {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True},
            "decoder": {"type": "ByteFallback"},
        },
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": end, "eos_token": end},
    }
