"""A plain Accelerate script, with a tiny model. It knows nothing of trainflow."""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import LlamaConfig, LlamaForCausalLM

STEPS, STEPS_PER_SAVE = 1200, 300

parser = argparse.ArgumentParser()
parser.add_argument("--output_dir", type=Path)
parser.add_argument("--resume_from_checkpoint", type=Path)
options = parser.parse_args()

accelerator = Accelerator(cpu=not torch.cuda.is_available())
torch.manual_seed(0)
config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
model = LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters())
# A prepared scheduler takes a step for each process.
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS * accelerator.num_processes)
loader = torch.utils.data.DataLoader(torch.randint(64, (STEPS * 4 * accelerator.num_processes, 16)), batch_size=4)
model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
if accelerator.is_main_process:
    config.save_pretrained(options.output_dir)  # `save_state` writes no config, and transformers needs one.

done = 0
if options.resume_from_checkpoint:
    accelerator.load_state(options.resume_from_checkpoint)
    done = int(options.resume_from_checkpoint.name.removeprefix("step_"))
accelerator.print(f"starting after step {done}")

for step, batch in enumerate(accelerator.skip_first_batches(loader, done), done + 1):
    accelerator.backward(model(batch, labels=batch).loss)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    if step % STEPS_PER_SAVE == 0:
        accelerator.save_state(options.output_dir / f"step_{step}")
accelerator.end_training()
