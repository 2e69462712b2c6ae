"""`tf.data` input pipelines, for the distributed trainer and for `model.fit`."""

import math
from collections.abc import Callable
from dataclasses import asdict
from typing import NamedTuple

import tensorflow as tf

from keras_scaled.data.augment.pipeline import (
    augment_teacher_features,
    get_noise_width,
    load_augmented,
)
from keras_scaled.data.config import Augmentation, DataConfig
from keras_scaled.data.records import CachedSplit, Shard, Split, to_rgb
from keras_scaled.data.threads import MAX_THREADS
from keras_scaled.errors import InputError
from keras_scaled.models.provenance import encode_dataset_name, track_all_models
from keras_scaled.process import get_cpu_count
from keras_scaled.validation import parse_image_size

Batch = tuple[tf.Tensor, ...]

# These functions never branch on a tensor, so AutoGraph would only slow down tracing.
_no_autograph = tf.autograph.experimental.do_not_convert
_ORDER, _NOISE = 0, 1

WORKING_BYTES = 48 << 20
"""The total float32 size of the images that all threads process at once, for any batch size."""
PREFETCH_BYTES = 160 << 20
"""Two batches are prefetched if they fit in this many bytes, and otherwise one."""


class _BatchLayout(NamedTuple):
    """A batch of `images` is emitted in `parts`. Unless `full`, the last batch may be smaller."""

    images: int
    size: tuple[int, int]
    dtype: tf.DType = tf.float32
    parts: int = 1
    full: bool = True


