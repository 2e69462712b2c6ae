"""Resolve a source string to its examples. Add new source types to `_open_location`."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from keras_scaled.data.config import DataConfig
from keras_scaled.data.sources.arrays import find_idx_files, read_idx, read_npz
from keras_scaled.data.sources.examples import Examples, FileExamples, hash_values
from keras_scaled.data.sources.groups import add_directory_groups, add_pattern_groups
from keras_scaled.data.sources.names import translate_synsets
from keras_scaled.data.sources.tables.columns.roles import DIRECTORY, ROLES
from keras_scaled.data.sources.tables.readers.table_reader import SUFFIXES
from keras_scaled.data.sources.tables.source import read_directory_or_tables, read_table
from keras_scaled.errors import InputError
from keras_scaled.messages import find_closest_match, warn
from keras_scaled.storage import Location

if TYPE_CHECKING:
    from keras_scaled.data.sources.streams import StreamedSource

SAMPLE = "sample"
"""The source name of the Fashion-MNIST sample that ships with the package."""

SAMPLE_FILE = Path(__file__).parents[1] / "sample" / "fashion_mnist.npz"
_DEFAULT_CONFIG = DataConfig()
OPTIONS = (*ROLES, "separator", "label_pattern", "group_pattern")
"""The options that may be appended to a source, as in `labels.csv:label=breed`."""

_OPTION_NAMES = "|".join(OPTIONS)
_SUFFIX = re.compile(rf"([:,]classes|:({_OPTION_NAMES}))=.*$")
# A regular expression may hold colons, so a value ends only where the next option starts.
_OPTION = re.compile(rf":({_OPTION_NAMES})=(.+?)(?=:[a-z_]+=|$)")


def split_options(source: Location) -> tuple[Location, str]:
    """Split `source` into its location and its options, such as `:classes=10` or `:label=breed`."""
    match = _SUFFIX.search(os.fspath(source))
    if not match:
        return source, ""
    location = match.string[: match.start()]
    return location if isinstance(source, str) else Path(location), match[0]


def open_source(
    source: Location, config: DataConfig = _DEFAULT_CONFIG, announce: bool = False
) -> "Examples | StreamedSource":
    """List the examples of `source` without decoding them. With `announce`, log its notices."""
    location, suffix = split_options(source)
    options, suffix = dict(_OPTION.findall(suffix)), _OPTION.sub("", suffix)
    subset = re.fullmatch(r":classes=(\d{1,9})(?::seed=(\d{1,9}))?", suffix)
    if suffix and not subset:
        raise InputError(
            f"Write a class subset as {location}:classes=10, or with :seed=1 after that, and a "
            f"table's column as {location}:label=breed."
        )
    dataset = _open_location(location, options, config)
    if options and not isinstance(dataset, FileExamples):
        raise InputError(f":{min(options)}= is for a table or a directory, not {location}.")
    if isinstance(dataset, FileExamples) and not os.fspath(location).startswith("tfds:"):
        dataset = _add_path_groups(dataset, options)
    for notice in dataset.notices if announce else ():
        warn(notice)
    if subset:
        dataset = _select_subset(dataset, location, int(subset[1]), int(subset[2] or 0))
    if os.fspath(location).startswith("tfds:"):
        dataset.class_names = translate_synsets(dataset.class_names)
    return dataset


def _add_path_groups(examples: FileExamples, options: dict[str, str]) -> FileExamples:
    """Add the groups in the images' paths, unless the user has chosen a column or none."""
    if "group_pattern" in options:
        return add_pattern_groups(examples, options["group_pattern"])
    grouped = add_directory_groups(examples)
    if options.get("group", DIRECTORY).casefold() == DIRECTORY or grouped is examples:
        return grouped
    return replace(examples, ignores_directories=True)


def _select_subset(
    dataset: "Examples | StreamedSource", location: Location, count: int, seed: int
) -> "Examples | StreamedSource":
    """Return the examples of `count` classes, chosen pseudorandomly by `seed`."""
    names = dataset.class_names
    if not 2 <= count <= len(names):
        raise InputError(f"classes must be from 2 to {len(names)} for {location}, not {count}.")
    # The order depends only on name and seed, so subsets of different sizes are nested.
    order = np.argsort([hash_values([seed, name]) for name in names])
    return dataset.select_classes(np.sort(order[:count]))


def _open_location(
    source: Location, options: dict[str, str], config: DataConfig
) -> "Examples | StreamedSource":
    """Open all classes of `source` with the reader for its type."""
    if source == SAMPLE:
        examples = read_npz(SAMPLE_FILE, config)
        if Path(SAMPLE).is_dir():
            examples.notices.append(f"Using the bundled sample. For your data, pass ./{SAMPLE}.")
        return examples
    if isinstance(source, str) and source.startswith("tfds:"):
        from keras_scaled.data.sources.tfds import read_tfds  # Importing tfds takes seconds.

        return read_tfds(source.removeprefix("tfds:"), config)
    path = Path(source).expanduser()
    if not source or not path.exists():
        if suffix := re.search(r":(\w+)=", os.fspath(source)):
            closest = find_closest_match(suffix[1], (*OPTIONS, "classes"))
            raise InputError(f"A source has no ending :{suffix[1]}=. The nearest is :{closest}=.")
        raise InputError(
            f"There is no file or directory '{source}'. A source is a directory of class "
            f"directories, a table, an .npz, a directory of idx files, tfds:NAME or '{SAMPLE}'."
        )
    if path.is_dir():
        if find_idx_files(path):
            return read_idx(path, config)
        return read_directory_or_tables(path, options, config)
    if path.suffix.lower() in (".xls", ".ods", ".numbers", ".parquet", ".xml"):
        raise InputError(f'{path} cannot be read: save it as .xlsx or as "CSV UTF-8".')
    if path.suffix.lower() in SUFFIXES:
        return read_table(path, options, config)
    return read_npz(path, config)
