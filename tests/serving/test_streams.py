"""The WebSocket protocol, on a plain ASGI server."""

import asyncio
import copy
import json
import math
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soxr
from websockets.exceptions import InvalidStatus

from gestures import Audio, Model
from gestures.inference.stream import Stream
from gestures.motion.retargeting.humanoid import to_humanoid
from gestures.serving.http.auth import AccessPolicy, hash_key
from gestures.serving.streaming import session
from gestures.serving.streaming.queues import StreamQueues
from gestures.serving.streaming.session import Session
from serve_apps import client
from serve_apps.client import Frames, GestureStream, StreamError
from tests.serving.support import (
    PCM,
    SAMPLES,
    WORDS,
    LocalServer,
    assert_same_poses,
    flatten_motion,
    stream_across_reconnect,
)
from tests.support import GENERATORS, wait_until

SPEECH = Audio(SAMPLES, 16000)


def generate_offline(model, audio=SPEECH, words=WORDS, **options):
    return flatten_motion(model.generate(audio, words, smooth=False, **options))


def count_open_streams(server):
    return server.sum_metric("gestures_open_streams")


@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.parametrize(
    ("rate", "encoding", "dtype"), [(44100, "s16", "<i2"), (8000, "f32", "<f4")]
)
def test_arbitrary_packet_boundaries_match_offline_generation(
    server, models, name, rate, encoding, dtype
):
    samples = soxr.resample(SAMPLES if dtype == "<i2" else SAMPLES / 32768, 16000, rate).astype(
        dtype
    )
    pcm, random, offset = samples.tobytes(), np.random.default_rng(0), 0
    with server.open_stream(
        name, rate=rate, encoding=encoding, seed=5, speaker="second"
    ) as stream_client:
        stream_client.send_json("words", words=WORDS)
        while offset < len(pcm):
            size = int(random.choice([0, 1, 3, 1281, 50_001]))
            stream_client.send(pcm[offset : offset + size])
            offset += size
        stream_client.send_json("flush")
        poses = stream_client.receive_utterance()
    assert len(poses) == math.ceil(len(samples) * 30 / rate)
    assert_same_poses(
        poses, generate_offline(models[name], Audio(samples, rate), seed=5, speaker="second")
    )


@pytest.mark.parametrize("name", GENERATORS)
def test_batched_streams_match_unbatched_results(server, models, name):
    def run_client(index):
        bones = "vrm" if index % 2 else "model"
        with server.open_stream(name, seed=index, bones=bones) as stream_client:
            barrier.wait()
            return stream_client.send_utterance(PCM[index * 3000 :], WORDS[index:])

    barrier, labels = threading.Barrier(6), {"kind": "stream", "model": name}
    with ThreadPoolExecutor(6) as executor:
        results = list(executor.map(run_client, range(6)))
    for index, poses in enumerate(results):
        audio, model = Audio(SAMPLES[index * 1500 :], 16000), models[name]
        expected = model.generate(audio, WORDS[index:], seed=index, smooth=False)
        assert_same_poses(
            poses, flatten_motion(to_humanoid(expected, model.rest_pose) if index % 2 else expected)
        )
    assert server.sum_metric("gestures_batch_size_sum", **labels) > server.sum_metric(
        "gestures_batch_size_count", **labels
    )


def test_ready_describes_the_skeleton_of_the_frames(server, models):
    with server.open_stream() as model_client, server.open_stream(bones="vrm") as vrm_client:
        assert [joint["name"] for joint in model_client.ready["joints"]] == [
            *models["stargate"].skeleton.names
        ]
        bones = {joint["name"]: joint for joint in vrm_client.ready["joints"]}
        assert bones["hips"]["parent"] == -1 and bones["leftLowerArm"]["offset"][0] > 0.2
        assert (
            vrm_client.send_utterance().shape[1]
            == 3 + 4 * len(bones)
            == len(vrm_client.ready["rest"])
        )


