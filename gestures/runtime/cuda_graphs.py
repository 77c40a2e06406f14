"""Captures a function as a CUDA graph, so that one call launches all of its kernels.

The generators run thousands of small kernels, each of which takes longer to launch than to run.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

type Tensors = dict[str, Tensor]

_capture_lock = threading.Lock()  # A process can capture only one graph at a time.

logger = logging.getLogger(__name__)


@contextmanager
def use_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Run the block on `stream`, ordered after and before the current stream's other work."""
    current_stream = torch.cuda.current_stream(stream.device)
    stream.wait_stream(current_stream)
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield
    current_stream.wait_stream(stream)


class CudaGraphRunner:
    """Replays `function`, which must not branch on tensor values or copy them to the host.

    `function` first runs eagerly on `example_inputs`, because CUDA libraries initialize on first
    use. Both that call and the capture use `stream`, or a new stream if it is None. If the capture
    fails, `graph` is None and every call runs `function` eagerly.
    """

    def __init__(
        self,
        function: Callable[[Tensors], Tensors],
        example_inputs: Tensors,
        stream: torch.cuda.Stream | None = None,
    ):
        self._static_inputs = {name: values.clone() for name, values in example_inputs.items()}
        self.graph: torch.cuda.CUDAGraph | None = torch.cuda.CUDAGraph()
        if stream is None:
            stream = torch.cuda.Stream(next(iter(example_inputs.values())).device)
        with _capture_lock, use_stream(stream):
            function(self._static_inputs)
            try:
                with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                    self._static_outputs = function(self._static_inputs)
            except RuntimeError as error:
                # Storing `function` after a successful capture could create a reference cycle, and
                # the garbage collector must not destroy a graph during another capture.
                self.graph, self._function = None, function
                cause = str(error).partition("\n")[0]
                logger.warning("capture failed, so the step runs without a CUDA graph (%s)", cause)

    def has_input_shapes(self, inputs: Tensors) -> bool:
        """Return whether `inputs` has the keys and shapes that were captured."""
        return inputs.keys() == self._static_inputs.keys() and all(
            values.shape == self._static_inputs[name].shape for name, values in inputs.items()
        )

    def __call__(self, inputs: Tensors) -> Tensors:
        """A smaller batch fills the first rows. The next call overwrites the returned tensors."""
        if self.graph is None:
            return self._function(inputs)
        for name, values in inputs.items():
            self._static_inputs[name][: len(values)] = values
        self.graph.replay()
        return self._static_outputs
