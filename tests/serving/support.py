"""The service without Ray, and a minimal client that uses only the documented protocol."""

import asyncio
import contextlib
import functools
import http.client
import io
import json
import socket
import struct
import threading
import wave
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import uvicorn
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from gestures.motion.formats import bvh
from gestures.motion.formats.files import encode_motion
from gestures.serving.http.auth import AccessPolicy
from gestures.serving.http.connections import TimeoutProtocol
from gestures.serving.http.gateway import Gateway, get_stream_path
from gestures.serving.limits import Limits
from gestures.serving.packets import MIDDLEWARE_CLASSES
from gestures.serving.replica import Replica
from gestures.serving.streaming.endpoint import StreamEndpoint
from serve_apps.client import Frames, GestureStream
from tests.support import get_synthetic_take, wait_until

SAMPLES = (get_synthetic_take().audio * 32767).astype("<i2")
PCM = SAMPLES.tobytes()
WORDS = get_synthetic_take().words


class ServerClient:
    def __init__(self, port):
        self.port = port
        self.address = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.address, timeout=120, trust_env=False)

    def get_stream_url(self, name="stargate"):
        return f"ws://127.0.0.1:{self.port}{get_stream_path(name)}"

    @contextlib.contextmanager
    def open_socket(self, name="stargate", **options):
        with connect(
            self.get_stream_url(name), proxy=None, close_timeout=1, **options
        ) as connection:
            yield StreamClient(connection)

    @contextlib.contextmanager
    def open_stream(self, name="stargate", **start):
        with self.open_socket(name) as stream_client:
            stream_client.send_json("start", **start)
            stream_client.ready = stream_client.receive()
            assert stream_client.ready["type"] == "ready", stream_client.ready
            yield stream_client

    @contextlib.contextmanager
    def open_stalled_stream(self, **start):
        """Open a stream with small receive buffers, which fill unless `receive` is called."""
        raw_socket = socket.socket()
        raw_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        raw_socket.connect(("127.0.0.1", self.port))
        with self.open_socket(sock=raw_socket, max_queue=1, compression=None) as stream_client:
            stream_client.send_json("start", **start)
            yield stream_client

    def generate(self, files, name="stargate", **fields):
        return self.http.post(f"/v1/models/{name}/generate", files=files, data=fields)

    def send_request(self, files, name="stargate", unsent_bytes=0, **fields):
        """Send a request on a new socket, except for its last `unsent_bytes`."""
        request = self.http.build_request(
            "POST", f"/v1/models/{name}/generate", files=files, data=fields
        )
        header = "".join(f"{key}: {value}\r\n" for key, value in request.headers.items())
        data = f"POST {request.url.path} HTTP/1.1\r\n{header}\r\n".encode() + request.read()
        return RawRequest(self.port, data, unsent_bytes)

    def get_metric_samples(self, metric, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == metric and labels.items() <= sample.labels.items()
        ]

    def sum_metric(self, metric, **labels):
        return sum(self.get_metric_samples(metric, **labels))


class RawRequest:
    def __init__(self, port, data, unsent_bytes=0):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=120)
        self.socket.sendall(data[: len(data) - unsent_bytes])
        self.unsent = data[len(data) - unsent_bytes :]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def read_response(self):
        """Return the status and the body."""
        with http.client.HTTPResponse(self.socket) as response:
            response.begin()
            return response.status, response.read()

    def is_closed_by_server(self):
        try:
            return self.socket.recv(1) == b""
        except ConnectionResetError:
            return True


class LocalServer(ServerClient):
    """Routes as Ray's proxy does, on uvicorn in this process."""

    def __init__(self, models, access=None, **limits):
        self.models, self._access = models, access or AccessPolicy(True, None)
        self.replicas, self._endpoints = {}, {}
        for name, model in models.items():
            self.replace_replica(name, model, **limits)
        self.gateway = Gateway(self.replicas, self._access)
        self._api = self.gateway.build_app()
        self._listener = socket.create_server(("127.0.0.1", 0))
        super().__init__(self._listener.getsockname()[1])

    def replace_replica(self, name, model, **limits):
        """Route `name` to a new replica, and drain the old one."""
        old_replica = self.replicas.get(name)
        self.replicas[name] = Replica(name, model, limits=Limits(**limits), fast=False)
        self._endpoints[get_stream_path(name)] = StreamEndpoint(
            self.replicas[name].scheduler, self._access
        )
        if old_replica:
            asyncio.run_coroutine_threadsafe(old_replica.scheduler.drain(), self._loop)

    async def __call__(self, scope, receive, send):
        self._loop = asyncio.get_running_loop()
        if scope["type"] == "websocket" and scope["path"] in self._endpoints:
            return await self._endpoints[scope["path"]](scope, receive, send)
        return await self._api(scope, receive, send)

    def build_application(self):
        return functools.reduce(
            lambda app, middleware_class: middleware_class(app), MIDDLEWARE_CLASSES, self
        )

    def __enter__(self):
        config = uvicorn.Config(
            self.build_application(),
            http=TimeoutProtocol,
            log_config=None,
            timeout_graceful_shutdown=1,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([self._listener],))
        self._thread.start()
        wait_until(lambda: self._server.started)
        return self

    def __exit__(self, *_):
        self.http.close()
        self._server.should_exit = True
        self._thread.join()