def test_text_fragments_are_joined_into_words(server, models):
    bytes_per_second = 32000
    with server.open_stream() as stream_client:
        stream_client.send_json("text", pieces=[["w", 0, 0.1], ["e", 0.1, 0.2], ["l", 0.2, 0.3]])
        stream_client.send(PCM[: bytes_per_second * 3 // 10])
        stream_client.send_json("text", pieces=None)
        stream_client.send(PCM[bytes_per_second * 3 // 10 : bytes_per_second // 2])
        stream_client.send_json("text", pieces=[["come home", 0.01, 0.91]])
        stream_client.send(PCM[bytes_per_second // 2 :])
        stream_client.send_json("flush")
        poses = stream_client.receive_utterance()
    words = [("welcome", 0, 0.91), ("home", 1.01, 1.41)]
    assert_same_poses(poses, generate_offline(models["stargate"], words=words))
    assert np.abs(poses - generate_offline(models["stargate"], words=None)).max() > 1e-3


def test_frames_at_real_time_do_not_wait_for_a_word_to_be_embedded(models):
    class BlockingEncoder:
        def embed(self, words):
            if "blocking" in words:
                embed_started.set()
                released.wait(120)
            return model.text_encoder.embed(words)

    embed_started, released, model = threading.Event(), threading.Event(), models["stargate"]
    with LocalServer({"stargate": Model(model.generator, BlockingEncoder())}) as server:
        try:
            with server.open_stream() as stream_client:
                stream_client.send_json("words", words=[["blocking", 0, 1]])
                assert embed_started.wait(60)
                for offset in range(0, 64000, 1280):
                    stream_client.send(PCM[offset : offset + 1280])
                    time.sleep(0.04)
                poses = stream_client.receive()["poses"]
        finally:
            released.set()
    assert_same_poses(poses, generate_offline(model, words=None)[: len(poses)])


def test_a_word_that_cannot_be_embedded_is_silence_and_is_not_waited_for(models):
    class FailingEncoder:
        def embed(self, words):
            if "failing" in words:
                failures.append(words)
                raise RuntimeError("out of memory")
            return model.text_encoder.embed(words)

    failures, model = [], models["stargate"]
    with (
        LocalServer({"stargate": Model(model.generator, FailingEncoder())}) as server,
        server.open_stream() as stream_client,
    ):
        poses = stream_client.send_utterance(words=[["failing", 0, 1]])
    assert len(failures) == 1
    assert_same_poses(poses, generate_offline(model, words=None))


def test_the_python_client_sends_more_than_its_window_after_all_the_words(server, monkeypatch):
    monkeypatch.setattr(client, "_PACKET_BYTES", 8000)
    monkeypatch.setattr(client, "_MAX_BUFFERED_BYTES", 96_000)

    async def run_client():
        async with GestureStream(server.get_stream_url()) as stream:
            stream.words([("first", 0, 1), ("last", 7, 8)])
            await stream.audio(bytes(8 * 32000))
            stream.flush()
            while isinstance(item := await anext(stream), Frames):
                pass
            return item["frames"]

    assert asyncio.run(asyncio.wait_for(run_client(), 60)) == 240


def test_the_python_client_drops_the_unsent_audio_of_an_interrupted_utterance(server, monkeypatch):
    monkeypatch.setattr(client, "_PACKET_BYTES", 8000)
    monkeypatch.setattr(client, "_MAX_BUFFERED_BYTES", 96_000)

    async def run_client():
        async with GestureStream(server.get_stream_url()) as stream:
            send_task = asyncio.create_task(stream.audio(bytes(8 * 32000)))
            await asyncio.sleep(0)  # The task fills the buffer and blocks.
            stream.interrupt()
            await send_task
            await stream.audio(bytes(32000))
            stream.flush()
            async for item in stream:
                if not isinstance(item, Frames) and item["utterance"] == 1:
                    return item["frames"]
        return None

    assert asyncio.run(asyncio.wait_for(run_client(), 60)) == 30


def test_an_interruption_eases_to_rest_and_the_next_utterance_starts_there(server):
    with server.open_stream() as stream_client:
        first_poses = stream_client.send_utterance()
        stream_client.send(PCM * 30)  # The interruption must discard this queued audio.
        stream_client.send_json("flush")
        stream_client.send_json("interrupt", time=2.41, utterance=0)
        while (message := stream_client.receive())["type"] != "interrupted":
            assert message["type"] == "frames"
        assert message == {"type": "interrupted", "utterance": 0, "frame": 72}
        easing, next_poses = (
            stream_client.receive_utterance(0, 72),
            stream_client.send_utterance(utterance=3),
        )
    assert_same_poses(easing[0], first_poses[72])
    assert_same_poses(easing[-1], stream_client.ready["rest"])
    assert_same_poses(next_poses[0], easing[-1])
    distance = np.abs(easing[-1] - easing[0]).max()
    assert distance > 0.01 and np.abs(np.diff(easing, axis=0)).max() < distance / 8
    assert len(next_poses) == len(first_poses)


def test_the_python_client_resumes_after_its_replica_is_replaced(models):
    model = models["stargate"]
    with LocalServer({"stargate": model}, drain_seconds=0) as server:
        poses = stream_across_reconnect(
            server.get_stream_url(), lambda: server.replace_replica("stargate", model)
        )
    expected = generate_offline(model)
    # Once the context has refilled, the motion is aligned with the audio and words again.
    assert np.abs(poses - expected)[-30:].mean() < np.abs(poses[-30:] - expected[-31:-1]).mean()


def test_draining_lets_an_utterance_finish(models):
    with (
        LocalServer({"stargate": models["stargate"]}, drain_seconds=100) as server,
        server.open_stream() as idle,
        server.open_stream() as busy,
    ):
        busy.send(PCM[:1000])
        time.sleep(0.2)
        server.replace_replica("stargate", models["stargate"])
        assert idle.wait_for_close()[0] == 1012
        assert_same_poses(busy.send_utterance(PCM[1000:]), generate_offline(models["stargate"]))
        assert busy.wait_for_close()[0] == 1012


def test_a_stalled_or_disconnected_client_is_removed_and_blocks_no_other(models):
    with LocalServer({"stargate": models["stargate"]}, send_seconds=2) as server:
        server._listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        with server.open_stalled_stream() as stalled_client:
            stalled_client.send(PCM * 20)
            with server.open_stream() as reading_client:
                assert_same_poses(
                    reading_client.send_utterance(), generate_offline(models["stargate"])
                )
            wait_until(lambda: server.sum_metric("gestures_errors_total", code="4408") == 1, 60)
            assert count_open_streams(server) == 0
        with server.open_stream() as disconnecting_client:
            disconnecting_client.send(PCM * 20)
            assert count_open_streams(server) == 1
            disconnecting_client.connection.socket.shutdown(socket.SHUT_RDWR)
            wait_until(lambda: count_open_streams(server) == 0, 30)


def test_unstarted_sockets_are_limited_and_block_no_client(models):
    with (
        LocalServer({"stargate": models["stargate"]}, unstarted=2, start_seconds=100) as server,
        server.open_stream() as started,
        server.open_socket() as oldest,
        server.open_socket() as newer,
        server.open_stream(),
    ):
        assert oldest.wait_for_close() == (1013, "over 2 sockets have not sent start; try again")
        newer.send_json("start")
        assert newer.receive()["type"] == "ready"
        assert len(started.send_utterance(PCM[:32000])) == 30


def test_word_parsing_is_throttled_and_drops_no_message(server, monkeypatch):
    add_words, timings = Session._add_words, []

    def add_words_timed(self, item):
        start_time, cpu_seconds = time.monotonic(), time.thread_time()
        add_words(self, item)
        timings.append((start_time, time.thread_time() - cpu_seconds))

    monkeypatch.setattr(Session, "_add_words", add_words_timed)
    monkeypatch.setattr(session, "_WORD_BURST_SECONDS", 0)
    with server.open_stream(), server.open_stream() as flooding_client:
        for _ in range(6):
            flooding_client.send_json(
                "words", words=[["a", index, index + 1] for index in range(2000)]
            )
        flooding_client.send_json("flush")
        flooding_client.receive_utterance()
    start_times, cpu_seconds = np.array(timings).T
    # A slow machine only lengthens the pauses, so this does not depend on its speed.
    assert len(timings) == 6 and cpu_seconds[:-1].sum() < 0.1 * (start_times[-1] - start_times[0])


def test_batches_grow_only_while_every_stream_is_ahead_of_playback(server, models):
    def get_message_sizes():
        with server.open_stream() as stream_client:
            stream_client.send_json("words", words=WORDS)
            stream_client.send(PCM * 3)
            stream_client.send_json("flush")
            messages = []
            while (message := stream_client.receive())["type"] == "frames":
                messages.append(message["poses"])
        assert_same_poses(np.concatenate(messages), expected)
        return list(map(len, messages))

    expected = generate_offline(models["stargate"], Audio(np.tile(SAMPLES, 3), 16000))
    wait_until(lambda: count_open_streams(server) == 0)
    solo_sizes = get_message_sizes()
    with server.open_stream():
        assert solo_sizes[0] <= max(get_message_sizes()) <= 32 < max(solo_sizes)


def test_the_python_client_times_out_if_every_connection_fails_after_ready(server, monkeypatch):
    async def run_client():
        async with GestureStream(server.get_stream_url(), reconnect_timeout=0.5) as stream:
            await stream.audio(PCM)
            with pytest.raises(StreamError, match="the server failed"):
                await anext(stream)
            return stream.connection_count

    monkeypatch.setattr(Stream, "append_input", None)
    assert 1 < asyncio.run(asyncio.wait_for(run_client(), 30)) < 8


def test_exceeding_a_limit_closes_with_its_code(models):
    limits = {"streams": 1, "backlog_bytes": 1 << 20, "idle_seconds": 2, "start_seconds": 1}
    with LocalServer({"stargate": models["stargate"]}, **limits) as server:
        with server.open_stream() as first, server.open_socket() as second:
            second.send_json("start")
            assert second.wait_for_close() == (
                1013,
                "this replica has its limit of 1 streams; try again",
            )
            assert first.wait_for_close() == (4408, "nothing was sent for 2 s")
        with server.open_socket() as silent:
            assert silent.wait_for_close()[0] == 4408
        with server.open_stream() as audio_client:
            audio_client.send(bytes(2 << 20))
            assert audio_client.wait_for_close() == (
                4413,
                "over 1 MiB of input is queued; wait for frames",
            )
        with server.open_stream() as words_client:
            for start in (0, 3000):
                words_client.send_json(
                    "words", words=[["a", index, index + 1] for index in range(start, start + 3000)]
                )
            assert words_client.wait_for_close() == (
                4413,
                "over 5,000 words are waiting for their audio",
            )


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"type": "words", "words": [["a", 0, 1]] * 5001}, "over 5,000 words"),
        ({"type": "text", "pieces": [["a", 0, 1]] * 5001}, "over 5,000 pieces"),
        ({"type": "words", "words": [["a" * 201, 0, 1]]}, "over 200 characters"),
        ({"type": "words", "words": [["語" * 200, 0, 1]] * 1000}, "over 256 KiB"),
    ],
    ids=["word_count", "piece_count", "word_length", "utf8_bytes"],
)
def test_a_message_over_any_limit_closes_with_4413(server, message, cause):
    with server.open_stream() as stream_client:
        stream_client.send(json.dumps(message, ensure_ascii=False))
        code, detail = stream_client.wait_for_close()
    assert code == 4413 and cause in detail


def test_close_codes_reveal_no_model_name_without_the_key(models):
    def get_close_result(name, key):
        with server.open_socket(name) as stream_client:
            stream_client.send_json("start", key=key)
            return stream_client.wait_for_close()

    with LocalServer(
        {"stargate": models["stargate"]}, AccessPolicy(False, hash_key("right"))
    ) as server:
        assert get_close_result("other", "wrong") == get_close_result("stargate", "wrong")
        assert get_close_result("other", "wrong")[0] == 4401
        assert get_close_result("other", "right")[0] == 4404


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([b"audio"], "the first message must be"),
        (["hello"], "must be JSON"),
        ([{"type": "start", "rate": 7}], "start: rate: "),
        ([{"type": "start", "sample_rate": 16000}], "sample_rate: unknown key"),
        ([{"type": "start", "speaker": "nobody"}], "no unique speaker"),
        ([{"type": "start", "joints": "tail"}], "tail"),
        ([{"type": "start", "pose": [0, 1]}], "numbers, not 2"),
        ([{"type": "start"}, {"type": "start"}], "only once"),
        ([{"type": "start"}, {"type": "words", "words": [["a", 0]]}], "words: words.0"),
        ([{"type": "start"}, {"type": "interrupt", "utterance": 4}], "no utterance 4"),
        ([{"type": "start", "encoding": "f32"}, b"\xff" * 200_000], "not a finite number"),
    ],
)
def test_a_malformed_message_closes_with_4400_and_its_cause(server, messages, cause):
    with server.open_socket() as stream_client:
        for message in messages:
            stream_client.send(json.dumps(message) if isinstance(message, dict) else message)
        code, detail = stream_client.wait_for_close()
    assert code == 4400 and cause in detail


