"""Real trainers, run as `python trainers.py TRAINER FOLDER`. Each also saves what it trained, as `live.pt`."""

import os
import sys
from pathlib import Path

import torch

TOKENS = torch.arange(64).view(8, 8) % 31


def tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 31, "hidden_size": 16, "intermediate_size": 21, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True))


def hugging_face(folder):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(folder, max_steps=10, save_steps=4, use_cpu=True, report_to=[], disable_tqdm=True)
    model = tiny_llama()
    Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS]).train()
    return model.state_dict()


def lightning(folder):
    import argparse

    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(LightningModule):
        def __init__(self, options):
            super().__init__()
            self.save_hyperparameters()
            layers = torch.nn.Conv2d(1, 3, 2), torch.nn.BatchNorm2d(3), torch.nn.Conv2d(3, 2, 2)
            self.model = torch.nn.Sequential(*layers).to(memory_format=torch.channels_last)

        def training_step(self, batch):
            return self.model(batch).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])]

    module = Module(argparse.Namespace(data=Path("data")))
    saver = ModelCheckpoint(folder, save_top_k=-1, save_last=True)
    trainer = Trainer(max_epochs=3, accelerator="cpu", callbacks=[saver], logger=False, enable_progress_bar=False)
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(8, 1, 4, 4), batch_size=2))
    return module.state_dict()


def sharded_dcp(folder):
    """One of two ranks. FSDP splits rows, unevenly; the other tensors are split in the ways that it never does."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    rendezvous = f"file://{folder}/.rendezvous"
    torch.distributed.init_process_group("gloo", rendezvous, rank=int(os.environ["RANK"]), world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    model = torch.nn.Sequential(torch.nn.Embedding(31, 5), torch.nn.Linear(5, 7), torch.nn.Linear(7, 1))
    optimizer = torch.optim.AdamW(fully_shard(model, mesh=mesh).parameters())
    model(TOKENS).square().mean().backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    weights["columns"] = distribute_tensor(torch.randn(600, 1001), mesh, [Shard(1)])
    weights["middle"] = distribute_tensor(torch.randn(3, 5, 4).bfloat16(), mesh, [Shard(1)])
    weights["replicated"] = distribute_tensor(torch.arange(5), mesh, [Replicate()])
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / "step-10")
    dcp.save({"model": weights}, checkpoint_id=folder / "step-9", use_collectives=False)
    whole = {name: tensor.full_tensor() for name, tensor in weights.items()}
    torch.distributed.destroy_process_group()
    return whole


if __name__ == "__main__":
    torch.manual_seed(0)
    trained = globals()[sys.argv[1]](Path(sys.argv[2]))
    if os.environ.get("RANK", "0") == "0":
        torch.save(trained, Path(sys.argv[2], "live.pt"))
