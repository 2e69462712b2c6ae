"""Decode a source's images into a cache, and compute their keys and signatures."""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path

import numpy as np

from keras_scaled.data import cache
from keras_scaled.data.config import NO_AUGMENTATION, WHOLE_IMAGE, DataConfig
from keras_scaled.data.decode.opening import UnreadableImageError, pillow_settings
from keras_scaled.data.decode.parallel_decode import ParallelDecoder
from keras_scaled.data.decode.pixel_range import (
    LITERAL_RANGES,
    UNSET_RANGES,
    PixelStatistics,
    compute_statistics,
)
from keras_scaled.data.decode.preparing import prepare_array
from keras_scaled.data.labels import get_rarest_labels
from keras_scaled.data.records import CachedSplit
from keras_scaled.data.sources.examples import ArrayExamples, Examples, FileExamples, hash_pixels
from keras_scaled.data.sources.groups import get_identifying_groups
from keras_scaled.data.sources.sample_keys import SampleKeyedArrays
from keras_scaled.data.splits.manifest import (
    SPLIT_CODES,
    UNUSED,
    SplitManifest,
    hash_groups,
    hash_name,
)
from keras_scaled.data.splits.near_duplicates import (
    SIGNATURE_DTYPE,
    compute_signature,
    find_duplicate_pairs,
)
from keras_scaled.data.splits.partition import SplitIndices
from keras_scaled.data.threads import map_in_threads
from keras_scaled.errors import InputError
from keras_scaled.messages import warn

QUICK_KEY_PIXELS = 1_000_000
"""A larger image is identified by XXH3, because its SHA-256 takes nearly as long as decoding."""

MIN_SIGNATURE_SIDE = 48
"""Smaller images in arrays or tfds are benchmark data, and skip the near-duplicate search."""


