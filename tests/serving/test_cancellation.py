"""Cancellation of abandoned requests, and the isolation of short requests from long ones."""

import contextlib
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from gestures import Model
from gestures.common.cancellation import (
    RequestCancelledError,
    get_cancel_event,
    use_cancel_event,
)
from gestures.serving.http import recordings
from gestures.serving.http.admission import WORKERS_PER_CLASS, FifoSemaphore
from tests.serving.support import LocalServer, make_wav, pause_steps
from tests.support import wait_until

LONG_AUDIO = {"audio": make_wav(200, rate=4000)}


@pytest.fixture
def server(models):
    with LocalServer({"stargate": models["stargate"]}) as local_server:
        yield local_server


def count_tickets(server):
    """Return the number of running and queued requests in each duration class."""
    classes = server.replicas["stargate"]._recording_processor._duration_classes
    return [len(duration_class.workers._tickets) for duration_class in classes]


def test_a_disconnect_cancels_running_and_queued_requests(server, files):
    replica, request_count = server.replicas["stargate"], WORKERS_PER_CLASS + 2
    with pause_steps(replica) as active:
        with contextlib.ExitStack() as connections:
            for _ in range(request_count):
                connections.enter_context(server.send_request(LONG_AUDIO))
            wait_until(
                lambda: (
                    len(active) == WORKERS_PER_CLASS and count_tickets(server)[-1] == request_count
                )
            )
        wait_until(lambda: replica._recording_processor._request_count == 0)
        wait_until(lambda: count_tickets(server)[-1] == WORKERS_PER_CLASS)
    wait_until(lambda: not any(count_tickets(server)))
    assert server.sum_metric("gestures_batch_size_count", kind="request") == 0
    assert server.sum_metric("gestures_errors_total", code="499") == request_count
    assert server.generate(files).status_code == 200


def test_cancelling_one_request_leaves_the_rest_of_its_batch(server, files):
    replica, expected = server.replicas["stargate"], server.generate(files).content
    with ThreadPoolExecutor(1) as executor:
        with pause_steps(replica) as active:
            with server.send_request(LONG_AUDIO):
                surviving_request = executor.submit(server.generate, files)
                wait_until(lambda: len(active) == 2)
            wait_until(lambda: replica._recording_processor._request_count == 1)
        assert surviving_request.result().content == expected
    assert server.sum_metric("gestures_real_time_factor_count", kind="request") == 2


def test_a_cancelled_request_frees_its_audio_without_garbage_collection(server):
    replica = server.replicas["stargate"]
    gc.disable()
    try:
        with pause_steps(replica) as active:
            with server.send_request(LONG_AUDIO):
                wait_until(lambda: active)
                utterance = weakref.ref(next(iter(active)))
            wait_until(lambda: replica._recording_processor._request_count == 0)
        wait_until(lambda: utterance() is None, 60)
    finally:
        gc.enable()


def test_a_disconnect_stops_decoding(server, monkeypatch):
    decode_audio, decoded_seconds = recordings.decode_audio, []

    def decode_after_disconnect(data, max_seconds, notify, on_progress):
        def report_progress(seconds):
            decoded_seconds.append(seconds)
            get_cancel_event().wait(60)
            on_progress(seconds)

        return decode_audio(data, max_seconds, notify, report_progress)

    monkeypatch.setattr(recordings, "decode_audio", decode_after_disconnect)
    with server.send_request(LONG_AUDIO):
        wait_until(lambda: decoded_seconds)
    wait_until(lambda: not any(count_tickets(server)))
    assert len(decoded_seconds) == 1


def test_a_disconnect_stops_word_embedding(models):
    model, batches = models["stargate"], []

    class BlockingEncoder:
        def embed(self, words):
            if cancel_event := get_cancel_event():  # The warm-up has none.
                batches.append(words)
                cancel_event.wait(60)
            return model.text_encoder.embed(words)

    transcript = "".join(f"{index},{index + 1},word{index}\n" for index in range(190))
    with LocalServer({"stargate": Model(model.generator, BlockingEncoder())}) as server:
        with server.send_request(LONG_AUDIO, transcript=transcript, transcript_format="csv:s"):
            wait_until(lambda: batches, 60)
        wait_until(lambda: not any(count_tickets(server)))
    assert len(batches) == 1 and len(batches[0]) < 190


@pytest.mark.parametrize("short_seconds", [4, 90])
def test_a_short_request_finishes_before_earlier_long_ones(server, short_seconds):
    request_count = WORKERS_PER_CLASS + 2
    long_audio = {"audio": make_wav(660, rate=4000)}
    with contextlib.ExitStack() as connections, ThreadPoolExecutor(1) as executor:
        with pause_steps(server.replicas["stargate"]) as active:
            for _ in range(request_count):
                connections.enter_context(server.send_request(long_audio))
            wait_until(lambda: count_tickets(server)[-1] == request_count)
            short_request = executor.submit(server.generate, {"audio": make_wav(short_seconds)})
            wait_until(lambda: len(active) == WORKERS_PER_CLASS + 1, 60)
        assert short_request.result().status_code == 200
        assert server.sum_metric("gestures_real_time_factor_count", kind="request") == 1
        connections.close()
        wait_until(lambda: not any(count_tickets(server)))


def test_long_requests_cannot_reserve_the_memory_that_short_ones_need(models, files):
    with (
        LocalServer({"stargate": models["stargate"]}, frames=200 * 30 * 4) as server,
        contextlib.ExitStack() as connections,
        pause_steps(server.replicas["stargate"]) as active,
    ):
        for _ in range(4):
            connections.enter_context(server.send_request(LONG_AUDIO))
        wait_until(lambda: len(active) == 4)
        with server.send_request(LONG_AUDIO) as fifth:
            assert fifth.read_response()[0] == 503
        connections.enter_context(server.send_request(files))
        wait_until(lambda: len(active) == 5, 60)


def test_the_semaphore_admits_in_order_and_skips_a_cancelled_waiter():
    semaphore, admitted = FifoSemaphore(1), []
    events = [threading.Event() for _ in range(4)]

    def acquire(index):
        with use_cancel_event(events[index]), semaphore.acquire():
            admitted.append(index)

    with ThreadPoolExecutor(4) as executor, semaphore.acquire():
        futures = []
        for index in range(4):
            futures.append(executor.submit(acquire, index))
            wait_until(lambda: len(semaphore._tickets) == len(futures) + 1)
        events[1].set()
        assert isinstance(futures[1].exception(60), RequestCancelledError)
    assert admitted == [0, 2, 3]
