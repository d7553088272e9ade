"""torchtitan's own training loop, as the recipe runs it, on each of two ranks, in the folder of the case."""

import runpy
import sys
from pathlib import Path

RECIPE = Path(__file__).parents[4] / "recipes" / "torchtitan"
sys.path.insert(0, str(RECIPE))
runpy.run_path(str(RECIPE / "without_gpu.py"))

import torch  # noqa: E402
from safetensors.torch import save_file  # noqa: E402
from torchtitan import train  # noqa: E402

close = train.Trainer.close


def keep_weights_then_close(trainer):
    live = {name: tensor.full_tensor().clone() for name, tensor in trainer.model_parts[0].state_dict().items()}
    if torch.distributed.get_rank() == 0:
        save_file(live, "live.safetensors")
    close(trainer)


train.Trainer.close = keep_weights_then_close
is_model_only = sys.argv[1] == "torchtitan-model-only"
sys.argv[1:] = [
    *("--module=tiny_llama", "--config=tiny_llama", "--training.steps=20", "--debug.no-enable-structured-logging"),
    *(f"--hf_assets_path={RECIPE}/tokenizer", f"--dataloader.dataset_path={RECIPE}/data", "--dump_folder=."),
    *("--checkpoint.enable", "--checkpoint.folder=checkpoints", "--checkpoint.interval=10"),
    *(["--checkpoint.last_save_model_only", "--checkpoint.async_mode=async"] if is_model_only else []),
]
train.main()
