"""The motion decoder: stacked GRUs that are bidirectional within a chunk, or forward only."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from gestures.models.gru import GRU, WeightCache
from gestures.models.stargate.config import DecoderConfig


class ChunkDecoder(nn.Module):
    def __init__(self, config: DecoderConfig, input_size: int, output_size: int):
        super().__init__()
        width, self.bidirectional = config.width, config.both_ways
        # A layer can pass its state to the next chunk only if no layer below it runs backward.
        self.stateful_layer_count = 1 if self.bidirectional else config.layers
        self.onwards = GRU(input_size, width, self.stateful_layer_count)
        if self.bidirectional:
            self.backwards = GRU(input_size, width)
            self.stack = GRU(2 * width, width, config.layers - 1, bidirectional=True)
        self.output = nn.Linear((1 + self.bidirectional) * width, output_size)

    def forward(
        self, latents: Tensor, hidden: Tensor, frame_count: int, cache: WeightCache | None = None
    ) -> tuple[Tensor, Tensor]:
        """Decode the first `frame_count` of (batch, frame_count + buffer, input_size) latents.

        Return the poses and the next `hidden`, which is (batch, stateful layers, width).
        """
        # Under autocast, cuDNN may run a GRU in float16, in which small gradients underflow.
        with torch.autocast("cuda", enabled=False) if latents.is_cuda else nullcontext():
            latents, hidden = latents.float(), hidden.transpose(0, 1).contiguous()
            outputs, hidden = self.onwards(latents[:, :frame_count], hidden, cache)
            if self.bidirectional:
                reverse_outputs = self.backwards(latents.flip(1), None, cache)[0].flip(1)
                outputs = torch.cat([outputs, reverse_outputs[:, :frame_count]], -1)
                outputs, _ = self.stack(outputs, None, cache)
        return self.output(outputs).float(), hidden.transpose(0, 1).float()
