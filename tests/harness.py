"""A Ray cluster of several nodes and an S3 server, all on this machine's loopback."""

import contextlib
import logging
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import s3fs
from moto.server import create_backend_app
from werkzeug.serving import make_server

from tests.support import build_command, find_free_port, wait_until

RAY = str(Path(sys.executable).with_name("ray"))
BUCKET = "s3://bucket"

# The variable that keeps Ray on 127.0.0.1 also makes `ray start` refuse a second node. This is
# `ray`, with that check disabled.
JOIN_SCRIPT = """
import types
from ray.scripts import scripts
constants = vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True}
scripts.ray_constants = types.SimpleNamespace(**constants)
scripts.main()
"""


class S3Server:
    """`uploads` lists the stored keys. If `on_upload(key)` returns False, the upload gets 503."""

    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.uploads, self.on_upload = [], lambda key: True
        self.denies_deletes = False
        self._moto = create_backend_app("s3")
        self._server = make_server("127.0.0.1", 0, self._handle_request, threaded=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        self.fs = s3fs.S3FileSystem(
            endpoint_url=endpoint, key="test", secret="test", use_listings_cache=False
        )
        if self.fs.exists(BUCKET):  # moto keeps its objects for as long as the process lives.
            self.fs.rm(BUCKET, recursive=True)
        self.fs.mkdir(BUCKET)

    def _handle_request(self, request, respond):
        key = request["PATH_INFO"]
        is_batch_delete = request["QUERY_STRING"].startswith("delete")
        if request["REQUEST_METHOD"] == "PUT" and not self.on_upload(key):
            respond("503 Service Unavailable", [("Connection", "close")])
            return []
        if self.denies_deletes and (request["REQUEST_METHOD"] == "DELETE" or is_batch_delete):
            # S3 answers a batch request with 200, and lists the errors in the body.
            error = "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
            respond("200 OK" if is_batch_delete else "403 Forbidden", [("Connection", "close")])
            return [
                (f"<DeleteResult>{error}</DeleteResult>" if is_batch_delete else error).encode()
            ]
        response = self._moto(request, respond)
        if request["REQUEST_METHOD"] == "PUT":
            self.uploads.append(key)
        return response

    def close(self):
        self._server.shutdown()


class Cluster:
    """A head node and any added worker nodes, each started by `ray start`."""

    def __init__(self, environment, head_cpus, store_bytes=300 << 20, options=(), port=None):
        self.home = Path(tempfile.mkdtemp(prefix="ray"))  # Short, because it holds sockets.
        self.store_bytes, self.nodes, self.drivers = store_bytes, [], []
        self.address, self.dashboard = (
            f"127.0.0.1:{port or find_free_port()}",
            f"http://127.0.0.1:{find_free_port()}",
        )
        closed_port_url = "http://127.0.0.1:9"
        self.environment = (
            os.environ
            | environment
            | {
                # External requests go to a proxy address that refuses connections.
                **dict.fromkeys(
                    ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"], closed_port_url
                ),
                **dict.fromkeys(["no_proxy", "NO_PROXY"], "127.0.0.1,localhost"),
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
                "RAY_USAGE_STATS_ENABLED": "0",
                "RAY_USAGE_STATS_REPORT_URL": closed_port_url,
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN": secrets.token_hex(32),
                "RAY_TMPDIR": str(self.home),
                "GLOO_SOCKET_IFNAME": "lo",
                "AWS_EC2_METADATA_DISABLED": "true",
                "PATH": f"{Path(RAY).parent}{os.pathsep}{os.environ['PATH']}",
            }
        )
        ports = [
            f"--port={self.address.split(':')[1]}",
            f"--dashboard-port={self.dashboard.split(':')[2]}",
        ]
        self.head = self._start_node(
            [RAY],
            "--head",
            *options,
            *ports,
            f"--ray-client-server-port={find_free_port()}",
            cpus=head_cpus,
        )

    def add_node(self, cpus=1):
        return self._start_node(
            [sys.executable, "-c", JOIN_SCRIPT], f"--address={self.address}", cpus=cpus
        )

    def _start_node(self, program, *options, cpus):
        log_path = self.home / f"node{len(self.nodes)}.log"
        sizes = [f"--num-cpus={cpus}", "--num-gpus=0", f"--object-store-memory={self.store_bytes}"]
        ports = [
            f"--dashboard-agent-listen-port={find_free_port()}",
            "--min-worker-port=0",
            "--max-worker-port=0",
        ]
        with log_path.open("w") as output:
            node = psutil.Popen(
                [*program, "start", "--block", *options, *sizes, *ports],
                env=self.environment | {"PYTHONUNBUFFERED": "1"},
                cwd=self.home,
                stdout=output,
                stderr=output,
            )
        self.nodes.append(node)
        wait_until(lambda: "Ray runtime started" in log_path.read_text() or node.poll() is not None)
        assert node.poll() is None, log_path.read_text()
        return node

    def start_command(self, *arguments, cwd=None, **environment):
        """Start a `gestures` command. `output()` returns its output so far."""
        log_path = self.home / f"driver{len(self.drivers)}.log"
        with log_path.open("w") as output:
            driver = psutil.Popen(
                build_command(*arguments),
                env=self.environment | {"RAY_ADDRESS": self.address} | environment,
                cwd=cwd,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        driver.output = log_path.read_text
        self.drivers.append(driver)
        return driver

    def run_command(self, *arguments, status=0, **options):
        driver = self.start_command(*arguments, **options)
        assert driver.wait(500) == status, driver.output()
        return driver.output()

    def run_python(self, script):
        """Run `script` as a driver on the cluster, and return its output."""
        script = f"import ray; ray.init('{self.address}', logging_level='ERROR')\n{script}"
        command = [sys.executable, "-c", script]
        result = subprocess.run(
            command, env=self.environment, capture_output=True, text=True, timeout=120
        )
        assert result.returncode == 0, result.stderr + (self.home / "node0.log").read_text()
        return result.stdout.strip()

    def find_processes(self, title, nodes=None):
        matches = []
        for process in (p for node in nodes or self.nodes for p in _list_process_tree(node)):
            with contextlib.suppress(psutil.Error):
                matches += [process] if title in " ".join(process.cmdline()) else []
        return matches

    def close(self):
        kill_process_trees(*self.drivers, *self.nodes)
        shutil.rmtree(self.home, ignore_errors=True)


def _list_process_tree(process):
    try:
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


def kill_process_trees(*processes):
    """Send SIGKILL to `processes` and all of their descendants."""
    for descendant in [
        descendant for process in processes for descendant in _list_process_tree(process)
    ]:
        with contextlib.suppress(psutil.Error):
            descendant.kill()
