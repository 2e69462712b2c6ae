"""Metadata text that is attached to a model, written into its saved files and read back.

Keras reads only its own entries of a `.keras` or `.weights.h5` file, so those still load anywhere.
"""

import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from keras_scaled.formats import MODEL_METADATA
from keras_scaled.storage import Location


def attach_metadata(model: Any, text: str | None) -> Any:
    """Return `model`, with `save` and `save_weights` patched to store `text` unless it is None."""
    if text is not None:
        model._keras_scaled_attachment = text
        for method in ("save", "save_weights"):
            setattr(model, method, partial(_save_model, model, method))
    return model


def get_attached_metadata(model: Any) -> str | None:
    return getattr(model, "_keras_scaled_attachment", None)


def read_stored_metadata(path: Path) -> bytes | None:
    """Return the metadata in the model file at `path`, or None if it has none or is unreadable."""
    with suppress(OSError, KeyError, zipfile.BadZipFile):
        if path.suffix == ".h5":
            import h5py  # slow to import, and a prediction needs none

            with h5py.File(path) as file:
                return file[MODEL_METADATA.file][()]
        return (zipfile.Path(path) / MODEL_METADATA.file).read_bytes()
    return None


def _save_model(model: Any, method: str, filepath: Location, *args: Any, **kwargs: Any) -> None:
    """Call the stock `method`, then append the metadata if it wrote to `filepath`."""
    path = Path(filepath)
    previous_mtime = path.is_file() and path.stat().st_mtime_ns
    getattr(type(model), method)(model, filepath, *args, **kwargs)
    if not path.is_file() or path.stat().st_mtime_ns == previous_mtime:
        return
    if path.name.endswith(".weights.h5"):
        import h5py

        with h5py.File(path, "a") as file:
            file[MODEL_METADATA.file] = get_attached_metadata(model)
    elif zipfile.is_zipfile(path):
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(MODEL_METADATA.file, get_attached_metadata(model) or "")
