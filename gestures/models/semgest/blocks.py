"""The transformer blocks of SemGest's modules. Sequences are (batch, tokens, width)."""

from typing import Any

import torch
from torch import Tensor, nn

from gestures.models.cpu_modules import Dropout, MultiheadAttention
from gestures.models.layers import encode_positions
from gestures.models.semgest.config import TransformerConfig


def build_layer(
    layer_class: type[nn.TransformerEncoderLayer | nn.TransformerDecoderLayer],
    config: TransformerConfig,
) -> nn.Module:
    """Build a pre-norm layer whose attention and dropout submodules train faster on a CPU."""
    layer = layer_class(
        config.width,
        config.heads,
        config.feedforward,
        config.dropout,
        activation="gelu",
        batch_first=True,
        norm_first=True,
    )
    for name, child in layer.named_children():
        if isinstance(child, nn.Dropout):
            layer.set_submodule(name, Dropout(config.dropout))
        elif isinstance(child, nn.MultiheadAttention):
            # It takes over the initialized weights, so the meta device skips allocating its own.
            attention = MultiheadAttention(
                config.width, config.heads, config.dropout, device="meta"
            )
            attention.load_state_dict(child.state_dict(), assign=True)
            layer.set_submodule(name, attention)
    return layer


def build_encoder(config: TransformerConfig, layer_count: int) -> nn.Sequential:
    """The final norm has no learned scale, because a diffusion latent needs unit variance."""
    layers = [build_layer(nn.TransformerEncoderLayer, config) for _ in range(layer_count)]
    return nn.Sequential(*layers, nn.LayerNorm(config.width, elementwise_affine=False))


def add_positional_encoding(tokens: Tensor) -> Tensor:
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    # A float32 encoding would promote bfloat16 activations in every following layer.
    return tokens + encode_positions(positions, tokens.shape[2]).to(tokens.dtype)


class ClassTokenPooling(nn.Module):
    """Pools a sequence to (batch, width): an encoder's output for a learned, prepended token."""

    def __init__(self, config: TransformerConfig, layer_count: int):
        super().__init__()
        self.token = nn.Parameter(torch.randn(1, 1, config.width) * 0.1)
        self.encoder = build_encoder(config, layer_count)

    def forward(self, tokens: Tensor) -> Tensor:
        class_token = self.token.to(tokens.dtype).expand(tokens.shape[0], -1, -1)
        hidden, (*layers, last_layer, norm) = torch.cat([class_token, tokens], 1), self.encoder
        for layer in layers:
            hidden = layer(hidden)
        return norm(_compute_first_token(last_layer, hidden))[:, 0]


def _compute_first_token(layer: Any, tokens: Tensor) -> Tensor:
    """Return `layer(tokens)[:, :1]` for an encoder layer, without computing the other tokens."""
    normalized = layer.norm1(tokens)
    attended, _ = layer.self_attn(normalized[:, :1], normalized, normalized, need_weights=False)
    hidden = tokens[:, :1] + layer.dropout1(attended)
    activations = layer.dropout(layer.activation(layer.linear1(layer.norm2(hidden))))
    return hidden + layer.dropout2(layer.linear2(activations))


class CrossAttention(nn.Module):
    def __init__(self, config: TransformerConfig):
        super().__init__()
        # With the extra learned key, the softmax is not constant when the memory is one token.
        self.attention = MultiheadAttention(
            config.width, config.heads, config.dropout, add_bias_kv=True
        )
        self.norm = nn.LayerNorm(config.width)

    def forward(self, queries: Tensor, memory: Tensor) -> Tensor:
        return self.norm(queries + self.attention(queries, memory, memory, need_weights=False)[0])
