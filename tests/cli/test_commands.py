import os
import shutil
import textwrap

import pytest

from gestures.speech.audio.waveform import read_audio
from tests.support import GENERATORS, read_reference_positions, run_command

# Python runs this at the start of every process, Ray's own included. It records each external
# address before the call is made, and then blocks the call.
AUDIT_HOOK_SCRIPT = """
    import os, sys

    def record_connection(event, arguments):
        if event in ("socket.getaddrinfo", "socket.connect", "socket.sendto"):
            target = arguments if event == "socket.getaddrinfo" else arguments[1]
            host = target[0] if isinstance(target, tuple) else None  # Else a Unix socket.
            is_external = host not in (None, "localhost", "127.0.0.1", "::1")
            with open(os.environ["CONNECTION_LOG"], "a") as log:
                program = os.path.basename(sys.argv[0])
                print("external" if is_external else "local", host, program, file=log)
            if is_external:
                raise OSError("external address")

    sys.addaudithook(record_connection)
"""


@pytest.mark.slow
def test_the_demo_completes_without_external_connections(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(AUDIT_HOOK_SCRIPT))
    for name in [
        name for name in os.environ if name.lower().endswith("_proxy") or name.startswith("RAY_")
    ]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("HF_HUB_OFFLINE")
    output_directory, log_path = tmp_path / "demo", tmp_path / "calls.log"
    result = run_command(
        "demo",
        "--out",
        output_directory,
        "--minutes",
        0.05,
        PYTHONPATH=str(tmp_path),
        CONNECTION_LOG=str(log_path),
        timeout=580,
    )
    assert result.returncode == 0 and "toys" in result.stdout, result.stderr
    calls = log_path.read_text().splitlines()
    assert (
        "local 127.0.0.1 dashboard.py" in calls
    )  # The process that queries cloud metadata had the hook.
    assert not [call for call in calls if call.startswith("external")]

    for name in GENERATORS:
        _, positions, fps = read_reference_positions(output_directory / f"{name}.bvh")
        assert (
            0
            <= len(positions) / fps - read_audio(output_directory / "sentence.wav").seconds
            < 1 / fps
        )
    shutil.move(output_directory / "stargate/model", tmp_path / "elsewhere")
    shutil.rmtree(output_directory / "data")
    arguments = ["--transcript", output_directory / "sentence.TextGrid", "--speaker", "upright"]
    assert (
        run_command(
            "generate",
            tmp_path / "elsewhere",
            output_directory / "sentence.wav",
            *arguments,
            "-o",
            tmp_path / "again.bvh",
        ).returncode
        == 0
    )
    assert (tmp_path / "again.bvh").read_bytes() == (output_directory / "stargate.bvh").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "nowhere", "talk.wav", "-o", "out.bvh"], "talk.wav: no such file"),
        (
            ["generate", "nowhere", "talk.wav", "-o", "out.fbx"],
            "out.fbx: 'fbx' is not a motion format",
        ),
        (
            ["train", "stargate", "--data", "d", "--out", "r", "--set", "epoch=3"],
            "unknown setting epoch",
        ),
        (["prepare", "s", "--out", "d", "--offset", "take"], "must be TAKE=SECONDS"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    result = run_command(*arguments)
    assert result.returncode == 1 and cause in result.stderr and result.stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())
