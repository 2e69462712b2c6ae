"""Cache a class subset of a streamed dataset, so that no epoch reads the other classes."""

import json
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import tensorflow as tf
from filelock import FileLock

from keras_scaled.data.threads import map_in_threads
from keras_scaled.errors import InputError
from keras_scaled.messages import warn
from keras_scaled.storage import get_cache_directory

_COUNTS_FILE = "counts.json"

CachedShards = dict[str, tuple[list[str], list[int]]]
"""By split: a file for each of the original ones, and the number of records in each."""


def cache_subset(
    key: str, files: Mapping[str, Sequence[str]], predicate: Callable[[tf.Tensor], tf.Tensor]
) -> CachedShards:
    """Return cached copies of `files` with only the records that `predicate` selects.

    `predicate` returns a mask over a batch of records. `key` identifies the dataset and subset.
    """
    directory = get_cache_directory() / f"subset-{key[:24]}"
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_suffix(".lock")):
            if not (directory / _COUNTS_FILE).is_file():
                warn("Copying these classes to %s, which reads the whole dataset once.", directory)
                _copy_records(files, predicate, directory)
    except (OSError, tf.errors.ResourceExhaustedError) as error:
        raise InputError(
            f"Cannot cache the chosen classes in {directory} ({error}). Set KERAS_SCALED_CACHE "
            "to a directory with enough free space."
        ) from None
    counts = json.loads((directory / _COUNTS_FILE).read_text())
    return {
        split: ([str(directory / f"{split}-{n}") for n in range(len(sizes))], sizes)
        for split, sizes in counts.items()
    }


def _copy_records(
    files: Mapping[str, Sequence[str]], predicate: Callable[[tf.Tensor], tf.Tensor], directory: Path
) -> None:
    """Write the selected records and their counts to `directory`, atomically."""

    def copy_file(job: tuple[str, Path]) -> int:
        count = 0
        with tf.device("CPU"), tf.io.TFRecordWriter(str(job[1])) as writer:
            for records in tf.data.TFRecordDataset(job[0]).batch(64):
                for record in records.numpy()[predicate(records).numpy()]:
                    writer.write(record)
                    count += 1
        return count

    with tempfile.TemporaryDirectory(prefix=".partial-", dir=directory.parent) as temporary:
        (staged := Path(temporary, "subset")).mkdir()
        jobs = {
            split: [(file, staged / f"{split}-{n}") for n, file in enumerate(items)]
            for split, items in files.items()
        }
        counts = {
            split: map_in_threads(copy_file, jobs[split], "Copying records") for split in jobs
        }
        (staged / _COUNTS_FILE).write_text(json.dumps(counts))
        shutil.rmtree(directory, ignore_errors=True)
        staged.rename(directory)
