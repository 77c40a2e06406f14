import shutil

import pytest

from tests.stored.support import VERSION_1


@pytest.fixture
def stored(tmp_path):
    """A writable copy of the fixtures, at another path than the one where they were written."""
    return shutil.copytree(VERSION_1, tmp_path / "stored")