def get_steps_per_epoch(split: Split, batch_size: int) -> int:
    return max(1, len(split) // batch_size)


def training_batches(
    split: Split,
    *,
    size: int | tuple[int, int],
    batch_size: int,
    seed: int,
    start: int,
    stop: int,
    augmentation: Augmentation,
    balance: bool = False,
    shard: Shard = (0, 1),
    maps: tf.Tensor | None = None,
    parts: int = 1,
    dtype: tf.DType = tf.float32,
) -> tf.data.Dataset:
    """Return this shard's (images, labels) for the steps in [`start`, `stop`).

    `batch_size` is global. A batch depends only on the seed and the step, so any `start` resumes
    exactly. Each epoch is reshuffled and drops its remainder. If `maps` holds feature maps of a
    cached split, each batch also has those, with the same crop and flip. For gradient accumulation,
    each batch is emitted as `parts` micro-batches.
    """
    records = sample_training_records(split, batch_size, seed, start, stop, balance, shard)
    local_size = batch_size // shard[1]

    @_no_autograph
    def load(step: tf.Tensor, records: tf.Tensor, rows: slice) -> Batch:
        noise = _sample_noise(seed, step, batch_size, augmentation)
        noise = noise[shard[0] * local_size :][:local_size]
        records, noise = records[rows], noise[rows]
        batch = load_augmented(split, records, noise, augmentation, parse_image_size(size))
        if maps is not None and isinstance(split, CachedSplit):
            return (*batch, augment_teacher_features(maps, split, records, noise, augmentation))
        return batch

    layout = _BatchLayout(local_size, parse_image_size(size), dtype, parts)
    return _build_pipeline(records, load, max(0, stop - start), layout)


def sample_training_records(
    split: Split, batch_size: int, seed: int, start: int, stop: int, balance: bool, shard: Shard
) -> tf.data.Dataset:
    """Return the (step, records) pairs that `training_batches` loads."""
    if batch_size % shard[1]:
        raise InputError(
            f"A batch of {batch_size} cannot be shared equally by {shard[1]} replicas: "
            f"make batch_size a multiple of {shard[1]}."
        )
    steps = get_steps_per_epoch(split, batch_size)

    @_no_autograph
    def shuffle(epoch: tf.Tensor) -> tf.data.Dataset:
        key = _create_rng_key(seed, _ORDER, epoch)
        return split.shuffle_records(key, steps * batch_size, batch_size, shard, balance)

    epochs = tf.data.Dataset.range(start // steps, math.ceil(stop / steps)).flat_map(shuffle)
    return epochs.skip(start % steps).take(max(0, stop - start)).enumerate(start)


def evaluation_batches(
    split: Split, *, batch_size: int, shard: Shard = (0, 1), dtype: tf.DType = tf.float32
) -> tf.data.Dataset:
    """Return this shard's (images, labels, index) in order, padded to a static batch size.

    `batch_size` is global, and is rounded up to a multiple of the number of shards. `index` is the
    example's position in the split, or -1 for padding.
    """
    local_size = math.ceil(batch_size / shard[1])
    batch_size = local_size * shard[1]

    @_no_autograph
    def load(step: tf.Tensor, records: tf.Tensor, rows: slice) -> Batch:
        offsets, count = shard[0] * local_size + tf.range(local_size)[rows], tf.size(records)
        index = tf.where(offsets < count, tf.cast(step, tf.int32) * batch_size + offsets, -1)
        return (*_load_plain(split, tf.gather(records, tf.minimum(offsets, count - 1))), index)

    records, count = split.batch_records(batch_size).enumerate(), math.ceil(len(split) / batch_size)
    return _build_pipeline(records, load, count, _BatchLayout(local_size, split.size, dtype))


def create_shuffled_batches(split: Split, batch_size: int, config: DataConfig) -> tf.data.Dataset:
    """Return one epoch of (images, labels), reshuffled on each iteration, with the remainder."""
    seed, augmentation = config.seed, config.augmentation

    @_no_autograph
    def shuffle(epoch: tf.Tensor) -> tf.data.Dataset:
        key = _create_rng_key(seed, _ORDER, epoch)
        return split.shuffle_records(key, len(split), batch_size, (0, 1), config.balance).enumerate(
            epoch
        )

    @_no_autograph
    def load(step: tf.Tensor, records: tf.Tensor, rows: slice) -> Batch:
        noise = _sample_noise(seed, step, tf.size(records), augmentation)
        return load_augmented(split, records[rows], noise[rows], augmentation, split.size)

    epoch = tf.data.Dataset.random(seed, rerandomize_each_iteration=True).take(1)
    layout = _BatchLayout(batch_size, split.size, full=False)
    count = math.ceil(len(split) / batch_size)
    batches = _build_pipeline(epoch.flat_map(shuffle), load, count, layout)
    return _tag_preprocessing(batches, config)


def create_ordered_batches(
    split: Split, *, batch_size: int, config: DataConfig | None = None
) -> tf.data.Dataset:
    """Return (images, labels) in order. The last batch may be smaller.

    If `config` is given, a model that is fitted on the batches records its preprocessing.
    """
    load = _no_autograph(lambda _, records, rows: _load_plain(split, records[rows]))
    records, count = split.batch_records(batch_size).enumerate(), math.ceil(len(split) / batch_size)
    layout = _BatchLayout(batch_size, split.size, full=False)
    batches = _build_pipeline(records, load, count, layout)
    return _tag_preprocessing(batches, config) if config else batches


def _tag_preprocessing(batches: tf.data.Dataset, config: DataConfig) -> tf.data.Dataset:
    """Make `fit` on `batches`, or on any dataset derived from them, record their preprocessing."""
    track_all_models()
    options = tf.data.Options()
    preprocessing = {"crop": config.crop, "levels": asdict(config.levels)}
    options.dataset_name = encode_dataset_name(preprocessing)
    return batches.with_options(options)


def _load_plain(split: Split, records: tf.Tensor) -> Batch:
    images, labels = split.load(records)
    return to_rgb(images), labels


def _create_rng_key(seed: int, stream: int, counter: tf.Tensor) -> tf.Tensor:
    """Return the stateless RNG key for one step or epoch of a random `stream`."""
    return tf.stack([tf.constant(2 * seed + stream, tf.int64), counter])


def _sample_noise(
    seed: int, step: tf.Tensor, count: int | tf.Tensor, augmentation: Augmentation
) -> tf.Tensor:
    shape = [count, get_noise_width(augmentation)]
    return tf.random.stateless_uniform(shape, _create_rng_key(seed, _NOISE, step), alg="philox")


def _build_pipeline(
    records: tf.data.Dataset, load: Callable[..., Batch], count: int, layout: _BatchLayout
) -> tf.data.Dataset:
    """Load, cast and prefetch `count` batches. Large batches are loaded in parallel chunks.

    `load(step, records, rows)` returns the slice `rows` of a batch, with uint8 images.
    """
    threads, image_bytes = min(get_cpu_count(), MAX_THREADS), 3 * math.prod(layout.size)
    part_size = layout.images // layout.parts
    chunk = min(part_size, max(1, WORKING_BYTES // (4 * image_bytes * threads)))

    @_no_autograph
    def split_batch(step: tf.Tensor, batch: tf.Tensor) -> tf.data.Dataset:
        end = layout.images if layout.full else tf.size(batch, tf.int64)
        starts = tf.data.Dataset.range(0, end, chunk, output_type=tf.int32)
        return tf.data.Dataset.zip(tf.data.Dataset.from_tensors((step, batch)).repeat(), starts)

    @_no_autograph
    def finalize(images: tf.Tensor, *rest: tf.Tensor) -> Batch:
        batch, rows = (tf.cast(images, layout.dtype), *rest), part_size if layout.full else None
        return tuple(tf.ensure_shape(part, [rows, *part.shape[1:]]) for part in batch)

    if chunk == layout.images:
        load_batch = _no_autograph(lambda *args: finalize(*load(*args, slice(None))))
        batches = records.map(load_batch, num_parallel_calls=threads, deterministic=True)
    else:
        load_chunk = _no_autograph(lambda args, start: load(*args, slice(start, start + chunk)))
        chunks = records.flat_map(split_batch)
        loaded = chunks.map(load_chunk, num_parallel_calls=threads, deterministic=True)
        batches = loaded.rebatch(part_size).map(finalize)
    options = tf.data.Options()
    # Autotuning may fill half of the machine's memory with batches. Closing an iterator also waits
    # for its thread to wake, which takes up to a minute after a minute or two of training.
    options.autotune.enabled = False
    # The default graph rewrites have no effect here, and take as long as a small epoch.
    options.experimental_optimization.apply_default_optimizations = False
    batches = batches.apply(tf.data.experimental.assert_cardinality(count * layout.parts))
    buffer_size = 2 if 2 * part_size * image_bytes * layout.dtype.size <= PREFETCH_BYTES else 1
    return batches.prefetch(buffer_size).with_options(options)
