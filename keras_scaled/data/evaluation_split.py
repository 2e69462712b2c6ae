"""Load an evaluation split that excludes the images a model was trained on."""

from collections.abc import Sequence

import numpy as np

from keras_scaled.data.config import DataConfig
from keras_scaled.data.decoded_images import DecodedImages
from keras_scaled.data.labels import get_present_classes, to_multi_hot
from keras_scaled.data.records import NO_KEYS, Split
from keras_scaled.data.source import Source, as_source
from keras_scaled.data.sources.dispatch import open_source
from keras_scaled.data.sources.examples import Examples
from keras_scaled.data.sources.names import SPLIT_NAMES, match_class_name, translate_synsets
from keras_scaled.data.sources.streams import StreamedSource
from keras_scaled.data.splits.manifest import EMPTY_MANIFEST, SplitManifest, hash_groups
from keras_scaled.errors import InputError
from keras_scaled.messages import format_name_list, warn
from keras_scaled.storage import Location


def load_split(
    source: Location | Source,
    class_names: Sequence[str],
    config: DataConfig,
    split: str | None = None,
    trained: np.ndarray = NO_KEYS,
    excluded_keys: np.ndarray = NO_KEYS,
    multi_label: bool = False,
    manifest: SplitManifest = EMPTY_MANIFEST,
) -> Split:
    """Return one split of `source`, with labels mapped by name to a model's `class_names`.

    `split` is "train", "val", "test" or "all". The default is "test" if it exists, and otherwise
    "val". "test" and "val" exclude the training images (the keys `trained`), the images that the
    run used in no split (`excluded_keys`), and the near-duplicates and groups of the training
    images in `manifest`. If the source has no validation split, "val" is the rest of its training
    split. For a `multi_label` model, the labels are multi-hot rows.
    """
    examples = as_source(source).open(config, announce=True)
    source = as_source(source).location
    split = split or ("test" if "test" in examples.parts else "val")
    split = SPLIT_NAMES.get(split.lower(), split)
    available = ["all", *examples.parts, *(["val"] if "train" in examples.parts else [])]
    if split not in available:
        raise InputError(
            f"{source} has no split '{split}': use {format_name_list(sorted(set(available)))}."
        )

    if isinstance(examples, StreamedSource):
        if multi_label:
            raise InputError(f"{source} is streamed, so it cannot evaluate a multi-label model.")
        lookup = _map_class_indices(examples, np.arange(len(examples.class_names)), class_names)
        return examples.relabel_split(split, lookup)

    if examples.labels.ndim == 2 and not multi_label:
        raise InputError(f"{source} is multi-label, but the model has a single-label head.")
    base_split = split if split in examples.parts else "train"
    indices = np.arange(len(examples.labels)) if split == "all" else examples.parts[base_split]
    is_held_out, count = split in ("val", "test"), len(indices)
    if is_held_out:  # A file whose hash matches is excluded without decoding.
        indices = indices[~np.isin(examples.digests[indices, 0], trained)]
    lookup = _map_class_indices(
        examples, get_present_classes(examples.labels[indices]), class_names
    )
    parts = {base_split: indices}
    if split == "val" and "test" in examples.parts:
        parts["test"] = examples.parts["test"]
    decoded = DecodedImages(
        examples, parts, config, trained, is_held_out and len(manifest.keys) > 0
    )
    decoded.report_unreadable(indices)
    parts = decoded.filter_readable(parts)
    if len(indices) and not len(parts[base_split]):
        raise InputError(f"None of the images in {source} can be read.")
    selected, seen = parts[base_split], decoded.get_trained_mask()[parts[base_split]]
    if is_held_out and seen.all():
        raise InputError(
            'The model was trained on all these images. To score them, use split "all".'
        )
    if is_held_out and (dropped_count := count - len(indices) + seen.sum()):
        warn(f"Left out {dropped_count} images that the model was trained on.")
    if split != "all" and seen.any():
        selected = selected[~seen if is_held_out else seen]
    if split == "val" and "test" in parts:
        selected = selected[~np.isin(decoded.keys[selected], decoded.keys[parts["test"]])]
    if is_held_out:
        selected = selected[~np.isin(decoded.keys[selected], excluded_keys)]
    if not len(selected):
        raise InputError(f"Every {split} image of {source} is also in its test split.")
    if is_held_out and len(manifest.keys):
        selected = _drop_related(examples, decoded, selected, manifest)
    if not multi_label:
        return decoded.create_split(selected, lookup[examples.labels], training=False)
    rows = np.zeros((len(examples.labels), len(class_names)), np.uint8)
    rows[:, lookup[lookup >= 0]] = to_multi_hot(examples.labels, len(lookup))[:, lookup >= 0]
    return decoded.create_split(selected, rows, training=False)


