"""A generator's `step` with one flat dict of inputs and one of outputs, as graphs require."""

from torch import Tensor

from gestures.models.generator import Generator, Tensors


def pack_step_inputs(encoded: Tensors, state: Tensors, noise: Tensor) -> Tensors:
    return _add_prefix("encoded/", encoded) | _add_prefix("state/", state) | {"noise": noise}


def run_flat_step(generator: Generator, inputs: Tensors) -> Tensors:
    encoded, state = _select_by_prefix("encoded/", inputs), _select_by_prefix("state/", inputs)
    poses, state = generator.step(encoded, state, inputs["noise"])
    return {"poses": poses} | _add_prefix("state/", state)


def unpack_step_outputs(outputs: Tensors) -> tuple[Tensor, Tensors]:
    return outputs["poses"], _select_by_prefix("state/", outputs)


def _add_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: values for name, values in tensors.items()}


def _select_by_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {
        name.removeprefix(prefix): values
        for name, values in tensors.items()
        if name.startswith(prefix)
    }