class StreamClient:
    def __init__(self, connection):
        self.connection, self.send = connection, connection.send

    def send_json(self, message_type, **fields):
        self.send(json.dumps({"type": message_type, **fields}))

    def receive(self):
        data = self.connection.recv(120)
        if isinstance(data, str):
            return json.loads(data)
        utterance, first, count = struct.unpack_from("<3I", data)
        poses = np.frombuffer(data, "<f4", offset=12).reshape(count, -1)
        return {"type": "frames", "utterance": utterance, "first": first, "poses": poses}

    def receive_utterance(self, utterance=0, first=0):
        """Return an utterance's poses, and assert that their indices continue from `first`."""
        poses = []
        while (message := self.receive())["type"] == "frames":
            assert (message["utterance"], message["first"]) == (utterance, first + len(poses))
            poses += list(message["poses"])
        assert message == {"type": "end", "utterance": utterance, "frames": first + len(poses)}
        return np.array(poses)

    def send_utterance(self, pcm=PCM, words=WORDS, utterance=0):
        self.send_json("words", words=words)
        self.send(pcm)
        self.send_json("flush")
        return self.receive_utterance(utterance)

    def wait_for_close(self):
        """Return the server's close code and error detail."""
        detail = ""
        try:
            while True:
                detail = self.receive().get("detail", detail)
        except ConnectionClosed as closed:
            return closed.rcvd.code if closed.rcvd else 1006, detail


def make_wav(seconds, rate=16000):
    """Return the synthetic speech, repeated or cut to `seconds`."""
    output = io.BytesIO()
    with wave.open(output, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(np.resize(SAMPLES, round(seconds * rate)).tobytes())
    return output.getvalue()


@contextlib.contextmanager
def pause_steps(replica):
    """Block the generator steps of HTTP requests, and yield the waiting utterances."""
    batching_model = replica._recording_processor._model
    batching_model._is_stepping = True
    try:
        yield batching_model._active_utterances
    finally:
        with batching_model._condition:
            batching_model._is_stepping = False
            batching_model._condition.notify_all()


@contextlib.contextmanager
def post_continuously(server, files):
    """Yield a list that collects the status of every request that is sent while inside."""

    def post_until_stopped():
        while not stop.wait(0.3):
            statuses.append(server.generate(files).status_code)

    stop, statuses = threading.Event(), []
    with ThreadPoolExecutor(1) as executor:
        posting = executor.submit(post_until_stopped)
        try:
            yield statuses
        finally:
            stop.set()
        posting.result()


def get_replica_ids(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        sample.labels["replica"]
        for family in families
        for sample in family.samples
        if sample.name == "gestures_open_streams"
    }


def flatten_motion(motion):
    return np.concatenate([motion.translations[:, 0], motion.rotations.flatten(1)], 1)


def assert_same_poses(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


def assert_bvh_matches(response, expected):
    """Assert that `response` is a BVH file whose joints are within 1 mm of `expected`."""
    assert response.status_code == 200, response.text
    files = (response.content, encode_motion(expected, "bvh"))
    assert_same_poses(*(bvh.decode(file, print).positions() for file in files), 1e-3)


def stream_across_reconnect(url, break_connection):
    """Stream through the example client, and call `break_connection` midway.

    Assert that no frame is lost and that the motion is continuous. Return the poses.
    """

    async def run_client():
        async with GestureStream(url, reconnect_timeout=240) as stream:
            stream.words(WORDS)
            await stream.audio(PCM[:100_001])
            items = [await anext(stream)]
            await asyncio.to_thread(break_connection)
            while stream.connection_count < 2:
                await stream._poll_connection()
            resume_frame = stream._next_position[1]
            await stream.audio(PCM[100_001:])
            stream.flush()
            while isinstance(item := await anext(stream), Frames):
                items.append(item)
            stream.interrupt(0.2)
            return items, item, resume_frame, [await anext(stream) for _ in range(3)][1]

    items, end, resume_frame, easing = asyncio.run(asyncio.wait_for(run_client(), 300))
    poses = np.concatenate([item.poses for item in items])
    assert [item.first for item in items] == [
        0,
        *np.cumsum([len(item.poses) for item in items[:-1]]),
    ]
    assert len(poses) == end["frames"] == len(get_synthetic_take().motion)
    # The first frame over the new connection repeats the last pose of the old.
    assert np.abs(np.diff(poses[: resume_frame + 1], axis=0)).max(1).min() < 1e-6
    assert_same_poses(easing.poses[0], poses[6])  # The new replica did not generate that frame.
    return poses
