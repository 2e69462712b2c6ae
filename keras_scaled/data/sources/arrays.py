"""Sources that hold pixels as arrays: `.npz` files and directories of idx files."""

import gzip
import math
import re
import zipfile
import zlib
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from keras_scaled.data.config import DataConfig
from keras_scaled.data.decode.listing import list_directory
from keras_scaled.data.decode.pixel_range import (
    UNSET_RANGES,
    PixelRanges,
    PixelStatistics,
    compute_statistics,
    is_fitted,
    scale_to_uint8,
)
from keras_scaled.data.sources.examples import ArrayExamples, generate_names, index_splits
from keras_scaled.data.sources.file_types import check_npz_file
from keras_scaled.data.sources.names import SPLIT_NAMES, match_class_name, unify_spellings
from keras_scaled.data.sources.sample_keys import attach_sample_keys
from keras_scaled.errors import InputError
from keras_scaled.messages import format_name_list

SplitArrays = dict[str, tuple[np.ndarray, np.ndarray]]
"""Images and labels, by split."""

MAX_SINGLETON_COUNT = 5
"""Up to this many integer labels that occur once are rare classes, and not regression targets."""

_IDX_IMAGES = re.compile(r"(?:.*[-_])?(train|t10k|test)[-_]images[-._]idx3[-_]ubyte(?:\.gz)?")
_READ_ERRORS = (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error)
_ROLES = {
    **dict.fromkeys(("x", "image", "images", "imgs", "data", "features"), "x"),
    **dict.fromkeys(("y", "label", "labels", "target", "targets"), "y"),
}
# The canonical key for each spelling, in lowercase and without separators.
_CANONICAL_KEYS = {
    spelling: f"{role}_{split}"
    for word, role in _ROLES.items()
    for alias, split in SPLIT_NAMES.items()
    for spelling in (word + alias, alias + word, f"{alias}set{word}")
} | dict.fromkeys(("classnames", "classes", "labelnames", "targetnames"), "class_names")


def read_npz(path: Path, config: DataConfig) -> ArrayExamples:
    """Read the splits and class names in an `.npz` file, and report its unrecognized keys."""
    check_npz_file(path)
    arrays, unknown_keys = _load_npz_arrays(path)
    pairs: SplitArrays = {}
    for split in dict.fromkeys(SPLIT_NAMES.values()):
        images, labels = arrays.get(f"x_{split}"), arrays.get(f"y_{split}")
        if images is not None and labels is not None:
            pairs[split] = images, labels
        elif images is not None or labels is not None:
            raise InputError(f"{path} needs both x_{split} and y_{split}, but has only one.")
    if not pairs:
        raise InputError(
            f"{path} has the keys {', '.join(unknown_keys[:10]) or '(none)'}. It needs x_train and "
            "y_train, and may have x_val, y_val, x_test, y_test and class_names."
        )
    names = _to_strings(arrays["class_names"].ravel()).tolist() if "class_names" in arrays else None
    examples = convert_arrays(str(path), pairs, names, config)
    if unknown_keys:
        examples.notices.append(
            f"Ignored the unrecognized keys {format_name_list(unknown_keys)} of {path}."
        )
    return examples


def find_idx_files(directory: Path) -> dict[str, Path]:
    """Return the idx image file of each split, or an empty dict if `directory` has none."""
    files: dict[str, Path] = {}
    for path in list_directory(directory):
        if (match := _IDX_IMAGES.fullmatch(path.name)) and path.is_file():
            first = files.setdefault("train" if match[1] == "train" else "test", path)
            if path.name not in (first.name, f"{first.name}.gz"):
                raise InputError(
                    f"{directory} holds more than one dataset ({first.name}, {path.name}): "
                    "give each its own directory."
                )
    return dict(sorted(files.items(), reverse=True))


def read_idx(directory: Path, config: DataConfig) -> ArrayExamples:
    """Read the idx (MNIST format) image and label files in `directory`."""
    pairs: SplitArrays = {}
    for split, images in find_idx_files(directory).items():
        name = re.sub(r"images(.)idx3", r"labels\1idx1", images.name).removesuffix(".gz")
        labels = [path for path in (directory / name, directory / f"{name}.gz") if path.is_file()]
        if not labels:
            raise InputError(f"{images} has no labels: put {name} or {name}.gz beside it.")
        pairs[split] = _read_idx_array(images, rank=3), _read_idx_array(labels[0], rank=1)
    return convert_arrays(str(directory), pairs, None, config)


