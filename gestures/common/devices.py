"""Selects the PyTorch device for a model, and checks that this PyTorch build can use it."""

from functools import cache
from typing import Literal

import torch

from gestures.common.errors import InputError

DeviceOption = Literal["auto", "cpu", "gpu"]

_CPU_HINT = 'use --device cpu (device="cpu" in Python)'


def resolve_device(requested: str | torch.device | None = "auto") -> torch.device:
    """Return the device for `requested`: `auto`, `cpu`, `gpu` or a PyTorch device name.

    `auto` and None select a GPU if this process can see one. A Ray task or actor must pass the
    device that it reserved, because Ray does not hide GPUs from a process that reserved none.
    """
    if requested in (None, "auto"):
        requested = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device("cuda" if requested == "gpu" else requested)
    except RuntimeError:
        raise InputError(
            f"device must be auto, cpu, gpu or a PyTorch device such as cuda:1, got {requested!r}"
        ) from None
    if device.type == "cuda":
        _probe_gpu(device)
    return device


@cache
def _probe_gpu(device: torch.device) -> None:
    """Launch one kernel. `is_available()` is also true for a GPU that the build has no code for."""
    build = f"PyTorch {torch.__version__}"
    if not torch.cuda.is_available():
        cause = (
            f"finds no GPU with a driver for CUDA {torch.version.cuda}"
            if torch.version.cuda
            else "was built without CUDA"
        )
        raise InputError(f"a GPU was requested, but {build} {cause}; {_CPU_HINT}")
    if (device.index or 0) >= (device_count := torch.cuda.device_count()):
        raise InputError(f"device {device} does not exist; the GPU count is {device_count}")
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        major, minor = torch.cuda.get_device_capability(device)
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"{build}, built for {', '.join(torch.cuda.get_arch_list())}, cannot run on "
            f"{torch.cuda.get_device_name(device)}, which is sm_{major}{minor} ({cause}); "
            f"install a PyTorch build for this GPU, or {_CPU_HINT}"
        ) from None
