"""Subclasses of PyTorch modules that train faster on a CPU. A generator opts into them.

Each has its base class's parameters and initialization, and computes the same results with
standard operators in eval mode and on other devices. `gestures.models.gru` has the GRU.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

_UINT16_RANGE = 2**16


def is_cpu_autocast_training(module: nn.Module, inputs: Tensor) -> bool:
    return module.training and inputs.is_cpu and torch.is_autocast_enabled("cpu")


def apply_dropout(values: Tensor, probability: float) -> Tensor:
    """Apply dropout on a CPU, with 16 random bits for each value where PyTorch draws 64."""
    if not probability:
        return values
    count, threshold = values.numel(), round(probability * _UINT16_RANGE)
    if threshold == _UINT16_RANGE:
        return 0 * values
    random_bits = torch.empty(-(-count // 4), dtype=torch.int64).random_(-(2**63), None)
    keep_mask = random_bits.view(torch.int16)[:count].view(values.shape) >= threshold - 2**15
    return values * keep_mask.to(values.dtype) * (_UINT16_RANGE / (_UINT16_RANGE - threshold))


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        use_fast_path = self.training and input.is_cpu
        return apply_dropout(input, self.p) if use_fast_path else super().forward(input)


class PointwiseConv2d(nn.Conv2d):
    """A 1×1 convolution. In bfloat16, a matrix product avoids two changes of memory layout."""

    def __init__(self, in_channels: int, out_channels: int, bias: bool = True):
        super().__init__(in_channels, out_channels, 1, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        if not is_cpu_autocast_training(self, input):
            return super().forward(input)
        weight = self.weight.flatten(1).to(torch.get_autocast_dtype("cpu"))
        output = weight.expand(input.shape[0], -1, -1).bmm(input.flatten(2))
        if self.bias is not None:
            output += self.bias.to(output.dtype)[:, None]
        return output.unflatten(2, input.shape[2:])


class MultiheadAttention(nn.MultiheadAttention):
    """Batch-first attention. In bfloat16, the base class spends longer on copies than products.

    Eval mode avoids the base class too, because it exports as about 20 extra ONNX nodes. Calls with
    a mask, with `need_weights`, or with different `key` and `value` tensors use the base class.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float,
        add_bias_kv: bool = False,
        device: str | None = None,
    ):
        super().__init__(
            embed_dim, num_heads, dropout, add_bias_kv=add_bias_kv, batch_first=True, device=device
        )

    def forward(  # type: ignore[override]
        self, query: Tensor, key: Tensor, value: Tensor, need_weights: bool = True, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        has_options = any(option is not None and option is not False for option in options.values())
        is_supported = key is value and query.dim() == 3 and not (need_weights or has_options)
        if not is_supported or (self.training and not is_cpu_autocast_training(self, query)):
            return super().forward(query, key, value, need_weights=need_weights, **options)
        queries, keys, values = (
            projected.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)
            for projected in self._project_inputs(query, key)
        )
        if self.training:
            scores = queries.contiguous() * self.head_dim**-0.5 @ keys.contiguous().mT
            attended = apply_dropout(scores.softmax(-1), self.dropout) @ values.contiguous()
        else:
            attended = F.scaled_dot_product_attention(queries, keys, values)
        return self.out_proj(attended.transpose(1, 2).flatten(2)), None

    def _project_inputs(self, query: Tensor, memory: Tensor) -> list[Tensor]:
        """Return (batch, tokens, width) queries, keys and values, with one product per input."""
        width, weight, bias = self.embed_dim, self.in_proj_weight, self.in_proj_bias
        if query is memory:
            queries, *keys_values = F.linear(query, weight, bias).split([width] * 3, -1)
        else:
            weights, biases = weight.split([width, 2 * width]), bias.split([width, 2 * width])
            queries = F.linear(query, weights[0], biases[0])
            keys_values = list(F.linear(memory, weights[1], biases[1]).split([width] * 2, -1))
        if self.bias_k is not None and self.bias_v is not None:
            keys_values = [
                torch.cat([tokens, extra.to(tokens.dtype).expand(tokens.shape[0], 1, width)], 1)
                for tokens, extra in zip(keys_values, (self.bias_k, self.bias_v), strict=True)
            ]
        return [queries, *keys_values]


@contextmanager
def use_unfused_attention() -> Iterator[None]:
    """Select the math backend of `scaled_dot_product_attention`, without upcasting to float32.

    In bfloat16 on a CPU, the fused backend's backward pass takes seven times as long.
    """
    allow_reduction = torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp  # Also for the CPU.
    with sdpa_kernel(SDPBackend.MATH), ExitStack() as stack:
        stack.callback(allow_reduction, torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed())
        allow_reduction(True)
        yield
