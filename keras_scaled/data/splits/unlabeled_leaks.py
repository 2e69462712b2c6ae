"""Find the unlabeled images that are related to a source's validation or test images."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from keras_scaled.data.sources.examples import Examples
from keras_scaled.data.sources.groups import normalize_group
from keras_scaled.data.splits.manifest import SplitManifest
from keras_scaled.data.splits.near_duplicates import match_reference


def match_held_out_groups(
    unlabeled: Examples, source: Examples, manifest: SplitManifest
) -> np.ndarray:
    """Return a mask of the `unlabeled` images in a group of `source` that is not trained on."""
    is_trained = manifest.is_trained[: len(source.names)]

    def match_names(names: Sequence[str], source_names: Sequence[str]) -> list[bool]:
        # A subdirectory such as "clip1" may be in a source's own test split and in training too.
        known, trained = (
            set(map(normalize_group, set(x)))
            for x in (source_names, compress(source_names, is_trained))
        )
        held_out = known - trained - {""}
        return [normalize_group(name) in held_out for name in names]

    masks = [match_names(unlabeled.groups[x], names) for x, names in source.groups.items()]
    return np.any([*masks, match_names(unlabeled.subdirectories, source.subdirectories)], 0)


def match_held_out_images(
    keys: np.ndarray, signatures: np.ndarray, manifest: SplitManifest
) -> np.ndarray:
    """Return a mask of the copies and near-duplicates of the images that are not trained on.

    The search includes the training images, since they show how similar unrelated images are.
    """
    is_held_out = ~manifest.is_trained
    matched = np.isin(keys, manifest.keys[is_held_out])
    queries = signatures["gray"].any((1, 2))
    reference = manifest.signatures["gray"].any((1, 2))
    matched[queries] |= match_reference(
        signatures[queries],
        manifest.signatures[reference],
        manifest.get_class_indices(reference),
        is_target=is_held_out[reference],
    )
    return matched
