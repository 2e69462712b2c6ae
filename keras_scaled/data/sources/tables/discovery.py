"""Find the tables that describe a source's images, and the directory that their paths start at."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from keras_scaled.data.decode.listing import scan_directory
from keras_scaled.data.sources.exclusions import is_annotation_directory
from keras_scaled.data.sources.layouts import is_generic_name
from keras_scaled.data.sources.names import parse_split_name, split_words
from keras_scaled.data.sources.tables.path_resolver import PathResolver, is_annotation_path
from keras_scaled.data.sources.tables.readers.table_reader import (
    JSON_SUFFIXES,
    SUFFIXES,
    Table,
    normalize_heading,
    open_table,
)
from keras_scaled.errors import InputError
from keras_scaled.messages import format_name_list

_NOT_LABELS = {"submission", "predictions", "readme", "license", "licence", "credits"}
# The output columns of `predict` and `audit`, which may have been saved beside the photos.
_OUTPUT_HEADINGS = ({"file", "label", "score"}, {"file", "problem", "suggested"})
_MAX_TABLES, _MAX_PARENTS = 20, 2


def open_source_table(path: Path) -> tuple[Table, PathResolver]:
    """Open a table whose images lie below it, or beside a directory such as "annotations"."""
    resolver = PathResolver(path.parent)
    table, path = open_table(path, "", resolver), Path(os.path.abspath(path))  # noqa: PTH100
    if _lists_photos(table):
        return table, resolver
    for root in path.parents[1 : 1 + _MAX_PARENTS]:
        directory = path.parent.relative_to(root)
        is_metadata = is_annotation_directory(directory.parts[0])
        if is_metadata or (root == path.parents[1] and _has_image_directory(root)):
            parent_resolver = PathResolver(root)
            if _lists_photos(candidate := open_table(path, directory.as_posix(), parent_resolver)):
                return candidate, parent_resolver
    return table, resolver


def find_tables(
    resolver: PathResolver, directories: Iterable[str]
) -> tuple[list[Table], list[str]]:
    """Return the tables that list some of the images, and a notice about the other tables.

    `directories` are relative to the resolver's root.
    """
    tables, unused = [], []
    for directory in directories:
        for path in _list_table_files(Path(os.path.normpath(resolver.root / directory))):
            # Outside the source, JSON is far more often a program's output than a table.
            if directory.startswith("..") and path.suffix.lower() in JSON_SUFFIXES:
                continue
            try:
                table = open_table(path, directory, resolver)
            except (InputError, OSError):
                unused.append(f"{directory}/{path.name}".lstrip("/"))
                continue
            keys = set(map(normalize_heading, table.headings))
            if any(headings <= keys for headings in _OUTPUT_HEADINGS):
                continue
            if _describes_images(table):
                tables.append(table)
            else:
                unused.append(table.name)
    unused = [name for name in unused if not name.startswith("..") or _has_split_word(name)]
    notice = f"Did not use {format_name_list(unused)}. To see why, give such a file as the source."
    return tables, [notice] if unused else []


def list_subdirectories(root: Path) -> list[str]:
    """Return the source itself, its directories, and those such as "data/train"."""
    top_names = [entry.name for entry in scan_directory(root) if entry.is_dir()]
    nested = (
        f"{top}/{x.name}"
        for top in filter(is_generic_name, top_names)
        for x in scan_directory(root / top)
        if x.is_dir() and parse_split_name(x.name)
    )
    return ["", *top_names, *nested]


def list_parent_directories(root: Path) -> list[str]:
    """Return the directories around a source such as "imgs/train" that may hold its tables."""
    parents, directory = list[str](), root.resolve()
    for depth in range(1, _MAX_PARENTS + 1):
        if not is_generic_name(directory.name):
            break
        directory, parent = directory.parent, "/".join([".."] * depth)
        with suppress(InputError):  # A parent directory need not be readable.
            siblings = [
                x.name for x in scan_directory(directory) if is_annotation_directory(x.name)
            ]
            # "labels" belongs to this dataset, but "split_study_2" may be another one.
            siblings = [name for name in siblings if re.fullmatch("(?i)[a-z]+", name)]
            parents += [parent, *(f"{parent}/{name}" for name in siblings)]
    return parents


def _list_table_files(directory: Path) -> Iterator[Path]:
    """Return the files in `directory` that may be label tables."""
    files = []
    with suppress(InputError):
        files = [
            entry
            for entry in scan_directory(directory)
            if entry.name.lower().endswith((*SUFFIXES, ".xml"))
        ]
    if len(files) > _MAX_TABLES:  # Those are the images' captions or boxes.
        files = [
            entry for entry in files if not entry.name.lower().endswith((".txt", ".json", ".xml"))
        ]
    return (Path(x) for x in files[:_MAX_TABLES] if _NOT_LABELS.isdisjoint(split_words(x.name)))


def _describes_images(table: Table) -> bool:
    """Return whether `table` lists images, unlike a list of classes or a JSON sidecar file."""
    file_count = max(map(len, table.files), default=0)
    if table.names_directories:
        return table.lists_images and file_count > 2 and len(table.headings) > 1
    return table.lists_images and (file_count > 1 or table.path.suffix not in JSON_SUFFIXES)


def _has_split_word(name: str) -> bool:
    return not {"test", "val", "split"}.isdisjoint(split_words(name))


def _lists_photos(table: Table) -> bool:
    return any(not is_annotation_path(name) for names in table.files for name in names)


def _has_image_directory(root: Path) -> bool:
    with suppress(InputError):
        return any(is_generic_name(entry.name) and entry.is_dir() for entry in scan_directory(root))
    return False
