"""Stores large weight matrices as int8, for steps that are limited by memory bandwidth.

Only the weights are quantized to 8 bits, and only once. Activations keep 16 bits, as a high and a
low uint8 part with one scale per row. A result therefore does not depend on the other rows of its
batch, and a rounding error in an input is not amplified in the output. Streaming relies on both
properties, and neither bfloat16 nor ONNX Runtime's dynamic quantization provides them.
"""

import math
import sys
from typing import Any

import numpy as np
from onnxscript import ir, optimizer

_MIN_WEIGHT_COUNT = 512 * 512  # For a smaller matrix, splitting the input costs more than it saves.
_MIN_USE_COUNT = 4  # Per call, for a matrix outside a loop.
_MAX_WEIGHT_LEVEL = 127
_DOMAIN = "gestures"

# Int8MatMul is (..., inputs) float32 @ ((inputs, outputs) int8 `weight` × (outputs,) `scales`).
# Int8Gru is one direction of ONNX's GRU, which accepts only floats, with `linear_before_reset`.
# Its `projected` is (frames, batch, 3 × width), and its gate order is update, reset, candidate.
_INT8_ONNX_FUNCTIONS = """
<ir_version: 10, opset_import: ["": 23]> functions () => () {}

<domain: "gestures", opset_import: ["": 23, "com.microsoft": 1]>
Int8MatMul (values, weight, scales) => (product) {
    zero_point = Constant <value = uint8 {128}> ()
    levels = Constant <value = float {127}> ()
    low_levels = Constant <value = float {254}> ()
    epsilon = Constant <value = float {1e-20}> ()
    last_axis = Constant <value = int64[1] {-1}> ()
    high_scale = Reciprocal (levels)
    low_scale = Div (high_scale, low_levels)

    magnitudes = Abs (values)
    row_max = ReduceMax (magnitudes, last_axis)
    row_scale = Add (row_max, epsilon)
    normalized = Div (values, row_scale)
    high = QuantizeLinear (normalized, high_scale, zero_point)
    rounded = DequantizeLinear (high, high_scale, zero_point)
    residual = Sub (normalized, rounded)
    low = QuantizeLinear (residual, low_scale, zero_point)

    parts = Concat <axis = 0> (high, low)
    products = com.microsoft.MatMulIntegerToFloat (parts, weight, high_scale, scales, zero_point)
    high_product, low_product = Split <axis = 0, num_outputs = 2> (products)
    correction = Div (low_product, low_levels)
    total = Add (high_product, correction)
    product = Mul (total, row_scale)
}

<domain: "gestures", opset_import: ["": 23, "com.microsoft": 1, "gestures": 1]>
Int8Gru <reverse> (projected, initial, weight, scales, bias) => (final, states) {
    final, states = Scan (initial, projected) <
        num_scan_inputs = 1,
        scan_input_directions: ints = @reverse,
        scan_output_directions: ints = @reverse,
        body = cell (hidden, frame) => (next_hidden, state) {
            product = gestures.Int8MatMul (hidden, weight, scales)
            recurrent = Add (product, bias)
            frame_z, frame_r, frame_n = Split <axis = -1, num_outputs = 3> (frame)
            hidden_z, hidden_r, hidden_n = Split <axis = -1, num_outputs = 3> (recurrent)
            update_logit = Add (frame_z, hidden_z)
            update = Sigmoid (update_logit)
            reset_logit = Add (frame_r, hidden_r)
            reset = Sigmoid (reset_logit)
            gated = Mul (reset, hidden_n)
            candidate_logit = Add (frame_n, gated)
            candidate = Tanh (candidate_logit)
            difference = Sub (hidden, candidate)
            retained = Mul (update, difference)
            next_hidden = Add (candidate, retained)
            state = Identity (next_hidden)
        }
    >
}
"""


def quantize_weights(model: ir.Model) -> ir.Model:
    """Return a copy with the large matrices of loops and GRUs in int8, and the rest in float32."""
    model = model.clone()
    # This turns the exporter's transposed and reordered weights into initializers.
    optimizer.optimize(model, input_size_limit=sys.maxsize, output_size_limit=sys.maxsize)
    model.functions.update(ir.from_onnx_text(_INT8_ONNX_FUNCTIONS).functions)
    model.opset_imports[_DOMAIN] = 1
    quantizer = _Int8Quantizer(model.graph)
    # The list is complete before the first replacement, which changes the use counts.
    for node in [node for node in model.graph.all_nodes() if _is_quantizable(node, model.graph)]:
        quantizer.replace_node(node)
    optimizer.inline(model)
    optimizer.remove_unused_nodes(model)
    return model


