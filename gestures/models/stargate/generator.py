"""STARGATE's step and its one training stage."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gestures.models import augmentation
from gestures.models.generator import DatasetMetadata, Generator, SpeakerTable, Stage, Tensors
from gestures.models.gru import WeightCache
from gestures.models.layers import (
    DilatedEncoder,
    InertiaFilter,
    compute_acceleration_loss,
    select_chunk,
    unfold_windows,
)
from gestures.models.stargate.config import PRESETS, StargateConfig
from gestures.models.stargate.decoder import ChunkDecoder
from gestures.models.stargate.graph import MotionEncoder
from gestures.motion.indexing import select_indices
from gestures.speech.text_encoder.word_embeddings import TextEncoder
from gestures.speech.transcripts.timed_words import Word


class StyleEmbedding(nn.Module):
    """Embeds the speaker, and whether the sequence is mirrored.

    Without the flag, a network trained on both versions of a one-handed gesture learns their mean.
    """

    def __init__(self, speaker_count: int, width: int):
        super().__init__()
        self.speakers, self.mirrored = SpeakerTable(speaker_count, width), nn.Embedding(2, width)

    def forward(self, state: Tensors) -> Tensor:
        return self.speakers(state["speaker"]) + self.mirrored(state["mirrored"])


class Stargate(Generator[StargateConfig]):
    presets = PRESETS
    replayable = True

    def __init__(self, config: StargateConfig, dataset_metadata: DatasetMetadata):
        super().__init__(config, dataset_metadata)
        speech = config.speech
        sizes = {"mfcc": (speech.mfccs, speech.audio_channels)}
        if not config.audio_only:
            sizes["words"] = (dataset_metadata.word_width, speech.text_channels)
        context = self.timing.before, self.timing.after - config.decoder.buffer_frames
        self.speech_encoders = nn.ModuleDict(
            {name: DilatedEncoder(*size, *context) for name, size in sizes.items()}
        )
        self.motion_encoder = MotionEncoder(config.graph, self.poses)
        self.style = (
            StyleEmbedding(len(dataset_metadata.speakers), config.graph.latent)
            if config.decoder.style
            else None
        )
        width = config.graph.latent + sum(channels[-1] for _, channels in sizes.values())
        self.decoder = ChunkDecoder(config.decoder, width, self.poses.channels)
        self.inertia = InertiaFilter(
            config.history.inertia_seconds, config.pose.fps, self.timing.chunk
        )

    def stages(self) -> list[Stage]:
        trained_modules = (
            "speech_encoders",
            "motion_encoder",
            "decoder",
            *(["style"] if self.style else []),
        )
        weights = self.config.loss.model_dump(exclude={"position_unit"})
        return [
            Stage(
                "motion", trained_modules, self.compute_loss, self.config.sequence_chunks, weights
            )
        ]

    def encode(self, speech: Tensors, chunks: int) -> Tensors:
        latents = torch.cat(
            [encoder(speech[name]) for name, encoder in self.speech_encoders.items()], -1
        )
        chunk = self.timing.chunk
        return {"speech": unfold_windows(latents, chunk + self.config.decoder.buffer_frames, chunk)}

    def start(self, speaker: Tensor) -> Tensors:
        layer_count, width = self.decoder.stateful_layer_count, self.config.decoder.width
        hidden = torch.zeros(speaker.shape[0], layer_count, width, device=speaker.device)
        return super().start(speaker) | {"hidden": hidden, "mirrored": torch.zeros_like(speaker)}

    def step(self, encoded: Tensors, state: Tensors, noise: Tensor) -> tuple[Tensor, Tensors]:
        poses, hidden = self._decode_poses(encoded["speech"], state)
        return poses, self.advance(state, poses) | {"hidden": hidden}

    def collect_diagnostics(
        self, poses: Tensor, words: Sequence[Word], text_encoder: TextEncoder | None
    ) -> Tensors:
        """Describe the two history windows of `poses` with the slowest and the fastest wrists.

        `adjacency` is the last graph block's (2, 3, joints, joints), and `wrist_speed` is (2,) m/s.
        """
        length, space = self.timing.history, self.poses
        if len(poses) < length:
            return {}
        histories = unfold_windows(poses[None], length, length)[0]
        wrists = space.compute_positions(histories)[:, :, [arm.end for arm in space.anatomy.arms]]
        speeds = wrists.double().diff(dim=1).norm(dim=-1).mean((1, 2)) * self.features.fps
        indices = torch.stack([speeds.argmin(), speeds.argmax()])
        adjacency = self.motion_encoder.compute_last_adjacency(histories[indices])
        return {"adjacency": adjacency, "wrist_speed": speeds[indices]}

    def _decode_poses(
        self, speech: Tensor, state: Tensors, weight_cache: WeightCache | None = None
    ) -> tuple[Tensor, Tensor]:
        motion = self.motion_encoder(state["history"])
        if self.style:
            motion = motion + self.style(state)
        latents = torch.cat([speech, motion[:, None].expand(-1, speech.shape[1], -1)], -1)
        poses, hidden = self.decoder(latents, state["hidden"], self.timing.chunk, weight_cache)
        return self.inertia(poses, state["history"], state["primed"]), hidden

    def compute_loss(self, batch: Tensors) -> Tensors:
        config = self.config
        poses, mirrored = augmentation.mirror_poses(self, batch["poses"])
        state = augmentation.sample_initial_state(self, batch["speaker"], poses, config.history)
        state["mirrored"] = mirrored.long()
        target = poses[:, self.timing.history :]
        encoded = self.encode(
            augmentation.drop_words(self, batch, config.text.dropout), config.sequence_chunks
        )
        chunks = []
        weight_cache: WeightCache = {}
        for index, target_chunk in enumerate(target.split(self.timing.chunk, 1)):
            chunk, hidden = self._decode_poses(
                select_chunk(encoded, index)["speech"], state, weight_cache
            )
            history = augmentation.sample_history(self, chunk, target_chunk, config.history)
            state = self.advance(state, history) | {"hidden": hidden}
            chunks.append(chunk)
        generated = torch.cat(chunks, 1)

        positions, target_positions = (
            select_indices(self.poses.compute_positions(values), self.poses.joints, 2)
            / config.loss.position_unit
            for values in (generated, target)
        )
        terms = {
            "rotation": F.huber_loss(generated, target),
            "position": F.huber_loss(positions, target_positions),
        }
        if config.loss.velocity:
            pairs = ((generated, target), (positions, target_positions))
            losses = [
                F.huber_loss(actual.diff(dim=1), expected.diff(dim=1)) for actual, expected in pairs
            ]
            terms["velocity"] = losses[0] + config.loss.position * losses[1]
        if config.loss.acceleration:
            terms["acceleration"] = compute_acceleration_loss(generated, target)
        return terms
