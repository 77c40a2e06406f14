"""Each test fails if a Ray release changes the private API that `compat` uses."""

import inspect
import io
import re
from pathlib import Path

import psutil
import pytest
import ray

import gestures
from gestures.ray_utils import compat

PRIVATE_API_PATTERN = re.compile(
    r"\bray(\.\w+)*\.(_[a-z]|autoscaler|experimental\.internal|v2)|from ray\S* import _"
)


def test_no_other_module_uses_private_ray_api():
    root = Path(gestures.__file__).parent
    paths = [path for path in root.rglob("*.py") if PRIVATE_API_PATTERN.search(path.read_text())]
    assert paths == [root / "ray_utils/compat.py"]


def test_muting_stops_ray_from_printing_worker_logs(monkeypatch):
    worker, output = ray._private.worker, io.StringIO()
    monkeypatch.setattr(worker, "_worker_logs_enabled", True)
    worker.print_worker_logs({"lines": ["before"], "pid": "raylet"}, output)
    compat.mute_ray_messages()
    worker.print_worker_logs({"lines": ["after"], "pid": "raylet"}, output)
    assert "before" in output.getvalue() and "after" not in output.getvalue()


def test_serve_replicas_have_the_shutdown_flag():
    """The test that observes the flag in a running replica is `long`, so CI omits it."""
    from ray.serve._private import replica

    assert "self._replica_impl" in inspect.getsource(replica.ReplicaActor)
    assert "self._shutting_down = True" in inspect.getsource(replica)


@pytest.mark.slow
def test_the_embedded_cluster_uses_loopback_and_its_api_server_has_a_closed_proxy(ray_cluster):
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    (api_server,) = [
        process
        for process in psutil.Process().children()
        if process.status() != psutil.STATUS_ZOMBIE
        and "dashboard.py" in " ".join(process.cmdline())
    ]
    assert api_server.environ()["HTTPS_PROXY"] == "http://127.0.0.1:9"


@pytest.mark.slow
@pytest.mark.parametrize("key", ["pending_launches", "pending_nodes"])
def test_pending_nodes_are_read_from_a_version_1_autoscaler_report(ray_cluster, key):
    """`tests/jobs/test_autoscaling.py` runs the real version 2 autoscaler."""
    from ray.autoscaler._private.autoscaler import AutoscalerSummary
    from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_put

    assert key in AutoscalerSummary.__dataclass_fields__ and not compat.has_pending_nodes()
    status_key = compat.ray_constants.DEBUG_AUTOSCALING_STATUS
    _internal_kv_put(status_key, f'{{"autoscaler_report": {{"{key}": [1]}}}}')
    assert compat.has_pending_nodes()
    _internal_kv_del(status_key)


@pytest.mark.slow
def test_ray_data_calls_the_throttle_callback(ray_cluster, monkeypatch):
    dataset, calls = ray.data.range(2), []
    compat.throttle_scheduler(dataset)
    (callback_class,) = dataset.context.custom_execution_callback_classes
    monkeypatch.setattr(callback_class, "on_execution_step", lambda *_: calls.append(1))
    assert len(dataset.take_all()) == 2 and calls
