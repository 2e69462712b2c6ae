"""Format 1 compared recipes as they were spelled, and recorded few of a run's settings."""

import html
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from keras_scaled.data.decode.opening import UnreadableImageError, count_pixels
from keras_scaled.data.sources.examples import Examples
from keras_scaled.formats import EXPERIMENT_RESULT, RECIPE, REPORT
from keras_scaled.recipe.files import read_recipe
from keras_scaled.recipe.identity import DEFAULTS, RUNTIME_KEYS
from keras_scaled.recipe.overrides import merge_layers
from keras_scaled.recipe.schema import Recipe
from keras_scaled.storage import hash_content

_AUGMENT_KEYS = ("crop", "pad", "min_area", "flip", "randaugment", "magnitude", "erase")


def get_identity(recipe: Recipe) -> dict[str, Any]:
    """Return the settings by which format 1 named an experiment's trials."""
    settings = recipe.to_dict()
    augment = {key: settings["augment"][key] for key in _AUGMENT_KEYS}
    is_default = augment.items() <= DEFAULTS["augment"].items()
    settings["augment"] = DEFAULTS["augment"] if is_default else augment
    return {
        key: value
        for key, value in settings.items()
        if key not in (*RUNTIME_KEYS, "split_seed") and value != DEFAULTS.get(key)
    }


def read_run_recipe(directory: Path) -> Recipe | None:
    """Return a run's recipe. Once the run has finished, its report has an unedited copy."""
    with suppress(OSError, ValueError, IndexError):
        text = re.findall("(?s)<pre>(.*?)</pre>", (directory / REPORT).read_text("utf-8"))[-1]
        return merge_layers([tomllib.loads(html.unescape(text))])
    return read_recipe(directory / RECIPE.file) if (directory / RECIPE.file).exists() else None


def has_replaced_weights(recipe: Recipe, record_path: Path) -> bool:
    """Return whether the initial weights, which format 1 named by path, are newer than the work."""
    weights = recipe.weights_file
    return weights is not None and weights.stat().st_mtime > record_path.stat().st_mtime


def has_header(examples: Examples, index: int) -> bool:
    """Format 1 split every file that had a header, before it decoded any."""
    with suppress(UnreadableImageError):
        count_pixels(examples.images[index])
        return True
    return False


def infer_ledger(directory: Path, files: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the digests of the unedited `files`. Format 1 wrote `result.json` after all others."""
    paths = {name: directory / name for name in files if (directory / name).exists()}
    end_time = (
        paths[EXPERIMENT_RESULT.file].stat().st_mtime if EXPERIMENT_RESULT.file in paths else -1
    )
    return {name: [hash_content(x)] for name, x in paths.items() if x.stat().st_mtime <= end_time}
