"""Sources with one directory of image files per class, with or without split directories."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from keras_scaled.data.decode.listing import (
    is_generated_output,
    is_image,
    list_directory,
    walk_files,
)
from keras_scaled.data.sources import layouts
from keras_scaled.data.sources.examples import FileExamples, index_splits
from keras_scaled.data.sources.exclusions import drop_non_examples
from keras_scaled.data.sources.layouts import PathParts
from keras_scaled.data.sources.names import normalize_path, unify_spellings
from keras_scaled.data.sources.patterns import advise_file_name_pattern
from keras_scaled.errors import InputError
from keras_scaled.messages import format_name_list


def read_directory(root: Path, used_tables: Collection[str]) -> FileExamples:
    """Read a source whose class directories give the labels.

    `used_tables` names the tables that are already known not to hold the labels.
    """
    all_images, others = list_files(root)
    tables = [p for p in others if len(p) < 3 and p[-1].lower().endswith(layouts.TABLE_SUFFIXES)]
    names, exclusions = drop_non_examples(["/".join(parts) for parts in all_images])
    images = [tuple(name.split("/")) for name in names]
    by_split, unassigned, depth = _assign_splits(root, layouts.find_wrapper(root, images), images)
    included = [parts for members in by_split.values() for parts in members]
    if not included:
        table_names = format_name_list("/".join(table) for table in tables)
        advice = "Put each in a directory named after its class. "
        advice += advise_file_name_pattern(list(map(_format_path, images)))
        raise layouts.AmbiguousLayoutError(
            f"The images in {root.joinpath(*unassigned[0][:-1])} are not in class directories. "
            + (f"Their labels may be in {table_names}. {layouts.TABLE_ADVICE} " if tables else "")
            + advice
        )

    prefixes = {parts[:depth] for parts in included}
    parents = {root.joinpath(*parts[:-1]) for parts in prefixes}
    directories = [
        path for parent in sorted(parents) for path in list_directory(parent) if path.is_dir()
    ]
    relative = (path.parts[len(root.parts) :] for path in directories)
    with_images = {parts[:depth] for parts in all_images}
    excluded = {
        "images outside the class directories": unassigned,
        "files that are not images": [parts for parts in others if parts[:depth] in prefixes],
        "directories without images": [parts for parts in relative if parts not in with_images],
    }
    notices = exclusions + [
        f"Left out {kind} ({len(paths)}): {format_name_list(map(_format_path, paths))}."
        for kind, paths in excluded.items()
        if paths
    ]

    classes = [_format_path(parts[depth - 1 : depth]) for parts in included]
    spelling, merged = unify_spellings(classes)
    classes, notices = [spelling[name] for name in classes], notices + merged
    unread = [] if used_tables else [table for table in tables if table[:depth] not in prefixes]
    layouts.check_not_shards(root, sorted(set(classes)), unread)
    layouts.check_not_splits(root, included, depth - 1)
    indices = {name: index for index, name in enumerate(sorted(set(classes)))}
    return FileExamples(
        class_names=list(indices),
        labels=np.array([indices[name] for name in classes], np.int32),
        names=[_format_path(parts) for parts in included],
        parts=index_splits({name: len(x) for name, x in by_split.items() if x}),
        notices=notices,
        images=[root.joinpath(*parts) for parts in included],
        inner_paths=[parts[depth:-1] for parts in included],
    )


def list_files(root: Path) -> tuple[list[PathParts], list[PathParts]]:
    """Return the relative paths of the images below `root`, and those of the other files."""
    images: list[PathParts] = []
    others: list[PathParts] = []
    for path in walk_files(root):
        image = is_image(path)
        if not image and not path.exists():
            raise InputError(
                f"{path} is a link to {path.readlink()}, which is missing. Fix or remove it."
            )
        if not (image and is_generated_output(path)):
            (images if image else others).append(path.parts[len(root.parts) :])
    if not images:
        raise InputError(f"There are no images in {root}. Use one directory per class.")
    return images, others


def _assign_splits(
    root: Path, wrapper: PathParts, images: list[PathParts]
) -> tuple[dict[str, list[PathParts]], list[PathParts], int]:
    """Return the images of each split, those outside any class, and the class directory depth."""
    outside = [parts for parts in images if parts[: len(wrapper)] != wrapper]
    images = [parts[len(wrapper) :] for parts in images if parts[: len(wrapper)] == wrapper]
    root = root.joinpath(*wrapper)
    candidates = layouts.find_split_words(images)
    if not layouts.have_same_stem(candidates, images):
        candidates = {}
    outer = layouts.find_outer_splits(root, images, candidates)
    inner = layouts.find_inner_splits(images) if not outer else {}
    depth = 2 if outer else 1
    # Archives often repeat a directory's name inside it: seg_train/seg_train/forest.
    if outer and all(p[1] == p[0] and len(p) > 3 for p in images if p[0] in outer):
        depth = 3
    by_split: dict[str, list[PathParts]] = {"train": [], "val": [], "test": []}
    unassigned = outside
    for parts in images:
        split = outer.get(parts[0]) if outer else inner.get(parts[:-1], "train")
        (by_split[split] if split and len(parts) > depth else unassigned).append(wrapper + parts)
    depth += len(wrapper)
    train_paths = [parts[depth - 1 :] for parts in by_split["train"]]
    layouts.check_shared_subdirectories(root, train_paths, depth - 1)
    return by_split, unassigned, depth


def _format_path(parts: PathParts) -> str:
    return normalize_path("/".join(parts))
