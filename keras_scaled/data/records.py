"""Dataset splits, and the record interface that input pipelines read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from keras_scaled.data.cache import Gather
from keras_scaled.data.labels import get_rarest_labels
from keras_scaled.data.preprocess import prepare, to_uint8

NO_KEYS = np.empty(0, np.uint64)

BoxSampler = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
"""Maps the batch indices and aspect ratios (width / height) of images to crop boxes."""

Shard = tuple[int, int]
"""The index of an input pipeline, and the number of pipelines."""


class Split(ABC):
    """Labeled images, prepared at `size`.

    Pipelines shuffle and batch lightweight *records*, and `load` only those that they use.
    """

    size: tuple[int, int]
    labels: np.ndarray
    names: Sequence[str]
    """Relative file names, or names such as "test[12]"."""
    keys: np.ndarray
    """The 64-bit hashes of the images' pixels and files. Empty for a streamed split."""
    is_local = True
    """Whether only this machine can read it."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch_records(self, batch_size: int) -> tf.data.Dataset:
        """Return batches of all records, in order."""

    @abstractmethod
    def shuffle_records(
        self, key: tf.Tensor, count: int, batch_size: int, shard: Shard, balance: bool
    ) -> tf.data.Dataset:
        """Return this shard's slice of each batch of `count` records, shuffled by RNG `key`."""

    @abstractmethod
    def load(
        self, records: tf.Tensor, boxes: BoxSampler | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return uint8 images (1 or 3 channels) and labels. `boxes` replaces the center crop."""

    @abstractmethod
    def _get_records(self, indices: np.ndarray) -> tf.Tensor: ...

    def images(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return the preprocessed images at `indices`, as uint8 `[n, h, w, 3]`."""
        indices = np.arange(len(self))[np.asarray(indices, np.int64)]
        if not len(indices):
            return np.empty((0, *self.size, 3), np.uint8)
        with tf.device("CPU"):
            return to_rgb(self.load(self._get_records(indices))[0]).numpy()


@dataclass(eq=False, repr=False)
class CachedSplit(Split):
    """A split whose images are all cached. A record is an index into the split.

    Attributes:
        gathers: returns cached images by `rows`. A second returns larger copies for random crops.
        crop: the center crop that remains to be applied to the cached images.
        aspects: the original aspect ratio (width / height) of each image.
    """

    gathers: Sequence[Gather]
    rows: np.ndarray
    labels: np.ndarray
    names: Sequence[str]
    keys: np.ndarray
    aspects: np.ndarray
    size: tuple[int, int]
    crop: float | None

    def __len__(self) -> int:
        return len(self.labels)

    def batch_records(self, batch_size: int) -> tf.data.Dataset:
        return _batch_indices(tf.range(len(self)), len(self), batch_size, (0, 1))

    def shuffle_records(
        self, key: tf.Tensor, count: int, batch_size: int, shard: Shard, balance: bool
    ) -> tf.data.Dataset:
        if balance:
            order = self._sample_balanced(key, count)
        else:
            order = tf.gather(sample_permutation(len(self), key), tf.range(count) % len(self))
        return _batch_indices(order, count, batch_size, shard)

    def load(
        self, records: tf.Tensor, boxes: BoxSampler | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        images = self.gathers[0 if boxes is None else -1](tf.gather(self.rows, records))
        if boxes is None:
            images = prepare(images, self.size, self.crop)
        else:
            indices = tf.range(tf.size(records))
            crop_boxes = boxes(indices, tf.gather(self.aspects, records))
            images = to_uint8(tf.image.crop_and_resize(images, crop_boxes, indices, self.size))
        return images, self.gather_labels(records)

    def gather_labels(self, records: tf.Tensor) -> tf.Tensor:
        labels = tf.gather(self.labels, records)
        return tf.cast(labels, tf.float32) if self.labels.ndim == 2 else labels

    def _get_records(self, indices: np.ndarray) -> tf.Tensor:
        return tf.constant(indices)

    def _sample_balanced(self, key: tf.Tensor, count: int) -> tf.Tensor:
        """Sample `count` class-balanced indices. Each class is exhausted before it repeats."""
        keys = tf.unstack(tf.random.experimental.stateless_split(key, 3))
        labels = get_rarest_labels(self.labels)
        counts = np.unique(labels, return_counts=True)[1].astype(np.int32)
        order = sample_permutation(len(self), keys[0])
        by_class = tf.gather(order, _stable_argsort(tf.gather(labels, order)))
        slots = sample_permutation(count, keys[1])
        classes = tf.gather(sample_permutation(len(counts), keys[2]), slots % len(counts))
        first = tf.gather(tf.cumsum(counts, exclusive=True), classes)
        return tf.gather(by_class, first + slots // len(counts) % tf.gather(counts, classes))


@dataclass(eq=False, repr=False)
class _ConcatenatedSplit(CachedSplit):
    """Two splits, each of which loads its own images, since their caches may differ in shape."""

    first: CachedSplit
    second: CachedSplit

    def load(
        self, records: tf.Tensor, boxes: BoxSampler | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        is_second = tf.cast(records >= len(self.first), tf.int32)
        indices = tf.dynamic_partition(tf.range(tf.size(records)), is_second, 2)
        images = [
            self._load_part(self.first, records, indices[0], boxes),
            self._load_part(self.second, records - len(self.first), indices[1], boxes),
        ]
        stitched = tf.gather(
            tf.concat(images, 0), tf.math.invert_permutation(tf.concat(indices, 0))
        )
        return tf.ensure_shape(stitched, (None, *self.size, 3)), self.gather_labels(records)

    def _load_part(
        self, split: CachedSplit, records: tf.Tensor, indices: tf.Tensor, boxes: BoxSampler | None
    ) -> tf.Tensor:
        """Return the RGB images of `split` for the `records` at the batch `indices`."""

        def load_images() -> tf.Tensor:
            part_boxes = boxes and (lambda x, aspects: boxes(tf.gather(indices, x), aspects))
            return to_rgb(split.load(tf.gather(records, indices), part_boxes)[0])

        # An empty batch cannot be resized.
        return tf.cond(
            tf.size(indices) > 0, load_images, lambda: tf.zeros((0, *self.size, 3), tf.uint8)
        )


def concatenate_splits(first: CachedSplit, second: CachedSplit, labels: np.ndarray) -> CachedSplit:
    """Return the images of `first` and then of `second`, with a row of `labels` for each.

    The splits must have the same `size`. No pixels are copied.
    """
    if first.size != second.size or len(labels) != len(first) + len(second):
        raise ValueError(
            f"Cannot join {len(first)} images of size {first.size} and {len(second)} of size "
            f"{second.size} with {len(labels)} labels."
        )
    return _ConcatenatedSplit(
        gathers=(),
        rows=np.arange(len(labels)),
        labels=labels,
        names=[*first.names, *second.names],
        keys=np.union1d(first.keys, second.keys),
        aspects=np.concatenate([first.aspects, second.aspects]),
        size=first.size,
        crop=None,
        first=first,
        second=second,
    )


def sample_permutation(count: int | tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    return tf.random.experimental.stateless_shuffle(tf.range(count), key, alg="philox")


def to_rgb(images: tf.Tensor) -> tf.Tensor:
    return tf.concat([images] * 3, axis=-1) if images.shape[-1] == 1 else images


def _stable_argsort(values: tf.Tensor) -> tf.Tensor:
    # top_k promises the lower index first among equals; tf.argsort ignores its `stable`.
    return tf.math.top_k(-values, tf.size(values)).indices


def _batch_indices(order: tf.Tensor, count: int, batch_size: int, shard: Shard) -> tf.data.Dataset:
    """Return this shard's slice of each batch of `order`."""
    size = batch_size // shard[1]
    starts = tf.data.Dataset.range(shard[0] * size, count, batch_size)
    return starts.map(tf.autograph.experimental.do_not_convert(lambda i: order[i : i + size]))
