"""A shipped config under `serve run`: it scales, is updated, and refuses a bad model."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import ray
import yaml
from ray import serve
from ray.util.placement_group import placement_group, remove_placement_group

from tests.serving.support import (
    PCM,
    ServerClient,
    get_replica_ids,
    post_continuously,
    stream_across_reconnect,
)
from tests.support import find_free_port, wait_until

pytestmark = pytest.mark.long

APPLICATION = "gestures-stargate"


@pytest.fixture(scope="module")
def service(ray_cluster, model_directories, tmp_path_factory):
    config = yaml.safe_load((Path(__file__).parents[2] / "serve_apps/stargate.yaml").read_text())
    server, path = ServerClient(find_free_port()), tmp_path_factory.mktemp("config") / "serve.yaml"
    config["http_options"]["port"] = server.port
    arguments = config["applications"][1]["args"]
    arguments |= {"cpus": 0.5, "limits": {"drain_seconds": 1}}
    arguments["autoscaling"] |= {
        "max_replicas": 2,
        "target_ongoing_requests": 3,
        "upscale_delay_s": 1,
        "downscale_delay_s": 3,
        "look_back_period_s": 3,
        "metrics_interval_s": 1,
    }

    def deploy(run):
        arguments["run"] = str(run)
        path.write_text(yaml.safe_dump(config))
        command = [Path(sys.executable).with_name("serve"), "run", "--non-blocking", path]
        subprocess.run([*command, "--address", ray_cluster], check=True, timeout=200)

    server.deploy = deploy
    deploy(model_directories["stargate"])
    wait_until(lambda: all(app.status == "RUNNING" for app in serve.status().applications.values()))
    yield server
    serve.shutdown()


def get_replica_states():
    states = serve.status().applications[APPLICATION].deployments["model"].replica_states
    return {str(getattr(state, "value", state)): count for state, count in states.items() if count}


def test_load_scales_a_model_to_two_replicas_and_back_with_no_failed_request(service, files):
    assert get_replica_states() == {"RUNNING": 1}
    with post_continuously(service, files) as statuses:
        with contextlib.ExitStack() as stack:
            stream_clients = [stack.enter_context(service.open_stream()) for _ in range(6)]
            wait_until(lambda: get_replica_states() == {"RUNNING": 2})
            metric_name = "gestures_real_time_factor_count"
            wait_until(
                lambda: sum(map(bool, service.get_metric_samples(metric_name, kind="request"))) == 2
            )
            assert all(
                len(stream_client.send_utterance(PCM[:32000])) == 30
                for stream_client in stream_clients
            )
        wait_until(lambda: get_replica_states() == {"RUNNING": 1})
    print(len(statuses), "requests")
    assert set(statuses) == {200}


def test_an_update_tells_streams_to_reconnect(service, model_directories, tmp_path):
    def deploy_update():
        with service.open_stream() as raw_client:
            service.deploy(shutil.copytree(model_directories["stargate"], tmp_path / "newer"))
            assert raw_client.wait_for_close()[0] == 1012

    stream_across_reconnect(service.get_stream_url(), deploy_update)


def test_an_update_with_no_free_cpu_finishes_with_no_failed_request(
    service, model_directories, files, tmp_path
):
    wait_until(lambda: get_replica_states() == {"RUNNING": 1})
    run = shutil.copytree(model_directories["stargate"], tmp_path / "newer")
    old_replicas = get_replica_ids(service)
    reservation = placement_group([{"CPU": ray.cluster_resources()["CPU"] - 0.5}])
    try:
        assert reservation.wait(60)
        with post_continuously(service, files) as statuses:
            service.deploy(run)
            wait_until(lambda: get_replica_ids(service) - old_replicas)
    finally:
        remove_placement_group(reservation)
    assert set(statuses) == {200}


def test_a_bad_model_fails_its_deployment_and_the_old_one_keeps_serving(
    service, model_directories, files, tmp_path
):
    broken = shutil.copytree(model_directories["stargate"], tmp_path / "broken")
    (broken / "weights.safetensors").write_bytes(b"truncated")
    service.deploy(broken)
    wait_until(lambda: serve.status().applications[APPLICATION].status == "DEPLOY_FAILED")
    assert "is damaged" in serve.status().applications[APPLICATION].deployments["model"].message
    assert service.http.get("/v1/models").status_code == 200
    assert service.generate(files).status_code == 200
