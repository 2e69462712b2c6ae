"""Share decoded images between processes through a private temporary directory."""

import math
import pickle
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from keras_scaled.data.cache import Gather, check_disk_space, create_file_gather
from keras_scaled.data.loading import Data
from keras_scaled.data.records import CachedSplit, Split

_UNLABELED = "unlabeled"


def get_or_create_snapshot(directory: Path, load: Callable[[], Data]) -> Data:
    """Return the snapshot in `directory`, or call `load` and save one. Streams are not saved."""
    index_path = directory / "index"
    if index_path.exists():
        data, files = pickle.loads(index_path.read_bytes())
        for name, split in _get_all_splits(data).items():
            assert isinstance(split, CachedSplit)
            split.gathers = [create_file_gather(*file) for file in files[name]]
        return data
    data, splits, files = load(), dict[str, CachedSplit](), {}
    directory.mkdir(exist_ok=True)
    for name, split in _get_all_splits(data).items():
        if not isinstance(split, CachedSplit):
            return data
        files[name] = [
            _write_pixels(x, split.rows, directory / f"{name}{n}")
            for n, x in enumerate(split.gathers)
        ]
        splits[name] = replace(split, gathers=(), rows=np.arange(len(split)))
    unlabeled = data.unlabeled and replace(data.unlabeled, split=splits.pop(_UNLABELED))
    stored = replace(data, splits=dict(splits), unlabeled=unlabeled)
    index_path.write_bytes(pickle.dumps((stored, files)))
    return data


def _get_all_splits(data: Data) -> dict[str, Split]:
    return data.splits | ({_UNLABELED: data.unlabeled.split} if data.unlabeled else {})


def _write_pixels(gather: Gather, rows: np.ndarray, path: Path) -> tuple[Path, tuple[int, ...]]:
    """Write the images at `rows` to `path` as raw bytes, and return the path and shape."""
    shape = (len(rows), *gather(rows[:1]).shape[1:])
    check_disk_space(math.prod(shape))
    with path.open("wb") as file:
        for start in range(0, len(rows), 64):
            file.write(gather(rows[start : start + 64]).numpy().tobytes())
    return path, shape
