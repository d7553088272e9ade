"""Train a small GPT. trainflow starts one copy for each rank, and tells it everything through the environment."""

# ruff: noqa: E402
import signal

# Importing torch takes seconds, and a signal that came before its handler would kill us.
STOP, SAVE = signal.SIGTERM, signal.SIGUSR1
received: set[int] = set()
for number in STOP, SAVE:
    signal.signal(number, lambda number, _frame: received.add(number))

import json
import math
import os
from pathlib import Path

import torch
import torch.distributed as dist
import yaml
from torch.nn.parallel import DistributedDataParallel

import checkpoint
from model import GPT, next_byte_loss
from shards import batches


def main() -> None:
    params = yaml.safe_load(Path(os.environ["TRAINFLOW_PARAMS"]).read_text())
    plan = json.loads(Path(os.environ["TRAINFLOW_PLAN"]).read_text())
    checkpoint_dir = Path(os.environ["TRAINFLOW_CHECKPOINT_DIR"])
    resume_from = Path(folder) if (folder := os.environ.get("TRAINFLOW_RESUME_FROM")) else None
    if resume_from and checkpoint.step_of(resume_from) >= plan["segments"][-1]["step"]:
        return

    train(params, plan, checkpoint_dir, resume_from, device=join_ranks())
    # Only now that DDP is gone: where DDP outlives the process group, freeing it can deadlock with gloo's threads.
    dist.destroy_process_group()


def train(params: dict, plan: dict, checkpoint_dir: Path, resume_from: Path | None, device: torch.device) -> None:
    segment_ends = [segment["step"] for segment in plan["segments"]]
    first_step, last_step = checkpoint.step_of(resume_from) if resume_from else 0, segment_ends[-1]
    torch.manual_seed(plan["seed"] or 0)
    model = GPT(params["width"], params["layers"], params["heads"], plan["seq_len"]).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=params["lr"], betas=(0.9, 0.95))
    if resume_from:
        checkpoint.load(resume_from, model, optimizer)
        log(f"resumed at step {first_step}")
    elif init_from := os.environ.get("TRAINFLOW_INIT_FROM"):
        checkpoint.load(Path(init_from), model, optimizer)
        log(f"began with {init_from}")
    ddp = DistributedDataParallel(model)
    # DDP regroups the gradients after its first backward pass, which changes how their sums are rounded.
    # Get that over with, or the first step after a resume would differ from an undisturbed one.
    next_byte_loss(ddp, torch.zeros(1, 2, dtype=torch.long, device=device)).backward()
    skipped = diverged_steps()

    for step, batch in batches(plan, dist.get_rank(), dist.get_world_size(), after_step=first_step):
        optimizer.param_groups[0]["lr"] = params["lr"] * schedule(step, params["warmup_steps"], last_step)
        loss = 0.0 if step in skipped else update(ddp, optimizer, batch.to(device))

        # A signal may reach only some ranks. After this sum, all of them act on it at the same step.
        totals = torch.tensor([loss, STOP in received, SAVE in received], device=device)
        dist.all_reduce(totals)
        total_loss, stop, save = totals.tolist()
        if step in skipped:
            log(f"skipped the batch of step {step}")
        elif step == 1 or step % params["log_every"] == 0 or not math.isfinite(total_loss):
            log(f"step {step}/{last_step}  loss {total_loss / dist.get_world_size():.4f}")
        if not math.isfinite(total_loss):
            raise FloatingPointError(f"the loss or its gradient is NaN at step {step}")
        if stop or save or step in segment_ends:
            received.discard(SAVE)
            log(f"saved {checkpoint.save(checkpoint_dir, step, model, optimizer)}")
        if stop:
            break


def update(model: DistributedDataParallel, optimizer: torch.optim.Optimizer, batch: torch.Tensor) -> float:
    """Returns the loss, or NaN if the gradient is not finite."""
    optimizer.zero_grad()
    loss = next_byte_loss(model, batch)
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.item() if norm.isfinite() else math.nan


def diverged_steps() -> set[int]:
    """After a rollback, trainflow names the steps in which the loss went wrong, as in `65-72,130-136`."""
    spans = [span.split("-") for span in os.environ.get("TRAINFLOW_DIVERGED_STEPS", "").split(",") if span]
    return {step for first, last in spans for step in range(int(first), int(last) + 1)}


def join_ranks() -> torch.device:
    """NCCL where there are GPUs, else gloo."""
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
        return device
    torch.set_num_threads(1)  # the ranks share the cores, and the weights then do not depend on how many there are
    dist.init_process_group("gloo")
    return torch.device("cpu")


def schedule(step: int, warmup_steps: int, last_step: int) -> float:
    """A linear warm-up, and a cosine down to a tenth."""
    return min(1, step / max(warmup_steps, 1)) * (0.55 + 0.45 * math.cos(math.pi * step / last_step))


def log(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


if __name__ == "__main__":
    main()
    # Python drops its handlers while it exits, and a late signal would then look like a crash.
    for number in STOP, SAVE:
        signal.signal(number, signal.SIG_IGN)
