import pytest
import torch
import typer

from gestures import InputError, cli, load
from gestures.common import devices
from gestures.speech import pretrained


@pytest.fixture
def unsupported_gpu(monkeypatch):
    """A V100 as a build without sm_70 sees it. Returns the list of attempted kernel launches."""
    launches = []

    def launch_kernel(*_, device):
        launches.append(device)
        raise torch.AcceleratorError("CUDA error: no kernel image is available\nDetails follow.")

    monkeypatch.setattr(devices.torch, "ones", launch_kernel)
    for name, value in {
        "is_available": True,
        "device_count": 1,
        "get_device_capability": (7, 0),
        "get_device_name": "Tesla V100",
        "get_arch_list": ["sm_80", "sm_90"],
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    devices._probe_gpu.cache_clear()
    return launches


@pytest.mark.parametrize("requested", [None, "auto", "gpu", "cuda:0"])
def test_an_unsupported_gpu_gives_one_message_after_one_probe(unsupported_gpu, requested):
    expected = r"built for sm_80, sm_90, cannot run on Tesla V100, which is sm_70 .*--device cpu"
    with pytest.raises(InputError, match=expected) as raised:
        devices.resolve_device(requested)
    assert len(unsupported_gpu) == 1 and "\n" not in str(raised.value)
    assert devices.resolve_device("cpu").type == "cpu" and len(unsupported_gpu) == 1


def test_an_unknown_device_is_an_input_error(model_directories):
    with pytest.raises(InputError, match="device must be auto, cpu, gpu .* got 'tpu0'"):
        load(model_directories["stargate"], "tpu0")


def test_speech_models_ignore_a_visible_gpu_that_was_not_requested(monkeypatch):
    monkeypatch.setenv("GESTURES_WHISPER", "openai/whisper-tiny")
    model_directory = pretrained.WHISPER.get_directory()
    pretrained.load_speech_model("WhisperModel", model_directory, "cpu")  # Imports probe CUDA.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert pretrained.load_speech_model("WhisperModel", model_directory, "cpu").device.type == "cpu"


def test_every_command_that_runs_a_model_has_a_device_option():
    commands = typer.main.get_command(cli.app).commands
    without_option = {
        name
        for name, command in commands.items()
        if not any("--device" in parameter.opts for parameter in command.params)
    }
    assert without_option == {"download", "bundle"}
