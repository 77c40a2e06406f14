import itertools
import shutil

import pytest
from starlette.routing import Mount, Router
from starlette.staticfiles import StaticFiles

from gestures.corpus import synthetic
from gestures.inference.model import Model, load
from gestures.serving.http.auth import AccessPolicy, hash_key
from tests.motion.players import JS_TOOLS_DIRECTORY
from tests.serving.support import LocalServer
from tests.support import build_generator, get_synthetic_take
from tests.viewer.support import API_KEY, CLIENT_DIRECTORY, EXAMPLES_DIRECTORY, HTML_INJECTION


@pytest.fixture(scope="session")
def speech_stem(tmp_path_factory):
    """The path, without its extension, of one sentence's WAV and TextGrid files."""
    stem = tmp_path_factory.mktemp("speech") / "talk"
    synthetic.write_speech(stem, get_synthetic_take(0, 1).audio, get_synthetic_take(0, 1).words)
    return stem


# Playwright keeps an event loop running in this thread, so it must not outlive its module.
@pytest.fixture(scope="module")
def browser(speech_stem):
    from playwright.sync_api import sync_playwright

    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.fail("needs Chromium on PATH", pytrace=False)
    flags = [
        "--enable-unsafe-swiftshader",
        "--no-proxy-server",
        "--use-fake-ui-for-media-stream",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={speech_stem}.wav",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=flags)


@pytest.fixture
def page(browser):
    """A page with a small viewport, because WebGL is rendered in software.

    Any script error or Content Security Policy violation fails the test.
    """
    page, errors = browser.new_page(viewport={"width": 730, "height": 340}), []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: errors.append(error.message))
    page.on(
        "console", lambda message: "Security Policy" in message.text and errors.append(message.text)
    )
    yield page
    page.close()
    assert not errors


class FaultInjectingServer(LocalServer):
    """A `LocalServer` that also serves the examples, and closes WebSockets on request."""

    def __init__(self, models):
        super().__init__(models, AccessPolicy(True, hash_key(API_KEY)))
        # One (trigger, close code) per connection. The trigger is the index or type of the first
        # message to drop, or "after_ready" to close immediately after the `ready` message.
        self.disconnects = []
        self.received_messages = []  # The client's messages, one list per connection.

    def build_application(self):
        service = super().build_application()

        async def inject_faults(scope, receive, send):
            if scope["type"] != "websocket":
                return await service(scope, receive, send)
            (trigger, code), message_counter = (
                self.disconnects.pop(0) if self.disconnects else (-1, 0),
                itertools.count(),
            )
            self.received_messages.append(messages := [])

            async def receive_and_record():
                message = await receive()
                messages.append(message.get("text") or message.get("bytes"))
                return message

            async def send_or_disconnect(message):
                if trigger == "after_ready" and '"ready"' in message.get("text", ""):
                    await send(message)
                    await send_or_disconnect({"text": '"after_ready"'})
                if trigger == next(message_counter) or f'"{trigger}"' in message.get("text", ""):
                    await send({"type": "websocket.close", "code": code})
                    raise OSError
                await send(message)

            return await service(scope, receive_and_record, send_or_disconnect)

        # The first two mounts stand in for the links and packages of `npm install`.
        directories = {
            "/example/node_modules/gestures-client": CLIENT_DIRECTORY,
            "/example/node_modules": JS_TOOLS_DIRECTORY / "node_modules",
            "/example": EXAMPLES_DIRECTORY,
        }
        mounts = [
            Mount(path, StaticFiles(directory=directory, check_dir=False))
            for path, directory in directories.items()
        ]
        return Router(mounts, default=inject_faults)


@pytest.fixture(scope="session")
def session_server(model_directories):
    generator = build_generator("stargate", changes={"audio_only": True})
    generator.dataset_metadata = generator.dataset_metadata.model_copy(
        update={"speakers": (HTML_INJECTION, "plain")}
    )
    first_model = load(model_directories["stargate"], fast=False)
    with FaultInjectingServer(
        {"first": first_model, "<i>second": Model(generator, None)}
    ) as running_server:
        yield running_server


@pytest.fixture
def server(session_server):
    session_server.disconnects.clear()
    session_server.received_messages.clear()
    return session_server
