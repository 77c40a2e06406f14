"""Generates files from uploaded recordings, and batches concurrent requests."""

import asyncio
import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from gestures.common.cancellation import (
    RequestCancelledError,
    get_cancel_event,
    raise_if_cancelled,
    use_cancel_event,
)
from gestures.common.errors import InputError, StorageError, add_error_context
from gestures.inference.batching import MAX_FRAMES_PER_CALL, generate_ready_chunks
from gestures.inference.model import Model
from gestures.inference.utterance import Utterance
from gestures.motion.clip import Motion
from gestures.motion.controls import Controls
from gestures.motion.formats import bvh, gltf, smplx
from gestures.motion.formats.gltf.container import MAGIC
from gestures.motion.retargeting.rig import read_rig
from gestures.pipeline import output
from gestures.pipeline.request import GenerationOptions, generate_file, needs_words
from gestures.serving.http.admission import DURATION_CLASS_SECONDS, Admission, DurationClass
from gestures.serving.http.form import GenerationJob, GenerationResponse
from gestures.serving.http.speech_models import DownloadPendingError, SpeechModels
from gestures.serving.limits import CLIENT_DISCONNECTED, ErrorResponse, Limits
from gestures.serving.metrics import Metrics
from gestures.serving.threads import BackgroundExecutor
from gestures.speech.audio.waveform import decode_audio
from gestures.speech.pretrained import WHISPER, PretrainedModel

_WORDS_PER_EMBEDDING = 64  # Cancellation is checked between calls to the text encoder.
# Times `Limits.frames`, so that short requests can run beside a maximal one.
_FRAME_BUDGET_FACTOR = 1.25


class _FrameBudgetError(Exception):
    """Requests in progress have reserved too many frames to admit another."""


class BatchingModel(Model):
    """Batches the generator steps of concurrent `generate` calls.

    Any idle calling thread runs the next step for the whole batch, so a single call never changes
    threads.
    """

    def __init__(self, model: Model, metrics: Metrics):
        super().__init__(model.generator, model.text_encoder, model.generator_name, model.runtime)
        self._batch_size_metric = metrics.batch_size
        self._condition, self._is_stepping = threading.Condition(), False
        self._active_utterances: dict[Utterance, tuple[Future[None], threading.Event | None]] = {}

    def process_utterance(self, utterance: Utterance) -> None:
        if self.text_encoder:
            for words in itertools.batched(
                sorted(utterance.pending_words), _WORDS_PER_EMBEDDING, strict=False
            ):
                raise_if_cancelled()
                utterance.set_word_embeddings(
                    dict(zip(words, self.text_encoder.embed(words), strict=True))
                )
        self._run_steps(utterance)
        raise_if_cancelled()

    def _run_steps(self, utterance: Utterance) -> None:
        """Requests join between steps, so a short recording never waits for a long one."""
        future: Future[None] = Future()
        with self._condition:
            self._active_utterances[utterance] = future, get_cancel_event()
        while True:
            with self._condition:
                self._condition.wait_for(lambda: future.done() or not self._is_stepping)
                if not self._is_stepping:
                    self._remove_cancelled()
                if future.done():
                    return future.result()
                self._is_stepping, batch = True, list(self._active_utterances)
            self._run_batch_step(batch)

    def _remove_cancelled(self) -> None:
        for utterance, (future, cancel_event) in list(self._active_utterances.items()):
            if cancel_event and cancel_event.is_set():
                del self._active_utterances[utterance]
                # `process_utterance` raises. A stored exception would form a reference cycle.
                future.set_result(None)
                self._condition.notify_all()

    def _run_batch_step(self, batch: list[Utterance]) -> None:
        self._batch_size_metric.labels("request").observe(len(batch))
        step_error = None
        try:
            generate_ready_chunks(
                self.generator, self.runtime, batch, MAX_FRAMES_PER_CALL // len(batch)
            )
        except Exception as error:
            step_error = error
        with self._condition:
            for utterance in batch:
                if step_error:
                    self._active_utterances.pop(utterance)[0].set_exception(step_error)
                elif not utterance.count_ready_chunks():
                    self._active_utterances.pop(utterance)[0].set_result(None)
            self._is_stepping = False
            self._condition.notify_all()


