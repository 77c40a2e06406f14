"""One loaded model, which serves both streams and HTTP requests."""

from typing import Any

import numpy as np
from prometheus_client import Metric

from gestures.common.errors import InputError
from gestures.inference.batching import generate_ready_chunks
from gestures.inference.model import Model
from gestures.inference.runtime import create_runtime
from gestures.inference.stream import collect_frames
from gestures.pipeline import output
from gestures.serving import threads
from gestures.serving.http.form import GenerationJob, GenerationResponse
from gestures.serving.http.recordings import RecordingProcessor
from gestures.serving.limits import ErrorResponse, Limits
from gestures.serving.metrics import Metrics
from gestures.serving.streaming.embedding_cache import EmbeddingCache
from gestures.serving.streaming.scheduler import StreamScheduler
from gestures.speech.audio.waveform import Audio

_WARM_UP_RATE = 24_000
_WARM_UP_WORDS = [("hello", 0.0, 0.4), ("everyone", 0.4, 1.0)]


class Replica:
    """The constructor warms the model up, and raises `InputError` if its motion is not finite.

    Streams run on one core, which is fastest for small batches. Requests and word embedding run at
    a lower priority on `core_count` cores.
    """

    def __init__(
        self,
        name: str,
        model: Model,
        core_count: int = 1,
        limits: Limits | None = None,
        fast: bool = True,
    ):
        limits, self._metrics = limits or Limits(), Metrics(name)
        stream_executor, embedding_executor = (
            threads.create_executor("streams", 1, is_background=False),
            threads.create_executor("words", core_count, is_background=True),
        )
        background = threads.BackgroundExecutor(core_count)

        def create_runtime_model() -> Model:
            """A runtime's threads inherit the priority and core count of the calling thread."""
            runtime = create_runtime(model.generator) if fast else None
            return Model(model.generator, model.text_encoder, model.generator_name, runtime)

        self._model = background.run(create_runtime_model)
        background.run(lambda: _warm_up_requests(self._model))
        stream_model = (
            stream_executor.submit(create_runtime_model).result() if core_count > 1 else self._model
        )
        stream_executor.submit(_warm_up_streams, stream_model).result()
        self._rest_glb = background.run(lambda: output.encode_output(self._model.rest_pose, "glb"))
        self._recording_processor = RecordingProcessor(
            self._model, background, limits, self._metrics
        )
        embedding_cache = (
            EmbeddingCache(model.text_encoder, embedding_executor) if model.text_encoder else None
        )
        self.scheduler = StreamScheduler(
            stream_model, embedding_cache, stream_executor, limits, self._metrics
        )

    async def get_info(self) -> dict[str, Any]:
        model = self._model
        return {
            "generator": model.generator_name,
            "fps": model.fps,
            "speakers": model.speakers,
            "uses_words": model.uses_words,
            "lookahead": round(model.lookahead, 4),
            "smooth": model.generator.config.smooth,
        }

    async def generate(self, job: GenerationJob) -> GenerationResponse | ErrorResponse:
        return await self._recording_processor.generate(job)

    async def drain_streams(self) -> None:
        await self.scheduler.drain()

    async def get_rest_glb(self) -> bytes:
        return self._rest_glb

    async def collect_metrics(self) -> list[Metric]:
        return self._metrics.collect_families()


def _make_silence(model: Model) -> np.ndarray:
    return np.zeros(round((model.lookahead + 1) * _WARM_UP_RATE), np.float32)


def _warm_up_requests(model: Model) -> None:
    motion = model.generate(Audio(_make_silence(model), _WARM_UP_RATE), _WARM_UP_WORDS, smooth=True)
    if not (motion.rotations.isfinite().all() and motion.translations.isfinite().all()):
        raise InputError("its motion is not finite, so its weights are damaged")
    output.encode_output(motion, "bvh")


def _warm_up_streams(model: Model) -> None:
    streams = [
        model.stream(_WARM_UP_RATE, smooth=True, humanoid=humanoid) for humanoid in (False, True)
    ]
    for stream in streams:
        stream.append_input(_make_silence(model))
    generate_ready_chunks(model.generator, model.runtime, [stream.utterance for stream in streams])
    collect_frames(streams)
    streams[0].interrupt()
