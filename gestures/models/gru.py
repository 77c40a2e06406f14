"""A GRU whose backward pass is faster on a CPU than that of `nn.GRU`.

`nn.GRU` accumulates the weight gradient at every frame, which moves megabytes of memory for a few
input rows. This one saves every frame's state, and computes that gradient with one matrix product.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_sigmoid_backward, _tanh_backward = torch.ops.aten.sigmoid_backward, torch.ops.aten.tanh_backward

type WeightCache = dict[Tensor, PackedWeight]


class PackedWeight:
    """An (outputs, inputs) weight, cast to the autocast dtype and packed for `batch_size` rows."""

    def __init__(self, weight: Tensor, batch_size: int):
        use_autocast = torch.is_autocast_enabled("cpu")
        self.weight = weight.to(torch.get_autocast_dtype("cpu")) if use_autocast else weight
        self._batch_size = batch_size
        self._use_mkldnn = (
            self.weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )

    @cached_property
    def multiply_forward(self) -> Callable[[Tensor], Tensor]:
        return self._create_multiplier(self.weight.detach())

    @cached_property
    def multiply_backward(self) -> Callable[[Tensor], Tensor]:
        return self._create_multiplier(self.weight.detach().T)

    def _create_multiplier(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function for `inputs @ weight.T`, which would repack `weight` at every call."""
        if not self._use_mkldnn:
            return lambda inputs: (weight @ inputs.T).T
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, self._batch_size)
        linear = torch.ops.mkldnn._linear_pointwise.default
        return lambda inputs: linear(inputs, packed, None, "none", [], "")


class _GRURecurrence(torch.autograd.Function):
    """One direction of one layer. Only the matrix products use `weight_hh`'s dtype.

    The gates are in `nn.GRU`'s order: reset (r), update (z) and new (n).
    """

    @staticmethod
    def forward(
        ctx: Any,
        input_gates: Tensor,
        initial_state: Tensor,
        weight_hh: Tensor,
        bias_hh: Tensor,
        packed: PackedWeight,
    ) -> Tensor:
        """(frames, batch, 3 × width) and (batch, width) -> (frames, batch, width) states."""
        width = initial_state.shape[1]
        states = initial_state.new_empty(len(input_gates) + 1, *initial_state.shape)
        states[0] = initial_state
        gates = input_gates.to(states.dtype, copy=True)
        hidden_gates = states.new_empty(gates.shape)
        rz_gates, n_gates = gates.tensor_split([2 * width], -1)
        frames = zip(
            *(states, states[1:], hidden_gates, *hidden_gates.tensor_split([2 * width], -1)),
            *(rz_gates, *rz_gates.chunk(2, -1), n_gates),
            strict=False,
        )
        for state, next_state, hidden_rzn, hidden_rz, hidden_n, rz, reset, update, new in frames:
            torch.add(packed.multiply_forward(state.to(weight_hh.dtype)), bias_hh, out=hidden_rzn)
            rz.add_(hidden_rz).sigmoid_()
            torch.lerp(new.addcmul_(reset, hidden_n).tanh_(), state, update, out=next_state)
        ctx.save_for_backward(states, gates, hidden_gates, weight_hh)
        ctx.packed = packed
        return states[1:]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        states, gates, hidden_gates, weight_hh = ctx.saved_tensors
        previous_states, (reset, update, new) = states[:-1], gates.chunk(3, -1)
        # The next state's derivatives with respect to the gate inputs, for all frames at once.
        new_derivative = _tanh_backward(1 - update, new)
        reset_derivative = _sigmoid_backward(new_derivative * hidden_gates.chunk(3, -1)[2], reset)
        update_derivative = _sigmoid_backward(previous_states - new, update)
        derivatives = torch.stack([reset_derivative, update_derivative, new_derivative * reset], 2)
        grad_states = grad_output.clone(memory_format=torch.contiguous_format)
        grad_previous, grad_hidden_gates = 0 * states[0], weight_hh.new_empty(derivatives.shape)
        for grad_state, derivative, grad_gates, update_gate in reversed(
            list(zip(grad_states, derivatives, grad_hidden_gates, update, strict=True))
        ):
            torch.mul(grad_state.add_(grad_previous)[:, None], derivative, out=grad_gates)
            grad_previous = (grad_state * update_gate).add_(
                ctx.packed.multiply_backward(grad_gates.flatten(1))
            )
        grad_input_gates = torch.cat(
            [grad_hidden_gates[:, :, :2].flatten(2), grad_states * new_derivative], -1
        )
        grad_rows = grad_hidden_gates.flatten(2).flatten(0, 1)
        grad_weight = grad_rows.T @ previous_states.flatten(0, 1).to(weight_hh.dtype)
        grad_bias = grad_rows.sum(0, dtype=states.dtype)
        return grad_input_gates, grad_previous, grad_weight, grad_bias, None


class GRU(nn.GRU):
    """A batch-first `nn.GRU` without dropout. It calls the base class unless it trains on a CPU."""

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int = 1, bidirectional: bool = False
    ):
        super().__init__(
            input_size, hidden_size, num_layers, batch_first=True, bidirectional=bidirectional
        )

    def forward(  # type: ignore[override]
        self, input: Tensor, hx: Tensor | None = None, weight_cache: WeightCache | None = None
    ) -> tuple[Tensor, Tensor]:
        """Take (batch, frames, input_size) inputs, and return the outputs and the final states.

        To pack the weights only once, share one `weight_cache` among the calls of a training step.
        """
        if not (self.training and input.is_cpu):
            return super().forward(input, hx)
        weight_cache = {} if weight_cache is None else weight_cache
        direction_count, batch_size = 1 + self.bidirectional, input.shape[0]
        if hx is None:
            hx = self.bias_hh_l0.new_zeros(len(self.all_weights), batch_size, self.hidden_size)  # type: ignore[operator]
        sequence, outputs, final_states = input.transpose(0, 1), [], []
        # `all_weights` has one entry for each direction of each layer.
        for index, (weight_ih, weight_hh, bias_ih, bias_hh) in enumerate(self.all_weights):
            is_reverse = index % direction_count
            inputs = sequence.flip(0) if is_reverse else sequence.contiguous()
            input_gates = F.linear(inputs, weight_ih, bias_ih)
            if weight_hh not in weight_cache:
                weight_cache[weight_hh] = PackedWeight(weight_hh, batch_size)
            packed = weight_cache[weight_hh]
            with torch.autocast("cpu", enabled=False):
                states = _GRURecurrence.apply(
                    input_gates, hx[index], packed.weight, bias_hh, packed
                )
            final_states.append(states[-1])
            outputs.append(states.flip(0) if is_reverse else states)
            if len(outputs) == direction_count:
                sequence, outputs = torch.cat(outputs, -1), []
        return sequence.transpose(0, 1), torch.stack(final_states)
