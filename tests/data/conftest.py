import itertools

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def photos():
    """Return a function that writes distinct noise PNGs: `photos(root, {"train/cat": 3})`."""
    seeds = itertools.count()

    def write(root, counts):
        for directory, count in counts.items():
            (root / directory).mkdir(parents=True, exist_ok=True)
            for index in range(count):
                rng = np.random.default_rng(next(seeds))
                pixels = rng.integers(0, 256, (*rng.integers(12, 40, 2), 3), np.uint8)
                Image.fromarray(pixels).save(root / directory / f"{index}.png")
        return root

    return write


@pytest.fixture(scope="session")
def picture():
    """A smooth, asymmetric color image that lossy formats preserve well."""
    y, x = np.mgrid[:48, :64]
    return np.stack([20 + 3 * x, 30 + 4 * y, 220 - x - 2 * y], axis=-1).astype(np.uint8)


@pytest.fixture
def npz(tmp_path):
    def write(**arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return tmp_path / "data.npz"

    return write


@pytest.fixture(scope="session")
def stacked():
    """Return a function that concatenates each component of a dataset over its batches."""
    return lambda data: [
        np.concatenate(part) for part in zip(*data.as_numpy_iterator(), strict=True)
    ]