class RecordingProcessor:
    def __init__(
        self, model: Model, background: BackgroundExecutor, limits: Limits, metrics: Metrics
    ):
        self._model = BatchingModel(model, metrics)
        self._background, self._limits, self._metrics = background, limits, metrics
        self._speech_models = SpeechModels(str(model.generator.device))
        self._duration_classes = [DurationClass(seconds) for seconds in DURATION_CLASS_SECONDS]
        # Every request gets a thread at once, because only decoding reveals its duration.
        self._executor = ThreadPoolExecutor(limits.requests, "requests")
        self._lock, self._request_count = threading.Lock(), 0
        self._reserved_frames = dict.fromkeys(self._duration_classes, 0)

    async def generate(self, job: GenerationJob) -> GenerationResponse | ErrorResponse:
        if self._request_count >= self._limits.requests:
            return ErrorResponse(
                503, f"{self._request_count} requests are already waiting; try again"
            )
        self._request_count += 1
        cancel_event = threading.Event()
        try:
            run_job = partial(self._run_cancellable, job, cancel_event)
            return await asyncio.wrap_future(self._executor.submit(self._background.run, run_job))
        except DownloadPendingError as error:
            return ErrorResponse(503, f"{error}; try again")
        except _FrameBudgetError:
            return ErrorResponse(503, "another long recording is using the memory; try again")
        except StorageError as error:  # Whisper or the aligner could not be fetched.
            return ErrorResponse(503, str(error))
        except InputError as error:
            return ErrorResponse(422, str(error))
        finally:
            cancel_event.set()  # If this coroutine was cancelled, the thread is still working.
            self._request_count -= 1

    def _run_cancellable(
        self, job: GenerationJob, cancel_event: threading.Event
    ) -> GenerationResponse | ErrorResponse:
        is_transcribed = job.options.transcribe and "transcript" not in job.files
        if is_transcribed and needs_words(self._model, job.options.format.lower()):
            self._speech_models.require_files(WHISPER)  # Before the request can be queued.
        try:
            with use_cancel_event(cancel_event), Admission(self._duration_classes) as admission:
                return self._run_job(job, admission)
        except RequestCancelledError:
            job.files.clear()  # Serve keeps a cancelled call's arguments in a reference cycle.
            return CLIENT_DISCONNECTED

    def _run_job(self, job: GenerationJob, admission: Admission) -> GenerationResponse:
        start_time = time.perf_counter()
        warnings: list[str] = []
        options, limits = _parse_options(job, warnings.append), self._limits
        max_minutes = limits.video_minutes if options.format == "mp4" else limits.audio_minutes
        with add_error_context("audio"):
            audio = decode_audio(
                job.files["audio"], 60 * max_minutes, warnings.append, admission.report_decoded
            )
        admission.finish_decoding()
        seconds, duration_class = float(audio.seconds), admission.duration_class
        with (
            self._reserve_frames(seconds, options.get_output_fps(self._model), duration_class),
            contextlib.ExitStack() as semaphore,
        ):
            is_admitted = False

            def require_model(model: PretrainedModel) -> None:
                nonlocal is_admitted
                self._speech_models.require_files(model)
                if not is_admitted:
                    semaphore.enter_context(duration_class.speech_models.acquire())
                    is_admitted = True
                self._speech_models.load(model)

            def finish_stage() -> None:
                semaphore.close()  # Only the first stage uses the speech models.
                raise_if_cancelled()

            result = generate_file(
                self._model,
                audio,
                job.files.get("transcript"),
                options,
                warnings.append,
                require_model=require_model,
                on_stage_end=finish_stage,
            )
        real_time_factor = (time.perf_counter() - start_time) / seconds
        self._metrics.real_time_factor.labels("request").observe(real_time_factor)
        return GenerationResponse(result.data, options.format, result.word_count, warnings)

    @contextlib.contextmanager
    def _reserve_frames(
        self, seconds: float, fps: float, duration_class: DurationClass
    ) -> Iterator[None]:
        max_frames = self._limits.frames
        if seconds * fps > max_frames:
            raise InputError(
                f"the result would exceed the limit of {max_frames:,} frames; lower fps"
            )
        frame_count = min(math.ceil(seconds * max(fps, self._model.fps)), max_frames)
        reserved_frames = self._reserved_frames
        with self._lock:
            # No class may take the spare capacity by itself, so the others can still be served.
            if (
                reserved_frames[duration_class] + frame_count > max_frames
                or sum(reserved_frames.values()) + frame_count > _FRAME_BUDGET_FACTOR * max_frames
            ):
                raise _FrameBudgetError
            reserved_frames[duration_class] += frame_count
        try:
            yield
        finally:
            with self._lock:
                reserved_frames[duration_class] -= frame_count


def _parse_options(job: GenerationJob, notify: Callable[[str], None]) -> GenerationOptions:
    fields, files = job.options, job.files
    if "bone_map" in files and "target" not in files:
        raise InputError("bone_map: names the joints of a target, and there is none")
    rig = read_rig(files["target"], files.get("bone_map")) if "target" in files else None
    with add_error_context("start_pose"):
        start_pose = _decode_motion(files["start_pose"], notify) if "start_pose" in files else None
    return GenerationOptions(
        output.check_format(fields.format, rig),
        Controls.parse(fields.model_dump(include=set(Controls.model_fields))),
        start_pose=start_pose,
        target=rig,
        **fields.model_dump(include={"speaker", "seed", "transcribe", "transcript_format"}),
    )


def _decode_motion(data: bytes, notify: Callable[[str], None]) -> Motion:
    """Select the reader by magic bytes, because an upload's file name is unreliable."""
    reader = gltf if data.startswith(MAGIC) else smplx if data.startswith(b"PK") else bvh
    return reader.decode(data, notify)
