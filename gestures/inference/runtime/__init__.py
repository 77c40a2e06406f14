"""Selects the fastest available runtime for a generator's `encode` and `step`."""

import sys
from typing import Protocol

from torch import Tensor

from gestures.models.generator import Generator, Tensors

# For a smaller model, such as a test's, compilation takes longer than it saves.
MIN_PARAMETERS_TO_COMPILE = 2_000_000


class Runtime(Protocol):
    """The two inference methods of `Generator`, which is itself the eager PyTorch runtime."""

    def encode(self, speech: Tensors, chunks: int) -> Tensors: ...

    def step(self, encoded: Tensors, state: Tensors, noise: Tensor) -> tuple[Tensor, Tensors]: ...


def create_runtime(generator: Generator, ignore_size: bool = False) -> Runtime:
    """`generator` must be in eval mode, and its weights must not change afterwards.

    `ignore_size` compiles even a model with fewer than `MIN_PARAMETERS_TO_COMPILE` parameters.
    """
    device_type = generator.device.type
    if device_type == "cuda" and generator.replayable:
        from gestures.inference.runtime.cuda import CudaRuntime

        return CudaRuntime(generator)
    parameter_count = sum(parameter.numel() for parameter in generator.parameters())
    is_too_small = parameter_count < MIN_PARAMETERS_TO_COMPILE and not ignore_size
    if device_type != "cpu" or generator.training or is_too_small:
        return generator
    if not hasattr(sys.modules[type(generator).__module__], "__file__"):
        return generator  # A class defined in a notebook has no source file for the cache key.
    from gestures.inference.runtime.cpu import CpuRuntime

    return CpuRuntime(generator, parameter_count)