class DecodedImages:
    """The decoded images of some splits of a source, and the files that failed to decode.

    Attributes:
        keys: a 64-bit content hash per example, equal for exact duplicates.
        signatures: a perceptual signature per example for near-duplicate search, or zeros.
        pixel_ranges: the ranges with which the images were converted.
        unreadable: the error message for each example index that failed.
    """

    def __init__(
        self,
        examples: Examples,
        parts: SplitIndices,
        config: DataConfig,
        trained_keys: np.ndarray,
        sign_images: bool = False,
    ) -> None:
        """Decode the examples in `parts`. `find_near_duplicates` requires `sign_images`."""
        assert isinstance(examples, ArrayExamples | FileExamples)
        self._examples, self._config, self._trained_keys = examples, config, trained_keys
        self.keys = np.zeros(len(examples.labels), np.uint64)
        self._alternate_keys = self.keys.copy()
        self.unreadable: dict[int, str] = {}
        self._views: list[tuple[cache.ImageStore, tuple[int, int], float | None]] = []
        self._rows = np.arange(len(examples.labels))
        self._aspects = np.ones(len(examples.labels), np.float32)
        self._sign_images, self._signed_indices = sign_images, list[int]()
        self.signatures = np.zeros(len(examples.labels), SIGNATURE_DTYPE)
        if isinstance(examples, ArrayExamples):
            self.keys[:], self.pixel_ranges = examples.keys, examples.pixel_ranges
            if self._has_quick_key(first := examples.images[0]) or self._needs_signature(0, first):
                for index, image in enumerate(examples.images):
                    self._store_key(index, image)
                    self._store_signature(index, image)
            if isinstance(examples, SampleKeyedArrays):
                self.keys[:], self._alternate_keys[:] = examples.sample_keys.T
            self._aspects *= examples.images.shape[2] / examples.images.shape[1]
            if _should_resize_lazily(examples.images, config.size):
                self._gathers, self._pending_crop = (
                    [cache.create_gather(examples.images)],
                    config.crop,
                )
                return
            order = self._allocate_views(parts, examples.images.shape[3])
            self._map(lambda i: self._store_image(i, examples.images[i]), order, "Resizing images")
        else:
            with pillow_settings:  # once, and not for each file
                self._decode(examples, parts)
        self._gathers = [store.gather for store, *_ in self._views]
        self._pending_crop, self._views = WHOLE_IMAGE, []

    def filter_readable(self, parts: SplitIndices) -> SplitIndices:
        """Return `parts` without the indices of unreadable files."""
        return {name: x[~np.isin(x, list(self.unreadable))] for name, x in parts.items()}

    def compute_sha256_keys(self) -> np.ndarray:
        """Return `keys`, with a SHA-256 for large images too. Every image is decoded again."""
        config = replace(self._config, image_size=1, augmentation=NO_AUGMENTATION)
        keys = DecodedImages(
            self._examples, self._examples.parts, config, self.keys
        )._alternate_keys
        return np.where(keys, keys, self.keys)

    def get_trained_mask(self) -> np.ndarray:
        """Return a mask of the examples whose pixel hash or file hash is in `trained_keys`."""
        keys = [self.keys, self._alternate_keys, self._examples.digests[:, 0]]
        return np.isin(keys, self._trained_keys).any(0)

    def find_near_duplicates(self, find_bursts: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Return the index pairs of near-duplicate, non-identical images, and their similarity."""
        indices = np.sort(np.array(self._signed_indices, np.intp))
        # Sort by key, so that the result depends on neither file names nor exact duplicates.
        distinct = indices[np.unique(self.keys[indices], return_index=True)[1]]
        labels = get_rarest_labels(self._examples.labels)[distinct]
        pairs, similarity = find_duplicate_pairs(self.signatures[distinct], find_bursts, labels)
        return distinct[pairs], similarity

    def create_manifest(
        self, parts: SplitIndices, holdout_keys: np.ndarray | None = None
    ) -> SplitManifest:
        """Return the manifest of the source's images, when they are split into `parts`."""
        examples, splits = self._examples, np.full(len(self.keys), UNUSED, np.uint8)
        for name, indices in parts.items():
            splits[indices] = SPLIT_CODES[name]
        # A multi-label image without any label has the last index.
        class_hashes = np.array(list(map(hash_name, [*examples.class_names, ""])), np.uint64)
        labels = class_hashes[get_rarest_labels(examples.labels)]
        groups = hash_groups(get_identifying_groups(examples))
        digests = examples.digests[:, 0]
        holdout = np.zeros_like(self.keys) if holdout_keys is None else holdout_keys
        return SplitManifest(self.keys, digests, splits, labels, self.signatures, holdout, groups)

    def create_split(self, indices: np.ndarray, labels: np.ndarray, training: bool) -> CachedSplit:
        """Return a split of `indices`. Only a `training` split keeps the high-resolution copies.

        `labels` has an entry for every example of the source.
        """
        names = [self._examples.names[index] for index in indices.tolist()]
        keys = np.union1d(self.keys[indices], self._examples.digests[indices, 0])
        columns = self._rows[indices], labels[indices], names, keys, self._aspects[indices]
        gathers = self._gathers if training else self._gathers[:1]
        return CachedSplit(gathers, *columns, self._config.size, self._pending_crop)

    def report_unreadable(self, indices: np.ndarray) -> None:
        """Raise `InputError` for unreadable files in `indices`, or warn if `skip_unreadable`."""
        failed = np.intersect1d(indices, list(self.unreadable)).astype(int).tolist()
        if not failed:
            return
        files = f"{len(failed)} unreadable file{'s' * (len(failed) > 1)}"
        lines = "".join(f"\n  {self._examples.names[i]}: {self.unreadable[i]}" for i in failed)
        if not self._config.skip_unreadable:
            raise InputError(
                f"Found {files}. Replace or remove them, or turn on skip_unreadable "
                f"(--skip_unreadable on the command line):{lines}"
            )
        warn("Skipped %s:%s", files, lines)

    def _allocate_views(self, parts: SplitIndices, channels: int) -> list[int]:
        """Allocate the image stores, and return the example indices in row order.

        Training images come first, so that each has the same row in every view.
        """
        names = sorted(parts, key="train".__ne__)
        indices = np.concatenate([parts[name] for name in names])
        self._rows[indices] = range(len(indices))
        views = [(len(indices), self._config.size, self._config.crop)]
        if "train" in parts and (large_size := self._config.crop_source_size):
            views.append((len(parts["train"]), large_size, WHOLE_IMAGE))
        stores = cache.allocate_stores(*((count, *size, channels) for count, size, _ in views))
        self._views = [(store, view[1], view[2]) for store, view in zip(stores, views, strict=True)]
        return indices.tolist()

    def _decode(self, examples: FileExamples, parts: SplitIndices) -> None:
        """Decode files in two passes.

        The first converts each file with its own pixel range, which usually equals the dataset's.
        The second repeats the files for which it differs.
        """
        initial = self._config.levels
        all_stats: dict[int, PixelStatistics] = {}
        conversions: dict[int, Hashable] = {}
        reader = ParallelDecoder(initial.deep_color, accept_truncated=initial.literal)

        def decode_first(index: int) -> None:
            with reader.open_samples(examples.images[index]) as samples:
                all_stats[index] = stats = compute_statistics(samples[None])[0]
                try:
                    ranges = LITERAL_RANGES.fill_missing([stats])
                except InputError:  # The dataset is rejected later, unless its range is known.
                    self._store_key(index, samples)
                    return
                pixels, conversions[index] = (
                    ranges.convert(samples, stats),
                    ranges.get_conversion(stats),
                )
                self._store_key(index, pixels)
                self._store_signature(index, pixels)
                self._store_image(index, pixels)

        def decode_again(index: int) -> None:
            with reader.open_samples(examples.images[index]) as samples:
                pixels = self.pixel_ranges.convert(samples, all_stats[index])
                self._store_image(index, pixels)
                if self.pixel_ranges.needs_sample_key(all_stats[index]):
                    self._alternate_keys[index] = self.keys[index]
                    self.keys[index] = hash_pixels(
                        self.pixel_ranges.get_key_samples(samples, all_stats[index])
                    )
                    self._store_signature(index, pixels)

        self._map(decode_first, self._allocate_views(parts, 3), "Decoding images")
        parts = self.filter_readable(parts)
        by_split = {name: [all_stats[i] for i in x.tolist()] for name, x in parts.items()}
        try:
            self.pixel_ranges = initial.infer_for_dataset(by_split, self._config.pixel_range)
        except InputError as error:
            raise InputError(f"Cannot read these files as one set: {error}.") from None
        for notice in (
            self.pixel_ranges.describe_inferred_ranges() if initial == UNSET_RANGES else ()
        ):
            warn(notice)
        stale = [
            i
            for i, x in all_stats.items()
            if conversions.get(i) != self.pixel_ranges.get_conversion(x)
        ]
        self._map(decode_again, stale, "Decoding images with the dataset's pixel range")

    def _has_quick_key(self, image: np.ndarray) -> bool:
        return math.prod(image.shape[:2]) > QUICK_KEY_PIXELS

    def _store_key(self, index: int, image: np.ndarray) -> None:
        quick = self._has_quick_key(image)
        self.keys[index] = hash_pixels(image, quick)
        if quick and len(self._trained_keys):  # A model's metadata may identify it by either hash.
            self._alternate_keys[index] = hash_pixels(image)

    def _needs_signature(self, index: int, image: np.ndarray) -> bool:
        is_file = isinstance(self._examples.images[index], Path)
        return self._sign_images and (is_file or min(image.shape[:2]) >= MIN_SIGNATURE_SIDE)

    def _store_signature(self, index: int, image: np.ndarray) -> None:
        if self._needs_signature(index, image):
            self.signatures[index] = compute_signature(image)
            self._signed_indices.append(index)

    def _store_image(self, index: int, image: np.ndarray) -> None:
        """Resize `image` for each view that has a row for it, and store the result."""
        self._aspects[index], row = image.shape[1] / image.shape[0], int(self._rows[index])
        for store, size, crop in self._views:
            if row < store.shape[0]:
                resized = prepare_array(image, size, crop)
                store[row] = resized if resized.shape == store.shape[1:] else resized.repeat(3, 2)

    def _map(self, function: Callable[[int], None], indices: list[int], description: str) -> None:
        """Call `function` on each index in a thread pool, and record unreadable images."""

        def try_image(index: int) -> None:
            try:
                function(index)
            except UnreadableImageError as error:
                self.unreadable[index] = error.reason

        map_in_threads(try_image, indices, description)


def _should_resize_lazily(images: np.ndarray, size: tuple[int, int]) -> bool:
    """Return whether to upscale per batch, which is cheap and avoids caching larger copies."""
    return images[0, ..., 0].size <= math.prod(size) and images.nbytes <= cache.MEMORY_LIMIT
