"""The ways in which earlier formats may have listed a source. A stored fingerprint tells which."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from keras_scaled.data.config import DataConfig
from keras_scaled.data.sources import layouts
from keras_scaled.data.sources.directories import list_files
from keras_scaled.data.sources.dispatch import open_source, split_options
from keras_scaled.data.sources.examples import Examples, FileExamples, index_splits
from keras_scaled.data.sources.names import (
    SPLIT_NAMES,
    normalize_path,
    read_wordnet,
    split_words,
    unify_spellings,
)
from keras_scaled.errors import InputError
from keras_scaled.storage import Location

# Where today's validation and test images were: in the same split, in training, or left out.
_FATES = list(product(("val", "train", ""), ("test", "train", "")))


def iterate_listings(location: Location, config: DataConfig) -> Iterator[Examples]:
    """Yield today's examples of a source, and then each earlier variant of them."""
    with suppress(InputError):
        examples = open_source(location, config)
        if isinstance(examples, Examples):
            yield from _vary_splits_and_groups(examples)
            if os.fspath(location).startswith("tfds:"):  # ImageNet's classes had no names.
                synsets = {name: synset for synset, name in read_wordnet().items()}
                yield replace(
                    examples, class_names=[synsets.get(x, x) for x in examples.class_names]
                )
    if (root := Path(split_options(location)[0]).expanduser()).is_dir():
        with suppress(InputError):
            yield from _list_directories(root)


def _vary_splits_and_groups(examples: Examples) -> Iterator[Examples]:
    """Earlier readers detected at most one group column, and fewer split markers."""
    splits = np.empty(len(examples.labels), object)
    for split, indices in examples.parts.items():
        splits[indices] = split
    path_order = np.argsort([name.replace("/", "\0") for name in examples.names])
    for val, test in _FATES:
        moved = np.select([splits == "val", splits == "test"], [val, test], "train")
        parts = {x: np.flatnonzero(moved == x) for x in ("train", "val", "test") if x in moved}
        variants = [_arrange(examples, {"train": np.arange(len(moved))})] if all(moved) else []
        for variant in variants:  # A table beside class directories left their order as it was.
            variant.parts = parts
        for order in (np.arange(len(moved)), path_order):
            variants.append(_arrange(examples, {x: order[moved[order] == x] for x in parts}))
        for variant in variants:
            variant.subdirectories, variant.ignores_directories = [], False
            for groups in [*({name: x} for name, x in variant.groups.items()), {}]:
                variant.groups = groups
                for variant.listed in (True,) if groups else (True, False):
                    yield variant


def _list_directories(root: Path) -> Iterator[Examples]:
    """Earlier readers took each directory for a class, where some are now left out or refused."""
    images = list_files(root)[0]
    everything = FileExamples(
        class_names=[],
        labels=np.zeros(len(images), np.int32),
        names=[normalize_path("/".join(parts)) for parts in images],
        parts={},
        images=[root.joinpath(*parts) for parts in images],
    )
    for depth, has_inner_splits in ((1, False), (1, True), (2, False), (3, False)):
        inner = layouts.find_inner_splits(images) if has_inner_splits else {}
        members: dict[str, list[int]] = {"train": [], "val": [], "test": []}
        for index, parts in enumerate(images):
            outer = [
                SPLIT_NAMES[x] for x in split_words(parts[0]) if x in SPLIT_NAMES and x != "dev"
            ]
            if len(parts) > depth and (outer or depth == 1):
                members[outer[-1] if depth > 1 else inner.get(parts[:-1], "train")].append(index)
        examples = _arrange(everything, {x: np.array(y) for x, y in members.items() if y})
        paths = [images[index] for indices in members.values() for index in indices]
        examples.inner_paths = [parts[depth:-1] for parts in paths]
        names = [normalize_path(parts[depth - 1]) for parts in paths]
        for classes in (list(map(unify_spellings(names)[0].get, names)), names):
            class_names, labels = np.unique(np.array(classes, object), return_inverse=True)
            examples.class_names, examples.labels = class_names.tolist(), labels.astype(np.int32)
            yield examples


def _arrange(examples: Examples, parts: dict[str, np.ndarray]) -> Examples:
    """Return the examples in `parts`, one split after another."""
    indices = np.concatenate([np.empty(0, np.intp), *parts.values()])
    arranged = examples.select(indices)
    arranged.digests = examples.digests[indices]  # Each file is read once for all variants.
    arranged.parts = index_splits({split: len(part) for split, part in parts.items()})
    return arranged
