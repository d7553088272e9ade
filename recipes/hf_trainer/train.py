"""A plain Hugging Face Trainer script, with a tiny model. It knows nothing of trainflow."""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--output_dir")
parser.add_argument("--resume_from_checkpoint")
options = parser.parse_args()

torch.manual_seed(0)
config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
rows = [{"input_ids": row, "labels": row} for row in (torch.arange(64 * 33).view(64, 33) % 61)]
on_cpu = {} if torch.cuda.is_available() else {"use_cpu": True, "ddp_backend": "gloo"}
arguments = TrainingArguments(options.output_dir, max_steps=900, save_steps=300, disable_tqdm=True, **on_cpu)
trainer = Trainer(LlamaForCausalLM(config), arguments, train_dataset=rows)
trainer.train(resume_from_checkpoint=options.resume_from_checkpoint or None)
