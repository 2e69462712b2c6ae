"""Data sets too large to cache, read from TFRecord files with TensorFlow's own ops."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import tensorflow as tf

from keras_scaled.data.config import DataConfig
from keras_scaled.data.decode.graph.cropping import (
    choose_downscaling,
    decode_jpeg_window,
    get_plain_jpeg_sizes,
    to_crop_windows,
)
from keras_scaled.data.decode.graph.files import decode_image
from keras_scaled.data.decode.graph.pixel_range import composite_alpha
from keras_scaled.data.decode.pixel_range import UNSET_RANGES, PixelRanges, compute_statistics
from keras_scaled.data.decode.pixels import read_samples
from keras_scaled.data.preprocess import prepare
from keras_scaled.data.records import NO_KEYS, BoxSampler, Shard, Split, sample_permutation
from keras_scaled.data.sources.examples import generate_names, hash_values
from keras_scaled.data.sources.subsets import cache_subset
from keras_scaled.errors import InputError
from keras_scaled.messages import warn

RecordParser = Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]
"""A function from serialized records to encoded images and int32 labels."""

INTERLEAVE_COUNT = 16
SHUFFLE_WINDOW = 2048
RANGE_SAMPLE_SIZE = 256
_GATHER_SIZE = 64


@dataclass(frozen=True)
class RecordRanges:
    """Consecutive record ranges: `takes[i]` records of `files[i]`, after its first `skips[i]`."""

    files: list[str]
    skips: list[int]
    takes: list[int]

    def __len__(self) -> int:
        return sum(self.takes)

    def __add__(self, other: "RecordRanges") -> "RecordRanges":
        lists = self.files + other.files, self.skips + other.skips, self.takes + other.takes
        return RecordRanges(*lists)

    def slice_records(self, start: int, stop: int) -> "RecordRanges":
        """Return the ranges of the records from index `start` up to `stop`."""
        files, skips, takes = _slice_ranges(self, tf.range(len(self.files)), start, stop)
        names = [file.decode() for file in files.numpy()]
        return RecordRanges(names, skips.numpy().tolist(), takes.numpy().tolist())

    def read(self) -> tf.data.Dataset:
        return _read_ranges(_slice_ranges(self, tf.range(len(self.files)), 0, len(self)), 1)


@dataclass
class StreamedSource:
    """A source that is streamed from its TFRecord files, and never cached."""

    class_names: list[str]
    parts: dict[str, RecordRanges]
    parse: RecordParser
    fingerprint: str
    config: DataConfig
    numbered: bool = False
    notices: list[str] = field(default_factory=list)

    @cached_property
    def pixel_ranges(self) -> PixelRanges:
        """The configured pixel ranges, or else those inferred from the first PNG records."""
        ranges = self.config.levels
        if span := self.config.pixel_range:
            return PixelRanges(span, span, stated=True, literal=ranges.literal)
        if ranges != UNSET_RANGES or "train" not in self.parts:
            return ranges
        statistics = []
        for record in self.parts["train"].read().take(RANGE_SAMPLE_SIZE).batch(1):
            content = self.parse(record)[0].numpy()[0]
            if not content.startswith(b"\x89PNG"):  # JPEGs are photos in the usual range.
                return ranges
            statistics += compute_statistics(read_samples(content)[None])
        ranges = ranges.fit_narrow_ranges(statistics).fill_missing(statistics)
        for notice in ranges.describe_inferred_ranges():
            warn(notice)
        return ranges

    def decode(self, encoded: tf.Tensor) -> tf.Tensor:
        image = decode_image(
            encoded, "in the dataset", self.pixel_ranges, check_last_refinement=False
        )
        return composite_alpha(image, self.pixel_ranges)

    def create_splits(self) -> dict[str, "StreamedSplit"]:
        """Return the splits, holding out the end of "train" if the source has no "val"."""
        if "train" not in self.parts:
            raise InputError("This dataset has no labeled train split.")
        parts = dict(self.parts)
        if "val" not in parts:
            # tfds shuffles as it writes, so the end of a split is a random sample of it.
            train = parts["train"]
            val_count = round(self.config.val_fraction * len(train))
            boundary = len(train) - int(np.clip(val_count, 1, len(train) - 1))
            parts["train"] = train.slice_records(0, boundary)
            parts["val"] = train.slice_records(boundary, len(train))
        return {name: StreamedSplit(name, parts[name], self) for name in parts}

    def relabel_split(self, name: str, lookup: np.ndarray) -> "StreamedSplit":
        """Return the split `name`, or "all" records, with each label as `lookup[label]`."""
        source = replace(self, parse=self._remap_labels(lookup))
        if name != "all" and "train" in self.parts:
            return source.create_splits()[name]
        return StreamedSplit(name, sum(self.parts.values(), RecordRanges([], [], [])), source)

    def select_classes(self, indices: np.ndarray) -> "StreamedSource":
        """Return only the records of the classes at `indices`, from a cached copy."""
        lookup = np.full(len(self.class_names), -1, np.int32)
        lookup[indices] = np.arange(len(indices))
        parse, files = self._remap_labels(lookup), {x: y.files for x, y in self.parts.items()}
        key = hash_values([self.fingerprint, files, indices.tolist()])
        copies = cache_subset(key, files, lambda records: parse(records)[1] >= 0)
        parts = {
            name: RecordRanges(paths, [0] * len(paths), n) for name, (paths, n) in copies.items()
        }
        names = [self.class_names[label] for label in indices]
        return StreamedSource(
            names, parts, parse, hash_values([self.fingerprint, names]), self.config
        )

    def _remap_labels(self, lookup: np.ndarray) -> RecordParser:
        """Return a parser that maps each label to `lookup[label]`."""

        def parse(records: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            images, labels = self.parse(records)
            return images, tf.gather(lookup, labels)

        return parse


class StreamedSplit(Split):
    """A split that is decoded each time it is read. A record is a serialized example."""

    def __init__(self, name: str, ranges: RecordRanges, source: StreamedSource) -> None:
        self._name, self._ranges, self._parse = name, ranges, source.parse
        self._decode, self.keys = source.decode, NO_KEYS
        self.size, self._crop = source.config.size, source.config.crop
        self._can_crop_jpeg = source.pixel_ranges.byte in (None, (0, 255))
        self.is_local = any("://" not in file.removeprefix("file://") for file in ranges.files)

    @cached_property
    def labels(self) -> np.ndarray:  # type: ignore[override]
        """The labels. The first access reads the whole split, without decoding images."""
        return np.concatenate([self._parse(records)[1] for records in self.batch_records(256)])

    @cached_property
    def names(self) -> list[str]:  # type: ignore[override]
        return generate_names({self._name: len(self)})

    def __len__(self) -> int:
        return len(self._ranges)

    def batch_records(self, batch_size: int) -> tf.data.Dataset:
        return self._ranges.read().batch(batch_size)

    def shuffle_records(
        self, key: tf.Tensor, count: int, batch_size: int, shard: Shard, balance: bool
    ) -> tf.data.Dataset:
        """Return one shard's batches of `count` records, shuffled statelessly by `key`."""
        if balance:
            raise InputError("A streamed dataset cannot be balanced: turn balance off.")
        if count > len(self):
            raise InputError(f"batch_size is more than the {len(self)} streamed training images.")
        # Each shard reads a disjoint range of the shuffled files, so no record is read twice.
        shard_size = count // shard[1]
        order = sample_permutation(len(self._ranges.files), key)
        start = shard[0] * shard_size
        ranges = _slice_ranges(self._ranges, order, start, start + shard_size)

        # Dataset.shuffle would mix in the process's global seed, and resuming would not be exact.
        @tf.autograph.experimental.do_not_convert
        def shuffle_window(index: tf.Tensor, window: tf.Tensor) -> tf.data.Dataset:
            seed = tf.random.experimental.stateless_fold_in(key, index * shard[1] + shard[0])
            indices = tf.data.Dataset.from_tensor_slices(sample_permutation(tf.size(window), seed))
            # Gather in chunks, since a shuffled copy of a window takes hundreds of megabytes.
            return indices.batch(_GATHER_SIZE).map(lambda chunk: tf.gather(window, chunk))

        records = _read_ranges(ranges, INTERLEAVE_COUNT).prefetch(SHUFFLE_WINDOW // 4)
        batches = records.batch(SHUFFLE_WINDOW).enumerate()
        return batches.flat_map(shuffle_window).rebatch(batch_size // shard[1])

    def load(
        self, records: tf.Tensor, boxes: BoxSampler | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Decode `records` to images and labels. With `boxes`, decode only each JPEG's crop."""
        encoded, labels = self._parse(records)

        if boxes is None:
            return self._map_images(encoded, lambda i: self._decode_full(encoded[i])), labels
        if not self._can_crop_jpeg:
            return self._map_images(
                encoded, lambda i: self._crop_full(encoded[i], i, boxes)
            ), labels
        sides = get_plain_jpeg_sizes(encoded)
        height, width = tf.unstack(tf.cast(tf.maximum(sides, 1), tf.float32), axis=1)
        crops = to_crop_windows(sides, boxes(tf.range(tf.size(records)), width / height))
        (scales, crops), is_plain = choose_downscaling(crops, self.size), sides[:, 0] > 0

        def decode_crop(i: tf.Tensor) -> tf.Tensor:
            pixels = decode_jpeg_window(*(tf.gather(x, i) for x in (encoded, scales, crops)))
            resized = tf.raw_ops.ResizeBilinear(
                images=pixels[None], size=self.size, half_pixel_centers=True
            )
            return tf.cast(tf.squeeze(resized, 0) + 0.5, tf.uint8)

        def decode_any(i: tf.Tensor) -> tf.Tensor:
            fallback = partial(self._crop_full, encoded[i], i, boxes)
            return tf.cond(is_plain[i], partial(decode_crop, i), fallback)

        # A branch that is not taken still costs time for each of its ops, in every iteration.
        branches = (partial(self._map_images, encoded, load) for load in (decode_crop, decode_any))
        return tf.cond(tf.reduce_all(is_plain), *branches), labels

    def _decode_full(self, data: tf.Tensor) -> tf.Tensor:
        return prepare(self._decode(data), self.size, self._crop)

    def _crop_full(self, data: tf.Tensor, index: tf.Tensor, boxes: BoxSampler) -> tf.Tensor:
        """Decode the full image in `data`, then crop it to its box and resize it."""
        image = self._decode(data)
        sides = tf.cast(tf.shape(image)[:2], tf.float32)
        window = to_crop_windows(sides, boxes(index[None], sides[1:] / sides[0])[0])
        top, left, height, width = tf.unstack(window)
        return prepare(image[top : top + height, left : left + width], self.size)

    def _map_images(self, encoded: tf.Tensor, load: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        spec = tf.TensorSpec((*self.size, 3), tf.uint8)
        return tf.map_fn(load, tf.range(tf.size(encoded)), fn_output_signature=spec)

    def _get_records(self, indices: np.ndarray) -> tf.Tensor:
        return tf.stack([next(iter(self._ranges.slice_records(i, i + 1).read())) for i in indices])


def _slice_ranges(
    ranges: RecordRanges, order: tf.Tensor, start: int, stop: int
) -> tuple[tf.Tensor, ...]:
    """Return files, skips and takes of the records `start` to `stop`, with the files in `order`."""
    skips, takes = tf.unstack(
        tf.gather(tf.constant([ranges.skips, ranges.takes], tf.int64), order, axis=1)
    )
    offsets = tf.cumsum(takes, exclusive=True)
    first, last = (tf.minimum(tf.maximum(edge - offsets, 0), takes) for edge in (start, stop))
    sliced = tf.gather(ranges.files, order), skips + first, last - first
    return tuple(tf.boolean_mask(part, last > first) for part in sliced)


def _read_ranges(ranges: tuple[tf.Tensor, ...], file_count: int) -> tf.data.Dataset:
    """Read `ranges`, interleaving `file_count` files deterministically."""

    @tf.autograph.experimental.do_not_convert
    def read_range(file: tf.Tensor, skip: tf.Tensor, take: tf.Tensor) -> tf.data.Dataset:
        return tf.data.TFRecordDataset(file).skip(skip).take(take)

    return tf.data.Dataset.from_tensor_slices(ranges).interleave(
        read_range, cycle_length=file_count, num_parallel_calls=file_count, deterministic=True
    )
