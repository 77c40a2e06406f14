"""`gestures serve` and `gestures bundle`."""

import gc
import signal
import threading
from typing import Annotated

from typer import Argument, Option

from gestures.cli.console import print_message
from gestures.cli.train import DeviceFlag, WaitOption


def serve(
    runs: Annotated[
        list[str], Argument(metavar="RUN...", help="Each is served under its directory's name.")
    ],
    host: Annotated[
        str, Option(help="Any address but loopback needs GESTURES_API_KEY or --no-auth.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535)] = 8000,
    no_auth: Annotated[
        bool, Option("--no-auth", help="Serve another address without a key.")
    ] = False,
    allow_origin: Annotated[
        list[str] | None,
        Option(metavar="URL", help="An origin that may call without a key. Repeatable."),
    ] = None,
    cpus: Annotated[
        float | None,
        Option(min=0.01, help="CPUs per replica. Default: divided evenly, up to two."),
    ] = None,
    device: DeviceFlag = "auto",
    wait: WaitOption = None,
) -> None:
    """Serve models over HTTP and WebSocket with Ray Serve, until interrupted."""
    from gestures.serving.launch import run_service

    with run_service(
        runs, host, port, no_auth, wait, allow_origin or (), cpus, device, process_exits=True
    ) as names:
        stop_event = threading.Event()
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: stop_event.set())
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        for name in names:
            print_message(f"POST http://{address}/v1/models/{name}/generate")
            print_message(f"WS   ws://{address}/v1/models/{name}/stream")
        print_message(
            f"Ready. Try it at http://{address}/, or read http://{address}/docs. Ctrl-C stops it."
        )
        stop_event.wait()
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, signal.default_int_handler)
        print_message(
            "Stopping once open requests and streams have finished. Ctrl-C again stops at once."
        )
        gc.freeze()  # The interpreter would otherwise traverse every imported object at exit.


def bundle(
    run: Annotated[str, Argument(help="A finished run, or a model directory.")],
    out: Annotated[
        str | None, Option(metavar="DIR", help="Write a copy here. Default: add to the model.")
    ] = None,
) -> None:
    """Copy a model's text encoder into its directory, so that it loads with no network."""
    from gestures.inference import bundle

    print_message(f"{bundle.create_bundle(run, out)} now loads with no network.")
