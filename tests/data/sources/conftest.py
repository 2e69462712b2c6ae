import itertools
import re

import numpy as np
import pytest
from PIL import Image

import keras_scaled as ks


@pytest.fixture
def write_images(tmp_path):
    """Write a distinct image at each path below tmp_path."""
    seeds = itertools.count()

    def write(paths):
        for path in paths:
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            pixels = np.random.default_rng(next(seeds)).integers(0, 256, (8, 8, 3), np.uint8)
            Image.fromarray(pixels).save(tmp_path / path)
        return tmp_path

    return write


@pytest.fixture
def write_table(tmp_path):
    """Write a header, unless it is empty, and rows of cells."""

    def write(name, header, rows, delimiter=","):
        lines = ([header] if header else []) + [delimiter.join(map(str, row)) for row in rows]
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("\n".join(lines) + "\n")
        return tmp_path / name

    return write


@pytest.fixture(scope="session")
def load():
    return lambda source, **options: ks.load_data(source, 4, near_duplicates=False, **options)


@pytest.fixture(scope="session")
def load_with_advice(load):
    """Load a source that raises, after appending the option at `index` in its error message."""

    def apply_advice(source, cause, index=0):
        with pytest.raises(ks.InputError, match=cause) as error:
            load(source)
        options = re.findall(r":(?:label|group|split)(?:_pattern)?=\S+", str(error.value))
        return load(f"{source}{options[index].rstrip('.,')}")

    return apply_advice


@pytest.fixture(scope="session")
def get_labels():
    """Return each image's class, or its list of classes, by file name."""

    def get(data):
        names = np.array(data.class_names)
        return {
            name: names[label > 0].tolist() if data.multi_label else str(names[label])
            for split in data.splits.values()
            for name, label in zip(split.names, split.labels, strict=True)
        }

    return get
