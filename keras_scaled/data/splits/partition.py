"""Assign examples to the training, validation and test splits, without leakage."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_scaled.data.config import DataConfig
from keras_scaled.data.labels import IMBALANCE_RATIO, count_per_class, get_present_classes
from keras_scaled.data.sources.examples import DIRECTORY_GROUPS, PATTERN_GROUPS, Examples
from keras_scaled.data.sources.patterns import advise_directory_pattern, advise_file_name_pattern
from keras_scaled.data.splits.holdout import hold_out, hold_out_groups
from keras_scaled.errors import InputError
from keras_scaled.messages import format_name_list, warn

_MAX_RATINGS = 20  # Ratings such as 3.5 are classes, as long as they are this few.

SplitIndices = dict[str, np.ndarray]


class Partition(NamedTuple):
    """The indices of each split, and the manifest's `holdout_keys` where they are known."""

    parts: SplitIndices
    holdout_keys: np.ndarray | None = None


class GroupKeys(NamedTuple):
    """Keys that identify related images, with one element for each image of a source."""

    keys: np.ndarray  # equal for copies of one image
    near_duplicates: np.ndarray  # also equal for near-duplicates
    groups: np.ndarray  # also equal within a group
    holdout: np.ndarray  # also equal within a subdirectory that is held out whole
    seen: np.ndarray  # whether the initial weights were trained on it or on its group


def assign_splits(
    examples: Examples,
    parts: SplitIndices,
    ids: GroupKeys,
    config: DataConfig,
    select: Callable[..., np.ndarray] | None = None,
) -> SplitIndices:
    """Return the indices of "train", "val" and any "test", with no related images in two of them.

    `select` replaces `select_validation`.
    """
    check_classes(examples, parts)
    _report_conflicts(examples, ids.keys, np.concatenate(list(parts.values())))
    parts = _drop_seen(parts, ids.seen)
    for keys, relation, advice in (
        (ids.keys, "identical to", "remove it"),
        (ids.near_duplicates, "near-duplicates of", "turn off near_duplicates"),
        (ids.groups, "in a group with", _advise_on_groups(examples).removeprefix(", or ")),
    ):
        parts = _drop_leaks(examples, keys, parts, relation, advice)
    if "val" not in parts:
        train = parts["train"]
        is_val = (select or select_validation)(
            examples, train, ids, config.val_fraction, config.seed
        )
        _check_holdout(examples, train, ids, is_val)
        if (examples.groups or examples.subdirectories) and is_val.mean() > 2 * config.val_fraction:
            warn(f"The groups are so large that {is_val.mean():.0%} of the images must validate.")
        parts |= {"train": train[~is_val], "val": train[is_val]}
    return {name: parts[name] for name in ("train", "val", "test") if name in parts}


def check_classes(examples: Examples, parts: SplitIndices) -> None:
    """Refuse splits that a classifier cannot be trained and evaluated on."""
    if not len(parts.get("train", ())):
        raise InputError(
            "There are no training images in this source's classes, only "
            f"{format_name_list(parts)}. Give "
            "the training table, or its directory. If these images are meant for training after "
            "all, end the source with :split=none."
            if examples.listed
            else "There are no training images in this source's classes."
        )
    trained = get_present_classes(examples.labels[parts["train"]])
    for name, indices in parts.items():
        if not len(indices):
            raise InputError(f"No readable image is left in the {name} split: add some.")
        if unseen := np.setdiff1d(get_present_classes(examples.labels[indices]), trained).tolist():
            raise InputError(
                f"The {name} split has images of class {_format_classes(examples, unseen)}, but "
                "the training split has none. Check the spelling, or add training images."
            )
    if len(trained) < 2:
        raise InputError(
            f"There is only one class, {_format_classes(examples, trained.tolist())}, and a "
            f"classifier needs at least two. {_advise_on_one_class(examples)}"
        )


def check_not_regression(examples: Examples) -> None:
    """Refuse labels that are measurements or serial numbers."""
    try:
        values = np.array([name.replace(",", ".") for name in examples.class_names], float)
    except ValueError:
        return
    counts = count_per_class(examples.labels, len(values))
    has_fractions = (values != np.rint(values)).any()
    are_mostly_single = np.count_nonzero(counts == 1) > max(len(counts) / 2, _MAX_RATINGS / 4)
    if are_mostly_single or (has_fractions and len(counts) > _MAX_RATINGS):
        raise InputError(
            f"The labels are {len(counts):,} different numbers, such as "
            f"{format_name_list(examples.class_names[:3])}, and regression is not supported. Bin "
            "the values into named classes, or choose another column with :label=."
        )


def report_imbalance(class_names: list[str], labels: np.ndarray) -> None:
    """Warn if the classes in `labels` are imbalanced."""
    counts = count_per_class(labels, len(class_names))
    if counts.max() >= IMBALANCE_RATIO * counts.min():
        advice = "Set balance to draw every class equally often."
        warn(f"{describe_imbalance(class_names, labels)} {advice}")


def describe_imbalance(class_names: list[str], labels: np.ndarray) -> str:
    counts = count_per_class(labels, len(class_names))
    return (
        f"The classes are uneven: '{class_names[counts.argmax()]}' has {counts.max()} training "
        f"images and '{class_names[counts.argmin()]}' has {counts.min()}."
    )


