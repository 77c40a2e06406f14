"""Benchmarks each stage's training step against a plain PyTorch training loop."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from gestures.bench import workloads
from gestures.bench.measurement import Measurement, PeakMemoryMonitor, measure_median_time
from gestures.bench.plan import BenchmarkPlan, ModelCase
from gestures.common.devices import resolve_device
from gestures.models.generator import Generator, Stage, Tensors
from gestures.training.trainer import StageLoss, StageTrainer

_REDUCED_BATCH_SIZE = 8  # For `paper` on a CPU, where a full batch takes many seconds per step.


def measure_training_steps(plan: BenchmarkPlan, case: ModelCase) -> Iterator[Measurement]:
    device = resolve_device(plan.device)
    generator = workloads.build_generator(case)
    batch_size = generator.config.training.batch_size
    if case.preset == "paper" and device.type == "cpu" and not plan.full:
        batch_size = min(batch_size, _REDUCED_BATCH_SIZE)
    word_embeddings = torch.randn(
        workloads.VOCABULARY_SIZE, generator.dataset_metadata.word_width, device=device
    )
    batches = [
        workloads.make_training_batch(generator, stage, batch_size) for stage in generator.stages()
    ]
    generator.to(device)
    for stage, batch in zip(generator.stages(), batches, strict=True):
        for what, make_step in (("step", _make_optimized_step), ("plain step", _make_plain_step)):
            with PeakMemoryMonitor() as monitor:
                elapsed = measure_median_time(make_step(generator, stage, word_embeddings, batch))
            yield Measurement(
                what=what,
                subject=f"{case} {stage.name}, batch {batch_size}",
                value=batch_size / elapsed,
                unit="samples/s",
                peak_mb=monitor.peak_mb,
            )


def _make_optimized_step(
    generator: Generator, stage: Stage, word_embeddings: Tensor, batch: Tensors
) -> Callable:
    trainer = StageTrainer(generator, stage, word_embeddings)

    def run_step() -> float:
        if not (losses := trainer.step(batch, 0)):
            raise RuntimeError(f"the {stage.name} stage's loss is not finite")
        return float(losses["loss"])  # Converting to float synchronizes with the GPU.

    return run_step


def _make_plain_step(
    generator: Generator, stage: Stage, word_embeddings: Tensor, batch: Tensors
) -> Callable:
    """Return a float32 step with PyTorch's default kernels and AdamW, on the same parameters."""
    generator.requires_grad_(False).eval()
    generator.training = True
    loss = StageLoss(generator, stage).requires_grad_(True).train()
    for name, module in list(loss.named_modules()):
        if isinstance(module, nn.Dropout):
            loss.set_submodule(name, nn.Dropout(module.p))
        elif isinstance(module, nn.GRU) and generator.device.type == "cpu":
            module.eval()  # Selects PyTorch's kernel, and has no other effect without dropout.
    optimizer = torch.optim.AdamW(loss.parameters(), 1e-5)

    def run_step() -> float:
        device_batch = {name: values.to(word_embeddings.device) for name, values in batch.items()}
        optimizer.zero_grad()
        total_loss = loss(generator.standardize(device_batch, word_embeddings))["loss"]
        total_loss.backward()
        nn.utils.clip_grad_norm_(loss.parameters(), 1)
        optimizer.step()
        return float(total_loss.detach())

    return run_step
