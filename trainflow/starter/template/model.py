"""A GPT over bytes. Its parts and their names are Llama's, so Hugging Face's libraries load its weights unchanged."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

VOCAB_SIZE = 256
NORM_EPS = 1e-5
ROPE_THETA = 10_000.0


def rotate(x: Tensor) -> Tensor:
    """Rotary position embedding, of (batch, heads, time, head width)."""
    length, half = x.shape[-2], x.shape[-1] // 2
    frequencies = ROPE_THETA ** (-torch.arange(half, device=x.device) / half)
    angles = torch.outer(torch.arange(length, device=x.device), frequencies)
    (a, b), cos, sin = x.chunk(2, dim=-1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(width, width, bias=False) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (project(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for project in projections)
        y = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        return self.o_proj(y.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(3 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = (nn.RMSNorm(width, NORM_EPS) for _ in range(2))
        self.self_attn, self.mlp = Attention(width, heads), MLP(width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class GPT(nn.Module):
    def __init__(self, width: int, layers: int, heads: int, seq_len: int) -> None:
        super().__init__()
        if width % (2 * heads):
            raise ValueError(f"width must be a multiple of 2 x heads, and {width} is not one of {2 * heads}.")
        self.model = nn.Module()
        self.model.embed_tokens = nn.Embedding(VOCAB_SIZE, width)
        self.model.layers = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.model.norm = nn.RMSNorm(width, NORM_EPS)
        self.lm_head = nn.Linear(width, VOCAB_SIZE, bias=False)
        self.config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": VOCAB_SIZE,
            "hidden_size": width,
            "intermediate_size": 3 * width,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "max_position_embeddings": seq_len,
            "rms_norm_eps": NORM_EPS,
            "rope_theta": ROPE_THETA,
            "tie_word_embeddings": False,
            "bos_token_id": 0,
            "eos_token_id": 0,
        }

    @classmethod
    def from_config(cls, config: dict) -> "GPT":
        keys = "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings"
        return cls(*(config[key] for key in keys))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.lm_head(self.model.norm(self.model.layers(self.model.embed_tokens(tokens))))


def next_byte_loss(model: nn.Module, batch: Tensor) -> Tensor:
    return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
