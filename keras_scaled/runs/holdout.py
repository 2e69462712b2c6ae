"""The classifier that a run had before `refit_head` fitted it to the validation images too.

The rest of the network never trained on those images. With this classifier they are still held out,
so `evaluate` can score them and a warm start can validate on them.
"""

import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_scaled.errors import InputError
from keras_scaled.formats import HOLDOUT, MODEL
from keras_scaled.runs.run import resolve_run_directory
from keras_scaled.storage import Location, hash_file_fast, write_atomically


class HoldoutHead(NamedTuple):
    """A classifier's weights, and the `keys` of the validation images, which it has not seen."""

    kernel: np.ndarray
    bias: np.ndarray
    keys: np.ndarray


def write_holdout_head(run_directory: Path, head: HoldoutHead) -> None:
    """Store `head`. model.keras must exist, since its digest is recorded."""
    header = HOLDOUT.serialize({"model": hash_file_fast(run_directory / MODEL)})
    with write_atomically(run_directory / HOLDOUT.file) as temporary_path:
        np.savez(temporary_path, header=header, **head._asdict())


def find_holdout_head(model: Location | None) -> HoldoutHead | None:
    """Return the head of a run or its model file, or None if it has none or another model.keras."""
    if model is None or not (path := resolve_run_directory(model) / HOLDOUT.file).is_file():
        return None
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            header = arrays["header"].item()
            head = HoldoutHead(*(arrays[name] for name in HoldoutHead._fields))
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise InputError(f"{path} is damaged.{HOLDOUT.recovery_hint}") from None
    is_current = HOLDOUT.parse(header, path)["model"] == hash_file_fast(path.with_name(MODEL))
    return head if is_current else None


def remove_holdout_keys(trained_keys: np.ndarray, head: HoldoutHead | None) -> np.ndarray:
    """Return the keys of the images that a model was trained on, if its classifier is `head`."""
    return np.setdiff1d(trained_keys, head.keys) if head else trained_keys
