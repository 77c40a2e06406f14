"""The image and the manifests in cluster/, checked without Docker, a cloud or KubeRay."""

import json
import shlex
from pathlib import Path
from unittest import mock

import pytest
import yaml
from ray.autoscaler._private.auth_token import AUTH_TOKEN_REMOTE_PATH
from ray.autoscaler._private.command_runner import DockerCommandRunner

from gestures.serving.deployments import SHUTDOWN_SECONDS
from gestures.serving.environment import SERVE_ENVIRONMENT

ROOT = Path(__file__).parents[2]


def read_instructions(keyword):
    """Return the words of each Dockerfile instruction that starts with `keyword`."""
    lines = (ROOT / "cluster/Dockerfile").read_text().replace("\\\n", " ").splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith(f"{keyword} ")]


def read_manifest(name):
    return yaml.safe_load((ROOT / "cluster" / name).read_text())


@pytest.fixture(scope="module")
def image_environment():
    return dict(word.split("=", 1) for words in read_instructions("ENV") for word in words)


def test_ray_up_mounts_the_auth_token_in_the_users_home(image_environment):
    """Runs Ray's own container start-up against a mock host, and reads its `docker run`."""
    commands = []

    def run_on_host(command, **_):
        commands.append(command)
        if ".Config.Env" in command:
            return json.dumps(
                [f"{name}={value}" for name, value in image_environment.items()]
            ).encode()
        return b"/home/ray" if "printenv HOME" in command else b"docker"

    config = read_manifest("aws.yaml")
    with mock.patch("ray.autoscaler._private.command_runner.SSHCommandRunner") as host_class:
        host = host_class.return_value
        host.run, host.cluster_name = run_on_host, config["cluster_name"]
        host.ssh_user = config["auth"]["ssh_user"]
        runner = DockerCommandRunner(config["docker"] | {"disable_shm_size_detection": True})
        runner.run_init(
            as_head=True, file_mounts={AUTH_TOKEN_REMOTE_PATH: "token"}, sync_run_yet=True
        )
    [docker_run] = [command for command in commands if "docker run " in command]
    assert ":/home/ray/.ray/auth_token " in docker_run
    run_words = [word for words in read_instructions("RUN") for word in words]
    assert "useradd --create-home --uid 1000 ray" in " ".join(run_words)
    assert read_instructions("USER") == [["1000"]]


def test_the_gke_driver_is_on_the_search_paths(image_environment):
    assert "/usr/local/nvidia/lib64" in image_environment["LD_LIBRARY_PATH"].split(":")
    assert "/usr/local/nvidia/bin" in image_environment["PATH"].split(":")


def test_an_upgrade_keeps_the_old_cluster_until_its_requests_have_drained():
    spec = read_manifest("rayservice.yaml")["spec"]
    assert spec["rayClusterDeletionDelaySeconds"] > SHUTDOWN_SECONDS


def test_the_image_sets_the_services_environment(image_environment):
    assert SERVE_ENVIRONMENT.items() <= image_environment.items()


def test_the_image_installs_the_pinned_versions_on_the_projects_python():
    [[base_image]] = read_instructions("FROM")
    assert base_image.startswith(f"python:{(ROOT / '.python-version').read_text().strip()}-")
    [install] = [" ".join(words) for words in read_instructions("RUN") if "uv" in words]
    assert "uv pip install --system" in install  # aws.yaml runs `pip install --user`.
    assert "--constraints /opt/gestures/constraints.txt" in install
    assert "!constraints.txt" in (ROOT / ".dockerignore").read_text().splitlines()
    assert read_instructions("ARG") == [["UV_TORCH_BACKEND"]]
