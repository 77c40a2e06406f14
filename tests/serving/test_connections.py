"""Timeouts for clients that stall, with the timeouts shortened."""

import asyncio
import contextlib
import socket
import time

import pytest
from starlette.responses import Response

from gestures.serving.http import connections
from tests.serving.support import LocalServer, RawRequest, pause_steps
from tests.support import get_synthetic_take, wait_until

TIMEOUT_SECONDS = 1
GET_MODELS = b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture(autouse=True)
def _shorten_timeouts(monkeypatch):
    monkeypatch.setattr(connections, "HEADER_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
    monkeypatch.setattr(connections, "STALL_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
    monkeypatch.setattr(connections, "_CHECK_INTERVAL_SECONDS", 0.05)


def test_a_silent_connection_is_closed(server):
    with RawRequest(server.port, b"") as request:
        assert request.is_closed_by_server()


@pytest.mark.parametrize("is_reused", [False, True])
def test_an_incomplete_header_gets_408(server, is_reused):
    with RawRequest(server.port, GET_MODELS if is_reused else b"") as request:
        assert not is_reused or request.read_response()[0] == 200
        request.socket.sendall(GET_MODELS[:30])
        status, body = request.read_response()
        assert status == 408 and b"header" in body and request.is_closed_by_server()


def test_a_blank_line_does_not_keep_an_idle_connection_open(server):
    with RawRequest(server.port, GET_MODELS) as request:
        request.read_response()
        request.socket.sendall(b"\r\n")
        assert request.is_closed_by_server()


def test_a_stalled_upload_gets_408(server, files):
    with server.send_request(files, unsent_bytes=1000) as request:
        status, body = request.read_response()
        assert status == 408 and b"body" in body and request.is_closed_by_server()


@pytest.mark.parametrize(
    "origin", [b"http://localhost", b"http://site.example"], ids=["admitted", "refused"]
)
def test_a_trickled_upload_is_closed(server, origin):
    header = (
        b"POST /v1/models/stargate/generate HTTP/1.1\r\nHost: localhost\r\nOrigin: %b\r\n"
        b"Content-Type: application/x-www-form-urlencoded\r\nContent-Length: 10000\r\n\r\n" % origin
    )
    with RawRequest(server.port, header) as request, pytest.raises(ConnectionError):
        for _ in range(600):
            request.socket.sendall(b"x")
            time.sleep(0.1)


def test_a_slow_upload_that_makes_progress_is_served(server, files):
    block_bytes = 2 * connections.MIN_BODY_PROGRESS_BYTES
    padded = files | {"transcript": files["transcript"] + b" " * 20 * block_bytes}
    with server.send_request(padded, unsent_bytes=20 * block_bytes) as request:
        for offset in range(0, len(request.unsent), block_bytes):
            time.sleep(TIMEOUT_SECONDS / 10)
            request.socket.sendall(request.unsent[offset : offset + block_bytes])
        assert request.read_response()[0] == 200


def test_slow_generation_and_an_idle_stream_are_not_stalls(server, files):
    with server.open_stream() as stream_client, contextlib.ExitStack() as stack:
        with pause_steps(server.replicas["stargate"]) as active:
            request = stack.enter_context(server.send_request(files))
            wait_until(lambda: active)
            time.sleep(2 * TIMEOUT_SECONDS)
        assert request.read_response()[0] == 200
        assert len(stream_client.send_utterance()) == len(get_synthetic_take().motion)


class DelayedEchoServer(LocalServer):
    """Waits for longer than the timeout before it reads the body, and then returns it."""

    def build_application(self):
        async def echo(scope, receive, send):
            if scope["type"] == "http":
                await asyncio.sleep(2 * TIMEOUT_SECONDS)
                body = bytearray((message := await receive())["body"])
                while message["more_body"]:
                    body += (message := await receive())["body"]
                await Response(bytes(body))(scope, receive, send)

        return echo


def test_a_delay_in_the_server_is_not_a_stall_but_an_unread_response_is():
    size = 32 << 20
    header = b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % size
    with DelayedEchoServer({}) as server, RawRequest(server.port, header + bytes(size)) as request:
        assert request.socket.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
        wait_until(lambda: connections.count_unsent_bytes() > 0, 60)
        wait_until(lambda: connections.count_unsent_bytes() == 0, 60)
        assert len(request.socket.makefile("rb").read()) < size
