"""Run identity: the canonical settings by which equivalent recipes compare equal."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from keras_scaled.architecture.families import FAMILIES
from keras_scaled.data.sources.unlabeled import compute_directory_fingerprint
from keras_scaled.recipe.overrides import flatten_settings
from keras_scaled.recipe.schema import DEPENDENT_KEYS, Recipe
from keras_scaled.storage import hash_content

# These affect where and how fast a run executes, not its result, so they may change on resume.
RUNTIME_KEYS = ("data", "data_dir", "strategy", "tpu", "xla", "checkpoint_minutes")
# These affect the result only through the sizes and the crop that are derived from them.
_INDIRECT_KEYS = ("phi", "scaling.resolution", "exponent", "alpha", "beta", "gamma", "crop_margin")
_NESTED_DEFAULTS = Recipe(epochs=1).to_dict() | {"epochs": None}
DEFAULTS: dict[str, Any] = flatten_settings(_NESTED_DEFAULTS) | _NESTED_DEFAULTS


def compute_identity(recipe: Recipe) -> dict[str, Any]:
    """Return the canonical settings that determine the result of a run.

    Default values are omitted, so the identity is stable when a release adds a key.
    """
    settings = {key: value for key, value in recipe.to_dict().items() if key not in RUNTIME_KEYS}
    settings = _canonicalize(recipe, flatten_settings(settings))
    return {key: value for key, value in settings.items() if value != DEFAULTS.get(key)}


def describe_differences(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    """Return a message for each key that differs between two identities."""
    pairs = {key: [x.get(key, DEFAULTS.get(key)) for x in (old, new)] for key in {**old, **new}}
    return [f"{key} was {a} and is now {b}" for key, (a, b) in pairs.items() if a != b]


def find_unused_keys(recipe: Recipe) -> list[str]:
    """Return the non-default keys that the selected optimizer or schedule ignores."""
    settings = recipe.to_dict()
    return [
        key
        for key, (other, values) in DEPENDENT_KEYS.items()
        if settings[other] not in values and settings.get(key) != DEFAULTS.get(key)
    ]


def _canonicalize(recipe: Recipe, settings: dict[str, Any]) -> dict[str, Any]:
    """Drop keys without effect, resolve derived values, and replace paths by content hashes."""
    spec, config, augment = recipe.get_spec(), recipe.data_config, recipe.augment
    defaults = FAMILIES[spec.family].option_defaults
    is_unused = {key: getattr(spec, key) == default for key, default in defaults.items()} | {
        "augment.pad": augment.crop != "pad",
        "augment.min_area": augment.crop != "resized",
        "augment.magnitude": not augment.randaugment,
        "rate_batch": recipe.rate_batch == recipe.batch_size,
        "teacher_weight": not recipe.teacher,
        "split_seed": recipe.split_seed == recipe.seed,
    }
    for key in (*_INDIRECT_KEYS, *find_unused_keys(recipe), *filter(is_unused.get, is_unused)):
        settings.pop(key, None)
    for key, file in (("weights", recipe.weights_file), ("teacher", recipe.teacher_file)):
        if file and settings[key] != "start":
            status = file.stat()
            settings[key] = _hash_file(file, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
    if recipe.unlabeled is not None:
        fingerprint = compute_directory_fingerprint(recipe.unlabeled, config.seed)
        settings["unlabeled"] = f"sha256:{fingerprint[:16]}"
    return settings | {
        "scaling.depth": round(spec.multipliers.depth, 9),
        "scaling.width": round(spec.multipliers.width, 9),
        "image_size": spec.size if spec.image_size == spec.size else list(spec.sides),
        "crop": config.crop,
        "dropout": spec.dropout_rate,
        "convention": spec.baseline.convention,
        "small_images": spec.baseline.small_images,
    }


@cache
def _hash_file(file: Path, *version: int) -> str:
    """Return the file's hash. `version` serves only to invalidate the cache."""
    return f"sha256:{hash_content(file)[:16]}"
