"""The buffered audio, words and generator state of one continuous segment of speech."""

import bisect
from collections import deque
from collections.abc import Iterable, Mapping
from fractions import Fraction
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from gestures.models.features import label_frames
from gestures.models.generator import Generator, Tensors
from gestures.motion.clip import Motion, count_frames
from gestures.speech.acoustics import SAMPLE_RATE
from gestures.speech.audio.waveform import Resampler
from gestures.speech.transcripts.timed_words import Word
from gestures.training.trainer import derive_seed

_RESAMPLING_BLOCK_SIZE = 1 << 20  # Samples.


def get_sample_range(generator: Generator, first_frame: int, chunk_count: int = 1) -> range:
    """Return the 16 kHz sample indices that `chunk_count` chunks from `first_frame` depend on."""
    window, tracks = generator.get_window(chunk_count), generator.features.tracks.values()
    track_rows = [(track, window.get_track_rows(first_frame, track.rate)) for track in tracks]
    return range(
        min(track.get_first_sample(rows[0]) for track, rows in track_rows),
        max(track.get_end_sample(rows[-1]) for track, rows in track_rows),
    )


class Utterance:
    """Holds inputs and state. `batching.generate_ready_chunks` runs the generator on them.

    An utterance that resumes at `first_frame` expects its audio to start at that frame's time.
    Frame indices and word times still count from the utterance's original start.
    """

    def __init__(
        self,
        generator: Generator,
        sample_rate: int,
        speaker_index: int,
        seed: int,
        first_frame: int = 0,
    ):
        self._generator, self._seed, self._fps = generator, seed, generator.features.fps
        self.state = generator.start(torch.tensor([speaker_index], device=generator.device))
        self.next_frame = first_frame  # The index of the next frame to generate.
        self.total_frames: int | None = None  # Known once the audio has ended.
        self._output_clips: list[Motion] = []

        self._resampler = Resampler(sample_rate)
        # This counts at `sample_rate`. The buffers and their bounds are at 16 kHz.
        self._input_sample_count = first_frame * self._resampler.rate // self._fps
        self._audio = np.zeros(0, np.float32)
        self._queued_audio: deque[np.ndarray] = deque()  # Concatenated to `_audio` when needed.
        # The sample indices at which `_audio` starts and `_queued_audio` ends.
        self._start_sample = self._end_sample = first_frame * SAMPLE_RATE // self._fps

        self.words: list[Word] = []
        # The earliest start time of each word that has no embedding.
        self.pending_words: dict[str, float] = {}
        self._embeddings: Tensors = {}

    @property
    def audio_seconds(self) -> Fraction:
        """The duration of the audio received so far, which is the utterance's clock."""
        return Fraction(self._input_sample_count, self._resampler.rate)

    @property
    def is_finished(self) -> bool:
        return self.total_frames is not None and self.next_frame >= self.total_frames

    def append_audio(self, samples: np.ndarray) -> None:
        for offset in range(0, len(samples), _RESAMPLING_BLOCK_SIZE):
            # The block is copied because an audio device's callback reuses its buffer.
            block = np.array(samples[offset : offset + _RESAMPLING_BLOCK_SIZE])
            self._enqueue_audio(self._resampler.push(block))
        self._input_sample_count += len(samples)

    def end_audio(self) -> None:
        self._enqueue_audio(self._resampler.flush())
        self.total_frames = count_frames(self.audio_seconds, self._fps)

    def _enqueue_audio(self, samples: np.ndarray) -> None:
        self._queued_audio.append(samples)
        self._end_sample += len(samples)

    def add_words(self, words: Iterable[Word]) -> None:
        """Insert normalized words, in any order. A word replaces one with the same start time."""
        for word in words if self._generator.features.text else ():
            index = bisect.bisect_left(self.words, word.start, key=attrgetter("start"))
            is_replacement = index < len(self.words) and self.words[index].start == word.start
            self.words[index : index + is_replacement] = [word]
            for left in range(max(index - 1, 0), min(index + 1, len(self.words) - 1)):
                end = min(self.words[left].end, self.words[left + 1].start)
                self.words[left] = self.words[left]._replace(end=end)
            if word.text not in self._embeddings:
                self.pending_words[word.text] = min(
                    self.pending_words.get(word.text, word.start), word.start
                )
        # If there are more texts than words, some words were replaced.
        if len(self.pending_words) + len(self._embeddings) > len(self.words):
            self._discard_unused_embeddings()

    def set_word_embeddings(self, embeddings: Mapping[str, Tensor]) -> None:
        """Set the embeddings of pending words. A word without one is treated as silence."""
        self._embeddings.update(embeddings)
        for text in embeddings:
            del self.pending_words[text]

    def count_ready_chunks(self, max_chunks: int = 1) -> int:
        """Return how many of the next chunks, up to `max_chunks`, need no further audio."""
        chunk_frames, first_frame = self._generator.timing.chunk, self.next_frame
        if self.total_frames is not None:
            return min(max(-((first_frame - self.total_frames) // chunk_frames), 0), max_chunks)
        if self.get_missing_audio_seconds() > 0:  # The common case for a live stream.
            return 0
        return bisect.bisect_right(
            range(first_frame, first_frame + max_chunks * chunk_frames, chunk_frames),
            self._end_sample,
            key=lambda frame: get_sample_range(self._generator, frame).stop,
        )

    def get_missing_audio_seconds(self) -> float:
        """Return the seconds of additional audio that the next chunk needs."""
        required_end = get_sample_range(self._generator, self.next_frame).stop
        return (required_end - self._end_sample) / SAMPLE_RATE

    def has_pending_words(self, chunk_count: int) -> bool:
        """Return whether the next `chunk_count` chunks read a word that has no embedding yet."""
        end_time = (
            self._generator.get_window(chunk_count).get_speech_frames(self.next_frame).stop
            / self._fps
        )
        return any(start < end_time for start in self.pending_words.values())

    def compute_features(self, chunk_count: int, vocabulary: list[Tensor]) -> Tensors:
        """Return the unstandardized features of the next `chunk_count` chunks.

        `words` holds indices into `vocabulary`, to which this call appends their embeddings.
        """
        features, window = self._generator.features, self._generator.get_window(chunk_count)
        blocks, end_sample = [self._audio], self._start_sample + len(self._audio)
        required_end = get_sample_range(self._generator, self.next_frame, chunk_count).stop
        while self._queued_audio and end_sample < required_end:
            blocks.append(self._queued_audio.popleft())
            end_sample += len(blocks[-1])
        self._audio = np.concatenate(blocks)
        speech = {
            name: track.compute_rows(
                self._audio, window.get_track_rows(self.next_frame, track.rate), self._start_sample
            )
            for name, track in features.tracks.items()
        } | {"first": torch.tensor(self.next_frame)}
        if features.text:
            frames = window.get_speech_frames(self.next_frame)
            count = bisect.bisect_right(
                self.words, frames.stop / self._fps, key=attrgetter("start")
            )
            words = [word for word in self.words[:count] if word.text in self._embeddings]
            indices = range(len(vocabulary), len(vocabulary) + len(words))
            speech["words"] = label_frames(words, indices, frames, self._fps)
            vocabulary += [self._embeddings[word.text] for word in words]
        return speech

    def sample_noise(self, chunk_offset: int) -> Tensor:
        """Return the noise for the chunk that is `chunk_offset` chunks after the next one.

        It depends only on the seed and the chunk index, and is sampled on the CPU for any device.
        """
        if not self._generator.noise_width:
            return torch.zeros(0)
        chunk_index = self.next_frame // self._generator.timing.chunk + chunk_offset
        rng = torch.Generator().manual_seed(derive_seed(self._seed, chunk_index))
        return torch.randn(self._generator.noise_width, generator=rng)

    def commit_chunks(self, motion: Motion, state: Tensors) -> None:
        """Store whole generated chunks and the next `state`, and discard the consumed inputs."""
        remaining = None if self.total_frames is None else self.total_frames - self.next_frame
        self._output_clips.append(motion if remaining is None else motion[:remaining])
        self.next_frame, self.state = self.next_frame + len(motion), state
        required_start = get_sample_range(self._generator, self.next_frame).start
        consumed = min(max(required_start - self._start_sample, 0), len(self._audio))
        self._audio, self._start_sample = self._audio[consumed:], self._start_sample + consumed
        context_start = (self.next_frame - self._generator.timing.before) / self._fps
        if expired_count := bisect.bisect_right(self.words, context_start, key=attrgetter("end")):
            del self.words[:expired_count]
            self._discard_unused_embeddings()

    def pop_clips(self) -> list[Motion]:
        """Remove and return the motion that was generated since the previous call."""
        clips, self._output_clips = self._output_clips, []
        return clips

    def _discard_unused_embeddings(self) -> None:
        texts = {word.text for word in self.words}
        self._embeddings = {
            text: self._embeddings[text] for text in texts & self._embeddings.keys()
        }
        self.pending_words = {
            text: start for text, start in self.pending_words.items() if text in texts
        }
