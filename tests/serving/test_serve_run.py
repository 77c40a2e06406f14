"""A shipped config under `serve run`, on a cluster that has none of the service's variables."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from ray import serve

from gestures import InputError
from gestures.serving import deployments, launch
from gestures.serving.environment import CALLBACK_VARIABLE, SERVE_ENVIRONMENT
from gestures.serving.http.auth import KEY_VARIABLE
from tests.serving.support import RawRequest, ServerClient, get_replica_ids, post_continuously
from tests.support import find_free_port, wait_until

pytestmark = pytest.mark.slow

APPLICATION = "gestures-stargate"
KEY = "secret"


@pytest.fixture(scope="module")
def cluster_address(request):
    """A cluster that declares one GPU, which no process can use."""
    with pytest.MonkeyPatch.context() as patch:
        for name in SERVE_ENVIRONMENT:
            patch.delenv(name, raising=False)
        patch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 2, "GPU": 1}')
        patch.setenv(KEY_VARIABLE, KEY)
        yield request.getfixturevalue("ray_cluster")


def are_applications_running():
    applications = serve.status().applications.values()
    assert not any(app.status == "DEPLOY_FAILED" for app in applications), applications
    return {app.status for app in applications} == {"RUNNING"}


@pytest.fixture(scope="module")
def service(cluster_address, model_directories, tmp_path_factory):
    config = yaml.safe_load((Path(__file__).parents[2] / "serve_apps/stargate.yaml").read_text())
    server, path = ServerClient(find_free_port()), tmp_path_factory.mktemp("config") / "serve.yaml"
    server.http.headers["Authorization"] = f"Bearer {KEY}"
    config["http_options"]["port"] = server.port

    def deploy(run):
        config["applications"][1]["args"]["run"] = str(run)
        path.write_text(yaml.safe_dump(config))
        command = [Path(sys.executable).with_name("serve"), "run", "--non-blocking", path]
        subprocess.run([*command, "--address", cluster_address], check=True, timeout=200)

    server.deploy = deploy
    deploy(model_directories["stargate"])
    try:
        wait_until(are_applications_running)
        yield server
    finally:
        serve.shutdown()


# The tests that use `cluster_address` alone need Serve stopped, so they come first.


@pytest.mark.parametrize(("device", "expected_gpus"), [("auto", 0.25), ("gpu", 0.25), ("cpu", 0)])
def test_the_device_option_decides_what_a_replica_reserves(cluster_address, device, expected_gpus):
    assert launch._plan_replicas(1, None, device).gpus == expected_gpus


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no usable GPU")
def test_an_unusable_gpu_is_reported_before_serve_starts(cluster_address, model_directories):
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with (
            pytest.raises(InputError, match=r"^a GPU was requested.*--device cpu"),
            launch.run_service([model_directories["stargate"]], "127.0.0.1", find_free_port()),
        ):
            pass
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert serve.status().proxies == {}


def test_a_proxy_without_the_limits_is_refused(cluster_address):
    serve.start(http_options={"host": "127.0.0.1", "port": find_free_port()})
    try:
        with pytest.raises(InputError, match=CALLBACK_VARIABLE):
            deployments.api({"models": ["stargate"]})
        with pytest.raises(InputError, match=CALLBACK_VARIABLE):
            deployments.model({"run": "runs/stargate"})
    finally:
        serve.shutdown()


def test_the_config_alone_configures_the_proxy_and_the_replicas(service):
    workers = [
        process
        for process in psutil.Process().children(recursive=True)
        if process.status() != psutil.STATUS_ZOMBIE
        and any(title in " ".join(process.cmdline()) for title in ("ProxyActor", "ServeReplica"))
    ]
    assert len(workers) == 3 and {worker.nice() for worker in workers} == {os.nice(0)}
    with RawRequest(service.port, b"GET /v1/mod") as request:
        assert request.read_response()[0] == 408


def test_no_path_reveals_a_model_name_without_the_key(service):
    client = ServerClient(service.port).http
    for path in ("/-/routes", "/-/rout%65s", "/-/healthz"):
        response = client.get(path)
        assert (response.status_code, response.text) == (200, "success")
    served, unknown = (client.get(f"/v1/models/{name}/stream") for name in ("stargate", "other"))
    assert (served.status_code, served.text) == (401, unknown.text)


def test_an_update_starts_the_new_replica_first_and_fails_no_request(
    service, model_directories, files, tmp_path
):
    def is_updated():
        # The status lists no deployment while the new config is being built.
        for deployment in serve.status().applications[APPLICATION].deployments.values():
            running_counts.append(deployment.replica_states.get("RUNNING", 0))
        assert service.http.get("/v1/models").status_code == 200
        replica_ids = get_replica_ids(service)
        return replica_ids and replica_ids.isdisjoint(old_replica_ids)

    old_replica_ids, running_counts = get_replica_ids(service), []
    with post_continuously(service, files) as statuses:
        service.deploy(shutil.copytree(model_directories["stargate"], tmp_path / "newer"))
        wait_until(is_updated)
    assert set(statuses) == {200} and min(running_counts) >= 1
    assert service.generate(files).status_code == 200