def select_validation(
    examples: Examples, train: np.ndarray, ids: GroupKeys, fraction: float, seed: int
) -> np.ndarray:
    """Return a stratified mask over `train` that keeps related images together."""
    keys, labels, seen = ids.holdout[train], examples.labels[train], ids.seen[train]
    is_ungrouped = labels.ndim == 1 and np.array_equal(keys, ids.keys[train])
    return (hold_out if is_ungrouped else hold_out_groups)(keys, labels, fraction, seed, seen)


def _check_holdout(
    examples: Examples, train: np.ndarray, ids: GroupKeys, is_val: np.ndarray
) -> None:
    """Raise or warn if the mask `is_val` leaves a class without validation images."""
    labels = examples.labels[train]
    missing = np.setxor1d(get_present_classes(labels[~is_val]), get_present_classes(labels[is_val]))
    exhausted = np.intersect1d(missing, get_present_classes(labels[ids.seen[train]])).tolist()
    singletons = np.setdiff1d(missing, exhausted).tolist()
    if singletons and labels.ndim == 1 and np.array_equal(ids.holdout[train], ids.keys[train]):
        raise InputError(
            f"There is only one distinct image of class {_format_classes(examples, singletons)}. "
            "A class needs at least two, to train and to validate: add images, or remove the class."
        )
    if not is_val.any() and exhausted:
        raise InputError(
            "The starting weights or the teacher trained on all these images or on related ones, "
            "so none is left to validate on. Add images, or start from other weights"
            f"{_advise_on_groups(examples)}."
        )
    if not is_val.any():
        raise InputError(
            "No image can be held out for validation without taking a whole class from training. "
            f"Add images{_advise_on_groups(examples)}."
        )
    for classes, cause in (
        (exhausted, "the start or the teacher trained on them"),
        (singletons, "they are all copies, near-duplicates or one group"),
    ):
        if classes:
            warn(f"No image of class {_format_classes(examples, classes)} validates: {cause}.")


def _report_conflicts(examples: Examples, keys: np.ndarray, indices: np.ndarray) -> None:
    """Warn about identical images that have different labels."""
    labels = examples.labels[indices].reshape(len(indices), -1)
    _, first, group = np.unique(keys[indices], return_index=True, return_inverse=True)
    conflicts = indices[np.isin(group, group[(labels != labels[first][group]).any(1)])]
    if len(conflicts):
        names = format_name_list(examples.names[index] for index in conflicts)
        warn("Identical images have different classes: %s.", names)


def _drop_seen(parts: SplitIndices, seen: np.ndarray) -> SplitIndices:
    """Remove the `seen` images from every split except "train"."""
    result = {name: x if name == "train" else x[~seen[x]] for name, x in parts.items()}
    for name, indices in parts.items():
        if count := len(indices) - len(result[name]):
            summary = f"{count} of the {len(indices)} {name} images"
            warn(f"Left out {summary}: the starting weights or the teacher trained on them.")
    return result


def _drop_leaks(
    examples: Examples, keys: np.ndarray, parts: SplitIndices, relation: str, advice: str
) -> SplitIndices:
    """Remove images whose key is in two splits from the earlier one in train, val, test."""
    result = dict(parts)
    for early, late in (("val", "test"), ("train", "test"), ("train", "val")):
        if early not in result or late not in result:
            continue
        copies = np.isin(keys[result[early]], keys[result[late]])
        if not copies.any():
            continue
        dropped, result[early] = result[early][copies], result[early][~copies]
        lost, remaining = (
            get_present_classes(examples.labels[x]) for x in (dropped, result[early])
        )
        if early == "train" and (emptied := np.setdiff1d(lost, remaining).tolist()):
            raise InputError(
                f"Every training image of class {_format_classes(examples, emptied)} is also in "
                f"the {late} split, as {relation} images there. Give that split images of its "
                f"own, or {advice}."
            )
        names = format_name_list(examples.names[index] for index in dropped)
        warn("Left out of %s, as %s images in %s: %s.", early, relation, late, names)
    # A validation split that only repeats the test split is replaced by held-out images.
    return {name: indices for name, indices in result.items() if len(indices)}


def _advise_on_groups(examples: Examples) -> str:
    """Return advice on relaxing the groups, or "" if there are none.

    Crossed groups, such as patients and sites, can connect all images, so it keeps the finest.
    """
    if len(examples.groups) < 2:
        advice = ", or end the source with :group=none to split image by image"
        return advice if examples.groups or examples.subdirectories else ""
    finest = max(examples.groups, key=lambda heading: len(set(examples.groups[heading])))
    choice = {DIRECTORY_GROUPS: "directory", PATTERN_GROUPS: "none"}.get(finest, finest)
    return (
        f", or end the source with :group={choice.replace(' ', '_')} to keep only '{finest}' "
        f"of the groups {format_name_list(examples.groups)}"
    )


def _advise_on_one_class(examples: Examples) -> str:
    """Return advice for a single-class source, preferring a pattern, which keeps its tables."""
    inner = examples.inner_paths or ()
    if len(names := sorted({parts[0] for parts in inner if parts})) > 1:
        name, parts = next(pair for pair in zip(examples.names, inner, strict=True) if pair[1])
        return advise_directory_pattern(name.count("/") - len(parts), names)
    advice = "For photos, give the directory that holds the class directories."
    return f"{advice} {advise_file_name_pattern(examples.names)}" if inner else advice


def _format_classes(examples: Examples, labels: list[int]) -> str:
    return format_name_list(examples.class_names[label] for label in labels)
