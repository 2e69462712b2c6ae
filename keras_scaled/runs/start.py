"""Locate a run's directory, and reserve it by recording the run's settings and data."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_scaled.data.source import Source
from keras_scaled.data.sources.examples import Examples
from keras_scaled.data.sources.unlabeled import (
    compute_directory_fingerprint,
    compute_rows_fingerprint,
)
from keras_scaled.data.splits.manifest import SplitManifest
from keras_scaled.errors import InputError
from keras_scaled.formats import MODEL, RECIPE, RUN_START
from keras_scaled.messages import warn
from keras_scaled.recipe.files import read_recipe, to_toml
from keras_scaled.recipe.identity import compute_identity, describe_differences
from keras_scaled.recipe.schema import Recipe
from keras_scaled.runs.directory import DEFAULT_PARENT, check_no_differences, has_progress
from keras_scaled.runs.manifest import read_manifest, write_manifest
from keras_scaled.runs.metadata import ModelMetadata, decode_keys
from keras_scaled.runs.migrations.run import iterate_earlier_directories, read_run_record
from keras_scaled.runs.migrations.source import restore_source
from keras_scaled.runs.run import Run, is_finished, read_run
from keras_scaled.storage import Location, find_unused_path, hash_json, write_text


class RunLocation(NamedTuple):
    """A run's directory and data. On resume, `source` carries the run's original split."""

    directory: Path
    source: Source
    fingerprint: str
    finished_run: Run | None


def locate_run(recipe: Recipe, name: str, out: Location | None) -> RunLocation:
    """Return the location of a run in `out`, or by default in `runs/NAME-HASH`.

    Raises:
        InputError: the directory holds anything but this run.
    """
    compute_directory_fingerprint.cache_clear()
    directory = None if out is None else Path(out).expanduser()
    candidates = [directory] if directory else iterate_earlier_directories(name, RUN_START, recipe)
    for candidate in candidates:
        record = read_run_record(candidate)
        if not record or not has_progress(candidate):
            continue
        if out is None and _compare_settings(record, recipe):
            continue
        version, fingerprint = record["format"], record["fingerprint"]
        if source := restore_source(recipe.data, recipe.data_config, version, fingerprint):
            directory = candidate
            is_resumed = True
            break
    else:  # There is nothing to resume.
        source = Source(recipe.data)
        fingerprint = source.open(recipe.data_config).fingerprint
        default = _get_default_directory(recipe, name, fingerprint)
        is_resumed = out is None and has_progress(default) and not is_finished(default)
    # Rows with no label extend the fingerprint, unless the run has started without that.
    if rows_fingerprint := _compute_rows_fingerprint(recipe, source):
        if is_resumed:
            warn("This run keeps its images. To add the rows with no label, pass another --out.")
        else:
            fingerprint = hash_json(fingerprint, rows_fingerprint)
    directory = directory or _get_default_directory(recipe, name, fingerprint)
    run = find_finished_run(directory, recipe, fingerprint)
    if has_progress(directory) and not run:
        source = replace(source, manifest=read_manifest(directory))
    return RunLocation(directory, source, fingerprint, run)


def _get_default_directory(recipe: Recipe, name: str, fingerprint: str) -> Path:
    return DEFAULT_PARENT / f"{name}-{hash_json(compute_identity(recipe), fingerprint)[:8]}"


def _compute_rows_fingerprint(recipe: Recipe, source: Source) -> str:
    """Return a hash of the rows with no label that `recipe` can train on, or "" for none."""
    if not recipe.teacher:
        return ""
    config = source.configure(recipe.data_config)
    examples = source.open(config)
    return compute_rows_fingerprint(examples, config.seed) if isinstance(examples, Examples) else ""


def find_finished_run(directory: Path, recipe: Recipe, fingerprint: str) -> Run | None:
    """Return the finished run in `directory`, if any. Raise InputError if it has other content."""
    if (record := read_run_record(directory)) is None:
        return None
    mismatches = ["the data set's images or labels differ"] * (record["fingerprint"] != fingerprint)
    check_no_differences("run", directory, mismatches + _compare_settings(record, recipe))
    if is_finished(directory) and not (directory / MODEL).exists():
        raise InputError(f"The run in {directory} is missing its {MODEL}: pass another --out.")
    return read_run(directory) if is_finished(directory) else None


def record_start(
    directory: Path,
    recipe: Recipe,
    fingerprint: str,
    metadata: ModelMetadata,
    manifest: SplitManifest,
) -> None:
    """Write a new run's record, manifest and recipe. A resumed run must have the stored split."""
    settings = compute_identity(recipe)
    if not has_progress(directory):
        record = {"fingerprint": fingerprint, "weights": recipe.weights}
        record |= {"teacher": recipe.teacher} if recipe.teacher else {}
        RUN_START.write(directory, record | {"settings": settings} | metadata.data_fields)
        write_manifest(directory, manifest)
    recorded_keys = decode_keys(RUN_START.read(directory)["trained"])
    trained_files = np.intersect1d(recorded_keys, manifest.file_keys)
    if not np.isin(trained_files, metadata.trained_keys).all():
        difference = "its images were split with another seed or val_fraction"
        check_no_differences("run", directory, [difference])
    path, stored = directory / RECIPE.file, None
    with suppress(InputError):
        stored = read_recipe(path)
    if stored != recipe:
        if stored and stored.unlabeled:  # The directory may have moved.
            stored = stored.model_copy(update={"unlabeled": recipe.unlabeled})
        if path.exists() and (stored is None or compute_identity(stored) != settings):
            path.rename(find_unused_path(directory, "recipe-edited", ".toml"))
        write_text(path, to_toml(recipe))


def _compare_settings(record: Mapping[str, Any], recipe: Recipe) -> list[str]:
    """Return a description of each setting in which `recipe` differs from the recorded one."""
    new = compute_identity(recipe)
    old = record.get("settings", new)
    # A finished run no longer needs the files that it started from.
    for key, file in (("weights", recipe.weights_file), ("teacher", recipe.teacher_file)):
        if getattr(recipe, key) == record.get(key) and not file:
            new[key] = old.get(key)
    return describe_differences(old, new)
