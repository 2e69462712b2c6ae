"""Argument validation, with errors that name the argument."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from numbers import Integral, Real
from typing import Any

from keras_scaled.errors import InputError


def check_number(name: str, value: object, low: float, high: float) -> float:
    return _validate(name, value, lambda x: low <= x <= high, f"a number from {low:g} to {high:g}")


def check_positive(name: str, value: object) -> float:
    return _validate(name, value, lambda x: 0 < x < math.inf, "a finite number above 0")


def check_rate(name: str, value: object) -> float:
    return _validate(name, value, lambda x: 0 <= x < 1, "at least 0 and below 1")


def check_fraction(name: str, value: object) -> float:
    return _validate(name, value, lambda x: 0 < x <= 1, "above 0 and at most 1")


def check_count(name: str, value: object, low: int = 1, high: float = math.inf) -> int:
    """Return `value` as an int. Raise `InputError` unless it is an integer in [low, high]."""
    bounds = f" from {low} to {high}" if high < math.inf else f", {low} or more"
    is_integer, expected = isinstance(value, Integral), f"a whole number{bounds}"
    return int(_validate(name, value, lambda x: is_integer and low <= x <= high, expected))


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(value == choice for choice in choices):
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def parse_quantity(name: str, value: str | float | None) -> float | None:
    """Parse a number that may have a suffix or separators, such as "600M" or "1,500"."""
    if not isinstance(value, str):
        return value
    number = re.sub(r",(?=\d{3}(,|$))", "", value.strip())
    power = {"k": 3, "m": 6, "g": 9, "b": 9}.get(number[-1:].lower())
    try:
        return float(number if power is None else f"{number[:-1].strip()}e{power}")
    except ValueError:
        raise InputError(f"{name} takes a number such as 600e6 or 600M, not '{value}'.") from None


def parse_image_size(size: object) -> tuple[int, int]:
    """Return (height, width) from one side length, a pair, or a string such as "96x192"."""
    sides = size
    if isinstance(size, str):
        sides = [int(x) if x.isdecimal() else x for x in re.split(r"\s*[xX,]\s*", size.strip())]
        sides *= 2 if len(sides) == 1 else 1
    pair = sides if isinstance(sides, tuple | list) else (sides, sides)
    if len(pair) != 2:
        raise InputError(f"image_size must be a side or (height, width), not {size!r}.")
    return check_count("image_size", pair[0]), check_count("image_size", pair[1])


def is_shape_compatible(shape: Any, expected: Sequence[int | None]) -> bool:
    """Return whether `shape` matches `expected`, in which None matches any size."""
    same_rank = isinstance(shape, tuple | list) and len(shape) == len(expected)
    return same_rank and all(dim in (None, size) for size, dim in zip(shape, expected, strict=True))


def _validate(name: str, value: object, is_valid: Callable[[Any], bool], expected: str) -> float:
    """Return `value` as a float. Raise `InputError` unless it is a real number that `is_valid`."""
    if isinstance(value, bool) or not isinstance(value, Real) or not is_valid(value):
        raise InputError(f"{name} must be {expected}, not {value!r}.")
    return float(value)