def test_a_step_error_closes_the_stream_and_the_next_stream_works(models, monkeypatch):
    model = Model(copy.deepcopy(models["stargate"].generator), models["stargate"].text_encoder)
    with LocalServer({"stargate": model}) as server:
        with monkeypatch.context() as patch, server.open_stream() as stream_client:
            patch.setattr(model.generator, "step", None)
            stream_client.send(PCM)
            assert stream_client.wait_for_close()[0] == 1011
        with server.open_stream() as stream_client:
            assert_same_poses(stream_client.send_utterance(), generate_offline(model))


def test_cross_site_origins_unknown_models_and_wrong_keys_are_rejected(server, models):
    for name in ("stargate", "other"):
        with (
            pytest.raises(InvalidStatus, match="403"),
            server.open_socket(name, origin="http://site.example"),
        ):
            pass
    with server.open_socket("other") as stream_client:
        assert stream_client.wait_for_close() == (4404, "there is no model named other")

    async def get_ready_fps(url, **start):
        async with GestureStream(url, **start) as stream:
            return stream.ready["fps"]

    with LocalServer(
        {"stargate": models["stargate"]}, AccessPolicy(False, hash_key("right"))
    ) as keyed_server:
        for key in (None, "wrong"):
            with pytest.raises(StreamError, match="send the API key"):
                asyncio.run(get_ready_fps(keyed_server.get_stream_url(), key=key))
        assert asyncio.run(get_ready_fps(keyed_server.get_stream_url(), key="right")) == 30
        headers = {"Authorization": "Bearer right"}
        with keyed_server.open_socket(
            origin="http://site.example", additional_headers=headers
        ) as stream_client:
            stream_client.send_json("start")
            assert stream_client.receive()["type"] == "ready"


