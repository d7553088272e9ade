"""A torchtitan config: its debug run, with a smaller Llama and local data. It knows nothing of trainflow."""

from dataclasses import replace

from torchtitan.models import llama3
from torchtitan.models.llama3.config_registry import llama3_debugmodel

WIDTH, HEADS, WORDS = 8, 2, 16


def tiny_llama():
    config = llama3_debugmodel()
    debug = config.model_spec.model
    rope = replace(debug.layers[0].attention.rope, dim=WIDTH // HEADS, max_seq_len=32)
    config.model_spec.model = replace(
        debug,
        dim=WIDTH,
        vocab_size=WORDS,
        tok_embeddings=replace(debug.tok_embeddings, num_embeddings=WORDS, embedding_dim=WIDTH),
        norm=replace(debug.norm, normalized_shape=WIDTH),
        lm_head=replace(debug.lm_head, in_features=WIDTH, out_features=WORDS),
        layers=llama3._build_llama3_layers(
            n_layers=2, dim=WIDTH, n_heads=HEADS, hidden_dim=12, rope=rope, attn_backend="flex"
        ),
    )
    config.loss = replace(config.loss.loss_fn, global_vocab_size=WORDS)
    config.activation_checkpoint = None
    config.parallelism.spmd_backend = "partial_dtensor"  # The default needs a newer torch than 2.13.
    config.hf_assets_path = "tokenizer"
    config.dataloader.dataset_path = "data"
    config.training.local_batch_size = 2
    config.training.seq_len = 32
    config.training.mixed_precision_param = "float32"
    config.training.disable_cuda_graphs = True
    config.metrics.log_freq = 20
    config.debug.seed = 0
    return config
