"""Merge layers of settings: a base recipe, a file, and `--set` overrides."""

import json
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, fields, is_dataclass
from typing import Any
from urllib.parse import unquote_to_bytes

from keras_scaled.architecture.families import FAMILY_KEYS
from keras_scaled.architecture.scaling import Scaling
from keras_scaled.architecture.spec import Spec
from keras_scaled.data.config import Augmentation
from keras_scaled.errors import InputError
from keras_scaled.formats import RECIPE
from keras_scaled.messages import find_closest_match
from keras_scaled.recipe.schema import NETWORK_KEYS, PATH_KEYS, Recipe, validate_settings
from keras_scaled.storage import to_path_string

_TABLES = {"augment": Augmentation, "scaling": Scaling}
KEYS = (
    {key: field.annotation for key, field in Recipe.model_fields.items() if key != "network"}
    | {key.name: key.type for key in fields(Spec) if key.name in NETWORK_KEYS}
    | {f"{name}.{key.name}": key.type for name, table in _TABLES.items() for key in fields(table)}
)
_BOOLEAN_KEYS = {key for key, kind in KEYS.items() if kind in (bool, bool | None)}
_ALIASES = {"lr": "learning_rate", "wd": "weight_decay", "bs": "batch_size", "model": "family"}
_LIST_KEYS = ("cuts", "rungs", "costs", "macs", "pixel_range")
_FALSE_WORDS = ("0", "f", "false", "n", "no", "off")  # as pydantic reads them
NOT_UTF8, FILE_URL = re.compile("[\udc80-\udcff]"), "file://"
# Setting one of a pair drops the other from the base.
_EXCLUSIVE_PAIRS = ({"phi", "scaling"}, {"epochs", "steps"}, {"crop", "crop_margin"})


def merge_layers(layers: Sequence[Mapping[str, Any]]) -> Recipe:
    """Return the validated recipe from `layers`. Later layers override earlier ones."""
    settings: dict[str, Any] = {}
    for layer in layers:
        settings = _merge_layer(settings, flatten_settings(layer))
    if str(version := settings.get("format", 1)).isdecimal():
        RECIPE.check_version("The recipe", int(version))
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        table, _, inner = key.rpartition(".")
        (nested.setdefault(table, {}) if table else nested)[inner] = value
    network = {key: nested.pop(key) for key in NETWORK_KEYS if key in nested}
    return validate_settings(Recipe, nested | {"network": network})


def apply_overrides(recipe: Recipe, overrides: Mapping[str, Any]) -> Recipe:
    return merge_layers([recipe.to_dict(), overrides])


def get_network_keys(spec: Spec) -> dict[str, Any]:
    """Return the recipe keys that select the network `spec`, at its depth, width and image size."""
    options = {key: getattr(spec, key) for key in ("family", "convention", *FAMILY_KEYS)}
    sizes = {"scaling.depth": spec.multipliers.depth, "scaling.width": spec.multipliers.width}
    explicit_options = {key: value for key, value in options.items() if value is not None}
    return explicit_options | sizes | {"image_size": spec.image_size}


def parse_override(text: str) -> tuple[str, Any]:
    """Parse `key=value` from the command line. Only lists and tables need TOML syntax."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise InputError(f"--set takes key=value, such as --set=epochs=5, not {text!r}.")
    if key.rpartition(".")[2] in _LIST_KEYS and value.removeprefix("-")[:1].isdigit():
        try:
            return key, tomllib.loads(f"value = [{value}]")["value"]
        except tomllib.TOMLDecodeError:
            raise InputError(
                f"{key} takes plain numbers, such as 30 or 2e6, between commas, not {value!r}."
            ) from None
    if key == "min_recall":
        with suppress(json.JSONDecodeError):
            return key, json.loads(value)
    if value.startswith(("[", "{", '"')):
        return key, parse_toml(f"value = {value}", f"--set={text}")["value"]
    return key, value


def parse_toml(text: str, origin: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = " Put Windows paths in 'single quotes'." if "\\" in text else ""
        raise InputError(f"{origin} is not valid TOML: {error}.{hint}") from None


def flatten_settings(layer: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten nested settings to dotted keys. Raise `InputError` for an unknown key."""
    dotted: dict[str, Any] = {}
    for key, value in layer.items():
        if isinstance(value, os.PathLike):
            value = to_path_string(value)
        elif key in PATH_KEYS and isinstance(value, str) and value.startswith(FILE_URL):
            path = os.fsdecode(unquote_to_bytes(os.fsencode(value.removeprefix(FILE_URL))))
            value = path if NOT_UTF8.search(path) else value
        elif is_dataclass(value) and not isinstance(value, type):
            value = asdict(value)
        if key.startswith("min_recall."):
            key, value = "min_recall", {key.removeprefix("min_recall."): value}
        if key == "min_recall" and isinstance(value, Mapping):  # A class name may hold a dot.
            dotted[key] = (dotted.get(key) or {}) | {str(x): y for x, y in value.items()}
        elif isinstance(value, Mapping):
            dotted |= flatten_settings({f"{key}.{inner}": part for inner, part in value.items()})
        elif key not in KEYS:
            last = key.rpartition(".")[2]
            by_suffix = {name.rpartition(".")[2]: name for name in reversed(KEYS)}
            closest = (by_suffix | _ALIASES).get(last) or find_closest_match(key, KEYS)
            raise InputError(f"Unknown recipe key '{key}'. The nearest valid key is '{closest}'.")
        elif _is_null(key, value):
            dotted[key] = None
        elif isinstance(value, bool) and key not in _BOOLEAN_KEYS:
            raise InputError(f"{key} cannot be true or false.")
        elif key in _TABLES:
            example = fields(_TABLES[key])[0].name
            raise InputError(f"{key} is a table: set keys such as {key}.{example}.")
        else:
            dotted[key] = value
    return dotted


def _is_null(key: str, value: object) -> bool:
    """Return whether `value` resets `key`: None, or "none" where that is not a valid choice."""
    is_none = isinstance(value, str) and value.lower() == "none"
    return value is None or (is_none and key not in ("shortcut", "augment.crop"))


def _merge_layer(base: Mapping[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `layer` over `base`, dropping inherited keys that conflict with it."""
    set_keys = {key.partition(".")[0] for key, value in layer.items() if value is not None}
    dropped = {key for key, value in layer.items() if value is None}
    if "cuts" in set_keys:
        dropped.add("cuts_of")
    if "weights" in dropped:
        dropped |= {"train_stages", "freeze_norm", "fit_head"}
        if base.get("teacher") == "start":
            dropped.add("teacher")
    if "fit_head" in dropped or str(layer.get("fit_head")).lower() in _FALSE_WORDS:
        dropped |= {"probe_first", "refit_head"}
    for pair in _EXCLUSIVE_PAIRS:
        if pair & set_keys:
            dropped |= pair - set_keys
    if "family" in set_keys and layer["family"] != base.get("family", Spec.family):
        dropped |= set(FAMILY_KEYS)
        if base.get("weights") == "imagenet21k":  # Most families have no such checkpoint.
            base = {**base, "weights": "imagenet"}
    inherited = {k: v for k, v in base.items() if not {k, k.partition(".")[0]} & dropped}
    return inherited | {key: value for key, value in layer.items() if value is not None}
