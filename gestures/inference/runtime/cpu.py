"""The CPU runtime, which runs a generator's `encode` and `step` as two ONNX Runtime graphs."""

import inspect
import sys
from functools import partial
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from gestures import models
from gestures.common import cache
from gestures.inference.runtime.flat_step import (
    pack_step_inputs,
    run_flat_step,
    unpack_step_outputs,
)
from gestures.models.generator import Generator, Tensors
from gestures.models.layers import select_chunk
from gestures.runtime.onnx.program import ExportSpec, compile_program

MIN_PARAMETERS_TO_QUANTIZE = 20_000_000  # A smaller model fits in the CPU cache in float32.
# For any joint, as a fraction of the skeleton's height. It is half of the 1% accuracy target.
_MAX_QUANTIZATION_ERROR = 0.005
_EXAMPLE_SIZES = ((2, 3), (1, 1), (3, 2))  # (batch size, chunk count)


class CpuRuntime:
    """Each of `encode` and `step` falls back to eager PyTorch if it cannot be compiled."""

    def __init__(self, generator: Generator, parameter_count: int):
        self._generator, name = generator, type(generator).__name__
        self._should_quantize = parameter_count >= MIN_PARAMETERS_TO_QUANTIZE
        key, libraries = [_compute_cache_key(generator), self._should_quantize], ["transformers"]
        self.encode_program = compile_program(
            f"{name}'s encoder", key, libraries, self._create_encode_spec
        )
        self.step_program = compile_program(
            f"{name}'s step", key, libraries, self._create_step_spec
        )

    def encode(self, speech: Tensors, chunks: int) -> Tensors:
        if self.encode_program is None:
            return self._generator.encode(speech, chunks)
        return self.encode_program(speech | {"chunks": torch.empty(chunks)})

    def step(self, encoded: Tensors, state: Tensors, noise: Tensor) -> tuple[Tensor, Tensors]:
        if self.step_program is None:
            return self._generator.step(encoded, state, noise)
        return unpack_step_outputs(self.step_program(pack_step_inputs(encoded, state, noise)))

    def _create_encode_spec(self) -> ExportSpec:
        generator = self._generator

        def run_encode(inputs: Tensors) -> Tensors:
            # The chunk count is passed as a tensor's length, which the exporter keeps dynamic.
            speech = dict(inputs)
            chunk_count = speech.pop("chunks").shape[0]
            return generator.encode(speech, chunk_count)

        examples = [
            make_random_speech(generator, batch_size, chunk_count)
            | {"chunks": torch.zeros(chunk_count)}
            for batch_size, chunk_count in _EXAMPLE_SIZES
        ]
        return ExportSpec(generator, run_encode, examples)

    def _create_step_spec(self) -> ExportSpec:
        generator, examples, rng = self._generator, [], torch.Generator().manual_seed(0)
        for batch_size, _ in _EXAMPLE_SIZES:
            speech = make_random_speech(generator, batch_size, 2)
            encoded, state = self.encode(speech, 2), generator.start(speech["speaker"])
            noise = torch.randn(batch_size, generator.noise_width, generator=rng)
            if batch_size > 1:  # The examples then cover both the initial state and a later one.
                _, state = generator.step(select_chunk(encoded, 0), state, noise)
            inputs = pack_step_inputs(select_chunk(encoded, 1), state, noise)
            examples.append({name: values.clone() for name, values in inputs.items()})

        def is_accurate(expected: Tensors, actual: Tensors) -> bool:
            error = compute_joint_error(generator, expected["poses"], actual["poses"])
            return error <= _MAX_QUANTIZATION_ERROR

        run_step = partial(run_flat_step, generator)
        return ExportSpec(
            generator, run_step, examples, is_accurate if self._should_quantize else None
        )


def compute_joint_error(generator: Generator, expected: Tensor, actual: Tensor) -> float:
    """Return the largest joint position error between poses, relative to the skeleton's height."""
    pose_space = generator.poses
    errors = (pose_space.compute_positions(expected) - pose_space.compute_positions(actual)).norm(
        dim=-1
    )
    heights = pose_space.compute_positions(expected.new_zeros(pose_space.channels))[:, 1]
    return float(errors.max() / (heights.max() - heights.min()))


def make_random_speech(generator: Generator, batch_size: int, chunk_count: int) -> Tensors:
    """Return an input for `encode`, with the unit variance of standardized features."""
    rng, window = torch.Generator().manual_seed(batch_size), generator.get_window(chunk_count)
    shapes = {
        name: (batch_size, len(window.get_track_rows(0, track.rate)), track.channels)
        for name, track in generator.features.tracks.items()
    }
    if generator.features.text:
        shapes["words"] = (
            batch_size,
            len(window.get_speech_frames(0)),
            generator.dataset_metadata.word_width,
        )
    rows = torch.arange(batch_size)
    return {name: torch.randn(shape, generator=rng) for name, shape in shapes.items()} | {
        "first": rows * generator.timing.chunk,  # Row 0 has context at negative frame indices.
        "speaker": rows % len(generator.dataset_metadata.speakers),
    }


def _compute_cache_key(generator: Generator) -> list[str]:
    """Return all that determines a generator's outputs: its config, weights and source code."""
    weights_digest = xxhash.xxh3_128()
    for _, values in sorted(generator.state_dict().items()):
        weights_digest.update(values.numpy().tobytes())
    directories = {Path(models.__file__).parent, Path(__file__).parent}
    source_paths = {*Path(inspect.getfile(type(generator))).parent.glob("*.py")}
    if (package := type(generator).__module__.partition(".")[0]) != "gestures":
        directories |= {*map(Path, getattr(sys.modules[package], "__path__", ()))}
    source_paths |= {path for directory in directories for path in directory.rglob("*.py")}
    return [
        generator.config.model_dump_json(),
        generator.dataset_metadata.model_dump_json(),
        weights_digest.hexdigest(),
        cache.compute_source_key(sorted(source_paths)),
    ]
