"""Accelerate's `save_state`, on each of two ranks: `make_accelerate.py CASE`, in the folder of the case."""

import sys

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin, PartialState
from accelerate.utils import DistributedType, ProjectConfiguration
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

case = sys.argv[1]
is_automatic = case == "accelerate-automatic"


class Counter:
    def state_dict(self):
        return {"seen": 7}

    def load_state_dict(self, state):
        pass


torch.manual_seed(0)
accelerator = Accelerator(cpu=True, project_config=ProjectConfiguration(".", automatic_checkpoint_naming=is_automatic))
sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
bare = LlamaForCausalLM(LlamaConfig(**sizes, tie_word_embeddings=case == "accelerate-steps"))
if "fsdp" in case:
    # Accelerate refuses FSDP without a GPU. So the model is sharded here, and Accelerate is told of it afterwards.
    torch.distributed.fsdp.fully_shard(bare, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
optimizer = torch.optim.AdamW(bare.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
loader = torch.utils.data.DataLoader(torch.randint(16, (80, 8)), 2, shuffle=True)
optimizer, scheduler, loader = accelerator.prepare(optimizer, scheduler, loader)
if "fsdp" in case:
    kind = "FULL_STATE_DICT" if case.endswith("full") else "SHARDED_STATE_DICT"
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind)
    accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    accelerator._models.append(model := bare)
else:
    model = accelerator.prepare(bare)
if is_automatic:
    accelerator.register_for_checkpointing(Counter())

for step, batch in enumerate(loader, 1):
    model(batch, labels=batch).loss.backward()
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        accelerator.save_state(None if is_automatic else f"checkpoints/step_{step}")

live = {name: one.full_tensor() if "fsdp" in case else one.clone() for name, one in bare.state_dict().items()}
if accelerator.is_main_process:
    save_file(live, "live.safetensors")
    bare.config.architectures = ["LlamaForCausalLM"]
    bare.config.save_pretrained("assets")
accelerator.end_training()
