"""Sources from tensorflow-datasets, which supplies the metadata. The records are read directly."""

import math
import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds

from keras_scaled.data.config import DataConfig
from keras_scaled.data.sources.arrays import convert_arrays
from keras_scaled.data.sources.examples import (
    Examples,
    FileExamples,
    generate_names,
    hash_values,
    index_splits,
)
from keras_scaled.data.sources.names import SPLIT_NAMES
from keras_scaled.data.sources.streams import RecordParser, RecordRanges, StreamedSource
from keras_scaled.errors import InputError
from keras_scaled.messages import format_name_list

STREAM_ABOVE = 1 << 30
"""A dataset whose files hold more bytes than this is streamed, and not cached."""


def read_tfds(name: str, config: DataConfig) -> Examples | StreamedSource:
    """Open the tensorflow-datasets dataset `name`, in memory or streamed according to its size."""
    data_dir = config.data_dir
    root = None if data_dir is None else os.path.expanduser(data_dir).rstrip("/")  # noqa: PTH111
    try:
        with tf.device("CPU"):  # A first tensor on a GPU would claim all of its memory.
            return _read_dataset(f"tfds:{name}", *_load_info(name, root), config)
    except tf.errors.OpError as error:
        raise InputError(f"Cannot read tfds:{name}: {_shorten_message(error.message)}") from error


def _read_dataset(
    source: str, info: Any, directory: str, config: DataConfig
) -> Examples | StreamedSource:
    """Return the labeled splits that the `DatasetInfo` `info` describes."""
    if info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
        raise InputError(f"{source} is stored as {info.file_format.value}: prepare it as tfrecord.")
    image_key = _find_feature_key(source, info, tfds.features.Image, 0)
    label_key = _find_feature_key(source, info, tfds.features.ClassLabel, 1)
    class_names = _deduplicate_names(info.features[label_key].names)
    if len(class_names) < 2:
        raise InputError(f"{source} has fewer than two classes in '{label_key}'.")
    parse = _create_parser(image_key, label_key)

    parts, identity = {}, []
    for alias, split in SPLIT_NAMES.items():
        if alias not in info.splits or not info.splits[alias].num_examples:
            continue
        shards = info.splits[alias].file_instructions
        ranges = RecordRanges(
            files=[f"{directory}/{shard.basename()}" for shard in shards],
            skips=[shard.skip for shard in shards],
            takes=[shard.take for shard in shards],
        )
        images, labels = parse(next(iter(ranges.slice_records(0, 1).read().batch(1))))
        if labels[0] >= 0:  # ImageNet's test split, among others, is published without labels.
            parts[split] = ranges
            first = images[0].numpy().hex()
            identity.append([split, ranges.takes, int(info.splits[alias].num_bytes), first])
    if not parts:
        raise InputError(
            f"{source} has no labeled train, validation or test split, only "
            f"{format_name_list(info.splits)}."
        )

    numbered = class_names == [str(label) for label in range(len(class_names))]
    fingerprint = hash_values([info.full_name, class_names, identity])
    streams = StreamedSource(class_names, parts, parse, fingerprint, config, numbered)
    if info.dataset_size > STREAM_ABOVE:
        return streams
    return replace(_load_in_memory(source, streams, info.features[image_key]), numbered=numbered)


def _load_in_memory(source: str, streams: StreamedSource, feature: Any) -> Examples:
    """Read all records, as decoded arrays if they are small, and otherwise as encoded files."""
    parts, parse, class_names = streams.parts, streams.parse, streams.class_names
    sizes = {split: len(ranges) for split, ranges in parts.items()}
    # Many small images of one size, as in CIFAR, decode several times faster without Python.
    image_bytes = math.inf if None in feature.shape else math.prod(feature.shape)
    as_arrays = sum(sizes.values()) * image_bytes <= STREAM_ABOVE // 4
    pairs = {}
    for split, ranges in parts.items():
        data = ranges.read().batch(256).map(parse)
        if as_arrays:
            decoded = data.unbatch().map(
                lambda image, label: (feature.decode_example(image), label), tf.data.AUTOTUNE
            )
            data = decoded.batch(256)
        images, labels = zip(*data.as_numpy_iterator(), strict=True)
        pairs[split] = np.concatenate(images), np.concatenate(labels)
        if pairs[split][1].min() < 0:
            raise InputError(f"{source} has images without a label in its {split} split.")
    if as_arrays:
        return convert_arrays(source, pairs, class_names, streams.config)
    return FileExamples(
        class_names=class_names,
        labels=np.concatenate([labels for _, labels in pairs.values()]),
        names=generate_names(sizes),
        parts=index_splits(sizes),
        images=[image for images, _ in pairs.values() for image in images],
    )