def convert_arrays(
    source: str, pairs: SplitArrays, class_names: list[str] | None, config: DataConfig
) -> ArrayExamples:
    """Validate `pairs`, and convert them to uint8 channels-last images and encoded labels."""
    _check_discrete(source, pairs, class_names is not None)
    images, labels = {}, {}
    multi_label = _is_multi_label([y for _, y in pairs.values() if y.size])
    for split, (x, y) in pairs.items():
        if x.ndim == y.ndim == 0 or x.shape[:1] != y.shape[:1]:
            raise InputError(
                f"{source}: the {split} images have shape {x.shape} and their labels {y.shape}; "
                "each image needs one label."
            )
        if len(x):
            images[split] = _to_channels_last(source, x)
            labels[split] = y if multi_label else _flatten_labels(source, y)
    if not images:
        raise InputError(f"{source} holds no images.")
    if len(shapes := {x.shape[1:] for x in images.values()}) > 1:
        raise InputError(f"{source}: the splits' images differ in shape: {sorted(shapes)}.")
    width, notices = None, list[str]()
    if multi_label:
        names = _get_column_names(source, labels, class_names)
        values = encoded_labels = np.concatenate(list(labels.values())).astype(np.uint8)
        width = len(names)
    else:
        values = np.concatenate(list(labels.values()))
        width = _get_one_hot_width(source, [pairs[x][1] for x in images], values, class_names)
        if values.dtype.kind == "U":
            values, notices = _unify_labels(values, class_names)
        names, class_indices = _encode_labels(source, values, class_names)
        encoded_labels = class_indices.astype(np.int32)
    pixel_ranges, statistics = _infer_ranges(source, images, config)
    if config.levels == UNSET_RANGES and not pixel_ranges.literal:
        notices += pixel_ranges.describe_inferred_ranges()
    sizes = {split: len(x) for split, x in images.items()}
    examples = ArrayExamples(
        class_names=names,
        labels=encoded_labels,
        names=generate_names(sizes),
        parts=index_splits(sizes),
        numbered=class_names is None and values.dtype.kind != "U",
        notices=notices,
        columns=width,
        images=_convert_to_pixels(images, statistics, pixel_ranges),
        pixel_ranges=pixel_ranges,
    )
    return attach_sample_keys(examples, chain(*images.values()), list(chain(*statistics.values())))


def _load_npz_arrays(path: Path) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return the arrays by canonical key, and the unrecognized keys."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            keys = _match_keys(path, archive.files)
            unknown_keys = [key for key in archive.files if key not in keys.values()]
            return {name: archive[key] for name, key in keys.items()}, unknown_keys
    except InputError:
        raise
    except _READ_ERRORS as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path} holds Python objects, and unpickling them could run code. "
                "Save arrays of numbers, and class names as np.array(names, dtype=str)."
            ) from error
        raise InputError(f"Cannot read {path}: {error}.") from error


def _match_keys(path: Path, keys: list[str]) -> dict[str, str]:
    """Return the archive key for each canonical key, such as "x_train", that `keys` spell."""
    matches: dict[str, str] = {}
    for key in keys:
        name = _CANONICAL_KEYS.get(re.sub(r"[-_ ]", "", key.lower()))
        if name is None:
            continue
        if name in matches and name != "class_names":
            raise InputError(f"{path} has both {matches[name]} and {key}: keep one, as {name}.")
        if name not in matches or key.lower() == name:
            matches[name] = key
    return matches


def _read_idx_array(path: Path, rank: int) -> np.ndarray:
    """Read an idx file of unsigned bytes with `rank` dimensions, which may be gzipped."""
    try:
        data = path.read_bytes()
        # Detect gzip by its magic number, because browsers decompress files and keep the name.
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        shape = np.frombuffer(data, ">u4", rank, offset=4).tolist()
    except _READ_ERRORS as error:
        raise InputError(f"Cannot read {path}: it is damaged or cut short ({error}).") from error
    header_size = 4 + 4 * rank
    if data[:4] != bytes([0, 0, 8, rank]) or len(data) != header_size + math.prod(shape):
        raise InputError(f"{path} is cut short, or is not an idx{rank} file of unsigned bytes.")
    return np.frombuffer(data, np.uint8, offset=header_size).reshape(shape)


