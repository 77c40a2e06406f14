"""SemGest's step and its four training stages."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gestures.common.errors import InputError
from gestures.models import augmentation
from gestures.models.features import label_frames
from gestures.models.generator import DatasetMetadata, Generator, Stage, Tensors
from gestures.models.layers import (
    InertiaFilter,
    compute_acceleration_loss,
    select_chunk,
    unfold_windows,
)
from gestures.models.semgest.audio import AudioEncoder, AudioTaskHeads, TcnAudioEncoder
from gestures.models.semgest.config import FILTERBANK, PRESETS, SemGestConfig
from gestures.models.semgest.diffusion import Denoiser, Diffusion
from gestures.models.semgest.prior import (
    FrameConditioner,
    PriorDecoder,
    PriorEncoder,
    SpatialTemporalAttention,
)
from gestures.models.semgest.semantics import Fusion, GestureSpace, SemanticProjection
from gestures.motion.indexing import select_indices
from gestures.motion.joint_sets import select_joints
from gestures.speech.text_encoder.word_embeddings import TextEncoder
from gestures.speech.transcripts.timed_words import Word

_JOINT_STAGE_CONFIG_KEYS = (
    *("diffusion", "history", "loss", "sequence_chunks", "text.dropout", "frames.channels"),
    *(f"layers.{name}" for name in ("fusion", "encoder", "decoder", "denoiser")),
    *("ablation.fusion", "ablation.projection"),
)
_DIAGNOSTIC_FRAMES_PER_TAKE = 100
_JOINT_STAGE_MODULES = (
    *("plain_words", "fusion", "cues", "prior_encoder", "prior_decoder", "refiner", "denoiser"),
)


class SemGest(Generator[SemGestConfig]):
    presets = PRESETS
    replayable = True

    def __init__(self, config: SemGestConfig, dataset_metadata: DatasetMetadata):
        super().__init__(config, dataset_metadata)
        channels, speaker_count = self.poses.channels, len(dataset_metadata.speakers)
        self.noise_width = config.transformer.width
        self.joint_loss_channels = self.poses.get_channel_indices(
            select_joints(dataset_metadata.skeleton, config.loss.joints)
        )
        if not self.joint_loss_channels:
            raise InputError(
                f"loss.joints ({config.loss.joints}) must include one of pose.joints "
                f"({config.pose.joints})"
            )
        ablation, width = config.ablation, config.transformer.width
        encoder_class = AudioEncoder if ablation.audio_encoder == "ast" else TcnAudioEncoder
        self.audio_encoder = encoder_class(config) if ablation.uses_audio else None
        self.audio_tasks = AudioTaskHeads(config) if ablation.uses_audio else None
        uses_projection = ablation.uses_text and ablation.projection
        self.gesture_space = GestureSpace(config, channels) if uses_projection else None
        self.projection = (
            SemanticProjection(config, dataset_metadata.word_width) if uses_projection else None
        )
        # Without the projection, a linear layer maps word embeddings to the model's width.
        self.plain_words = (
            nn.Linear(dataset_metadata.word_width, width)
            if ablation.uses_text and not uses_projection
            else None
        )
        self.fusion = Fusion(config)
        self.cues = (
            FrameConditioner(config, dataset_metadata.word_width, speaker_count)
            if config.frames.channels
            else None
        )
        self.prior_encoder = PriorEncoder(config, channels)
        self.prior_decoder = PriorDecoder(config, channels)
        self.refiner = SpatialTemporalAttention(config, channels)
        self.denoiser = Denoiser(config, channels, speaker_count)
        self.diffusion = Diffusion(config.diffusion)
        self.inertia = InertiaFilter(
            config.history.inertia_seconds, config.pose.fps, self.timing.chunk
        )

    def load_pretrained(self) -> None:
        if self.config.audio.pretrained and isinstance(self.audio_encoder, AudioEncoder):
            self.audio_encoder.load_pretrained(self.config.audio.pretrained)

    def stages(self) -> list[Stage]:
        config, time_weights = self.config, self.config.shares
        stages = []
        if self.audio_encoder:
            tasks = ("filterbank", "power", "emotion")
            stages.append(
                Stage(
                    "audio",
                    ("audio_encoder", "audio_tasks"),
                    self.compute_audio_loss,
                    weights={task: getattr(config.audio, f"{task}_weight") for task in tasks},
                    share=time_weights.audio,
                    reads=("filterbank",),
                    ignores=(*_JOINT_STAGE_CONFIG_KEYS, "layers", "text", "ablation.alignment"),
                )
            )
        if self.gesture_space:
            stages += [
                Stage(
                    "gesture",
                    ("gesture_space",),
                    self.compute_gesture_loss,
                    share=time_weights.gesture,
                    reads=("poses",),
                    ignores=(
                        *_JOINT_STAGE_CONFIG_KEYS,
                        "audio",
                        "text",
                        "layers.projection",
                        "ablation",
                    ),
                ),
                Stage(
                    "semantic",
                    ("projection",),
                    self.compute_semantic_loss,
                    share=time_weights.semantic,
                    needs=("gesture",),
                    reads=("poses", "words"),
                    ignores=(*_JOINT_STAGE_CONFIG_KEYS, "audio", "ablation.audio_encoder"),
                ),
            ]
        joint_stage = Stage(
            "joint",
            tuple(name for name in _JOINT_STAGE_MODULES if getattr(self, name)),
            self.compute_joint_loss,
            config.sequence_chunks,
            self._get_joint_loss_weights(),
            share=time_weights.joint,
            needs=tuple(stage.name for stage in stages),
        )
        return [*stages, joint_stage]

    def encode(self, speech: Tensors, chunks: int) -> Tensors:
        branches, semantics = [], None
        if self.audio_encoder:
            audio_latents = self.audio_encoder(
                self._gather_filterbanks(speech, chunks).flatten(0, 1)
            )
            branches.append(audio_latents[:, None])
        if embed_words := self.projection or self.plain_words:
            branches.append(embed_words(self._unfold_chunks(speech["words"]).flatten(0, 1)))
            semantics = branches[-1].unflatten(0, (-1, chunks))
        encoded = {
            "fused": self.fusion(branches).unflatten(0, (-1, chunks)),
            "onset": self._unfold_chunks(speech["onset"]),
        }
        if self.cues:
            encoded["cues"] = self.cues(speech, semantics)
        return encoded

    def predict_emotion(self, speech: Tensors, chunks: int) -> Tensor:
        """Return the (batch, chunks) emotion classes that the audio stage's classifier predicts."""
        assert self.audio_encoder and self.audio_tasks
        audio_latents = self.audio_encoder(self._gather_filterbanks(speech, chunks).flatten(0, 1))
        return self.audio_tasks.emotion(audio_latents).argmax(-1).unflatten(0, (-1, chunks))

    def step(self, encoded: Tensors, state: Tensors, noise: Tensor) -> tuple[Tensor, Tensors]:
        latent = self._sample_latent(self._embed_conditions(encoded, state), noise)
        poses = self._decode_poses(latent, encoded, state)[:, self.timing.history :]
        return poses, self.advance(state, poses)

    def collect_diagnostics(
        self, poses: Tensor, words: Sequence[Word], text_encoder: TextEncoder | None
    ) -> Tensors:
        """Return (frames, width) `gestures` and `semantics` latents for frames that have a word."""
        length = self.config.chunk_frames
        frames = range(len(poses) // length * length)
        if not (self.projection and self.gesture_space and text_encoder and words and frames):
            return {}
        texts = sorted({word.text for word in words})
        word_indices = label_frames(
            words, [texts.index(word.text) for word in words], frames, self.features.fps
        )
        embeddings = self.standardize({"words": word_indices[None]}, text_encoder.embed(texts))
        latents = {
            "gestures": self.gesture_space.encode(unfold_windows(poses[None], length, length)[0]),
            "semantics": self.projection(unfold_windows(embeddings["words"], length, length)[0]),
        }
        # Both include the positional encoding, which would make them similar in any model.
        baseline = self.gesture_space.encode(torch.zeros_like(poses[None, :length]))
        word_frames = (word_indices >= 0).nonzero()[:, 0]
        word_frames = word_frames[:: max(len(word_frames) // _DIAGNOSTIC_FRAMES_PER_TAKE, 1)]
        samples = {
            name: (values - baseline).flatten(0, 1)[word_frames] for name, values in latents.items()
        }
        return samples if len(word_frames) > 2 else {}

    def _unfold_chunks(self, frames: Tensor) -> Tensor:
        """(batch, speech frames, channels) -> (batch, chunks, chunk frames, channels)."""
        context = self.config.context_frames
        cropped = frames[:, context : frames.shape[1] - context]
        return unfold_windows(cropped, self.config.chunk_frames, self.timing.chunk)

    def _gather_filterbanks(self, speech: Tensors, chunks: int) -> Tensor:
        """Return (batch, chunks, rows, 128). Rows are 10 ms apart, so offsets are rounded down."""
        rows, first_frame = speech["filterbank"], speech["first"][:, None]
        starts = (
            first_frame
            - self.timing.history
            + self.timing.chunk * torch.arange(chunks, device=rows.device)
        )
        fps = self.features.fps
        offsets = (
            starts * FILTERBANK.rate // fps
            - (first_frame - self.timing.before) * FILTERBANK.rate // fps
        )
        row_indices = torch.arange(self.config.filterbank_rows, device=rows.device)
        return rows[
            torch.arange(rows.shape[0], device=rows.device)[:, None, None],
            offsets[..., None] + row_indices,
        ]

    def _embed_conditions(self, encoded: Tensors, state: Tensors) -> Tensor:
        return self.denoiser.embed_conditions(encoded["fused"], state["speaker"], state["history"])

    def _sample_latent(self, conditions: Tensor, noise: Tensor) -> Tensor:
        time_embeddings = self.denoiser.embed_timesteps(self.diffusion.timesteps)
        return self.diffusion.sample_ddim(
            lambda noisy, index: self.denoiser(noisy, time_embeddings[index], conditions), noise
        )

    def _decode_poses(self, latent: Tensor, encoded: Tensors, state: Tensors) -> Tensor:
        """(batch, width) -> (batch, chunk frames, channels), seed frames included."""
        seed_poses = state["history"]
        poses = self.refiner(
            self.prior_decoder(latent, seed_poses, encoded["onset"], encoded.get("cues"))
        )
        decoded_seed, new_poses = poses.tensor_split([seed_poses.shape[1]], dim=1)
        return torch.cat([decoded_seed, self.inertia(new_poses, seed_poses, state["primed"])], 1)

    def compute_audio_loss(self, batch: Tensors) -> Tensors:
        assert self.audio_encoder and self.audio_tasks
        clean = self._gather_filterbanks(batch, 1)[:, 0]
        noisy = clean + self.config.audio.noise * self.training * torch.randn_like(clean)
        mean, scale = self.get_scaler("filterbank").mean, self.get_scaler("filterbank").scale
        power = ((clean * scale + mean).logsumexp(-1) - mean.logsumexp(-1)) / scale.mean()
        return self.audio_tasks.compute_losses(
            self.audio_encoder(noisy), clean, power, batch["emotion"]
        )

    def compute_gesture_loss(self, batch: Tensors) -> Tensors:
        assert self.gesture_space
        reconstructed = self.gesture_space(batch["poses"]).float()
        return {"reconstruction": F.huber_loss(reconstructed, batch["poses"])}

    def compute_semantic_loss(self, batch: Tensors) -> Tensors:
        assert self.projection and self.gesture_space
        words = self._unfold_chunks(batch["words"])[:, 0]
        predicted = self.projection(words).float()
        target = self.gesture_space.encode(batch["poses"]).float()
        if self.config.ablation.alignment == "cosine":
            errors = 1 - F.cosine_similarity(predicted, target, dim=-1)
        else:
            errors = (predicted - target).square().mean(-1)
        return {"alignment": (errors.mean(1) * words.flatten(1).any(1)).mean()}

    def compute_joint_loss(self, batch: Tensors) -> Tensors:
        config = self.config
        encoded = self.encode(
            augmentation.drop_words(self, batch, config.text.dropout), config.sequence_chunks
        )
        state = augmentation.sample_initial_state(
            self, batch["speaker"], batch["poses"], config.history
        )
        targets = unfold_windows(batch["poses"], config.chunk_frames, self.timing.chunk)
        latents = self.prior_encoder(targets.flatten(0, 1)).float().unflatten(0, targets.shape[:2])
        conditions, decoded = [], []
        for index in range(config.sequence_chunks):
            speech, latent = select_chunk(encoded, index), latents[:, index]
            conditions.append(self._embed_conditions(speech, state))
            # The posterior latent and a sampled one are decoded as one batch.
            latent_pair = torch.cat(
                [latent, self._sample_latent(conditions[-1], torch.randn_like(latent))]
            )
            repeated_inputs = [
                {key: torch.cat([values, values]) for key, values in inputs.items()}
                for inputs in (speech, state)
            ]
            decoded.append(self._decode_poses(latent_pair, *repeated_inputs).unflatten(0, (2, -1)))
            history = augmentation.sample_history(
                self, decoded[-1][1], targets[:, index], config.history
            )
            state = self.advance(state, history)
        # Only decoding is sequential. Each loss term is computed over all chunks at once.
        reconstructed, generated = torch.stack(decoded, 2)
        terms = {"ldm": self._compute_denoising_loss(latents.detach(), torch.stack(conditions, 1))}
        terms |= self._compute_pose_terms("rec", reconstructed, targets)
        terms |= self._compute_pose_terms("gen", generated, targets)
        if config.loss.acceleration:
            seed_frames = self.timing.history
            terms["acceleration"] = compute_acceleration_loss(
                generated[:, :, seed_frames:].flatten(1, 2), batch["poses"][:, seed_frames:]
            )
        return terms

    def _compute_denoising_loss(self, latents: Tensor, conditions: Tensor) -> Tensor:
        """Return the denoising MSE of (batch, chunks, width) latents at random timesteps."""
        clean, step_count = latents.flatten(0, 1), self.config.diffusion.steps
        timestep = torch.randint(step_count, (clean.shape[0],), device=clean.device)
        noisy, target = self.diffusion.add_noise(clean, torch.randn_like(clean), timestep)
        prediction = self.denoiser(
            noisy, self.denoiser.embed_timesteps(timestep), conditions.flatten(0, 1)
        )
        return F.mse_loss(prediction, target)

    def _compute_pose_terms(self, name: str, poses: Tensor, target: Tensor) -> Tensors:
        """Return four of the paper's terms. Both tensors are (batch, chunks, frames, channels)."""
        terms, channels = {}, self.joint_loss_channels
        joint_pair = select_indices(poses, channels, -1), select_indices(target, channels, -1)
        for prefix, (actual, expected) in (("", (poses, target)), ("joint_", joint_pair)):
            terms[f"{prefix}{name}"] = F.huber_loss(actual, expected)
            terms[f"{prefix}{name}_vel"] = F.huber_loss(actual.diff(dim=2), expected.diff(dim=2))
        return terms

    def _get_joint_loss_weights(self) -> dict[str, float]:
        loss = self.config.loss
        weights = {"rec": loss.reconstruction, "gen": loss.generation}
        weights |= {f"{name}_vel": weight * loss.velocity for name, weight in weights.items()}
        weights |= {f"joint_{name}": weight * loss.lambda_joint for name, weight in weights.items()}
        return weights | {"ldm": loss.diffusion, "acceleration": loss.acceleration}
