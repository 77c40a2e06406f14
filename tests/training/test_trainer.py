"""`StageTrainer` with plug-in modules, and with `DistributedDataParallel`."""

import copy
import datetime
import socket
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from gestures.models.config import GeneratorConfig, Timing, TrainingConfig
from gestures.models.generator import DatasetMetadata, Generator, Stage
from gestures.motion.formats.smplx import SKELETON
from gestures.training.trainer import StageTrainer

DDP_OPTIONS = {
    "find_unused_parameters": True,
    "forward_sync_buffers": False,
    "gradient_as_bucket_view": True,
}


class RecurrentConfig(GeneratorConfig):
    training: TrainingConfig = TrainingConfig(precision="float32", gradient_clip=0.05)

    def tracks(self):
        return {}

    def timing(self):
        return Timing(chunk=5, history=1, before=0, after=0)


class RecurrentPlugin(Generator):
    """Has a default `nn.GRU`, a layer that only some batches use, and one that none uses."""

    def __init__(self):
        super().__init__(
            RecurrentConfig(), DatasetMetadata(skeleton=SKELETON, speakers=("a",), word_width=0)
        )
        torch.manual_seed(0)
        self.gru, self.optional, self.unused = nn.GRU(3, 3), nn.Linear(3, 3), nn.Linear(3, 3)

    def stages(self):
        return [Stage("recurrent", ("gru", "optional", "unused"), self.compute_loss)]

    def compute_loss(self, batch):
        outputs = self.gru(batch["inputs"].transpose(0, 1))[0].transpose(0, 1)
        if batch["mask"].any():
            outputs = outputs + batch["mask"][:, None, None] * self.optional(outputs)
        # An infinite offset makes the loss infinite and leaves its gradient finite.
        return {"error": F.mse_loss(outputs, batch["inputs"]) + batch["offset"].mean()}


def create_trainer(wrap_model=None, use_graph_runner=False):
    generator = RecurrentPlugin()
    trainer = StageTrainer(generator, generator.stages()[0], None, wrap_model)
    if use_graph_runner:  # This is what a `CudaGraphRunner` calls, or replays.
        trainer.loss.graph_runner = trainer.loss.compute_gradients
    return trainer


def create_batch(seed, mask=(0, 0, 0, 1), offset=(0, 0, 0, 0)):
    return {
        "inputs": torch.randn(4, 5, 3, generator=torch.Generator().manual_seed(seed)),
        "mask": torch.tensor(mask).float(),
        "offset": torch.tensor(offset).float(),
    }


@pytest.mark.parametrize("use_graph_runner", [False, True])
def test_plugin_with_default_gru_trains_as_in_a_plain_pytorch_loop(use_graph_runner):
    trainer = create_trainer(use_graph_runner=use_graph_runner)
    reference, config = copy.deepcopy(trainer.generator), trainer.config
    parameters = dict(reference.named_parameters())
    expected_ema = {name: value.detach().clone() for name, value in parameters.items()}
    groups = [
        {"params": [value], "weight_decay": config.weight_decay * (value.ndim > 1)}
        for value in parameters.values()
    ]
    optimizer = torch.optim.AdamW(groups, trainer.compute_learning_rate(0.2), betas=(0.9, 0.98))
    for step in range(1, 5):
        optimizer.zero_grad()
        expected_loss = reference.compute_loss(create_batch(step))["error"]
        expected_loss.backward()
        gradient_norm = nn.utils.clip_grad_norm_(parameters.values(), config.gradient_clip)
        assert gradient_norm > config.gradient_clip
        optimizer.step()
        for name, value in parameters.items():
            expected_ema[name].lerp_(value.detach(), 20 / (step + 20))
        torch.testing.assert_close(trainer.step(create_batch(step), 0.2)["loss"], expected_loss)
    torch.testing.assert_close(trainer.parameters, parameters)
    torch.testing.assert_close(trainer.get_ema_state_dict(), expected_ema)


def train_shard(trainer, rank, world_size):
    """Take four steps, of which the second has an infinite loss on the last rank only."""
    batches = [
        create_batch(0),
        create_batch(1, offset=(0, 0, 0, torch.inf)),
        create_batch(2, mask=(0, 0, 0, 0)),
        create_batch(3),
    ]
    for index, batch in enumerate(batches):
        shard = {name: values.chunk(world_size)[rank] for name, values in batch.items()}
        assert (trainer.step(shard, 0.2, rank) is None) == (index == 1)
        if rank == 0:  # A collective call during validation would block the other rank.
            assert trainer.validate(shard)["loss"].isfinite() == (index != 1 or world_size > 1)
    return trainer.state_dict()


def run_rank(rank, output_directory):
    dist.init_process_group(
        "gloo",
        init_method=(output_directory / "rendezvous").as_uri(),
        timeout=datetime.timedelta(seconds=120),
        world_size=2,
        rank=rank,
    )
    for use_graph_runner in (False, True):
        trainer = create_trainer(partial(DistributedDataParallel, **DDP_OPTIONS), use_graph_runner)
        save_file(train_shard(trainer, rank, 2), output_directory / f"{rank}-{use_graph_runner}")
    dist.destroy_process_group()


def test_two_ddp_ranks_match_one_rank_on_the_whole_batch(tmp_path, monkeypatch):
    loopback_interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback_interface)
    torch.multiprocessing.spawn(run_rank, args=(tmp_path,), nprocs=2)
    expected = train_shard(create_trainer(), rank=0, world_size=1)
    assert expected["step/gru.weight_hh_l0"] == 3 and expected["step/optional.weight"] == 2
    for use_graph_runner in (False, True):
        first, second = (load_file(tmp_path / f"{rank}-{use_graph_runner}") for rank in range(2))
        torch.testing.assert_close(first, second, atol=0, rtol=0)
        torch.testing.assert_close(first, expected)
