"""Validate and lock the output directory of a run or an experiment."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from keras_scaled.errors import InputError
from keras_scaled.formats import CHECKPOINT, RUN_RESULT, FileFormat
from keras_scaled.storage import create_directory

DEFAULT_PARENT = Path("runs")


def has_progress(directory: Path) -> bool:
    """Return whether `directory` contains a result, checkpoint or trial to resume from."""
    patterns = (RUN_RESULT.file, CHECKPOINT.file, "trials/*.json", "trials/*/*")
    return any(any(directory.glob(pattern)) for pattern in patterns)


def read_marker(directory: Path, marker: FileFormat) -> dict[str, Any] | None:
    """Return the content of the `marker` file, or None if `directory` is new or empty.

    Raise InputError if it contains other files without a valid marker.
    """
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file: pass a new or empty directory as --out.")
    if all(path.name.startswith(".") for path in directory.glob("*")):
        return None
    if marker.detect_version(directory) is None:
        raise InputError(f"{directory} holds other files: pass a new or empty directory as --out.")
    return marker.read(directory)


def check_no_differences(kind: str, directory: Path, differences: list[str]) -> None:
    """Raise InputError if the stored run or experiment has any `differences` from this one."""
    if differences:
        raise InputError(
            f"{directory} holds a different {kind}: {'; '.join(differences)}. Pass another --out."
        )


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. The OS releases it if this process is killed."""
    lock_path, created = directory / ".lock", not directory.exists()
    with create_directory(directory):
        try:
            lock = filelock.FileLock(lock_path).acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"Another process is training in {directory}: wait, or pass another --out."
            ) from None
        try:
            with lock:
                yield
        finally:
            if created and set(directory.iterdir()) == {lock_path}:
                lock_path.unlink()
