import copy
from unittest import mock

import onnx
import pytest
import torch

from gestures.inference.runtime import cpu, create_runtime
from gestures.inference.runtime.cpu import compute_joint_error, make_random_speech
from gestures.models.layers import select_chunk
from gestures.models.stargate.generator import Stargate
from gestures.runtime.onnx import export, program, quantization
from tests.inference.support import compute_streaming_error
from tests.support import build_generator

# The smallest sizes at which the matrices in loops are quantized.
QUANTIZABLE_OVERRIDES = {
    "stargate": {"decoder.width": 320, "chunk_frames": 4},
    "semgest": {"transformer.width": 320, "diffusion.sampling_steps": 4},
}


@pytest.fixture
def forced_quantization(empty_cache, monkeypatch):
    monkeypatch.setattr(cpu, "MIN_PARAMETERS_TO_QUANTIZE", 0)
    if not program.has_vnni():
        monkeypatch.setattr(program, "has_vnni", lambda: True)
        # Without VNNI, pairs of products are summed in int16. 7-bit weights cannot saturate it.
        monkeypatch.setattr(quantization, "_MAX_WEIGHT_LEVEL", 63)


def compile_runtime(generator):
    runtime = create_runtime(generator.eval(), ignore_size=True)
    assert runtime.encode_program and runtime.step_program, "the runtime fell back to PyTorch"
    return runtime


def has_int8_weights(onnx_program):
    graph = onnx.load(onnx_program._directory / "graph.onnx", load_external_data=False).graph
    return any(weight.data_type == onnx.TensorProto.INT8 for weight in graph.initializer)


@torch.no_grad()
def compute_max_error(generator, runtime, batch_size, chunk_count):
    """Return the largest joint error of single steps, relative to the skeleton's height."""
    speech, errors = make_random_speech(generator, batch_size, chunk_count), []
    state = generator.start(speech["speaker"])
    expected_encoded = generator.encode(speech, chunk_count)
    actual_encoded = runtime.encode(speech, chunk_count)
    for index in range(chunk_count):
        noise = torch.randn(batch_size, generator.noise_width)
        actual_poses, actual_state = runtime.step(select_chunk(actual_encoded, index), state, noise)
        expected_poses, state = generator.step(select_chunk(expected_encoded, index), state, noise)
        torch.testing.assert_close(actual_state, state, atol=0.1, rtol=0)
        errors.append(compute_joint_error(generator, expected_poses, actual_poses))
    return max(errors)


@pytest.mark.parametrize("name", ["semgest", "stargate"])
def test_graphs_have_dynamic_batch_size_and_length(name):
    generator = build_generator(name)
    runtime = compile_runtime(generator)
    assert max(compute_max_error(generator, runtime, *size) for size in ((1, 7), (9, 1))) < 1e-5
    assert compute_streaming_error(generator, runtime) < 1e-5


@pytest.mark.parametrize("name", QUANTIZABLE_OVERRIDES)
def test_int8_results_are_independent_of_batching_and_audio_splits(name, forced_quantization):
    generator = build_generator(name, changes=QUANTIZABLE_OVERRIDES[name])
    runtime = compile_runtime(generator)
    assert has_int8_weights(runtime.step_program)
    assert 1e-6 < compute_max_error(generator, runtime, 5, 3) < 0.01
    assert compute_streaming_error(generator, runtime) < 1e-4

    speech = make_random_speech(generator, 5, 1)
    encoded, state = select_chunk(runtime.encode(speech, 1), 0), generator.start(speech["speaker"])
    for values in encoded.values():
        values[1:] *= 1000  # A scale shared by the batch would now degrade row 0.
    noise = torch.randn(5, generator.noise_width)
    first_row = [{key: values[:1] for key, values in batch.items()} for batch in (encoded, state)]
    batched, _ = runtime.step(encoded, state, noise)
    unbatched, _ = runtime.step(*first_row, noise[:1])
    assert compute_joint_error(generator, batched[:1], unbatched) < 1e-5


def test_weights_stay_float32_if_quantization_error_is_too_large(forced_quantization, monkeypatch):
    monkeypatch.setattr(cpu, "_MAX_QUANTIZATION_ERROR", 1e-7)
    generator = build_generator("stargate", changes=QUANTIZABLE_OVERRIDES["stargate"])
    runtime = compile_runtime(generator)
    assert not has_int8_weights(runtime.step_program)
    assert compute_max_error(generator, runtime, 2, 2) < 2e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("semgest", "base"),
        ("stargate", "base"),
        ("stargate", "live"),
        pytest.param("semgest", "paper", marks=pytest.mark.long),
        pytest.param("stargate", "paper", marks=pytest.mark.long),
    ],
)
def test_full_size_presets_compile_with_error_below_1_percent_of_height(name, preset):
    generator = build_generator(name, preset).eval()
    runtime = create_runtime(generator)
    assert runtime.encode_program and runtime.step_program
    assert compute_max_error(generator, runtime, 4, 2) < 0.01


def test_small_model_is_not_compiled(empty_cache):
    generator = build_generator("stargate").eval()
    assert create_runtime(generator) is generator and not list(empty_cache.glob("graph*"))


def test_graphs_are_cached_until_the_weights_change(monkeypatch):
    generator = build_generator("stargate")
    compile_runtime(generator)  # An earlier test may have cached this one.
    monkeypatch.setattr(export, "export_model", spy := mock.Mock(wraps=export.export_model))
    compile_runtime(copy.deepcopy(generator))
    assert spy.call_count == 0
    with torch.no_grad():
        generator.decoder.output.bias += 1
    assert compute_max_error(generator, compile_runtime(generator), 1, 1) < 1e-5
    assert spy.call_count == 2


def test_one_session_is_created_per_pytorch_thread_count(monkeypatch):
    generator = build_generator("stargate")
    runtime = compile_runtime(generator)
    for thread_count in (1, 3, 1):
        monkeypatch.setattr(program.torch, "get_num_threads", lambda count=thread_count: count)
        runtime.encode(make_random_speech(generator, 1, 1), 1)
    sessions = [wrapper._session for wrapper in runtime.encode_program._sessions.values()]
    assert [session.get_session_options().intra_op_num_threads for session in sessions] == [1, 3]


class BranchingGenerator(Stargate):
    def step(self, encoded, state, noise):
        poses, next_state = super().step(encoded, state, noise)
        return (poses if state["primed"].any() else -poses), next_state


def test_step_with_data_dependent_branch_falls_back_to_pytorch(caplog, capfd):
    original = build_generator("stargate")
    generator = BranchingGenerator(original.config, original.dataset_metadata).eval()
    runtime = create_runtime(generator, ignore_size=True)
    assert runtime.encode_program and not runtime.step_program and "plain PyTorch" in caplog.text
    assert capfd.readouterr() == ("", "")  # The exporter's graph dump is suppressed.
    assert compute_max_error(generator, runtime, 2, 2) < 1e-3


def test_graph_whose_outputs_differ_from_pytorch_is_rejected(empty_cache, caplog):
    def add_export_flag(inputs):
        return {"output": inputs["input"] + float(torch.compiler.is_exporting())}

    spec = program.ExportSpec(torch.nn.Module(), add_export_flag, [{"input": torch.ones(2)}])
    assert program.compile_program("the function", None, [], lambda: spec) is None
    assert "differ from PyTorch's" in caplog.text