def _load_info(name: str, data_dir: str | None) -> tuple[Any, str]:
    """Return the `DatasetInfo` and the records' directory, preparing the dataset if necessary."""
    try:
        if data_dir is not None and "://" in data_dir:
            return _load_remote_info(name, data_dir)
        builder = tfds.core.read_only_builder.builder_from_files(name, data_dir=data_dir)
    except tfds.core.DatasetNotFoundError:
        builder = _prepare_dataset(name, data_dir)
    except ValueError as error:
        raise InputError(f"Cannot open tfds:{name}: {_shorten_message(str(error))}") from error
    return builder.info, str(builder.data_dir)


def _load_remote_info(name: str, data_dir: str) -> tuple[Any, str]:
    """Run `_load_info` on a local copy of the metadata, since tfds supports few URL schemes."""
    base_name = re.split("[/:]", name)[0]
    with tempfile.TemporaryDirectory() as mirror:
        for directory, _, files in tf.io.gfile.walk(f"{data_dir}/{base_name}"):
            for file in (file for file in files if file.endswith((".json", ".txt"))):
                copy = Path(mirror + directory.removeprefix(data_dir), file)
                copy.parent.mkdir(parents=True, exist_ok=True)
                tf.io.gfile.copy(tf.io.gfile.join(directory, file), str(copy))
        builder = tfds.core.read_only_builder.builder_from_files(name, data_dir=mirror)
        return builder.info, data_dir + str(builder.data_dir).removeprefix(mirror)


def _prepare_dataset(name: str, data_dir: str | None) -> Any:
    try:
        builder = tfds.builder(name, data_dir=data_dir)
        builder.download_and_prepare()
    except Exception as error:  # Each dataset's own code fails in its own way.
        raise InputError(
            f"tfds:{name} is not in {data_dir or 'the default directory'} and could not be "
            f"prepared. Check the name and data_dir.\n{_shorten_message(str(error))}"
        ) from error
    return builder


def _find_feature_key(source: str, info: Any, kind: type, role: int) -> str:
    """Return the feature key of the image (`role` 0) or of the label (`role` 1)."""
    keys = [key for key, feature in info.features.items() if isinstance(feature, kind)]
    declared = info.supervised_keys[role] if info.supervised_keys else None
    for key in (declared, ("image", "label")[role], *(keys if len(keys) == 1 else ())):
        if key in keys:
            return str(key)
    raise InputError(
        f"{source} is not an image classification dataset: it needs one {kind.__name__} feature, "
        f"and has {format_name_list(info.features.keys())}."
    )


def _create_parser(image_key: str, label_key: str) -> RecordParser:
    features = {
        image_key: tf.io.FixedLenFeature([], tf.string),
        label_key: tf.io.FixedLenFeature([], tf.int64),
    }

    def parse(records: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        parsed = tf.io.parse_example(records, features)
        return parsed[image_key], tf.cast(parsed[label_key], tf.int32)

    return parse


def _deduplicate_names(names: list[str]) -> list[str]:
    """Append the label index to repeated `names`, since classes are matched by name."""
    return [
        name if names.index(name) == label else f"{name} ({label})"
        for label, name in enumerate(names)
    ]


def _shorten_message(message: str) -> str:
    return " ".join(message.split("Available datasets:")[0].split())[:300]
