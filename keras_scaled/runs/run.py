"""The `Run` result type, and reading it from a run directory."""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import lru_cache
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_scaled.errors import InputError
from keras_scaled.formats import LABEL_SEPARATOR, MODEL, MODEL_METADATA, RECIPE, RUN_RESULT
from keras_scaled.models import attachment
from keras_scaled.storage import Location

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class Run:
    """A run directory and its `result.json`. It can be used wherever a path can."""

    path: Path
    class_names: list[str]
    image_size: int | list[int]
    crop: float | None
    val_accuracy: float
    test_accuracy: float | None
    epochs: int
    best_epoch: int
    seconds: float
    replicas: int
    # Multi-label only. `val_map` and `test_map` are mean average precisions.
    thresholds: list[float] | None = None
    val_map: float | None = None
    test_map: float | None = None
    # Older runs lack these. `calibration_error` and `sure_share` are measured on the test split,
    # or on the validation split if there is none.
    temperature: float | None = None
    calibration_error: float | None = None
    sure_share: float | None = None
    # The accuracy over all folds and its 95% interval, if the run was cross-validated.
    cv_accuracy: float | None = None
    cv_interval: list[float] | None = None
    objective: str | None = None
    # What `evaluate` returns, for "val" and for any "cv" and "test".
    metrics: dict[str, dict[str, Any]] | None = None

    def __fspath__(self) -> str:
        return str(self.path)

    def name_labels(self, labels: "np.ndarray") -> list[str]:
        """Return the class name of each index, or the sorted names of each multi-hot row."""
        if labels.ndim == 1:
            return [self.class_names[index] for index in labels]
        return [LABEL_SEPARATOR.join(sorted(compress(self.class_names, row))) for row in labels]

    def describe_best_epoch(self) -> str:
        return (
            f"epoch {self.best_epoch} of {self.epochs}" if self.best_epoch else "the linear probe"
        )

    @property
    def result(self) -> dict[str, Any]:
        """The content of result.json, which omits fields that have their default value."""
        values = {key: getattr(self, key.name) for key in fields(self)[1:]}
        content = {key.name: value for key, value in values.items() if value is not key.default}
        return {"format": RUN_RESULT.format} | content


def is_finished(directory: Path) -> bool:
    return (directory / RUN_RESULT.file).is_file()


def resolve_run_directory(location: Location) -> Path:
    """Return the run directory if `location` is a finished run's model file, else `location`."""
    path = Path(location).expanduser()
    return path.parent if path.name == MODEL and is_finished(path.parent) else path


def read_run(directory: Location) -> Run:
    """Read a finished run from its directory or model file."""
    path = resolve_run_directory(directory)
    if not is_finished(path):
        if (path / RECIPE.file).is_file():
            raise InputError(f"The run in {path} has not finished: run its train command again.")
        raise InputError(f"{path} is not a run directory: it has no {RUN_RESULT.file}.")
    result = RUN_RESULT.read(path)
    # model.keras may have been replaced, and then result.json describes another model.
    if metadata := read_embedded_metadata(path):
        result["crop"] = metadata["crop"]
        if metadata["class_names"]:  # Metadata that `fit` created has only the preprocessing.
            result |= {x: metadata.get(x) for x in ("class_names", "image_size", "thresholds")}
    return Run(path, **{key.name: result.get(key.name, key.default) for key in fields(Run)[1:]})


def read_embedded_metadata(run_directory: Path) -> dict[str, Any]:
    """Return the metadata inside the run's model file, or an empty dict if the file has none."""
    text = attachment.read_stored_metadata(run_directory / MODEL)
    return MODEL_METADATA.parse(text, run_directory / MODEL) if text else {}


def cache_per_run[T](loader: Callable[[Run], T]) -> Callable[[Location], T]:
    """Wrap `loader` in an LRU cache that is invalidated when the run's model or result changes."""

    @lru_cache(maxsize=4)
    def load(path: Path, *_: object) -> T:
        return loader(read_run(path))

    def load_current(location: Location) -> T:
        path = resolve_run_directory(location).absolute()
        try:
            stats = [(path / name).stat() for name in (MODEL, RUN_RESULT.file)]
        except OSError:
            read_run(location)
            raise InputError(f"The run in {path} is missing its {MODEL}.") from None
        # The PID is in the cache key, because a model inherited through fork would deadlock.
        return load(path, os.getpid(), *((x.st_ino, x.st_size, x.st_ctime_ns) for x in stats))

    return load_current
