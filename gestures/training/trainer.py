"""The optimizer step for one training stage, in plain PyTorch."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from gestures.common import storage
from gestures.models.generator import Generator, Stage, Tensors
from gestures.runtime.cuda_graphs import CudaGraphRunner, use_stream

_ADAM_STATE_KEYS = ("step", "exp_avg", "exp_avg_sq")


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 hardware. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def derive_seed(*keys: object) -> int:
    """Derive an independent 63-bit random seed from `keys`."""
    return int(storage.compute_fingerprint(keys), 16) >> 1


class _AttachGradients(torch.autograd.Function):
    """Connects a loss to its parameters through gradients that a CUDA graph has computed.

    A replay bypasses autograd, but `DistributedDataParallel` all-reduces from autograd hooks.
    """

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: Sequence[Tensor], *_: nn.Parameter) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *torch.foreach.mul(ctx.gradients, grad_loss)


class StageLoss(nn.Module):
    """A module that holds the parameters that `stage` trains, and returns its loss terms.

    The term `loss` is the weighted sum of the others. If `graph_runner` is set to a capture of
    `compute_gradients`, `forward` replays it.
    """

    def __init__(self, generator: Generator, stage: Stage, use_bfloat16: bool = False):
        super().__init__()
        self.trained = nn.ModuleDict({name: generator.get_submodule(name) for name in stage.trains})
        self.stage = stage
        self._device_type, self._use_bfloat16 = generator.device.type, use_bfloat16
        self.graph_runner: CudaGraphRunner | None = None

    def compute_terms(self, batch: Tensors) -> Tensors:
        """Run the stage's loss eagerly on a standardized batch. Return float32 scalars."""
        with torch.autocast(self._device_type, dtype=torch.bfloat16, enabled=self._use_bfloat16):
            terms = {name: term.float() for name, term in self.stage.loss(batch).items()}
        weighted_terms = [self.stage.weights.get(name, 1) * term for name, term in terms.items()]
        return terms | {"loss": torch.stack(weighted_terms).sum()}

    def compute_gradients(self, batch: Tensors) -> Tensors:
        """Return the detached loss terms, and each used parameter's gradient under its name."""
        terms, parameters = self.compute_terms(batch), dict(self.named_parameters())
        gradients = torch.autograd.grad(terms["loss"], [*parameters.values()], allow_unused=True)
        outputs = terms | dict(zip(parameters, gradients, strict=True))
        return {name: values.detach() for name, values in outputs.items() if values is not None}

    def forward(self, batch: Tensors) -> Tensors:
        if self.graph_runner is None:
            return self.compute_terms(batch)
        outputs = dict(self.graph_runner(batch))
        parameters = {name: value for name, value in self.named_parameters() if name in outputs}
        gradients = [outputs.pop(name) for name in parameters]
        loss = _AttachGradients.apply(outputs["loss"], gradients, *parameters.values())
        return outputs | {"loss": loss}


