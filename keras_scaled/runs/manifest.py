"""Write a run's split manifest, read it, and rebuild it for a run that has none."""

import zipfile
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from keras_scaled.data.splits.manifest import EMPTY_MANIFEST, SplitManifest
from keras_scaled.errors import InputError
from keras_scaled.formats import MANIFEST, RECIPE, RUN_START
from keras_scaled.messages import warn
from keras_scaled.recipe.files import read_recipe
from keras_scaled.runs.metadata import find_metadata
from keras_scaled.runs.run import resolve_run_directory
from keras_scaled.storage import Location, write_atomically


def write_manifest(run_directory: Path, manifest: SplitManifest) -> None:
    with write_atomically(run_directory / MANIFEST.file) as temporary, temporary.open("wb") as file:
        np.savez_compressed(
            file, format=MANIFEST.format, allow_pickle=False, **manifest.to_arrays()
        )


def read_manifest(run_directory: Path) -> SplitManifest | None:
    """Return the manifest that the run stored, or None if it has none."""
    path = run_directory / MANIFEST.file
    if not path.is_file():
        return None
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            stored_format, manifest = int(arrays["format"]), SplitManifest.from_arrays(arrays)
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"{path} is damaged.{MANIFEST.recovery_hint}") from None
    MANIFEST.check_version(path, stored_format)
    return manifest


def find_manifest(model: Location) -> SplitManifest:
    """Return the manifest of a run or its model file. It is empty for published weights.

    Where none is stored, it is rebuilt from the training images that the run's source still has.
    """
    directory = resolve_run_directory(model)
    if manifest := read_manifest(directory):
        return manifest
    if not (metadata := find_metadata(model)) or not len(metadata.trained_keys):
        return EMPTY_MANIFEST
    if (directory / RUN_START.file).is_file():
        from keras_scaled.data.evaluation_split import rebuild_manifest  # which imports TensorFlow

        with suppress(InputError):
            recipe = read_recipe(directory / RECIPE.file)
            config = replace(metadata.data_config, image_size=8, data_dir=recipe.data_dir)
            return rebuild_manifest(recipe.data, config, metadata.trained_keys)
    warn(
        f"{model} has no {MANIFEST.file}, and its training images cannot be found, so only exact "
        "copies of them are recognized. Give the directory of the run, with its data in place."
    )
    return EMPTY_MANIFEST
