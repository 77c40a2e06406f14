"""`gestures serve` itself, on one real Ray Serve."""

import contextlib
import http.client
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
import yaml
from ray.serve.schema import ServeDeploySchema

from gestures import Audio, InputError
from gestures.corpus import synthetic
from gestures.inference.batching import MAX_FRAMES_PER_CALL
from gestures.motion.formats.files import encode_motion
from gestures.serving import deployments, launch
from gestures.serving.environment import SERVE_ENVIRONMENT
from gestures.serving.http.auth import KEY_VARIABLE
from gestures.serving.http.gateway import get_stream_path
from tests.serving import fuzzing
from tests.serving.support import (
    SAMPLES,
    WORDS,
    ServerClient,
    assert_bvh_matches,
    assert_same_poses,
    flatten_motion,
    make_wav,
    stream_across_reconnect,
)
from tests.support import (
    GENERATORS,
    build_command,
    connect_to_server,
    find_free_port,
    get_synthetic_take,
    wait_until,
)

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def service(model_directories, tmp_path_factory):
    port = find_free_port()
    command = build_command("serve", *model_directories.values(), "--port", port, "--device", "cpu")
    output_path = tmp_path_factory.mktemp("serve") / "output"
    with output_path.open("w") as output:
        process = psutil.Popen(command, stdout=output, stderr=output, process_group=0)
    try:
        connect_to_server(process, port).close()
        server = ServerClient(port)
        server.process, server.output_path = process, output_path
        yield server
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGINT)
        try:
            assert process.wait(90) == 0, output_path.read_text()
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def find_actor_process(service, title):
    [actor_process] = [
        process
        for process in service.process.children(recursive=True)
        if process.status() != psutil.STATUS_ZOMBIE and title in " ".join(process.cmdline())
    ]
    return actor_process


