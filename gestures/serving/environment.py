"""The environment variables that Ray Serve's processes need, and the check that they have them."""

from gestures.common.errors import InputError
from gestures.ray_utils import compat
from gestures.serving.http import connections

CALLBACK_VARIABLE = "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"

# The configs in serve_apps/ and cluster/Dockerfile repeat these.
SERVE_ENVIRONMENT = {
    CALLBACK_VARIABLE: "gestures.serving.packets.middleware",
    # By default Ray lowers its workers' priority, and passes each WebSocket message between
    # threads. Both add latency to live streams.
    "RAY_worker_niceness": "0",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    # An upload is copied several times. With these thresholds, which are the largest that glibc
    # would choose by itself, the copies reuse memory instead of mapping new pages.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


def check_proxy_limits() -> None:
    """Raise `InputError` if a proxy of this cluster runs without the limits and timeouts."""
    if not all(compat.call_in_proxies(connections.has_timeouts)):
        raise InputError(
            f"Ray Serve's proxy was started without {CALLBACK_VARIABLE}="
            f"{SERVE_ENVIRONMENT[CALLBACK_VARIABLE]}, so it has no limits on uploads or slow "
            "clients; run `serve shutdown`, then start again with `gestures serve` or with the "
            "controller_options of serve_apps/both.yaml"
        )
