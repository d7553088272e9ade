"""A plain torch script that overwrites one ckpt.pt, and resumes only when told to. It knows nothing of trainflow."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

STEPS, STEPS_PER_SAVE, LETTERS, WIDTH = 4000, 1000, 64, 128

parser = argparse.ArgumentParser()
parser.add_argument("--out_dir", type=Path)
parser.add_argument("--init_from", choices=["scratch", "resume"], default="scratch")
options = parser.parse_args()

dist.init_process_group("gloo")
torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(LETTERS, WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, LETTERS))
optimizer = torch.optim.AdamW(model.parameters())
file, done = options.out_dir / "ckpt.pt", 0
if options.init_from == "resume":
    saved = torch.load(file)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    done = saved["iter_num"]
print(f"starting after step {done}")

for step in range(done + 1, STEPS + 1):
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    letters = torch.randint(LETTERS, (256,), generator=generator)
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(letters), (3 * letters + 1) % LETTERS)
    (loss / dist.get_world_size()).backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    if step % STEPS_PER_SAVE == 0 and dist.get_rank() == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "iter_num": step}, file)
        print(f"step {step}: loss {loss.item():.5f}")
dist.destroy_process_group()
