"""The Ray Train backend: it probes each worker's GPU, and then creates the process group."""

import tempfile
import uuid
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import ray.train.torch
import torch
import torch.distributed as dist
from ray.train.torch import TorchConfig
from torch import nn

from gestures.common.devices import resolve_device

_DEFAULT_BACKEND: Any = TorchConfig().backend_cls


class _Backend(_DEFAULT_BACKEND):
    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        # An unusable GPU would otherwise first fail inside NCCL, like a lost worker.
        if worker_group.get_resources_per_worker().get("GPU"):
            worker_group.execute(_probe_reserved_gpu)
        if any(node["NodeManagerAddress"] != "127.0.0.1" for node in ray.nodes()):
            super().on_start(worker_group, backend_config)
        else:
            # PyTorch's TCP store listens on every interface without authentication, and sends a
            # DNS query for each worker that connects. On one machine, a file store replaces it.
            store_path = Path(tempfile.gettempdir(), f"gestures-rendezvous-{uuid.uuid4().hex}")
            worker_group.execute(_init_process_group, backend_config, store_path.as_uri())


class BackendConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[_Backend]:
        return _Backend


def _probe_reserved_gpu() -> None:
    """The workers of a node all see each other's GPUs, so the index is not always 0."""
    resolve_device(ray.train.torch.get_device() if torch.cuda.is_available() else "gpu")


def _init_process_group(config: TorchConfig, init_method: str) -> None:
    context = ray.train.get_context()
    dist.init_process_group(
        config.backend,
        init_method,
        timedelta(seconds=config.timeout_s),
        world_size=context.get_world_size(),
        rank=context.get_world_rank(),
    )


def wrap_in_ddp(module: nn.Module) -> nn.Module:
    """Wrap `module`, which is on its device, in `DistributedDataParallel` if there are 2+ ranks."""
    options = {
        "find_unused_parameters": True,  # A plug-in's step need not use every parameter.
        "forward_sync_buffers": False,  # Batch norm statistics stay per rank. Rank 0's are saved.
        "gradient_as_bucket_view": True,
    }
    return ray.train.torch.prepare_model(
        module, move_to_device=False, parallel_strategy_kwargs=options
    )
