"""Tests `gestures download` with the real Hub client and a local mock of the Hub's API."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from tests.support import run_command

COMMIT = "a" * 40
REPOSITORIES = {
    "H-Liu1997/BEAT": [
        *(
            f"beat_english_v0.2.1/2/2_scott_0_9_9.{extension}"
            for extension in ("bvh", "wav", "TextGrid", "json")
        ),
        "beat_english_v0.2.1/12/12_zhao_0_9_9.bvh",
        "beat_chinese_v0.2.1/2/2_scott_2_1_1.bvh",
    ],
    "H-Liu1997/BEAT2": [
        "beat_english_v2.0.0/train_test_split.csv",
        "beat_english_v2.0.0/smplxflame_30/2_scott_0_9_9.npz",
        "beat_english_v2.0.0/smplxflame_30/22_luqi_0_9_9.npz",
        "beat_english_v2.0.0/weights/AESKConv_240_100.bin",
    ],
}


class MockHubHandler(BaseHTTPRequestHandler):
    downloaded_files = []

    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).removeprefix("/api").split("/")
        files = REPOSITORIES.get("/".join(parts[2:4]))
        if files is None:
            return self.send_body(404, b"{}")
        if parts[4:5] == ["resolve"]:
            name = "/".join(parts[6:])
            self.downloaded_files += [name] * (self.command == "GET")
            return self.send_body(200, name.encode())
        if parts[4:5] == ["tree"]:
            content = [
                {
                    "type": "file",
                    "path": name,
                    "size": len(name),
                    "oid": hashlib.sha1(name.encode()).hexdigest(),
                }
                for name in files
            ]
        else:
            content = {
                "id": "/".join(parts[2:4]),
                "sha": COMMIT,
                "siblings": [{"rfilename": name} for name in files],
            }
        return self.send_body(200, json.dumps(content).encode())

    do_HEAD = do_GET

    def send_body(self, status, body):
        self.send_response(status)
        for name, value in {
            "Content-Length": len(body),
            "ETag": hashlib.sha1(body).hexdigest(),
            "X-Repo-Commit": COMMIT,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def run_download(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    MockHubHandler.downloaded_files.clear()
    environment = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HUB_OFFLINE": "0",
        # The default. An inherited value above 2**31 ms overflows the HTTP client's poll timeout.
        "HF_HUB_ETAG_TIMEOUT": "10",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HOME": str(tmp_path / "home"),
    }
    yield lambda release, *options: run_command(
        "download", release, tmp_path / "out", *options, timeout=60, **environment
    )
    server.shutdown()


@pytest.mark.parametrize(("release", "file_count"), [("beat", 3), ("beat2", 2)])
def test_only_required_files_of_selected_speakers_are_downloaded_once(
    run_download, tmp_path, release, file_count
):
    expected_files = REPOSITORIES[f"H-Liu1997/{release.upper()}"][:file_count]
    for _ in range(2):
        result = run_download(release, "--speakers", "2")
        assert result.returncode == 0, result.stderr
    assert sorted(MockHubHandler.downloaded_files) == sorted(expected_files)
    assert [(tmp_path / "out" / name).read_text() for name in expected_files] == expected_files


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--speakers", "31"], "no unique speaker is called '31'"),
        (["--repository", "no/such"], "no/such: the download failed"),
    ],
)
def test_invalid_option_prints_one_line_error(run_download, options, expected_message):
    result = run_download("beat", *options)
    assert (
        result.returncode == 1
        and expected_message in result.stderr
        and result.stderr.count("\n") == 1
    )