def rebuild_manifest(source: Location, config: DataConfig, trained: np.ndarray) -> SplitManifest:
    """Return a manifest of the images in `source` whose files have one of the `trained` keys."""
    examples = open_source(source, config)
    if isinstance(examples, StreamedSource):
        return EMPTY_MANIFEST
    parts = {"train": np.flatnonzero(np.isin(examples.digests[:, 0], trained))}
    if not len(parts["train"]):
        raise InputError(f"{source} has none of the images that the model was trained on.")
    decoded = DecodedImages(examples, parts, config, NO_KEYS, sign_images=True)
    return EMPTY_MANIFEST.inherit(decoded.create_manifest(decoded.filter_readable(parts)))


def _drop_related(
    examples: Examples, decoded: DecodedImages, indices: np.ndarray, manifest: SplitManifest
) -> np.ndarray:
    """Return `indices` without the near-duplicates and the groups of trained images."""
    seen = decoded.get_trained_mask()
    signatures = decoded.signatures[indices]
    seen[indices] = manifest.match_near_duplicates(decoded.keys[indices], signatures)
    in_group = manifest.match_groups(examples, decoded.keys)
    for hashes in hash_groups(examples.groups).values():  # The run may not have known these groups.
        in_group |= (hashes > 0) & np.isin(hashes, hashes[seen])
    for is_related, relation, advice in (
        (seen, "near-duplicates of", 'use split "all"'),
        (in_group, "in a group with", "end the source with :group=none"),
    ):
        dropped, indices = indices[is_related[indices]], indices[~is_related[indices]]
        cause = f"{relation} images that the model was trained on"
        if not len(indices):
            raise InputError(f"All these images are {cause}. To score them anyway, {advice}.")
        if len(dropped):
            names = format_name_list(examples.names[x] for x in dropped)
            warn(f"Left out {len(dropped):,} as {cause}: {names}.")
    return indices


def _map_class_indices(
    source: Examples | StreamedSource, used_labels: np.ndarray, class_names: Sequence[str]
) -> np.ndarray:
    """Return the index in `class_names` of each class of `source`, or -1 if it has none."""
    columns = source.columns if isinstance(source, Examples) and source.numbered else None
    if columns and columns < len(class_names):
        raise InputError(
            f"The one-hot labels have {columns} columns, but the model has {len(class_names)} "
            "classes. Give them a column for each, or add class_names."
        )
    class_index = {name: index for index, name in enumerate(class_names)}
    by_number = source.numbered and not any(name.isdigit() for name in class_names)
    if by_number:
        class_index = {str(index): index for index in range(len(class_names))}
    pairs = zip(source.class_names, translate_synsets(source.class_names), strict=True)
    names = [
        match_class_name(x, class_index) or match_class_name(word, class_index) or x
        for x, word in pairs
    ]
    if unknown := [names[label] for label in used_labels if names[label] not in class_index]:
        raise InputError(
            f"The model was not trained on class {format_name_list(unknown)}. It knows "
            f"{format_name_list(class_names)}: rename or remove the others."
        )
    if by_number:
        warn("The source names no classes: its label 0 is taken as '%s'.", class_names[0])
    return np.array([class_index.get(name, -1) for name in names], np.int32)
