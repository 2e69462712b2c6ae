"""Load a recipe's data, with the images of any earlier run kept out of validation and testing."""

from functools import reduce

import numpy as np

from keras_scaled.data.config import DataConfig
from keras_scaled.data.loading import Data, read_data
from keras_scaled.data.records import NO_KEYS
from keras_scaled.data.source import Source
from keras_scaled.data.splits.manifest import EMPTY_MANIFEST, SplitManifest
from keras_scaled.recipe.schema import Recipe
from keras_scaled.runs.holdout import find_holdout_head, remove_holdout_keys
from keras_scaled.runs.manifest import find_manifest
from keras_scaled.runs.metadata import find_metadata
from keras_scaled.runs.objective import check_objective


def load_splits(
    recipe: Recipe,
    source: Source | None = None,
    config: DataConfig | None = None,
    with_unlabeled: bool = True,
) -> Data:
    """Decode and split the data. `source` and `config` default to those of `recipe`.

    Unlabeled images are loaded if `with_unlabeled`, and only for a recipe with a teacher.
    """
    source = source or Source(recipe.data)
    manifests = map(find_manifest, [] if source.manifest else recipe.trained_files)
    inherited = reduce(SplitManifest.inherit, manifests, EMPTY_MANIFEST)
    data = read_data(
        source,
        config or recipe.data_config,
        get_inherited_keys(recipe),
        inherited,
        with_unlabeled=with_unlabeled and bool(recipe.teacher),
        unlabeled_directory=recipe.unlabeled,
    )
    check_objective(recipe, data)
    return data


def get_inherited_keys(recipe: Recipe) -> np.ndarray:
    """Return the keys of the images that the initial weights or the teacher were trained on."""
    keys = (
        remove_holdout_keys(metadata.trained_keys, find_holdout_head(file))
        for file in recipe.trained_files
        if (metadata := find_metadata(file))
    )
    return reduce(np.union1d, keys, NO_KEYS)
