"""A plain DeepSpeed ZeRO-3 script, with a tiny model. It resumes by its own `latest` file."""

import argparse
import importlib

import deepspeed
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--save_dir")
options = parser.parse_args()

if not torch.cuda.is_available():
    # It would compile an extension that gloo does without. As an attribute, `deepspeed.comm.torch` is torch itself.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 16), torch.nn.GELU(), torch.nn.Linear(16, 64))
config = {
    "train_micro_batch_size_per_gpu": 4,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**4, "stage3_prefetch_bucket_size": 0},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
engine.load_checkpoint(options.save_dir)
print(f"starting after step {engine.global_steps}")

while engine.global_steps < 1200:
    # DeepSpeed saves no random state, so a batch follows from the step and the rank.
    torch.manual_seed(engine.global_steps * engine.world_size + engine.global_rank)
    batch = torch.randn(4, 64, device=engine.device)
    engine.backward((engine(batch) - batch).square().mean())
    engine.step()
    if engine.global_steps % 400 == 0:
        engine.save_checkpoint(options.save_dir)
