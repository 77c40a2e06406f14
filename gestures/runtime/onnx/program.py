"""Compiles a function into the disk cache, and runs the cached graph in ONNX Runtime."""

import gc
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor, nn

from gestures.common import cache
from gestures.common.errors import InputError

type Tensors = dict[str, Tensor]
type ToleranceCheck = Callable[[Tensors, Tensors], bool]  # Takes expected and actual outputs.

# ONNX has one namespace, and a step's state has the same names as an input and as an output.
_INPUT_PREFIX, _OUTPUT_PREFIX = "in/", "out/"
_GRAPH_FILE = "graph.onnx"
_PROVIDERS = ["CPUExecutionProvider"]
_TOLERANCE = 1e-3  # Relative to an output's largest magnitude. Rounding errors are far smaller.

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportSpec:
    """A function to compile, with the inputs that it is traced and validated on."""

    module: nn.Module  # Holds the weights that `function` reads.
    function: Callable[[Tensors], Tensors]
    # The first is traced, and all are validated. An axis whose size differs between them is
    # dynamic, and must be at least 2 in the first.
    examples: Sequence[Tensors]
    # Compares the int8 graph with PyTorch. If it is None or fails, the weights stay in float32.
    is_quantization_accurate: ToleranceCheck | None = None


class OnnxProgram:
    """Maps named tensors to named tensors, on `torch.get_num_threads()` threads."""

    def __init__(self, get_directory: Callable[[], Path]):
        self._get_directory, self._directory = get_directory, get_directory()
        # Keyed by thread count, which each thread of a server may set for itself.
        self._sessions: dict[int, _Session] = {}
        self._lock = threading.Lock()

    def __call__(self, inputs: Tensors) -> Tensors:
        if (thread_count := torch.get_num_threads()) not in self._sessions:
            with self._lock:
                if thread_count not in self._sessions:
                    if not self._directory.exists():  # The cache entry has been evicted.
                        self._directory = self._get_directory()
                    self._sessions[thread_count] = _Session(self._directory)
        return self._sessions[thread_count](inputs)


def compile_program(
    description: str, key: Any, libraries: Sequence[str], create_spec: Callable[[], ExportSpec]
) -> OnnxProgram | None:
    """Return the cached program for `key`, calling `create_spec` only on a cache miss.

    If compilation fails, log a warning and return None. The caller must then use PyTorch.
    """
    # An optimized graph has a memory layout that is specific to the CPU's instruction sets.
    cpu_flags = sorted(name for name, flag in torch.cpu.get_capabilities().items() if flag is True)
    source_checksum = cache.compute_checksum(sorted(Path(__file__).parent.glob("*.py")))

    def build_entry(directory: Path) -> None:
        logger.info("compiling %s for this CPU; the result is cached", description)
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            _compile_graph(create_spec(), directory)
        gc.collect()  # The exporter leaves copies of the weights in reference cycles.

    def get_directory() -> Path:
        full_key = [description, key, source_checksum, cpu_flags]
        all_libraries = ("torch", "onnxscript", "onnxruntime", *libraries)
        return cache.get_or_build_directory("graph", full_key, all_libraries, build_entry)

    try:
        return OnnxProgram(get_directory)
    except InputError:
        raise
    except Exception as error:  # The exporter and the runtime raise errors of many types.
        cause = error.__cause__ or error  # The exporter's own message is generic advice.
        summary = str(cause).strip().partition("\n")[0][:200] or type(cause).__name__
        logger.warning(
            "%s could not be compiled, so it runs in plain PyTorch (%s)", description, summary
        )
        return None


def has_vnni() -> bool:
    """Without VNNI instructions, int8 products are barely faster, and their sums saturate."""
    return any(map(torch.cpu.get_capabilities().get, ("avx512_vnni", "avx_vnni")))


def _compile_graph(spec: ExportSpec, directory: Path) -> None:
    """Write the int8 graph if it is accurate enough, and otherwise the float32 graph."""
    from onnxscript import ir

    from gestures.runtime.onnx.export import export_model
    from gestures.runtime.onnx.quantization import quantize_weights

    # This eager pass also builds any lazily initialized submodule before it is traced.
    expected = [spec.function(example) for example in spec.examples]
    input_names = [_INPUT_PREFIX + name for name in spec.examples[0]]
    output_names = [_OUTPUT_PREFIX + name for name in expected[0]]
    model = export_model(spec.module, spec.function, spec.examples, input_names, output_names)
    candidates: list[tuple[ir.Model, ToleranceCheck]] = [(model, _are_close)]
    if spec.is_quantization_accurate and has_vnni():
        candidates.insert(0, (quantize_weights(model), spec.is_quantization_accurate))
    for candidate, is_accurate in candidates:
        ir.save(candidate, exported_path := directory / "exported.onnx")
        _save_optimized_graph(exported_path, directory)
        exported_path.unlink()
        if all(map(is_accurate, expected, map(_Session(directory), spec.examples), strict=True)):
            return
    raise ValueError(f"the graph's outputs differ from PyTorch's by more than {_TOLERANCE:.1%}")


def _are_close(expected: Tensors, actual: Tensors) -> bool:
    return all(
        (tensor.shape, tensor.dtype) == (actual[name].shape, actual[name].dtype)
        and (
            not tensor.numel()
            or torch.allclose(
                actual[name], tensor, rtol=0, atol=_TOLERANCE * float(tensor.float().abs().max())
            )
        )
        for name, tensor in expected.items()
    )


def _create_session_options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    # Threads that spin between calls would take CPU time from PyTorch and from other sessions.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _save_optimized_graph(exported_path: Path, directory: Path) -> None:
    options = _create_session_options()
    options.optimized_model_filepath = str(directory / _GRAPH_FILE)
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "weights"
    )
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.add_session_config_entry("session.disable_prepacking", "1")
    # On a CPU, the fused SkipLayerNormalization is slower than Add and LayerNormalization.
    onnxruntime.InferenceSession(
        exported_path, options, _PROVIDERS, disabled_optimizers=["SkipLayerNormFusion"]
    )


class _Session:
    def __init__(self, directory: Path):
        options = _create_session_options()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = onnxruntime.InferenceSession(directory / _GRAPH_FILE, options, _PROVIDERS)
        self._input_names = [value.name for value in self._session.get_inputs()]
        self._output_names = [
            value.name.removeprefix(_OUTPUT_PREFIX) for value in self._session.get_outputs()
        ]

    def __call__(self, inputs: Tensors) -> Tensors:
        arrays = {
            name: inputs[name.removeprefix(_INPUT_PREFIX)].numpy(force=True)
            for name in self._input_names
        }
        outputs = self._session.run(None, arrays)
        return dict(zip(self._output_names, map(torch.from_numpy, outputs), strict=True))
