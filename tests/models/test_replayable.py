"""Checks on the meta device that a generator can be captured as a CUDA graph."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from gestures.inference.runtime.cpu import make_random_speech
from gestures.models.layers import select_chunk
from gestures.models.stargate.generator import Stargate
from gestures.training.trainer import StageLoss
from tests.support import GENERATORS, build_generator, make_random_batch, make_vocabulary

NON_DEFAULT_OPTIONS = {
    "stargate": {"graph.norm": "batch", "pose.representation": "euler"},
    "semgest": {"diffusion.prediction": "noise", "ablation.audio_encoder": "tcn"},
}


class HostCopyRecorder(TorchFunctionMode):
    """Records host-to-device copies. Reading a meta tensor's value raises an error anyway."""

    def __init__(self):
        super().__init__()
        self.operation_names = []

    def __torch_function__(self, operation, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        name = operation.__name__
        index = args[1] if name in ("__getitem__", "__setitem__") else ()
        if (
            any(tensor.is_cpu and tensor.dim() for tensor in tensors)
            or name in ("tensor", "as_tensor", "new_tensor")
            or list in map(type, index if isinstance(index, tuple) else [index])
        ):
            self.operation_names.append(name)
        return operation(*args, **(kwargs or {}))


def find_host_copies(function):
    function()  # Warm up, as `CudaGraphRunner` does.
    with HostCopyRecorder() as recorder:
        function()
    return recorder.operation_names


def to_meta(tensors):
    return {name: values.to("meta") for name, values in tensors.items()}


@pytest.fixture(autouse=True)
def _autocast_for_any_device(monkeypatch):
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda _, **options: autocast("cpu", **options))


def test_replayable_is_not_inherited():
    assert not type("Changed", (Stargate,), {}).replayable
    assert type("Checked", (Stargate,), {"replayable": True}).replayable


def test_recorder_detects_host_copies():
    values = torch.empty(4, device="meta")
    assert find_host_copies(lambda: values[..., [0, 2]]) and find_host_copies(
        lambda: values.new_tensor([1])
    )
    assert find_host_copies(lambda: torch.ones(4).to(values)) and not find_host_copies(
        lambda: values[1:] * 2
    )


@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.parametrize("use_non_defaults", [False, True])
def test_losses_and_step_do_not_copy_from_the_host(name, use_non_defaults):
    changes = {"sequence_chunks": 2} | ({"chunk_frames": 3} if name == "stargate" else {})
    generator = build_generator(
        name, changes=changes | (NON_DEFAULT_OPTIONS[name] if use_non_defaults else {})
    )
    stages, speech = generator.stages(), to_meta(make_random_speech(generator, 2, 1))
    batches = [
        to_meta(
            generator.standardize(make_random_batch(generator, stage), make_vocabulary(generator))
        )
        for stage in stages
    ]
    assert generator.to("meta").replayable

    def compute_losses():
        for stage, batch in zip(stages, batches, strict=True):
            StageLoss(generator, stage)(batch)

    assert not find_host_copies(compute_losses)
    encoded, state = generator.eval().encode(speech, 1), generator.start(speech["speaker"])
    noise = torch.empty(2, generator.noise_width, device="meta")
    assert not find_host_copies(lambda: generator.step(select_chunk(encoded, 0), state, noise))