def test_metrics_count_streams_first_frames_and_batches(server):
    names = ("gestures_first_frame_seconds_count", "gestures_real_time_factor_count")
    wait_until(lambda: count_open_streams(server) == 0)
    initial_counts = [server.sum_metric(name, model="semgest") for name in names]
    with server.open_stream("semgest") as stream_client:
        stream_client.send_utterance(), stream_client.send_utterance(utterance=1)
        assert server.get_metric_samples("gestures_open_streams", model="semgest") == [1]
    first_frame_count, batch_count = (server.sum_metric(name, model="semgest") for name in names)
    assert first_frame_count == initial_counts[0] + 2 and batch_count > initial_counts[1]


def test_the_proxy_coalesces_packets_and_delays_no_frame(server, models, monkeypatch):
    sizes, put_audio, reference_stream = [], StreamQueues.put_audio, models["stargate"].stream()
    monkeypatch.setattr(
        StreamQueues,
        "put_audio",
        lambda self, data: (sizes.append(len(data)), put_audio(self, data)),
    )
    with server.open_stream() as stream_client:
        for offset in range(0, len(PCM), 1281):
            stream_client.send(packet := PCM[offset : offset + 1281])
            # These frames must arrive before more audio is sent.
            if frame_count := len(reference_stream.feed(packet)):
                assert len(stream_client.receive()["poses"]) == frame_count
        stream_client.send_json("flush")
        assert len(stream_client.receive_utterance(first=reference_stream.frame_index)) == len(
            reference_stream.flush()
        )
    assert sum(sizes) == len(PCM) and len(sizes) < len(PCM) / 1281 / 3
