"""Measure an export's perplexity per byte on held-out text: evaluate.py MODEL SHARD OUTPUT_DIR"""

import json
import math
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from model import GPT, next_byte_loss
from shards import read_shard


@torch.inference_mode()
def main(export: Path, shard: Path, output_dir: Path) -> None:
    torch.set_num_threads(1)  # training goes on beside us
    config = json.loads((export / "config.json").read_text())
    model = GPT.from_config(config)
    model.load_state_dict({name: w for file in export.glob("*.safetensors") for name, w in load_file(file).items()})

    samples = torch.from_numpy(read_shard(str(shard))[:, : config["max_position_embeddings"] + 1]).long()
    loss = sum(next_byte_loss(model, batch).item() * len(batch) for batch in samples.split(16)) / len(samples)
    metrics = json.dumps({"loss": loss, "perplexity": math.exp(loss)})
    (output_dir / "metrics.json").write_text(metrics)
    print(metrics)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
