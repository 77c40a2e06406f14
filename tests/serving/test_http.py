"""The HTTP API, on a plain ASGI server."""

import copy
import http.client
import io
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import gestures
from gestures import InputError, Model
from gestures.motion.formats import bvh
from gestures.motion.formats.files import encode_motion
from gestures.motion.retargeting.humanoid import to_humanoid
from gestures.serving.http.auth import KEY_VARIABLE, MAX_UPLOAD_BYTES, AccessPolicy, hash_key
from gestures.serving.replica import Replica
from gestures.viewer.playground import build_playground_html
from tests.serving.support import LocalServer, ServerClient, assert_bvh_matches, pause_steps
from tests.support import GENERATORS, build_generator, get_synthetic_take, wait_until


def test_every_control_matches_the_python_api(server, models, speech, files, tmp_path):
    options = {"seed": 7, "speaker": "second", "fps": 24, "smooth": True, "intensity": 1.5}
    options |= {"joints": "arms,wrists", "in_place": True, "transcript_format": "textgrid"}
    gestures.write_motion(get_synthetic_take().motion[:40], tmp_path / "pose.npz")
    pose = {"start_pose": (tmp_path / "pose.npz").read_bytes()}
    response = server.generate(files | pose, "semgest", **options)
    expected = models["semgest"].generate(**speech, **options, start_pose=tmp_path / "pose.npz")
    assert_bvh_matches(response, expected)
    assert response.headers["Gestures-Words"] == str(len(get_synthetic_take().words))


@pytest.mark.parametrize(("fps", "expected_fps"), [(None, 30), (15, 15)])
def test_http_and_python_write_the_same_npz(speech, files, tmp_path, fps, expected_fps):
    """`test_python_and_the_command_write_the_same_npz` compares the CLI with the same file."""
    model = Model(build_generator("stargate", changes={"pose.fps": 15, "audio_only": True}), None)
    gestures.write_motion(model.generate(speech["audio"]), tmp_path / "python.npz", fps=fps)
    with LocalServer({"stargate": model}) as server:
        response = server.generate({"audio": files["audio"]}, format="npz", fps=fps or "")
    assert (model.fps, np.load(io.BytesIO(response.content))["mocap_frame_rate"]) == (
        15,
        expected_fps,
    )
    assert response.content == (tmp_path / "python.npz").read_bytes()


def test_a_request_with_only_audio_reports_zero_words(server, files):
    empty_fields = {"transcript": "", "speaker": "", "fps": "", "target": ""}
    response = server.generate({"audio": files["audio"]}, format="npz", **empty_fields)
    assert np.load(io.BytesIO(response.content))["poses"].shape == (
        len(get_synthetic_take().motion),
        165,
    )
    assert response.headers["Gestures-Words"] == "0"


@pytest.mark.parametrize(
    ("format", "start"), [("glb", b"glTF"), ("VRMA", b"glTF"), ("html", b"<!doctype html")]
)
def test_each_format_is_offered_as_a_download(server, files, format, start):
    response = server.generate(files, format=format)
    assert response.content[: len(start)].lower() == start.lower()
    assert response.headers["Content-Disposition"].endswith(f'"motion.{format.lower()}"')


def test_a_target_and_its_bone_map_are_uploads(server, files):
    rig = encode_motion(to_humanoid(get_synthetic_take().motion[:1]), "bvh").replace(
        b"leftHand", b"custom"
    )
    response = server.generate(files | {"target": rig}, bone_map="leftHand: custom")
    retargeted = bvh.decode(response.content, print)
    assert "custom" in retargeted.skeleton.names and len(retargeted) == len(
        get_synthetic_take().motion
    )


def test_warnings_about_the_input_reach_the_client(server, files):
    words = json.dumps(
        {
            "words": [
                {"word": word, "start": index, "end": index + 1}
                for index, word in enumerate("你好吗")
            ]
        }
    )
    response = server.generate({"audio": files["audio"]}, transcript=words)
    assert "English" in json.loads(response.headers["Gestures-Notes"])[0]


@pytest.mark.parametrize("name", GENERATORS)
def test_batched_requests_match_unbatched_results(models, speech, files, name):
    model, seeds = models[name], range(4)
    with LocalServer({name: model}) as server, ThreadPoolExecutor(4) as executor:
        with pause_steps(server.replicas[name]) as active_utterances:
            futures = [
                executor.submit(server.generate, files, name, seed=seed, speaker=1 + seed % 2)
                for seed in seeds
            ]
            wait_until(lambda: len(active_utterances) == 4)
        for seed, response in zip(seeds, futures, strict=True):
            expected = model.generate(**speech, seed=seed, speaker=1 + seed % 2)
            assert_bvh_matches(response.result(), expected)
        batch_count = server.sum_metric("gestures_batch_size_count")
        assert server.sum_metric("gestures_batch_size_sum") == 4 * batch_count > 0


