"""`load_data`: open a source, split it and create its batches."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import tensorflow as tf

from keras_scaled.data.batches import create_ordered_batches, create_shuffled_batches
from keras_scaled.data.config import NO_AUGMENTATION, WHOLE_IMAGE, Augmentation, DataConfig
from keras_scaled.data.decode.pixel_range import UNSET_RANGES, PixelRanges, Range
from keras_scaled.data.decoded_images import DecodedImages
from keras_scaled.data.records import NO_KEYS, CachedSplit, Split
from keras_scaled.data.source import Source, as_source
from keras_scaled.data.sources.streams import StreamedSource
from keras_scaled.data.splits.manifest import EMPTY_MANIFEST, SplitManifest
from keras_scaled.data.splits.partition import check_classes, check_not_regression, report_imbalance
from keras_scaled.data.unlabeled import UnlabeledImages, restore_unlabeled, select_unlabeled
from keras_scaled.errors import InputError
from keras_scaled.storage import Location
from keras_scaled.validation import check_count


@dataclass(frozen=True)
class Data:
    """A loaded source. Its datasets yield float32 RGB images in 0-255, and int32 labels.

    If `multi_label`, the labels are float32 multi-hot rows.
    """

    class_names: list[str]
    splits: dict[str, Split]
    fingerprint: str
    data_config: DataConfig  # includes the inferred pixel ranges
    source: Source
    batch_size: int = 32
    excluded_keys: np.ndarray = field(
        default_factory=NO_KEYS.copy
    )  # the keys of images in no split
    multi_label: bool = False
    manifest: SplitManifest = EMPTY_MANIFEST
    unlabeled: UnlabeledImages | None = None  # only for a recipe with a teacher

    @property
    def levels(self) -> PixelRanges:
        return self.data_config.levels

    @cached_property
    def train(self) -> tf.data.Dataset:
        return create_shuffled_batches(self.splits["train"], self.batch_size, self.data_config)

    @cached_property
    def val(self) -> tf.data.Dataset:
        return create_ordered_batches(
            self.splits["val"], batch_size=self.batch_size, config=self.data_config
        )

    @cached_property
    def test(self) -> tf.data.Dataset | None:
        split = self.splits.get("test")
        if split is None:
            return None
        return create_ordered_batches(split, batch_size=self.batch_size, config=self.data_config)


def load_data(
    source: Location,
    image_size: int | tuple[int, int] = 224,
    batch_size: int = 32,
    crop: float | None = WHOLE_IMAGE,
    *,
    val_fraction: float = 0.1,
    seed: int = 0,
    augmentation: Augmentation = NO_AUGMENTATION,
    balance: bool = False,
    skip_unreadable: bool = False,
    data_dir: Location | None = None,
    pixel_range: Range | None = None,
    near_duplicates: bool = True,
) -> Data:
    """Read, check, split and cache a source of labeled images.

    Args:
        source: a directory of class directories (or of train, val and test directories of those),
            a table of files and labels or its directory, an `.npz`, a directory of idx files,
            `tfds:NAME`, or "sample" for the bundled Fashion-MNIST sample. `SOURCE:classes=N` keeps
            N of its classes, `TABLE:label=HEADING` selects a column, and
            `SOURCE:label_pattern=REGEX` takes the labels from the paths.
        image_size: a side, or (height, width).
        batch_size: images in a batch.
        crop: None for the whole image, or the fraction of each side that a center crop keeps.
        val_fraction: the fraction of each class to hold out, if the source has no validation split.
        seed: the seed of that split, the training order and the augmentation.
        augmentation: random changes to the training images.
        balance: draw every class equally often in training.
        skip_unreadable: list unreadable files and go on without them, instead of stopping.
        data_dir: where tensorflow-datasets keeps its data.
        pixel_range: the stored values of black and white, where the images do not show them.
        near_duplicates: keep resized copies and burst shots on one side of every split.

    Returns:
        `.train`, `.val` and `.test` (or None) as `tf.data` batches, `.class_names`, `.levels` and
        `.multi_label`. `.splits` has each split's images, names and labels, and `.fingerprint`
        identifies the data.
    """
    check_count("batch_size", batch_size, 1, 1 << 20)
    options = val_fraction, seed, augmentation, balance, skip_unreadable, data_dir, pixel_range
    data = read_data(source, DataConfig(image_size, crop, UNSET_RANGES, *options, near_duplicates))
    if isinstance(train := data.splits["train"], CachedSplit) and not balance:
        report_imbalance(data.class_names, train.labels)
    return replace(data, batch_size=batch_size)


def read_data(
    source: Location | Source,
    config: DataConfig,
    trained_keys: np.ndarray = NO_KEYS,
    inherited: SplitManifest = EMPTY_MANIFEST,
    with_unlabeled: bool = False,
    unlabeled_directory: Location | None = None,
) -> Data:
    """Open, decode and split a source.

    Args:
        source: as in `load_data`.
        config: the preprocessing and split settings.
        trained_keys: the keys of the images that the initial weights or teacher were trained on.
        inherited: the manifest of those images, used to find their near-duplicates and groups.
        with_unlabeled: also load the rows with no label, and the images in `unlabeled_directory`.
        unlabeled_directory: a directory of unlabeled images.
    """
    source = as_source(source)
    config = source.configure(config)
    examples = source.open(config, announce=True)
    if isinstance(examples, StreamedSource):
        if with_unlabeled and unlabeled_directory is not None:
            raise InputError(
                f"data='{source.location}' is streamed, so unlabeled images cannot be checked "
                "against its validation and test images. Leave out unlabeled."
            )
        config = replace(config, levels=examples.pixel_ranges)
        splits = dict[str, Split](examples.create_splits())
        return Data(
            examples.class_names, splits, examples.fingerprint, config, source, manifest=inherited
        )
    check_not_regression(examples)
    check_classes(examples, examples.parts)
    with_signatures = config.near_duplicates and not source.manifest
    decoded = DecodedImages(examples, examples.parts, config, trained_keys, with_signatures)
    decoded.report_unreadable(np.arange(len(examples.labels)))
    parts, holdout_keys = source.split(examples, decoded, config, inherited)
    parts = decoded.filter_readable(parts)
    check_classes(examples, parts)
    splits = {x: decoded.create_split(parts[x], examples.labels, x == "train") for x in parts}
    used_keys = decoded.keys[np.concatenate(list(parts.values()))]
    config = replace(config, levels=decoded.pixel_ranges)
    manifest = source.manifest or decoded.create_manifest(parts, holdout_keys).inherit(inherited)
    unlabeled = None
    if with_unlabeled and source.manifest:
        unlabeled = restore_unlabeled(examples, unlabeled_directory, manifest, config)
    elif with_unlabeled:
        unlabeled, manifest = select_unlabeled(examples, unlabeled_directory, manifest, config)
    return Data(
        examples.class_names,
        dict(splits),
        examples.fingerprint,
        config,
        source,
        excluded_keys=np.setdiff1d(decoded.keys, used_keys),
        multi_label=examples.multi_label,
        manifest=manifest,
        unlabeled=unlabeled,
    )


def reload_split(
    source: Source, names: Sequence[str], config: DataConfig, training: bool = False
) -> Split:
    """Decode the images with these `names` again, at the image size of `config`."""
    examples = source.open(config)
    assert not isinstance(examples, StreamedSource)
    index_by_name = {name: index for index, name in enumerate(examples.names)}
    indices = np.array([index_by_name[name] for name in names])
    decoded = DecodedImages(examples, {"train": indices}, config, NO_KEYS)
    decoded.report_unreadable(indices)
    return decoded.create_split(indices, examples.labels, training)
