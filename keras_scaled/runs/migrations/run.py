"""Upgrade a run's `data.json`, and find the default directory that an earlier release gave it."""

import glob
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_scaled.formats import FORMAT_VERSION, RUN_START, FileFormat
from keras_scaled.recipe.identity import compute_identity
from keras_scaled.recipe.schema import Recipe
from keras_scaled.runs.directory import DEFAULT_PARENT, has_progress, read_marker
from keras_scaled.runs.migrations import format1


def read_run_record(directory: Path) -> dict[str, Any] | None:
    """Return a run's `data.json` with its `settings`, or None for a new or empty directory."""
    record = read_marker(directory, RUN_START)
    if record and record["format"] == 1 and (recipe := format1.read_run_recipe(directory)):
        return record | {"settings": compute_identity(recipe), "weights": recipe.weights}
    return record


def iterate_earlier_directories(stem: str, marker: FileFormat, recipe: Recipe) -> Iterator[Path]:
    """Yield the default directories with work of an earlier format, which hashed other values."""
    for directory in sorted(DEFAULT_PARENT.glob(f"{glob.escape(stem)}-{'?' * 8}")):
        version = marker.detect_version(directory)
        is_stale = version == 1 and format1.has_replaced_weights(recipe, directory / marker.file)
        if version in range(1, FORMAT_VERSION) and has_progress(directory) and not is_stale:
            yield directory
