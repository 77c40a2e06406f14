"""CUDA graphs must match eager execution, and a GPU must match a CPU in float32."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from gestures import Audio, load
from gestures.inference.runtime import create_runtime
from gestures.inference.runtime.cpu import compute_joint_error, make_random_speech
from gestures.models.layers import select_chunk
from gestures.runtime.cuda_graphs import CudaGraphRunner
from gestures.training.trainer import StageTrainer
from tests.inference.support import compute_streaming_error
from tests.support import (
    GENERATORS,
    build_generator,
    get_synthetic_take,
    make_random_batch,
    make_vocabulary,
)
from tests.training.test_trainer import DDP_OPTIONS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is not available")


def to_cuda(tensors):
    return {name: values.cuda() for name, values in tensors.items()}


@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.parametrize("preset", ["base", "paper"])
@torch.no_grad()
def test_graphed_generation_is_within_one_percent_of_the_skeleton_height(name, preset):
    generator = build_generator(name, preset).eval()
    cuda_generator = copy.deepcopy(generator).cuda()
    runtime = create_runtime(cuda_generator)
    for batch_size in (4, 3, 1):
        speech = make_random_speech(generator, batch_size, 2)
        state = generator.start(speech["speaker"])
        cpu_encoded, cuda_encoded = generator.encode(speech, 2), runtime.encode(to_cuda(speech), 2)
        for index in range(2):
            noise = torch.randn(batch_size, generator.noise_width)
            poses, _ = runtime.step(select_chunk(cuda_encoded, index), to_cuda(state), noise.cuda())
            expected, state = generator.step(select_chunk(cpu_encoded, index), state, noise)
            assert compute_joint_error(generator, expected, poses.cpu()) < 0.01
    assert [size for size, runner in runtime.graph_runners.items() if runner.graph] == [4, 1]
    assert compute_streaming_error(cuda_generator, runtime) < 1e-3


@pytest.mark.parametrize("name", GENERATORS)
def test_concurrent_threads_match_cpu_generation(name, model_directories):
    def generate_positions(model, seed):
        recording = get_synthetic_take(seed)
        audio = Audio(recording.audio, 16_000)
        return model.generate(audio, recording.words, seed=seed).positions()

    cuda_model, cpu_model = (
        load(model_directories[name]),
        load(model_directories[name], "cpu", fast=False),
    )
    assert str(cuda_model.generator.device) == cuda_model.text_encoder.device == "cuda:0"
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(generate_positions, [cuda_model] * 4, range(4)))
    for seed, actual in enumerate(results):
        torch.testing.assert_close(actual, generate_positions(cpu_model, seed), atol=1e-3, rtol=0)


def create_trainer(name, stage_index=-1, use_cuda_graph=True, wrap_model=None, precision="float32"):
    """Enable batch norm or dropout, whose updates and random numbers a replay must not freeze."""
    overrides = {"graph.norm": "batch"} if name == "stargate" else {"transformer.dropout": 0.1}
    generator = build_generator(name, "tiny", overrides | {"training.precision": precision}).cuda()
    generator.replayable = use_cuda_graph
    stage = generator.stages()[stage_index]
    return StageTrainer(generator, stage, make_vocabulary(generator), wrap_model)


def create_batch(trainer, batch_size=4, is_labeled=True):
    cpu_generator = copy.deepcopy(trainer.generator).cpu()
    return make_random_batch(cpu_generator, trainer.loss.stage, batch_size, is_labeled)


def assert_steps_match(trainer, reference):
    """Compare four steps, each from the same state. The last has a new batch size."""
    for batch_size, is_labeled in ((4, True), (4, True), (4, False), (3, True)):
        batch = create_batch(reference, batch_size, is_labeled)
        trainer.load_state_dict(reference.state_dict())
        torch.testing.assert_close(
            trainer.step(batch, 0.5), reference.step(batch, 0.5), rtol=1e-4, atol=1e-6
        )
        actual, expected = (
            torch.cat([parameter.grad.flatten() for parameter in parameters.values()])
            for parameters in (trainer.parameters, reference.parameters)
        )
        assert (actual - expected).norm() <= 1e-3 * expected.norm()
        torch.testing.assert_close([*trainer.loss.buffers()], [*reference.loss.buffers()])
        trainer.validate(batch)


@pytest.mark.parametrize(
    ("name", "stage_index"), [("stargate", 0), *(("semgest", index) for index in range(4))]
)
def test_graphed_training_step_matches_the_eager_step(name, stage_index):
    graphed, eager = (create_trainer(name, stage_index, use_graph) for use_graph in (True, False))
    assert_steps_match(graphed, eager)
    assert graphed.loss.graph_runner.graph and not eager.loss.graph_runner


@pytest.fixture
def nccl_process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group(
        "nccl", init_method=(tmp_path / "rendezvous").as_uri(), world_size=1, rank=0
    )
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.parametrize("use_cuda_graph", [True, False])
@pytest.mark.usefixtures("nccl_process_group")
def test_ddp_all_reduces_every_gradient_and_matches_the_unwrapped_step(name, use_cuda_graph):
    bucket_sizes = []

    def count_and_all_reduce(process_group, bucket):
        bucket_sizes.append(sum(gradient.numel() for gradient in bucket.gradients()))
        return allreduce_hook(process_group, bucket)

    def wrap_model(module):
        wrapped = DistributedDataParallel(module, device_ids=[0], **DDP_OPTIONS)
        wrapped.register_comm_hook(None, count_and_all_reduce)
        return wrapped

    trainer = create_trainer(name, use_cuda_graph=use_cuda_graph, wrap_model=wrap_model)
    assert_steps_match(trainer, create_trainer(name, use_cuda_graph=False))
    assert sum(bucket_sizes) == 4 * sum(value.numel() for value in trainer.parameters.values())
    assert not use_cuda_graph or trainer.loss.graph_runner.graph
    batch = create_batch(trainer)
    assert trainer.step(batch | {"poses": batch["poses"] * torch.nan}, 0.1) is None
    assert trainer.step(batch, 0.1)


def test_non_finite_graphed_step_is_skipped_and_training_continues():
    trainer = create_trainer("stargate", precision="auto")
    batch = create_batch(trainer)
    initial_loss = trainer.step(batch, 0.1)["loss"]
    expected = {key: value.clone() for key, value in trainer.get_ema_state_dict().items()}
    assert trainer.step(batch | {"poses": batch["poses"] * torch.nan}, 0.1) is None
    torch.testing.assert_close(trainer.get_ema_state_dict(), expected)
    assert [trainer.step(batch, 0.1) for _ in range(40)][-1]["loss"] < 0.95 * initial_loss


def test_function_that_cannot_be_captured_runs_eagerly(caplog):
    def double_if_positive(inputs):
        return {"values": inputs["values"] * (2 if inputs["values"].sum() > 0 else 1)}

    ones, stream = torch.ones(3).cuda(), torch.cuda.current_stream()
    runner = CudaGraphRunner(double_if_positive, {"values": ones})
    assert "without a CUDA graph" in caplog.text and torch.cuda.current_stream() == stream
    assert [float(runner({"values": sign * ones})["values"][0]) for sign in (1, -1)] == [2, -1]
