import threading

import pytest

from gestures import InputError
from gestures.common import storage
from tests.harness import BUCKET


def test_a_short_outage_is_waited_out_once_s3_has_answered(s3):
    storage.write_bytes(f"{BUCKET}/first", b"1")
    refused = []
    s3.on_upload = refused.append
    threading.Timer(2.5, lambda: setattr(s3, "on_upload", lambda key: True)).start()
    storage.write_bytes(f"{BUCKET}/second", b"2")
    assert refused and s3.fs.cat_file(f"{BUCKET}/second") == b"2"


def test_a_wrong_endpoint_is_not_taken_for_an_empty_bucket(s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    with pytest.raises(InputError, match="cannot be reached .*127.0.0.1:9"):
        storage.exists(storage.resolve_path(f"{BUCKET}/run"))


def test_a_failed_write_keeps_the_old_file_and_leaves_no_other(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    storage.write_bytes(tmp_path / "file", b"old")
    monkeypatch.setattr("os.replace", full)
    with pytest.raises(InputError, match="No space left"):
        storage.write_bytes(tmp_path / "file", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_missing_delete_permission_on_s3_is_an_error(s3):
    storage.write_bytes(f"{BUCKET}/run/checkpoint", b"1")
    s3.denies_deletes = True
    with pytest.raises(InputError, match="cannot be deleted .*Access Denied"):
        storage.remove_file(storage.resolve_path(f"{BUCKET}/run/checkpoint"))
    with pytest.raises(InputError, match="needs delete permission .s3:DeleteObject"):
        storage.check_writable(storage.resolve_path(f"{BUCKET}/run"))