def test_a_step_error_fails_its_batch_but_not_the_next_request(models, files, monkeypatch):
    model = Model(copy.deepcopy(models["stargate"].generator), None)
    with LocalServer({"stargate": model}) as server, ThreadPoolExecutor(2) as executor:
        with monkeypatch.context() as patch:
            patch.setattr(model.generator, "step", None)
            with pause_steps(server.replicas["stargate"]) as active_utterances:
                futures = [executor.submit(server.generate, files) for _ in range(2)]
                wait_until(lambda: len(active_utterances) == 2)
            assert [response.result().status_code for response in futures] == [500, 500]
        assert ServerClient(server.port).generate(files).status_code == 200


@pytest.mark.parametrize(
    ("name", "fields", "uploads", "status", "cause"),
    [
        ("other", {}, {}, 404, "choose from semgest, stargate"),
        ("stargate", {}, {"audio": b"\xff noise"}, 422, "audio: "),
        ("stargate", {}, {"transcript": b'{"words": 3}'}, 422, "transcript: "),
        ("stargate", {}, {"start_pose": b"PK no"}, 422, "start_pose: "),
        ("stargate", {}, {"target": b"glTF"}, 422, "target: "),
        ("stargate", {}, {"bone_map": b"a: b"}, 422, "there is none"),
        ("stargate", {}, {"transcript": bytes(17 << 20)}, 413, "limit of 16 MiB"),
        ("stargate", {"seed": "many"}, {}, 422, "seed: "),
        ("stargate", {"sead": "1"}, {}, 422, "sead: unknown field"),
        ("stargate", {"fps": "0"}, {}, 422, "frame rate"),
        ("stargate", {"intensity": "-1"}, {}, 422, "intensity: "),
        ("stargate", {"speaker": "nobody"}, {}, 422, "no unique speaker"),
        ("stargate", {"format": "exe\r\nX: y"}, {}, 422, "not a motion format"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else None,
)
def test_bad_requests_name_their_cause(server, files, name, fields, uploads, status, cause):
    response = server.generate({"audio": files["audio"]} | uploads, name, **fields)
    assert response.status_code == status and cause in response.json()["detail"]


@pytest.mark.parametrize("field", ["audio", "transcript", "seed"])
def test_a_repeated_field_is_rejected(server, files, field):
    repeated = (field, files.get(field, (None, "1")))
    response = server.generate([*files.items(), ("seed", (None, "2")), repeated])
    assert response.status_code == 400
    assert response.json()["detail"].startswith(f"{field}: was sent 2 times")


def test_a_text_field_has_the_same_size_limit_as_a_file(server, files):
    audio, text = {"audio": files["audio"]}, files["transcript"].decode()
    response = server.generate(audio, transcript=text + " " * (2 << 20))
    assert response.status_code == 200 and response.content == server.generate(files).content
    for fields, limit in [
        ({"transcript": text + " " * (16 << 20)}, "16 MiB"),
        ({"bone_map": "é" * 600_000}, "1 MiB"),
        ({"speaker": "x" * (2 << 20)}, "1 MiB"),
    ]:
        response = server.generate(audio, **fields)
        assert response.status_code == 413 and limit in response.json()["detail"]


def test_no_route_of_the_api_imports_pytorch():
    script = """
import asyncio, sys, httpx
import gestures.serving.deployments, gestures.serving.packets
from gestures.serving.http.form import GenerationResponse
from gestures.serving.http.gateway import Gateway
from gestures.serving.http.auth import AccessPolicy

class Backend:
    async def get_info(self): return {}
    async def generate(self, job): return GenerationResponse(b"", job.options.format, 0, [])
    async def get_rest_glb(self): return b""
    async def collect_metrics(self): return []

async def main():
    app = Gateway({"a": Backend()}, AccessPolicy(True, None)).build_app()
    transport = httpx.ASGITransport(app)
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        for path in ("", "docs", "openapi.json", "metrics", "v1/models", "v1/models/a/rest.glb"):
            (await client.get(f"/{path}")).raise_for_status()
        (await client.post("/v1/models/a/generate", files={"audio": b"x"})).raise_for_status()

asyncio.run(main())
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_a_client_cannot_name_a_file_for_the_server_to_read(server, speech, files):
    path = str(speech["audio"])
    for field in ("audio", "start_pose", "target"):
        other_files = {name: data for name, data in files.items() if name != field}
        response = server.generate(other_files, **{field: path})
        assert response.json() == {"detail": f"{field}: must be an uploaded file"}
    text_response = server.generate(
        {"audio": files["audio"]},
        transcript=str(speech["transcript"]),
        transcript_format="textgrid",
    )
    assert text_response.status_code == 422
    for playlist in (
        f"ffconcat version 1.0\nfile '{path}'\n",
        f"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\nfile://{path}\n#EXT-X-ENDLIST\n",
    ):
        assert server.generate({"audio": ("a.m3u8", playlist.encode())}).status_code == 422


def test_limits_are_enforced_and_overload_gets_503(models, files):
    seconds = len(get_synthetic_take().motion) / 30
    limits = {"requests": 1, "frames": round(45 * seconds), "video_minutes": 0.01}
    with LocalServer({"stargate": models["stargate"]}, **limits) as server:
        assert "lower fps" in server.generate(files, fps=60).json()["detail"]
        assert "longer than" in server.generate(files, format="mp4").json()["detail"]
        with (
            ThreadPoolExecutor(1) as executor,
            pause_steps(server.replicas["stargate"]) as active_utterances,
        ):
            first = executor.submit(server.generate, files)
            wait_until(lambda: active_utterances)
            second = server.generate(files)
        assert (first.result().status_code, second.status_code) == (200, 503)
        assert "Retry-After" in second.headers
        assert server.sum_metric("gestures_errors_total", code="503") == 1


def test_cross_site_requests_and_oversized_uploads_are_rejected(server):
    for headers in (
        {"Origin": "http://site.example"},
        {"Origin": "null"},
        {"Host": "site.example"},
    ):
        assert server.http.post("/v1/models/stargate/generate", headers=headers).status_code == 403
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)
    length = {"Content-Length": str(MAX_UPLOAD_BYTES + 1)}
    connection.request("POST", "/v1/models/stargate/generate", headers=length)
    assert connection.getresponse().status == 413


@pytest.mark.parametrize("key", [None, "right"])
def test_a_key_or_an_allowed_origin_permits_cross_site_requests(key):
    origin = "http://localhost:5173"
    with LocalServer(
        {}, AccessPolicy(True, key and hash_key(key), () if key else (origin,))
    ) as server:
        preflight_headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        assert server.http.options("/v1/models", headers=preflight_headers).status_code == 200
        response = server.http.get(
            "/v1/models", headers={"Origin": origin, "Authorization": "Bearer right"}
        )
        assert response.status_code == 200 and response.headers["Access-Control-Allow-Origin"] in (
            "*",
            origin,
        )
        for path in ("/v1/models", "/metrics"):
            invalid_headers = {"Origin": "http://localhost:1", "Authorization": "Bearer wrong"}
            assert server.http.get(path, headers=invalid_headers).status_code == (
                401 if key else 403
            )
        assert server.http.get("/").status_code == 200


def test_a_key_or_an_opt_out_is_needed_beyond_loopback(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, " ")
    with pytest.raises(InputError, match=KEY_VARIABLE):
        AccessPolicy.from_host("0.0.0.0")
    assert AccessPolicy.from_host("0.0.0.0", no_auth=True) == AccessPolicy(False, None)
    monkeypatch.setenv(KEY_VARIABLE, "right\n")  # As a secret made with `echo` has it.
    assert AccessPolicy.from_host("0.0.0.0") == AccessPolicy(False, hash_key("right"))


def test_the_pages_load_no_external_resources(server):
    assert server.http.get("/").text == build_playground_html()
    links = re.findall(r'(?:src|href)="([^"]+)"', server.http.get("/docs").text)
    assert links and all(
        link[0] == "/" and server.http.get(link).status_code == 200 for link in links
    )
    path_schema = server.http.get("/openapi.json").json()["paths"]["/v1/models/{name}/generate"]
    assert list(path_schema["post"]["requestBody"]["content"]) == ["multipart/form-data"]
    assert server.http.get("/v1/models/semgest/rest.glb").content[:4] == b"glTF"


def test_a_model_whose_motion_is_not_finite_never_becomes_ready(models):
    generator = copy.deepcopy(models["stargate"].generator)
    generator.decoder.output.weight.fill_(torch.nan)
    with pytest.raises(InputError, match="not finite"):
        Replica("broken", Model(generator, None), fast=False)