def convert_batch(source: str, images: np.ndarray, config: DataConfig) -> np.ndarray:
    """Convert a batch of images to uint8 `[N, H, W, 1 or 3]`."""
    if images.ndim > 2 and not len(images):
        return images
    splits = {"given": _to_channels_last(source, images)}
    pixel_ranges, statistics = _infer_ranges(source, splits, config)
    return _convert_to_pixels(splits, statistics, pixel_ranges)


def _to_channels_last(source: str, images: np.ndarray) -> np.ndarray:
    """Return `[N, H, W]`, `[N, H, W, C]` or `[N, C, H, W]` images as `[N, H, W, C]`."""
    if images.dtype.kind in "buif" and images.size:
        if images.ndim == 3:
            return images[..., None]
        if images.ndim == 4 and images.shape[3] in (1, 3, 4):
            return images
        if images.ndim == 4 and images.shape[1] in (1, 3, 4):
            return images.transpose(0, 2, 3, 1)
    raise InputError(
        f"{source}: images must be numbers of shape [N, H, W] or [N, H, W, C] with 1, 3 or 4 "
        f"channels, not {images.dtype} {images.shape}."
    )


def _infer_ranges(
    source: str, splits: dict[str, np.ndarray], config: DataConfig
) -> tuple[PixelRanges, dict[str, list[PixelStatistics]]]:
    """Return the pixel ranges of `splits`, and the statistics of each image."""
    if any(x.dtype.kind == "f" and not np.isfinite(x).all() for x in splits.values()):
        raise InputError(f"{source}: some pixels are nan or infinite. Replace them with numbers.")
    stats = {name: compute_statistics(images) for name, images in splits.items()}
    ranges = config.levels
    if ranges.per_file:
        dtype, peak = np.result_type(*splits.values()), max(x.max() for x in splits.values())
        is_unit, is_wide = dtype.kind in "bf" and peak < 1.5, dtype == np.uint16 and peak > 255
        span = (0, 1 if is_unit else 65535 if is_wide else 255)
        ranges = replace(ranges, byte=span, whole=span, real=span, per_file=False)
    elif not ranges.stated:
        # Unlike one file, a whole array shows whether it is in 0-1 or in 0-255.
        spans = vars(ranges).items()
        resets: dict[str, Any] = {kind: None for kind, span in spans if span in ((0, 1), (0, 255))}
        ranges = replace(ranges, **resets)
    try:
        # Resetting a trained model's ranges must not let this array fit a narrow one.
        fit_ranges = config.levels == UNSET_RANGES
        return ranges.infer_for_dataset(stats, config.pixel_range, fit_ranges), stats
    except InputError as error:
        raise InputError(f"{source}: {error}.") from None


def _convert_to_pixels(
    splits: dict[str, np.ndarray], stats: dict[str, list[PixelStatistics]], ranges: PixelRanges
) -> np.ndarray:
    """Rescale all `splits` from `ranges` to uint8, and concatenate them."""
    parts = [
        [ranges.convert(*pair) for pair in zip(images, stats[name], strict=True)]
        if images.shape[3] == 4 or (ranges.byte and is_fitted(ranges.byte))
        else scale_to_uint8(images, getattr(ranges, stats[name][0].kind))
        for name, images in splits.items()
    ]
    return np.ascontiguousarray(np.concatenate(parts))


def _is_multi_label(splits: list[np.ndarray]) -> bool:
    """Return whether any split's labels are rows of 0 and 1 that are not one-hot."""
    return any(_is_binary_matrix(y) and (np.count_nonzero(y, axis=1) != 1).any() for y in splits)


def _is_binary_matrix(labels: np.ndarray) -> bool:
    numeric_matrix = labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "buif"
    return numeric_matrix and bool(np.isin(labels, (0, 1)).all())


def _get_column_names(
    source: str, labels: dict[str, np.ndarray], class_names: list[str] | None
) -> list[str]:
    """Return the class name of each multi-label column, after checking that all splits agree."""
    column_count = next(y.shape[1] for y in labels.values() if _is_binary_matrix(y))
    names = class_names or [str(index) for index in range(column_count)]
    _check_unique_names(source, names)
    for split, y in labels.items():
        if not _is_binary_matrix(y) or y.shape[1] != len(names):
            raise InputError(
                f"{source} is multi-label with {len(names)} classes, but y_{split} is {y.dtype} "
                f"{y.shape}. Give every split one column of 0 and 1 for each class name."
            )
    return names