class StageTrainer:
    """Trains one stage of `generator`, which must already be on its device.

    `wrap_model` wraps the stage's `StageLoss` for training steps, for example in
    `DistributedDataParallel`. Validation bypasses the wrapper, so ranks may validate different
    numbers of batches.
    """

    def __init__(
        self,
        generator: Generator,
        stage: Stage,
        vocabulary: Tensor | None,
        wrap_model: Callable[[nn.Module], nn.Module] | None = None,
    ):
        self.generator, self.config = generator, generator.config.training
        self.device, precision = generator.device, self.config.precision
        self.vocabulary = None if vocabulary is None else vocabulary.to(self.device)
        use_bfloat16 = (
            has_fast_bfloat16(self.device) if precision == "auto" else precision == "bfloat16"
        )
        self.loss = StageLoss(generator, stage, use_bfloat16)
        generator.requires_grad_(False).eval()
        self.parameters = dict(self.loss.trained.requires_grad_(True).named_parameters())
        use_cuda_graph = self.device.type == "cuda" and generator.replayable
        self._graph_stream = torch.cuda.Stream(self.device) if use_cuda_graph else None
        with self._use_graph_stream():
            self._wrapped_loss = wrap_model(self.loss) if wrap_model else self.loss
        parameter_groups: list[dict[str, Any]] = [
            {"params": [p for p in self.parameters.values() if p.ndim > 1]},
            {"params": [p for p in self.parameters.values() if p.ndim <= 1], "weight_decay": 0},
        ]
        self.optimizer = torch.optim.AdamW(
            parameter_groups,
            betas=(0.9, 0.98),
            weight_decay=self.config.weight_decay,
            fused=True,
        )
        self.ema_parameters = {name: p.detach().clone() for name, p in self.parameters.items()}
        self.step_count = 0

    def _use_graph_stream(self) -> AbstractContextManager[None]:
        """Select the stream that CUDA graphs are captured on, if the step uses a graph.

        `DistributedDataParallel` binds each parameter's gradient accumulator to the stream that it
        is constructed on, and a capture fails if its backward pass reaches any other stream.
        """
        return nullcontext() if self._graph_stream is None else use_stream(self._graph_stream)

    def compute_learning_rate(self, progress: float) -> float:
        """Apply linear warmup and cosine decay, for `progress` from 0 to 1."""
        warmup = min(1, max(progress / self.config.warmup, 0.05)) if self.config.warmup else 1
        return self.config.learning_rate * warmup * (0.51 + 0.49 * math.cos(math.pi * progress))

    def _prepare_batch(self, batch: Tensors) -> Tensors:
        batch = {name: values.to(self.device, non_blocking=True) for name, values in batch.items()}
        return self.generator.standardize(batch, self.vocabulary)

    def step(self, batch: Tensors, progress: float, rank: int = 0) -> Tensors | None:
        """Take one optimizer step on a raw batch, and return its loss terms.

        If any rank's loss or gradient is not finite, change no weight or buffer and return None.
        """
        if not self.generator.training:
            self.generator.training = True  # Enables augmentation. Frozen modules stay in eval.
            self.loss.train()
        batch = self._prepare_batch(batch)
        saved_buffers = [(buffer, buffer.clone()) for buffer in self.loss.buffers()]

        def restore_buffers() -> None:
            for buffer, saved_values in saved_buffers:
                buffer.copy_(saved_values)

        runner, stream = self.loss.graph_runner, self._graph_stream
        if stream is not None and not (runner and runner.has_input_shapes(batch)):
            self.loss.graph_runner = CudaGraphRunner(self.loss.compute_gradients, batch, stream)
            restore_buffers()  # The warmup call updated batch norm statistics.
        # Seeding each step makes a resumed run reproducible without saving the RNG state.
        torch.manual_seed(
            derive_seed(self.config.seed, self.loss.stage.name, rank, self.step_count)
        )
        self.step_count += 1
        self.optimizer.zero_grad()
        with self._use_graph_stream():
            terms = self._wrapped_loss(batch)
            # Propagate a non-finite loss into the gradients, so that every rank skips the step
            # after the all-reduce.
            terms["loss"].backward(torch.where(terms["loss"].isfinite(), 1.0, torch.nan))
        parameters: list[Tensor] = list(self.parameters.values())
        if not nn.utils.clip_grad_norm_(
            parameters, self.config.gradient_clip, foreach=True
        ).isfinite():
            restore_buffers()
            return None
        for group in self.optimizer.param_groups:
            group["lr"] = self.compute_learning_rate(progress)
        self.optimizer.step()
        decay = min(self.config.average_decay, self.step_count / (self.step_count + 20))
        get_ema_multi_avg_fn(decay)(list(self.ema_parameters.values()), parameters, self.step_count)
        return {name: term.detach().clone() for name, term in terms.items()}

    @torch.no_grad()
    def validate(self, batch: Tensors) -> Tensors:
        """Return the loss terms of a raw batch, without augmentation and with a fixed seed."""
        torch.manual_seed(self.config.seed)
        self.generator.eval()
        return self.loss.compute_terms(self._prepare_batch(batch))

    @contextmanager
    def use_ema_weights(self) -> Iterator[Generator]:
        """Yield the generator in eval mode, with the EMA weights in place of the trained ones."""
        self._swap_ema_weights()
        try:
            yield self.generator.eval()
        finally:
            self._swap_ema_weights()

    @torch.no_grad()
    def _swap_ema_weights(self) -> None:
        """Swap values and not storage, because a CUDA graph holds the parameters' addresses."""
        for name, parameter in self.parameters.items():
            current_values = parameter.clone()
            parameter.copy_(self.ema_parameters[name])
            self.ema_parameters[name].copy_(current_values)

    def get_ema_state_dict(self) -> Tensors:
        """Return the trained modules' state dict with EMA weights, under the generator's keys."""
        return self.loss.trained.state_dict() | self.ema_parameters

    def state_dict(self) -> Tensors:
        """Return the weights, EMA weights, optimizer state and step count, for a checkpoint."""
        state = {f"weights/{name}": value for name, value in self.loss.trained.state_dict().items()}
        state |= {f"average/{name}": value for name, value in self.ema_parameters.items()}
        for name, parameter in self.parameters.items():
            state |= {
                f"{key}/{name}": value for key, value in self.optimizer.state[parameter].items()
            }
        return state | {"steps": torch.tensor(self.step_count)}

    def load_state_dict(self, state: Tensors) -> None:
        """Resume from the result of `state_dict`."""
        self.step_count, trained = int(state["steps"]), self.loss.trained
        trained.load_state_dict({name: state[f"weights/{name}"] for name in trained.state_dict()})
        for name, parameter in self.parameters.items():
            self.ema_parameters[name].copy_(state[f"average/{name}"])
            self.optimizer.state[parameter] = {
                key: state[f"{key}/{name}"].to(self.device, copy=True)
                for key in _ADAM_STATE_KEYS
                if f"{key}/{name}" in state
            }