@pytest.mark.slow
def test_models_are_listed_under_their_directory_names(service):
    models = service.http.get("/v1/models").json()["models"]
    assert [(model["name"], model["generator"]) for model in models] == [
        (name, name) for name in GENERATORS
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", GENERATORS)
def test_requests_and_streams_match_the_python_api(service, models, speech, files, name):
    options = {"seed": 7, "speaker": "second"}
    expected = models[name].generate(**speech, fps=24, **options)
    assert_bvh_matches(service.generate(files, name, fps=24, **options), expected)
    with service.open_stream(name, **options) as stream_client:
        expected = models[name].generate(Audio(SAMPLES, 16000), WORDS, smooth=False, **options)
        assert_same_poses(stream_client.send_utterance(), flatten_motion(expected), 1e-3)
        assert service.get_metric_samples("gestures_open_streams", model=name) == [1]


@pytest.mark.slow
def test_the_proxy_reads_a_large_upload_only_once_the_api_has_admitted_it(service, files):
    api, path = find_actor_process(service, "gestures:api"), "/v1/models/stargate/generate"
    chunk, sent_mib = bytes(1 << 20), 0
    connection = http.client.HTTPConnection("127.0.0.1", service.port, timeout=30)
    with contextlib.closing(connection):
        api.suspend()
        try:
            headers = {"Content-Length": str(100 << 20), "Origin": "http://site.example"}
            connection.request("POST", path, headers=headers)
            connection.sock.settimeout(0.5)
            with pytest.raises(TimeoutError):
                while sent_mib < 64:  # The kernel's socket buffers accept a few MiB.
                    connection.sock.sendall(chunk)
                    sent_mib += 1
        finally:
            api.resume()
        connection.sock.settimeout(30)
        assert connection.getresponse().status == 403
    expected = service.generate(files).content
    padded = files | {"transcript": files["transcript"] + b" " * (9 << 20)}
    assert service.generate(padded).content == expected
    request = service.http.build_request("POST", path, files=files)
    type_header = {"Content-Type": request.headers["Content-Type"]}
    assert (
        service.http.post(path, content=iter([request.read()]), headers=type_header).content
        == expected
    )


@pytest.mark.slow
def test_generation_pauses_for_a_stalled_client_and_its_backlog_is_limited(service):
    def count_batches():
        return service.sum_metric("gestures_batch_size_count", model="stargate", kind="stream")

    def is_stalled():
        batch_count = count_batches()
        time.sleep(0.5)
        return count_batches() == batch_count

    minute_of_audio, rejection_count = (
        bytes(60 * 4000),
        service.sum_metric("gestures_errors_total", code="4413"),
    )
    with service.open_stalled_stream(rate=4000, encoding="mulaw") as stalled_client:
        initial_count = count_batches()
        stalled_client.send(minute_of_audio * 30)
        wait_until(lambda: count_batches() > initial_count and is_stalled())
        for _ in range(20):
            stalled_client.send(bytes(4 << 20))
        wait_until(
            lambda: service.sum_metric("gestures_errors_total", code="4413") > rejection_count, 20
        )
        frame_count = 0
        while (message := stalled_client.receive())["type"] != "error":
            frame_count += len(message.get("poses", ()))
    assert message["code"] == 4413 and 0 < frame_count < 30 * 60 * 30 / 3


@pytest.mark.slow
def test_a_thousand_malformed_requests_and_messages_give_no_500_and_disturb_no_stream(
    service, models, tmp_path
):
    synthetic.write_speech(tmp_path / "short", get_synthetic_take().audio[:8000], [])
    pose = get_synthetic_take().motion[:2]
    samples = {
        "audio": (tmp_path / "short.wav").read_bytes(),
        "transcript": b'{"words": [{"word": "one", "start": 0.1, "end": 0.4}]}',
        "start_pose": encode_motion(pose, "npz"),
        "target": encode_motion(pose, "bvh"),
    }
    rng, statuses, codes = random.Random(0), Counter(), Counter()
    with service.open_stream() as valid_client:
        valid_client.send_json("words", words=WORDS)
        chunks = iter(np.array_split(SAMPLES, 1000))
        # Some mutations are valid, so continue until 1,000 have been rejected.
        while statuses.total() - statuses[200] + codes.total() - codes[None] < 1000:
            statuses[fuzzing.send_malformed_request(service, samples, rng).status_code] += 1
            codes[fuzzing.send_malformed_message(service, rng)] += 1
            valid_client.send(next(chunks, SAMPLES[:0]).tobytes())
        valid_client.send(b"".join(chunk.tobytes() for chunk in chunks))
        valid_client.send_json("flush")
        poses = valid_client.receive_utterance()
    print(statuses, codes)
    assert max(statuses) < 500 and set(codes) <= {None, 4400, 4413}
    expected = models["stargate"].generate(Audio(SAMPLES, 16000), WORDS, smooth=False)
    assert_same_poses(poses, flatten_motion(expected), 1e-3)


@pytest.mark.slow
def test_the_api_process_does_not_load_pytorch(service):
    for path in ("/", "/docs", "/metrics", "/v1/models/stargate/rest.glb"):
        assert service.http.get(path).status_code == 200
    api = find_actor_process(service, "gestures:api")
    assert not any("libtorch" in mapping.path for mapping in api.memory_maps())


@pytest.mark.slow
def test_a_disconnect_reaches_the_replica_through_the_proxy_and_the_api(service):
    def count_steps():
        return service.sum_metric("gestures_batch_size_count", model="semgest", kind="request")

    def count_results():
        return service.sum_metric(
            "gestures_real_time_factor_count", model="semgest", kind="request"
        )

    def has_stopped():
        step_count = count_steps()
        time.sleep(1)
        return count_steps() == step_count

    seconds, step_count, result_count = 3600, count_steps(), count_results()
    with service.send_request({"audio": make_wav(seconds, rate=4000)}, "semgest"):
        wait_until(lambda: count_steps() > step_count)
    wait_until(has_stopped)
    assert count_steps() - step_count < seconds * 30 / MAX_FRAMES_PER_CALL / 2
    assert count_results() == result_count


@pytest.mark.slow
def test_clients_recover_after_their_replica_is_killed(service, files):
    def kill_replica():
        replica = find_actor_process(service, "gestures-stargate")
        replica.suspend()  # This ensures that the request is in flight when the replica dies.
        futures.append(executor.submit(service.generate, files))
        time.sleep(0.5)
        replica.kill()

    with ThreadPoolExecutor(1) as executor:
        futures = []
        stream_across_reconnect(service.get_stream_url(), kill_replica)
        assert futures[0].result().status_code == 200


@pytest.mark.slow
def test_ctrl_c_drains_requests_and_streams(service, files):
    """This stops the module's server, so it must be the last test that uses it."""
    expected = service.generate(files).content
    with (
        service.send_request(files, unsent_bytes=1) as request,
        service.open_stream() as stream_client,
    ):
        assert len(stream_client.send_utterance()) == len(get_synthetic_take().motion)
        os.killpg(service.process.pid, signal.SIGINT)  # As a terminal does.
        assert stream_client.wait_for_close()[0] == 1012
        assert service.generate(files).status_code == 503
        request.socket.sendall(request.unsent)
        assert request.read_response() == (200, expected)
    assert service.process.wait(90) == 0
    assert service.output_path.read_text().splitlines()[-1].startswith("Stopping once")


@pytest.mark.parametrize(
    "path",
    [*sorted(ROOT.glob("serve_apps/*.yaml")), ROOT / "cluster/rayservice.yaml"],
    ids=lambda path: path.stem,
)
def test_the_shipped_configs_route_each_model_and_need_a_key_beyond_loopback(path, monkeypatch):
    content = yaml.safe_load(path.read_text())
    if spec := content.get("spec"):
        assert spec["rayClusterConfig"]["rayVersion"] == ray.__version__
        content = yaml.safe_load(spec["serveConfigV2"])
    config = ServeDeploySchema.model_validate(content)
    assert spec or config.http_options.host == "127.0.0.1"
    assert spec or config.controller_options.runtime_env == {"env_vars": SERVE_ENVIRONMENT}
    api, *model_applications = config.applications
    assert [(app.name, app.route_prefix) for app in model_applications] == [
        (deployments.get_application_name(name), get_stream_path(name))
        for name in api.args["models"]
    ]
    for application in config.applications:
        module, _, builder = application.import_path.partition(":")
        assert module == deployments.__name__
        monkeypatch.setenv(KEY_VARIABLE, "secret")
        assert isinstance(getattr(deployments, builder)(application.args), ray.serve.Application)
        monkeypatch.delenv(KEY_VARIABLE)
        with pytest.raises(InputError, match=KEY_VARIABLE):
            getattr(deployments, builder)(application.args)


def test_the_command_needs_a_key_beyond_loopback(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    with (
        pytest.raises(InputError, match=KEY_VARIABLE),
        launch.run_service(["run"], "0.0.0.0", 8000),
    ):
        pass
