"""Read and write recipes as TOML files, with inheritance through `base`."""

import os
from collections.abc import Mapping
from importlib import resources
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import quote

import tomli_w

from keras_scaled.architecture.spec import Spec
from keras_scaled.data.sources.dispatch import SAMPLE, split_options
from keras_scaled.errors import InputError
from keras_scaled.formats import MODEL, RECIPE
from keras_scaled.messages import find_closest_match, warn
from keras_scaled.models.weights.catalog import ALIASES, is_published
from keras_scaled.models.weights.compatibility import find_incompatibility, get_widths
from keras_scaled.recipe.identity import find_unused_keys
from keras_scaled.recipe.overrides import (
    FILE_URL,
    NOT_UTF8,
    flatten_settings,
    get_network_keys,
    merge_layers,
    parse_toml,
)
from keras_scaled.recipe.schema import DEPENDENT_KEYS, NETWORK_KEYS, PATH_KEYS, SIZE_KEYS, Recipe
from keras_scaled.storage import Location

MAX_BYTES = 1 << 20
_RESERVED_NAMES = (SAMPLE, *ALIASES, "start")
EXPERIMENT_TABLES = ("search", "compare", "study")
"""Tables that only the command of the same name reads."""
SMALLER_TABLE = "smaller"
"""A table of settings that apply only if `Recipe.is_smaller`."""


def list_builtin_recipes() -> dict[str, Path]:
    directory = Path(str(resources.files("keras_scaled.recipes")))
    return {file.stem: file for file in sorted(directory.glob("*.toml"))}


def read_recipe(
    source: Location,
    overrides: Mapping[str, Any] = {},
    announce: bool = False,
    as_smaller: bool = False,
) -> Recipe:
    """Load a built-in recipe or a TOML file, merged over its bases and under `overrides`.

    With `announce`, warn about keys that have no effect, unless they were inherited or an override
    disabled them. With `as_smaller`, the `[smaller]` table applies to a network of any size.
    """
    layers = _load_layers(_find_recipe(source, Path()))
    main = [
        {k: v for k, v in x.items() if k not in (*EXPERIMENT_TABLES, SMALLER_TABLE)} for x in layers
    ]
    *main, overrides = _adopt_network([*main, dict(overrides)])
    recipe = merge_layers([*main, overrides])
    extra = _get_tables(layers, SMALLER_TABLE, source)
    if size_keys := [
        key for table in extra for key in flatten_settings(table) if key.startswith(SIZE_KEYS)
    ]:
        raise InputError(
            f"[{SMALLER_TABLE}] follows from the size, so it cannot set {size_keys[0]}."
        )
    if as_smaller or recipe.is_smaller:
        recipe = merge_layers([*chain.from_iterable(zip(main, extra, strict=True)), overrides])
    for key in find_unused_keys(recipe) if announce else ():
        other, values = DEPENDENT_KEYS[key]
        if key in overrides or (key in main[-1] and other not in overrides):
            setting = f"{other} {getattr(recipe, other)}"
            warn(f"{key} has no effect with {setting}: it is for {' and '.join(values)}.")
    return recipe


def _adopt_network(layers: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Select the network of `weights`, if they do not fit a family that was merely inherited."""
    index = max((i for i, x in enumerate(layers) if "weights" in x or "family" in x), default=0)
    if not index or "family" in layers[index]:
        return layers
    weights = flatten_settings({"weights": layers[index]["weights"]})["weights"]
    if not isinstance(weights, str) or weights in ALIASES:
        return layers
    try:
        spec = read_network(weights)
    except InputError:  # Loading them reports the cause, and a finished run does not need them.
        return layers
    networks = [{k: v for k, v in x.items() if k.partition(".")[0] in NETWORK_KEYS} for x in layers]
    target = merge_layers([{"epochs": 1}, *networks]).get_spec()
    if not find_incompatibility(spec.baseline.name, get_widths(spec), target):
        return layers
    keys = get_network_keys(spec) | ({"small_images": True} if spec.small_images else {})
    if spec.baseline.head != "linear":
        keys["fit_head"] = False
    if {"phi", "scaling"} & {key.partition(".")[0] for key in layers[index]}:
        keys = {key: value for key, value in keys.items() if not key.startswith("scaling.")}
    return [*layers[:index], keys | layers[index], *layers[index + 1 :]]


def read_network(weights: str) -> Spec:
    """Return the network and the image size of a run, a weights file or a named checkpoint."""
    from keras_scaled.models.weights.loading import read_spec  # which is slow to import

    path = Path(weights).expanduser()
    run_recipe = (path.parent if path.name == MODEL else path) / RECIPE.file
    if is_published(weights) or not run_recipe.is_file():
        return read_spec(weights)
    return read_recipe(run_recipe).get_spec()


def read_table(source: Location, name: str) -> dict[str, Any]:
    """Return the experiment table `name`, merged over the same table of the bases."""
    tables = _get_tables(_load_layers(_find_recipe(source, Path())), name, source)
    return {key: value for table in tables for key, value in table.items()}


def _get_tables(layers: list[dict[str, Any]], name: str, source: Location) -> list[dict[str, Any]]:
    tables = [layer.get(name, {}) for layer in layers]
    if not all(isinstance(table, dict) for table in tables):
        raise InputError(f"{name} in {source} must be a table, which starts with [{name}].")
    return tables


def resolve_paths(recipe: Recipe) -> Recipe:
    """Return `recipe` with absolute paths, so that it is independent of the working directory."""
    data, subset = split_options(recipe.data)
    paths = {key: getattr(recipe, key) for key in PATH_KEYS} | {"data": data}
    absolute = {
        key: str(Path(value).expanduser().absolute()) + (subset if key == "data" else "")
        for key, value in paths.items()
        if value and value not in _RESERVED_NAMES and Path(value).expanduser().exists()
    }
    return recipe.model_copy(update=absolute)


def to_toml(recipe: Recipe, **changes: Any) -> str:
    """Serialize `recipe`. `changes` add tables or keys, and a value of None omits a key."""
    settings = {k: v for k, v in (recipe.to_dict() | changes).items() if v is not None}
    for key in PATH_KEYS:
        if NOT_UTF8.search(settings.get(key, "")):  # TOML cannot hold those bytes
            settings[key] = FILE_URL + quote(os.fsencode(settings[key]))
    return tomli_w.dumps(settings)


def _find_recipe(source: Location, directory: Path) -> Path:
    """Return the path of a built-in recipe, or of a file relative to `directory`."""
    builtin = list_builtin_recipes()
    if isinstance(source, str) and source in builtin:
        return builtin[source]
    path = directory / Path(source).expanduser()
    if not path.is_file():
        raise InputError(
            f"There is no recipe or file '{source}'. The nearest shipped recipe is "
            f"'{find_closest_match(path.stem, builtin)}'; all are: {', '.join(builtin)}."
        )
    return path


def _load_layers(path: Path, visited: tuple[Path, ...] = ()) -> list[dict[str, Any]]:
    """Return the settings of each base of the file, root first, and then those of the file."""
    if path.resolve() in visited:
        raise InputError(f"{path} is its own base.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES:,} bytes, too large for a recipe.")
    try:
        settings = parse_toml(path.read_text(encoding="utf-8-sig"), str(path))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it again as UTF-8.") from None
    base = settings.pop("base", None)
    if base is None:
        return [settings]
    if not isinstance(base, str):
        raise InputError(f"base in {path} must name one recipe or file, not {base!r}.")
    return [*_load_layers(_find_recipe(base, path.parent), (*visited, path.resolve())), settings]
