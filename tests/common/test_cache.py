import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gestures.common import cache


class CountingBuilder:
    def __init__(self, byte_count=10):
        self.call_count, self.content = 0, b"x" * byte_count

    def __call__(self, directory):
        self.call_count += 1
        (directory / "file").write_bytes(self.content)


def test_entry_is_built_once_per_key_and_library_version(empty_cache, monkeypatch):
    builder = CountingBuilder()
    entry = cache.get_or_build_directory("entry", 1, ["numpy"], builder)
    assert (
        cache.get_or_build_directory("entry", 1, ["numpy"], builder) == entry
        and builder.call_count == 1
    )
    assert cache.get_or_build_directory("entry", 2, ["numpy"], builder) != entry
    monkeypatch.setattr(cache, "_get_library_version", lambda _: "newer")
    assert (
        cache.get_or_build_directory("entry", 1, ["numpy"], builder) != entry
        and builder.call_count == 3
    )


@pytest.mark.parametrize(
    "corrupt_entry",
    [
        lambda entry: (entry / "file").write_bytes(b"x" * 9 + b"y"),
        lambda entry: (entry / "file").unlink(),
        lambda entry: (entry / "checksums.json").write_bytes(b"\xff{"),
    ],
)
def test_corrupt_entry_is_rebuilt(empty_cache, corrupt_entry):
    builder = CountingBuilder()
    corrupt_entry(cache.get_or_build_directory("entry", 1, [], builder))
    entry = cache.get_or_build_directory("entry", 1, [], builder)
    assert entry.parent == empty_cache and (entry / "file").read_bytes() == builder.content


def test_unwritable_cache_falls_back_to_a_temporary_directory(empty_cache):
    empty_cache.parent.write_text("Unlike permissions, a file at this path also blocks root.")
    builder = CountingBuilder()
    for _ in range(2):
        assert (
            cache.get_or_build_directory("entry", 1, [], builder) / "file"
        ).read_bytes() == builder.content
    assert builder.call_count == 1


def test_source_modified_after_import_gives_a_process_specific_key(tmp_path, monkeypatch):
    (source_path := tmp_path / "layers.py").write_text("edited")
    os.utime(source_path, (100, 100))

    def compute_key(import_time):
        monkeypatch.setattr(cache, "_IMPORT_TIME", import_time)
        return cache.compute_source_key([source_path])

    assert compute_key(99) != compute_key(101) == compute_key(102)


def test_interrupted_build_leaves_no_directory(empty_cache):
    def build_partially(directory):
        (directory / "file").write_bytes(b"partial")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.get_or_build_directory("entry", 1, [], build_partially)
    assert not [path for path in empty_cache.iterdir() if path.is_dir()]


def test_concurrent_callers_trigger_one_build(empty_cache):
    builder = CountingBuilder()

    def build_with_delay(directory):
        time.sleep(0.1)
        builder(directory)

    with ThreadPoolExecutor(3) as pool:
        entries = set(
            pool.map(
                lambda _: cache.get_or_build_directory("entry", 1, [], build_with_delay), range(3)
            )
        )
    assert len(entries) == builder.call_count == 1


def test_least_recently_used_and_stale_partial_entries_are_evicted(empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    builder = CountingBuilder(1000)
    reused_entry, unused_entry = (
        cache.get_or_build_directory("entry", key, [], builder) for key in range(2)
    )
    (partial_entry := empty_cache / ".partial-crashed").mkdir()
    (unrelated_directory := empty_cache.parent / "unrelated").mkdir()
    for mtime, path in enumerate((unrelated_directory, partial_entry, reused_entry, unused_entry)):
        os.utime(path, (mtime, mtime))
    cache.get_or_build_directory("entry", 0, [], builder)
    new_entry = cache.get_or_build_directory("entry", 2, [], builder)
    assert {path for path in empty_cache.iterdir() if path.is_dir()} == {reused_entry, new_entry}
    assert unrelated_directory.exists()