class _Int8Quantizer:
    def __init__(self, graph: ir.Graph):
        self._graph = graph
        self._matrices: dict[tuple[ir.Value, int], list[ir.Value]] = {}  # One copy for all uses.

    def replace_node(self, node: Any) -> None:
        """Replace a product with a large matrix, or a large GRU, by its int8 equivalent."""
        tape = ir.tape.Tape()
        if node.op_type == "GRU":
            outputs = self._build_gru(tape, node)
        else:
            values, weight, *bias = node.inputs
            key = weight, node.attributes.get_int("transB", 0)
            if key not in self._matrices:
                matrix = weight.const_value.numpy()
                self._matrices[key] = self._add_matrix(matrix.T if key[1] else matrix)
            product = tape.op("Int8MatMul", [values, *self._matrices[key]], domain=_DOMAIN)
            outputs = [tape.op("Add", [product, *bias]) if bias else product]
        ir.convenience.replace_nodes_and_values(
            node.graph, node, [node], tape.nodes, node.outputs, outputs[: len(node.outputs)]
        )

    def _build_gru(self, tape: ir.tape.Tape, node: Any) -> list[ir.Value]:
        """Return ONNX's outputs: all states, and the final state, each with a direction axis."""
        sequence, *parameters, _, initial = node.inputs
        arrays = [parameter.const_value.numpy() for parameter in parameters]
        axes = [self._add_initializer(np.array([axis])) for axis in range(2)]
        states, finals = [], []
        for direction, (input_weight, weight, biases) in enumerate(zip(*arrays, strict=True)):
            input_bias, bias = map(self._add_initializer, np.split(biases, 2))
            product = tape.op(
                "Int8MatMul", [sequence, *self._add_matrix(input_weight.T)], domain=_DOMAIN
            )
            projected = tape.op("Add", [product, input_bias])
            hidden = tape.op("Gather", [initial, self._add_initializer(np.array(direction))])
            final, all_states = tape.op_multi_out(
                "Int8Gru",
                [projected, hidden, *self._add_matrix(weight.T), bias],
                {"reverse": [direction]},
                num_outputs=2,
                domain=_DOMAIN,
            )
            states.append(tape.op("Unsqueeze", [all_states, axes[1]]))
            finals.append(tape.op("Unsqueeze", [final, axes[0]]))
        return [tape.op("Concat", states, {"axis": 1}), tape.op("Concat", finals, {"axis": 0})]

    def _add_matrix(self, matrix: np.ndarray) -> list[ir.Value]:
        """Add an (inputs, outputs) matrix as int8 levels, and their (outputs,) scales."""
        scales = np.maximum(np.abs(matrix).max(0), 1e-20) / _MAX_WEIGHT_LEVEL
        levels = np.rint(matrix / scales).astype(np.int8, order="C")
        return [self._add_initializer(levels), self._add_initializer(scales)]

    def _add_initializer(self, array: np.ndarray) -> ir.Value:
        value = ir.val(f"quantized_{len(self._graph.initializers)}", const_value=ir.tensor(array))
        self._graph.register_initializer(value)
        return value


def _is_quantizable(node: Any, main_graph: ir.Graph) -> bool:
    if node.op_type == "GRU":
        return _is_large(node.inputs[2]) and node.inputs[3] is not None  # Input 3 is the bias.
    if node.op_type not in ("MatMul", "Gemm") or not _is_large(weight := node.inputs[1]):
        return False
    is_in_loop = node.graph is not main_graph
    return len(weight.shape) == 2 and (is_in_loop or len(weight.uses()) >= _MIN_USE_COUNT)


def _is_large(value: ir.Value) -> bool:
    """Whether `value` is constant, and each matrix on its last two axes is worth quantizing."""
    return value.const_value is not None and (
        math.prod(value.const_value.shape.numpy()[-2:]) >= _MIN_WEIGHT_COUNT
    )
