import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from gestures import InputError
from gestures.common import output_lock, storage
from gestures.common.output_lock import lock_output_directory
from tests.harness import BUCKET

HOLDER_SCRIPT = """
import sys
from gestures.common import storage
from gestures.common.output_lock import lock_output_directory

with lock_output_directory(storage.resolve_path(sys.argv[1])):
    print("locked", flush=True)
    sys.stdin.read()
"""


@pytest.fixture(params=["local", "s3"])
def directory(request, tmp_path, s3):
    return storage.resolve_path(f"{BUCKET}/run" if request.param == "s3" else tmp_path / "run")


def test_a_lock_excludes_other_processes_until_its_holder_is_killed(directory):
    command = [sys.executable, "-c", HOLDER_SCRIPT, str(directory)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"locked\n"
        with pytest.raises(InputError, match="is locked by"), lock_output_directory(directory):
            pass
        holder.kill()
    with lock_output_directory(directory):
        storage.write_bytes(directory / "result", b"")
    assert list(storage.list_files(directory)) == ["result"]


def test_simultaneous_commands_never_hold_the_lock_together(directory):
    start, all_tried = Barrier(3), Barrier(3)

    def try_lock(_):
        start.wait()
        try:
            with lock_output_directory(directory):
                all_tried.wait(60)
                return True
        except InputError:
            all_tried.wait(60)
            return False

    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(try_lock, range(3))) == 1


def test_another_hosts_lease_expires_and_a_renewed_lease_does_not(s3, monkeypatch):
    monkeypatch.setattr(output_lock, "LEASE_SECONDS", 4)
    directory = storage.resolve_path(f"{BUCKET}/run")
    with lock_output_directory(storage.resolve_path(f"{BUCKET}/renewed")):
        s3.fs.pipe_file(f"{BUCKET}/run/.leases/other-host", b"")
        with pytest.raises(InputError, match="expires in"), lock_output_directory(directory):
            pass
        time.sleep(5)
        with lock_output_directory(directory):
            assert not s3.fs.exists(f"{BUCKET}/run/.leases/other-host")
        with (
            pytest.raises(InputError, match="is locked by"),
            lock_output_directory(storage.resolve_path(f"{BUCKET}/renewed")),
        ):
            pass
    assert not s3.fs.find(BUCKET)


def test_a_command_that_lost_its_lease_is_stopped(s3, monkeypatch, request):
    monkeypatch.setattr(output_lock, "LEASE_SECONDS", 1)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # CI may ignore SIGINT.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    with (
        pytest.raises(InputError, match="another command acquired it"),
        lock_output_directory(storage.resolve_path(f"{BUCKET}/run")),
    ):
        s3.fs.rm(f"{BUCKET}/run/.leases", recursive=True)
        for _ in range(300):
            time.sleep(0.1)
        pytest.fail("the command was not interrupted")
