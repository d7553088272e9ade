"""OLMo-core's `Checkpointer`, on each of two ranks, in the folder of the case."""

import json
import tempfile

import torch
from olmo_core.config import DType
from olmo_core.distributed.parallel import DataParallelType
from olmo_core.distributed.utils import init_distributed
from olmo_core.nn.transformer import TransformerBlockType, TransformerConfig
from olmo_core.optim import AdamWConfig
from olmo_core.train.checkpoint import Checkpointer
from olmo_core.train.train_module import TransformerDataParallelConfig, TransformerTrainModuleConfig
from olmo_core.train.utils import EnvRngStates
from safetensors.torch import save_file

init_distributed("gloo", shared_filesytem=True)
torch.manual_seed(0)
config = TransformerConfig.llama_like(
    d_model=8,
    vocab_size=16,
    n_layers=2,
    n_heads=2,
    hidden_size_multiple_of=4,
    block_name=TransformerBlockType.reordered_norm,
    qk_norm=True,
)
module = TransformerTrainModuleConfig(
    rank_microbatch_size=16,
    max_sequence_length=8,
    optim=AdamWConfig(),
    dp_config=TransformerDataParallelConfig(name=DataParallelType.fsdp, param_dtype=DType.float32),
).build(config.build(init_device="meta"), torch.device("cpu"))
checkpointer = Checkpointer(tempfile.gettempdir(), process_group=torch.distributed.new_group(backend="gloo"))
is_first = torch.distributed.get_rank() == 0

for step in range(1, 21):
    module.model(torch.randint(16, (2, 8))).square().mean().backward()
    module.optim.step()
    module.optim.zero_grad()
    folder = f"checkpoints/{checkpointer.checkpoint_dirname(step)}"
    state = {"global_step": step, "rng": EnvRngStates.current_state().as_dict(recurse=False)}
    if step == 10:
        checkpointer.save_async(folder, module, state).result()
    if step == 20:
        checkpointer.save(folder, module, state)
    if step % 10 == 0 and is_first:  # As the trainer's ConfigSaverCallback does.
        checkpointer.write_file(folder, "config.json", json.dumps({"model": config.as_config_dict()}))

live = {name: tensor.full_tensor() for name, tensor in module.model.state_dict().items()}
if is_first:
    save_file(live, "live.safetensors")
    tokens = torch.arange(8)[None]
    whole = config.build()
    whole.load_state_dict(live)
    save_file({"tokens": tokens, "logits": whole(tokens).detach()}, "logits.safetensors")
torch.distributed.barrier()
