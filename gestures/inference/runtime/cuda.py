"""The CUDA runtime, which replays a generator's `step` as a CUDA graph."""

import threading
from functools import partial

import torch
from torch import Tensor

from gestures.inference.runtime.flat_step import (
    pack_step_inputs,
    run_flat_step,
    unpack_step_outputs,
)
from gestures.models.generator import Generator, Tensors
from gestures.runtime.cuda_graphs import CudaGraphRunner


class CudaRuntime:
    def __init__(self, generator: Generator):
        self.encode, self._step = generator.encode, partial(run_flat_step, generator)
        self.graph_runners: dict[int, CudaGraphRunner] = {}  # Keyed by padded batch size.
        self._lock = threading.Lock()  # Each graph has one set of static inputs and outputs.

    @torch.inference_mode()
    def step(self, encoded: Tensors, state: Tensors, noise: Tensor) -> tuple[Tensor, Tensors]:
        inputs, batch_size = pack_step_inputs(encoded, state, noise), len(noise)
        # Padding to a power of two limits the number of graphs.
        padded_size = 1 << (batch_size - 1).bit_length()
        with self._lock:
            if padded_size not in self.graph_runners:
                padded_inputs = {name: values[[0] * padded_size] for name, values in inputs.items()}
                self.graph_runners[padded_size] = CudaGraphRunner(self._step, padded_inputs)
            outputs = self.graph_runners[padded_size](inputs)
            return unpack_step_outputs(
                {name: values[:batch_size].clone() for name, values in outputs.items()}
            )
