"""Ray's own autoscaler, with its fake node provider."""

import contextlib

import pytest
import yaml
from ray.autoscaler._private.fake_multi_node.node_provider import (
    FAKE_HEAD_NODE_ID,
    FakeMultiNodeProvider,
)

from tests.harness import Cluster
from tests.support import find_free_port

SCRIPT = """
import logging, sys
from gestures import InputError
from gestures.ray_utils import resources

logging.getLogger("gestures").addHandler(logging.StreamHandler(sys.stdout))
logging.getLogger("gestures").setLevel(logging.INFO)
try:
    resources.wait_for_workers(resources.Placement(3, "gpu", timeout=2))
except InputError as error:
    print(error)
print(resources.wait_for_workers(resources.Placement(1, "gpu")))
"""


@pytest.mark.slow
def test_the_timeout_is_extended_for_pending_nodes_unless_it_is_explicit(tmp_path):
    port, head = find_free_port(), "ray.head.default"
    provider = {
        "type": "external",
        "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider",
        "gcs_address": f"127.0.0.1:{port}",
        "launch_multiple": True,
    }
    provider |= dict.fromkeys(
        ["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"], True
    )
    config = {
        "cluster_name": "test",
        "max_workers": 1,
        "idle_timeout_minutes": 5,
        "upscaling_speed": 1,
        "provider": provider,
        "head_node_type": head,
        "available_node_types": {
            head: {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
            "gpu": {
                "resources": {"CPU": 1, "GPU": 1},
                "node_config": {},
                "min_workers": 0,
                "max_workers": 1,
            },
        },
        **{key: {} for key in ("auth", "file_mounts")},
        **{
            f"{kind}_commands": []
            for kind in (
                "initialization",
                "setup",
                "head_setup",
                "worker_setup",
                "head_start_ray",
                "worker_start_ray",
            )
        },
        "cluster_synced_files": [],
    }
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(config))
    environment = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1"}
    environment |= dict.fromkeys(
        ["RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"], FAKE_HEAD_NODE_ID
    )
    options = [f"--autoscaling-config={tmp_path / 'cluster.yaml'}"]
    with contextlib.closing(Cluster(environment, 1, options=options, port=port)) as cluster:
        output = cluster.run_python(SCRIPT)
    assert "3 workers need 3 CPU and 3 GPU, and the cluster has 1 CPU and 0 GPU after 2 s" in output
    assert "waiting up to 900 s" in output and "WorkerResources(count=1, cpus=1, gpus=1)" in output
