"""The `Command` type, and flags and argument checks that several commands share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from absl.flags import FlagValues

from keras_scaled.errors import InputError


class Command(NamedTuple):
    """A subcommand: its help text, handler and flag definitions."""

    summary: str
    usage: str
    run: Callable[[FlagValues, list[str]], None]
    flags: Mapping[str, tuple[str, str]] = {}  # name -> (absl flag type, help text)


SKIP_FLAG = {"skip_unreadable": ("bool", "List unreadable files and go on.")}
UNLABELED_FLAG = {"unlabeled": ("string", "A directory of unlabeled images, for distillation.")}
RECIPE_FLAGS = {
    "data": ("multi_string", "An image directory, a table of labels, an .npz or tfds:NAME."),
    "out": ("string", "The directory to write. By default under runs/."),
    **SKIP_FLAG,
    "set": ("multi_string", "Override a recipe key. May be repeated."),
    "dry-run": ("bool", "Show the plan and time a few steps. Writes nothing."),
}


def check_argument_count(
    arguments: Sequence[str], usage: str, low: int, high: int | None = None
) -> None:
    """Raise InputError unless there are `low` to `high` positional arguments."""
    if len(arguments) < low or len(arguments) > (high or len(arguments)):
        raise InputError(f"This command takes {usage}, and got {' '.join(arguments) or 'nothing'}.")


def parse_recipe_overrides(
    command: str, values: FlagValues, arguments: list[str]
) -> dict[str, Any]:
    """Check that `arguments` is a single recipe, and return the overrides from the flags."""
    from keras_scaled.recipe.files import list_builtin_recipes

    if len(arguments) == 2 or (len(arguments) > 2 and command == "study"):
        data = " ".join(f"--data={source}" for source in arguments[1:])
        raise InputError(f"Give the data as a flag: {command} {arguments[0]} {data}")
    check_argument_count(
        arguments, f"a TOML file or one of {', '.join(list_builtin_recipes())}", 1, 1
    )
    return parse_overrides(values)


def parse_overrides(values: FlagValues) -> dict[str, Any]:
    """Return the recipe overrides from --set and the shorthand flags."""
    from keras_scaled.recipe.overrides import parse_override

    if values.out == "":
        raise InputError("--out is empty: name a directory, or leave the flag out.")
    switches = [key for key in ("skip_unreadable", "exhaustive") if getattr(values, key, None)]
    overrides = dict(map(parse_override, values.set or ())) | dict.fromkeys(switches, True)
    if (unlabeled := getattr(values, "unlabeled", None)) is not None:
        overrides["unlabeled"] = unlabeled
    return overrides


def get_single_source(values: FlagValues) -> str | None:
    """Return the value of --data, or None. Raise InputError if it is repeated."""
    if len(values.data or ()) > 1:
        raise InputError("Give --data once: only study takes several.")
    return values.data[0] if values.data else None
