"""Maintain `best/`, a complete copy of the best run so far."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from keras_scaled.formats import RUN_START
from keras_scaled.messages import warn
from keras_scaled.storage import PARTIAL_PREFIX, find_unused_path, hash_content

BEST_DIRECTORY = "best"


def copy_best_run(run: Path, other_runs: Iterable[Path], directory: Path) -> None:
    """Copy `run` to `best/`. The previous copy is deleted only if it equals one of `other_runs`."""
    best, partial_copy = directory / BEST_DIRECTORY, directory / (PARTIAL_PREFIX + BEST_DIRECTORY)
    marker = best / RUN_START.file
    if marker.is_file() and marker.read_bytes() == (run / RUN_START.file).read_bytes():
        return
    shutil.rmtree(partial_copy, ignore_errors=True)
    shutil.copytree(run, partial_copy)
    if not best.exists():
        partial_copy.rename(best)
        return
    is_copy = _hash_files(best) in map(_hash_files, other_runs)
    previous = best.rename(find_unused_path(directory, f"{BEST_DIRECTORY}-earlier", ""))
    partial_copy.rename(best)
    if is_copy:
        shutil.rmtree(previous)
    else:
        warn("%s was changed, so it is kept as %s.", best, previous.name)


def _hash_files(directory: Path) -> dict[Path, str]:
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory): hash_content(path) for path in files}