def _check_unique_names(source: str, class_names: list[str]) -> None:
    if len(set(class_names)) < len(class_names):
        raise InputError(f"{source}: class_names repeats a name; give each class its own.")


def _get_one_hot_width(
    source: str, splits: list[np.ndarray], labels: np.ndarray, class_names: list[str] | None
) -> int | None:
    """Return the width of one-hot labels, or None if they are not one-hot.

    Every split must have all columns, since a missing one would shift the later class indices.
    """
    widths = {y.shape[1] for y in splits if y.ndim == 2 and y.shape[1] > 1}
    if not widths or labels.dtype.kind == "U":
        return None
    class_count = max(*widths, len(class_names or ()), labels.max() + 1)
    if min(widths) < class_count:
        raise InputError(
            f"{source}: some one-hot labels have {min(widths)} columns, but there are "
            f"{class_count} classes. Give every split the same columns, or save integer labels."
        )
    return min(widths)


def _unify_labels(
    labels: np.ndarray, class_names: list[str] | None
) -> tuple[np.ndarray, list[str]]:
    """Return string `labels` with one spelling per class, and notices about merged spellings."""
    names, notices = labels.tolist(), list[str]()
    if class_names is None:
        spelling, notices = unify_spellings(names)
    else:
        spelling = {name: match_class_name(name, class_names) or name for name in set(names)}
    return np.array([spelling[name] for name in names]), notices


def _flatten_labels(source: str, labels: np.ndarray) -> np.ndarray:
    """Convert single-label `labels`, which may be one-hot, to a vector of integers or strings."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 1 and labels.dtype.kind in "SU":
        return _to_strings(labels)
    if labels.dtype.kind in "buif" and np.isfinite(labels).all() and not (labels % 1).any():
        if labels.min() < 0:
            raise InputError(
                f"{source}: some labels are negative. Count classes from 0, and leave out the "
                "images that have no label."
            )
        if labels.ndim == 1:
            return labels.astype(np.int64)
        if labels.ndim == 2 and (np.count_nonzero(labels, axis=1) == 1).all():
            return labels.argmax(axis=1)
    raise InputError(
        f"{source}: labels must be whole numbers, names, or rows of 0 and 1 (one-hot or "
        f"multi-label); these are {labels.dtype} {labels.shape}."
    )


def _check_discrete(source: str, pairs: SplitArrays, has_class_names: bool) -> None:
    """Refuse regression targets: fractions, or unnamed integers of which many occur only once."""
    splits = [y for _, y in pairs.values() if y.dtype.kind in "uif"]
    if not splits:
        return
    values = np.concatenate([y.ravel() for y in splits])
    values = values[np.isfinite(values)]
    counts = np.unique(values, return_counts=True)[1]
    singleton_count = np.count_nonzero(counts == 1)
    # A set for evaluation only may have one image per class.
    may_be_targets = "train" in pairs and not has_class_names
    if (values % 1).any() or (
        may_be_targets and singleton_count > max(MAX_SINGLETON_COUNT, len(counts) / 4)
    ):
        raise InputError(
            f"{source}: the labels are continuous ({len(counts)} values from {values.min():g} to "
            f"{values.max():g}), and regression is not supported. Bin them into classes, and save "
            "those as whole numbers or names."
        )


def _encode_labels(
    source: str, labels: np.ndarray, class_names: list[str] | None
) -> tuple[list[str], np.ndarray]:
    """Return the class names, and the class index of each label."""
    values, inverse = np.unique(labels, return_inverse=True)
    if class_names is None:
        return [str(value) for value in values], inverse
    _check_unique_names(source, class_names)
    valid = class_names if labels.dtype.kind == "U" else range(len(class_names))
    lookup = {value: index for index, value in enumerate(valid)}
    if unknown := [value for value in values.tolist() if value not in lookup]:
        raise InputError(
            f"{source}: the label {unknown[0]!r} is not one of its {len(class_names)} class_names, "
            "which count from 0."
        )
    return class_names, np.array([lookup[value] for value in values.tolist()])[inverse]


def _to_strings(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "S":
        return np.char.decode(values, "utf-8", "backslashreplace")
    return values.astype(str)
