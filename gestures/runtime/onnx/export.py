"""Exports a PyTorch function to an ONNX model with dynamic batch and length axes."""

import io
import logging
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stderr
from typing import Any

import torch
from onnxscript import ir, rewriter
from onnxscript.rewriter import pattern
from torch import Tensor, nn
from torch.backends import mha

type Tensors = dict[str, Tensor]

_OPSET = 23  # The first with an `Attention` operator.
_export_lock = threading.Lock()  # `torch.export` keeps its state in globals.

# The optimizer logs a warning for each node that it declines to fold.
logging.getLogger("onnxscript").setLevel(logging.ERROR)


class _FunctionModule(nn.Module):
    """Adapts `function` to `torch.export`, which finds weights through a module's children."""

    def __init__(self, module: nn.Module, function: Callable[[Tensors], Tensors]):
        super().__init__()
        self.module, self.function, self.training = module, function, False

    def forward(self, inputs: Tensors) -> Tensors:
        # An output that is also an input would be one ONNX value, which has only one name.
        return {name: tensor.clone() for name, tensor in self.function(inputs).items()}


def export_model(
    module: nn.Module,
    function: Callable[[Tensors], Tensors],
    examples: Sequence[Tensors],
    input_names: Sequence[str],
    output_names: Sequence[str],
) -> ir.Model:
    """Trace `function` on `examples[0]`. Axes whose size differs between examples are dynamic."""
    dynamic_shapes = {
        name: {
            axis: "size_" + "_".join(map(str, sizes))  # Axes that vary together share a name.
            for axis, sizes in enumerate(zip(*(e[name].shape for e in examples), strict=True))
            if len(set(sizes)) > 1
        }
        for name in examples[0]
    }
    with _export_lock, warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        # ONNX lacks the fused kernel that transformer layers would call inside a loop's body.
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        stack.enter_context(redirect_stderr(io.StringIO()))  # A failure prints the partial graph.
        program = torch.onnx.export(
            _FunctionModule(module, function),
            kwargs={"inputs": examples[0]},
            dynamo=True,
            dynamic_shapes={"inputs": dynamic_shapes},
            input_names=input_names,
            output_names=output_names,
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    program.model.opset_imports["com.microsoft"] = 1
    rule = pattern.RewriteRule(_match_attention, _build_fused_attention, _is_fusable)
    return rewriter.rewrite(program.model, [rule])


def _match_attention(op: Any, query: Any, key: Any, value: Any) -> Any:
    """Match unmasked attention, with the operators that split and merge its heads."""
    permutation = [0, 2, 1, 3]
    heads = [
        op.Transpose(op.Reshape(tensor, pattern.ANY_VALUE), perm=permutation)
        for tensor in (query, key, value)
    ]
    attended = op.Attention(*heads, _outputs=["attended"])
    merged = op.Transpose(attended, perm=permutation)
    return op.Reshape(merged, pattern.ANY_VALUE, _outputs=["output"])


def _is_fusable(_: Any, attended: Any, **tensors: ir.Value) -> bool:
    """The fused operator is not causal, and takes and returns (batch, tokens, width) tensors."""
    is_3d = all(tensor.shape is not None and len(tensor.shape) == 3 for tensor in tensors.values())
    return is_3d and not attended.producer().attributes.get_int("is_causal")


def _build_fused_attention(
    op: Any, query: Any, key: Any, value: Any, attended: Any, **_: Any
) -> Any:
    """ONNX Runtime's own operator is faster, because it needs no transposed copies."""
    scale = attended.producer().attributes.get_float("scale", 0.0)  # Zero selects the default.
    return op.MultiHeadAttention(
        query, key, value, num_heads=attended.shape[1], scale=scale, _domain="com.microsoft"
    )
