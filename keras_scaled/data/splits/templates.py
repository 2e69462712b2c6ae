"""Use the labels to tell a class's template, such as a mold or a form, from a burst."""

import numpy as np

from keras_scaled.data.splits.nearest_neighbors import find_components
from keras_scaled.data.splits.similarity import COPY_SIMILARITY

WHOLE_CLASS_FRACTION = 0.9

_LARGE_CLASS_FRACTION = 0.25
_WHOLE_CLASS_SIMILARITY = 0.9
_TEMPLATE_SIMILARITY = 0.6


def find_templates(
    signatures: np.ndarray, labels: np.ndarray, components: np.ndarray, mean_similarity: np.ndarray
) -> np.ndarray:
    """Return a mask of the components that show how a class looks, rather than one scene.

    Such a component holds much of several classes (a shared background), much of one class as flat
    drawings (circles of any size align), or nearly all of one class with a low `mean_similarity`
    (a form). `components` and `labels` have one element for each signature.
    """
    class_counts = _count_classes(components, labels, _LARGE_CLASS_FRACTION)
    templates = class_counts > 1
    representatives = np.unique(components, return_index=True)[1]
    for component in np.flatnonzero(class_counts == 1):
        templates[component] = _is_drawing(signatures["gray"][representatives[component]])
    whole = _count_classes(components, labels, WHOLE_CLASS_FRACTION) > 0
    return templates | (whole & (mean_similarity < _WHOLE_CLASS_SIMILARITY))


def deselect_templates(
    pairs: np.ndarray, similarity: np.ndarray, selected: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Return the mask `selected` without the `pairs` that join a class which resembles another.

    Good parts from one mold are as similar as frames of a burst, but the defective parts show that
    the mold does not tell the classes apart. Copies stay selected unless they join the class.
    """
    similar = find_components(len(labels), pairs[similarity > _TEMPLATE_SIMILARITY])
    shared = (_count_classes(similar, labels, _LARGE_CLASS_FRACTION) > 1)[similar]
    return _dissolve_classes(pairs, similarity, selected, labels, shared[pairs[:, 0]])


def select_reference_pairs(
    pairs: np.ndarray, similarity: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Return a mask of all `pairs`, or of only the copies if they join every class into one.

    Such a source is split image by image, as templates, so new images of them are not seen ones.
    """
    selected = np.ones(len(pairs), bool)
    components = find_components(len(labels), pairs)
    class_count = len(np.unique(labels[labels >= 0]))
    if (
        class_count < 2
        or _count_classes(components, labels, WHOLE_CLASS_FRACTION).sum() < class_count
    ):
        return selected
    return _dissolve_classes(pairs, similarity, selected, labels, selected)


def _dissolve_classes(
    pairs: np.ndarray,
    similarity: np.ndarray,
    selected: np.ndarray,
    labels: np.ndarray,
    eligible: np.ndarray,
) -> np.ndarray:
    """Deselect the `eligible` pairs that join nearly all of a class, and copies only if needed."""
    for max_similarity in (COPY_SIMILARITY, np.inf):
        components = find_components(len(labels), pairs[selected])
        whole = (_count_classes(components, labels, WHOLE_CLASS_FRACTION) > 0)[components]
        selected = selected & ~(eligible & whole[pairs[:, 0]] & (similarity <= max_similarity))
    return selected


def _count_classes(components: np.ndarray, labels: np.ndarray, fraction: float) -> np.ndarray:
    """Return of how many classes each component holds `fraction`. A label of -1 is no class."""
    labeled = labels >= 0
    cells, sizes = np.unique([components[labeled], labels[labeled]], axis=1, return_counts=True)
    class_sizes = np.bincount(labels[labeled])[cells[1]]
    large = sizes >= np.maximum(2, fraction * class_sizes)
    return np.bincount(cells[0, large], minlength=components.max() + 1)


def _is_drawing(gray: np.ndarray) -> bool:
    """Return whether the image `gray` is mostly areas of constant level, unlike a photo."""
    gradient = np.hypot(*np.gradient(gray.astype(np.float32)))
    return bool(np.mean(gradient <= 0.02 * np.ptp(gray)) > 0.6)
