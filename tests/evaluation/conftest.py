import numpy as np
import pytest

from gestures import write_motion
from gestures.corpus import synthetic
from tests.evaluation.support import write_dataset


@pytest.fixture(scope="session")
def takes():
    """(split, take) by take ID: six training takes, three test takes and one validation take."""
    rng = np.random.default_rng(0)
    splits = ["train"] * 6 + ["test"] * 3 + ["val"]
    emotions = ["neutral", "happiness", "sadness"] * 4
    return {
        f"upright/take_{index}": (split, synthetic.make_take("upright", emotions[index], 3, rng))
        for index, split in enumerate(splits)
    }


@pytest.fixture(scope="session")
def dataset_path(tmp_path_factory, takes):
    return write_dataset(tmp_path_factory.mktemp("dataset"), takes)


@pytest.fixture(scope="session")
def oracle_directory(tmp_path_factory, takes):
    """A motion directory named `oracle` that contains the ground truth of the test takes."""
    directory = tmp_path_factory.mktemp("systems") / "oracle"
    for index in (6, 7, 8):
        write_motion(takes[f"upright/take_{index}"][1].motion, directory / f"res_take_{index}.npz")
    return directory
