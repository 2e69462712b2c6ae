"""Unlabeled images for knowledge distillation, without any that would leak held-out images."""

from dataclasses import dataclass, replace

import numpy as np

from keras_scaled.data.config import DataConfig
from keras_scaled.data.decode.pixel_range import PixelRanges
from keras_scaled.data.decoded_images import DecodedImages
from keras_scaled.data.records import NO_KEYS, CachedSplit
from keras_scaled.data.sources.examples import Examples, FileExamples
from keras_scaled.data.sources.unlabeled import MAX_UNLABELED_IMAGES, list_unlabeled
from keras_scaled.data.splits.manifest import SPLIT_CODES, UNLABELED, SplitManifest
from keras_scaled.data.splits.unlabeled_leaks import match_held_out_groups, match_held_out_images
from keras_scaled.errors import InputError
from keras_scaled.messages import warn
from keras_scaled.storage import Location


@dataclass(frozen=True, eq=False)
class UnlabeledImages:
    """The unlabeled images that a run trains on.

    Attributes:
        files: their paths and relative names.
        config: the settings that they were first decoded with.
        split: the result of that decoding.
    """

    files: FileExamples
    config: DataConfig
    split: CachedSplit

    def __len__(self) -> int:
        return len(self.split)

    @property
    def names(self) -> list[str]:
        """Each image's relative name and file hash, since two directories may share a name."""
        pairs = zip(self.files.names, self.files.digests[:, 0].tolist(), strict=True)
        return [f"{name}@{file_key:016x}" for name, file_key in pairs]

    @property
    def keys(self) -> np.ndarray:
        """The 64-bit hashes of the images' pixels and files, as in `Split.keys`."""
        return self.split.keys

    def load(self, config: DataConfig) -> CachedSplit:
        """Return the images as a training split under `config`, with labels that are all zero."""
        layouts = {(x.size, x.crop, x.crop_source_size) for x in (config, self.config)}
        if len(layouts) == 1:
            return replace(self.split)
        config = replace(_use_pixel_ranges(config, self.config.levels), skip_unreadable=False)
        decoded = _decode_files(self.files, np.arange(len(self)), config, sign_images=False)
        return decoded.create_split(np.arange(len(self)), self.split.labels, training=True)


def select_unlabeled(
    source: Examples, directory: Location | None, manifest: SplitManifest, config: DataConfig
) -> tuple[UnlabeledImages | None, SplitManifest]:
    """Return the usable unlabeled images, if any, and `manifest` with a row for each of them.

    Images that are related to a held-out image are left out, and so are redundant copies.

    Args:
        source: the labeled images, and any rows of their tables that have no label.
        directory: a directory of more unlabeled images.
        manifest: the split of `source`.
        config: the settings of the labeled images, with their pixel ranges.
    """
    files, total_count = list_unlabeled(source, directory, config.seed)
    if not files.names:
        return None, manifest
    config = _use_pixel_ranges(config, config.levels)
    file_keys = files.digests[:, 0]
    is_train = manifest.splits == SPLIT_CODES["train"]
    is_held_out = ~manifest.is_trained  # This includes the images that were dropped as leaks.
    # A file that the source has too, or whose group is held out, needs no decoding.
    is_leak = np.isin(file_keys, manifest.file_keys[is_held_out])
    is_copy = np.isin(file_keys, manifest.file_keys[is_train])
    in_group = np.isin(file_keys, file_keys[match_held_out_groups(files, source, manifest)])
    indices = np.flatnonzero(~(is_leak | is_copy | in_group))
    decoded = _decode_files(files, indices, config, config.near_duplicates)
    is_unreadable = np.isin(np.arange(len(file_keys)), list(decoded.unreadable))
    indices = indices[~is_unreadable[indices]]

    keys = decoded.keys[indices]
    is_copy[indices] = np.isin(keys, manifest.keys[is_train])
    indices, keys = indices[~is_copy[indices]], keys[~is_copy[indices]]
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    signatures = decoded.signatures[indices[first]]
    is_leak[indices] = match_held_out_images(keys[first], signatures, manifest)[inverse]
    is_copy[np.delete(indices, first)] = True

    is_used = np.ones(len(file_keys), bool)
    reasons = []
    for mask, reason in (
        (is_leak, "as copies or near-duplicates of validation or test images"),
        (in_group, "as in a group with validation or test images"),
        (is_copy, "as copies of training images or of each other"),
        (is_unreadable, "as unreadable"),
    ):
        if count := np.count_nonzero(mask & is_used):
            reasons.append(f"{count:,} {reason}")
        is_used &= ~mask
    if surplus := total_count - len(file_keys):
        reasons.append(f"{surplus:,} at random, as over the limit of {MAX_UNLABELED_IMAGES:,}")
    indices = np.flatnonzero(is_used)
    left_out = f" Left out {'; '.join(reasons)}." if reasons else ""
    warn("Using %s unlabeled images for distillation.%s", f"{len(indices):,}", left_out)
    if not len(indices):
        return None, manifest
    manifest = manifest.add_unlabeled(decoded.create_manifest({"train": indices}))
    return _create_images(source, files, decoded, indices, config), manifest


def restore_unlabeled(
    source: Examples, directory: Location | None, manifest: SplitManifest, config: DataConfig
) -> UnlabeledImages | None:
    """Return the unlabeled images that a stored `manifest` lists. See `select_unlabeled`."""
    stored_keys = manifest.file_keys[manifest.splits == UNLABELED].tolist()
    if not stored_keys:
        return None
    files = list_unlabeled(source, directory, config.seed)[0]
    file_keys, first = np.unique(files.digests[:, 0], return_index=True)
    index_by_key = dict(zip(file_keys.tolist(), first.tolist(), strict=True))
    if missing_count := sum(key not in index_by_key for key in stored_keys):
        raise InputError(
            f"{missing_count:,} of the unlabeled images that training started with are missing or "
            "changed. Restore them, or pass another --out."
        )
    indices = np.array([index_by_key[key] for key in stored_keys])
    config = replace(_use_pixel_ranges(config, config.levels), skip_unreadable=False)
    decoded = _decode_files(files, indices, config, sign_images=False)
    return _create_images(source, files, decoded, indices, config)


def _use_pixel_ranges(config: DataConfig, pixel_ranges: PixelRanges) -> DataConfig:
    """Return `config` with fixed ranges. They already include any `pixel_range` that was set."""
    return replace(config, levels=pixel_ranges, pixel_range=None)


def _decode_files(
    files: FileExamples, indices: np.ndarray, config: DataConfig, sign_images: bool
) -> DecodedImages:
    """Decode the `files` at `indices` as training images, and report the unreadable ones."""
    try:
        decoded = DecodedImages(files, {"train": indices}, config, NO_KEYS, sign_images)
        decoded.report_unreadable(indices)
    except InputError as error:
        raise InputError(f"Cannot use the unlabeled images. {error}") from None
    return decoded


def _create_images(
    source: Examples,
    files: FileExamples,
    decoded: DecodedImages,
    indices: np.ndarray,
    config: DataConfig,
) -> UnlabeledImages:
    """Return the decoded `files` at `indices`, with zero labels shaped like those of `source`."""
    labels = np.zeros((len(files.names), *source.labels.shape[1:]), source.labels.dtype)
    selected = files.select(indices)
    selected.digests = files.digests[indices]  # This avoids reading the files again.
    split = decoded.create_split(indices, labels, training=True)
    return UnlabeledImages(selected, replace(config, levels=decoded.pixel_ranges), split)
