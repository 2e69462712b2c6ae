"""A source's labeled images, listed but not yet decoded or split."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash

from keras_scaled.data.decode.pixel_range import UNSET_RANGES, PixelRanges
from keras_scaled.data.threads import map_in_threads
from keras_scaled.formats import FINGERPRINT_VERSION
from keras_scaled.storage import hash_content, hash_json

DIRECTORY_GROUPS, PATTERN_GROUPS = "directory names", ":group_pattern="
"""The keys in `Examples.groups` of the groups that no column gives."""


@dataclass(frozen=True)
class UnlabeledRows:
    """What a source's tables say about the files that are not examples, by their relative names.

    Attributes:
        root: the resolved directory that the names start at, if the source has one.
        files: the path of each file whose row has no label.
        held_out: the files that a table assigns to the validation or test split.
        groups: for each group column, the group of each file.
    """

    root: Path | None = None
    files: dict[str, Path] = field(default_factory=dict)
    held_out: frozenset[str] = frozenset()
    groups: dict[str, dict[str, str]] = field(default_factory=dict)


@dataclass(kw_only=True)
class Examples:
    """Every image of a source.

    Attributes:
        images: pixels in `ArrayExamples`, and encoded files in `FileExamples`.
        labels: indices into `class_names`, or multi-hot rows for multi-label data.
        parts: the example indices of each split that the source itself defines.
        numbered: the source names no classes, so `class_names` are its label numbers.
        notices: messages for the user about what was inferred or excluded.
        inner_paths: each image's directories below its class directory, if the source has any.
        columns: the width of the labels, if they are one-hot rows.
        groups: for each group column, each image's patient, site or video, or "" for none.
        subdirectories: the directory that each image is held out with, or "" for none.
        listed: a table gives the splits or the groups, so the names do not show them.
        ignores_directories: the user turned off groups that the directories would give.
        missing: the table row that lists each missing file, by file name.
        group_pattern: the value of `:group_pattern=`, or "".
        unlabeled_rows: the files that only distillation can use. `fingerprint` omits them.
    """

    images: Any
    class_names: list[str]
    labels: np.ndarray
    names: list[str]
    parts: dict[str, np.ndarray]
    numbered: bool = False
    notices: list[str] = field(default_factory=list)
    inner_paths: list[tuple[str, ...]] | None = None
    columns: int | None = None
    groups: dict[str, list[str]] = field(default_factory=dict)
    subdirectories: list[str] = field(default_factory=list)
    listed: bool = False
    ignores_directories: bool = False
    missing: dict[str, str] = field(default_factory=dict)
    group_pattern: str = ""
    unlabeled_rows: UnlabeledRows = UnlabeledRows()

    @property
    def multi_label(self) -> bool:
        return self.labels.ndim == 2

    def select(self, indices: np.ndarray) -> Self:
        """Return the examples at `indices`, in that order.

        The result has no `unlabeled_rows`, so a run of an earlier format resumes without them.
        """

        def take(values: Any) -> Any:
            if isinstance(values, np.ndarray):
                return values[indices]
            return values and [values[index] for index in indices]

        parts = {name: np.flatnonzero(np.isin(indices, x)) for name, x in self.parts.items()}
        return replace(
            self,
            parts={name: part for name, part in parts.items() if len(part)},
            groups={name: take(values) for name, values in self.groups.items()},
            images=take(self.images),
            labels=take(self.labels),
            names=take(self.names),
            inner_paths=take(self.inner_paths),
            subdirectories=take(self.subdirectories),
            unlabeled_rows=UnlabeledRows(),
        )

    def select_classes(self, indices: np.ndarray) -> Self:
        """Return only the examples of the classes at the ascending `indices`, relabeled from 0."""
        if self.multi_label:
            subset = self.select(np.flatnonzero(self.labels[:, indices].any(1)))
            labels = subset.labels[:, indices]
        else:
            subset = self.select(np.flatnonzero(np.isin(self.labels, indices)))
            labels = np.searchsorted(indices, subset.labels).astype(np.int32)
        class_names = [self.class_names[label] for label in indices]
        subset.unlabeled_rows = self.unlabeled_rows
        # The labels are no longer the source's numbers.
        return replace(subset, class_names=class_names, labels=labels, numbered=False)

    @cached_property
    def digests(self) -> np.ndarray:
        """The SHA-256 of each file or array, as four uint64."""
        if isinstance(self.images, np.ndarray):
            hashes = [hash_content(image.data) for image in self.images]
        else:
            hashes = map_in_threads(_hash_file, self.images, "Reading files")
        return np.frombuffer(bytes.fromhex("".join(hashes)), "<u8").reshape(-1, 4)

    @property
    def fingerprint(self) -> str:
        """A hash of the images, labels, names and any splits and groups that a table defines."""
        # Names are hashed because they set the order, and a resumed run needs the same order.
        parts = {name: indices.tolist() for name, indices in self.parts.items()}
        # Groups from directories follow from the names.
        columns = [values for name, values in self.groups.items() if name != DIRECTORY_GROUPS]
        groups = columns[0] if len(columns) == 1 else columns or None
        extras: list[object] = [groups, parts] if self.listed else []
        extras += ["directories ignored"] if self.ignores_directories else []
        metadata_hash = hash_values([self.class_names, self.names, *extras]).encode()
        content = self.labels.astype("<i4").tobytes() + self.digests.tobytes()
        return hash_content(metadata_hash + content)


@dataclass(kw_only=True)
class ArrayExamples(Examples):
    """Images of one size, as uint8 `[N, H, W, 1 or 3]`, and their source's pixel ranges."""

    images: np.ndarray
    pixel_ranges: PixelRanges = UNSET_RANGES

    @cached_property
    def keys(self) -> np.ndarray:
        """Each image's `hash_pixels` key, taken from its digest unless it is gray stored as RGB."""
        keys, images = self.digests[:, 0].copy(), self.images
        if images.shape[3] == 3:
            middle = images[:, images.shape[1] // 2]
            for index in np.flatnonzero((middle[..., 0] == middle[..., 1]).all(1)):
                keys[index] = hash_pixels(images[index])
        return keys


class FileExamples(Examples):
    """Encoded images, on disk or in memory."""

    images: Sequence[Path | bytes]


def hash_values(description: object) -> str:
    """Return a stable hash of the JSON-serializable `description`."""
    return hash_json(FINGERPRINT_VERSION, description)


def index_splits(sizes: dict[str, int]) -> dict[str, np.ndarray]:
    """Return the indices of splits of these `sizes` that are stored consecutively."""
    ends = np.cumsum(list(sizes.values()))
    return {name: np.arange(end - sizes[name], end) for name, end in zip(sizes, ends, strict=True)}


def generate_names(sizes: dict[str, int]) -> list[str]:
    """Return names such as "test[12]", for images that have no file name."""
    return [f"{name}[{index}]" for name, size in sizes.items() for index in range(size)]


def hash_pixels(image: np.ndarray, quick: bool = False) -> int:
    """Return a 64-bit hash of `image` `[H, W, C]` that is independent of its storage format.

    The hash is xxHash with `quick`, and otherwise truncated SHA-256.
    """
    # A sparse sample of pixels rules out most color images cheaply.
    if image.shape[2] == 3 and _is_gray(image[::16, ::16]) and _is_gray(image):
        image = image[..., 0]
    content = np.ascontiguousarray(image).data
    if quick:
        return xxhash.xxh3_64_intdigest(content)
    return int.from_bytes(bytes.fromhex(hash_content(content))[:8], "little")


def _is_gray(image: np.ndarray) -> bool:
    # One comparison of all channels would loop over two samples at a time.
    return all(np.array_equal(image[..., 0], image[..., channel]) for channel in (1, 2))


def _hash_file(file: Path | bytes) -> str:
    try:
        return hash_content(file)
    except OSError:  # Decoding reports it, with the cause, among the other unreadable files.
        return hash_content(b"")
