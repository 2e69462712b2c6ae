"""`:label_pattern=` and `:group_pattern=`, which take a value from each image's relative path."""

import re
from collections import Counter
from collections.abc import Sequence

from keras_scaled.errors import InputError
from keras_scaled.messages import format_name_list

_FILE_NAME_PATTERNS = (r"(?:^|/)([^/\d]+?)[-._\s]*\d[^/]*$", r"\d[-._\s]+([^/\d.]+)\.\w+$")
_SAMPLE_SIZE = 10_000


def match_paths(option: str, pattern: str, paths: Sequence[str]) -> list[str]:
    """Return the first capture group of `pattern` in each path, or "" where it does not match."""
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise InputError(f":{option}={pattern} is not a regular expression: {error}.") from None
    if not regex.groups:
        raise InputError(
            f":{option}={pattern} has no capture group. Put parentheses around the part of the "
            "path to take, as in ^([^/]+)/ for the top directory."
        )
    values = capture_groups(pattern, paths)
    if not any(values):
        raise InputError(
            f":{option}={pattern} matches none of the images' paths, such as "
            f"{format_name_list(paths[:2])}."
        )
    return values


def find_file_name_pattern(paths: Sequence[str]) -> tuple[str, list[str]] | None:
    """Return a pattern that finds recurring words in the file names, and those words."""
    sample = paths[:: 1 + len(paths) // _SAMPLE_SIZE]
    for pattern in _FILE_NAME_PATTERNS:
        counts = Counter(filter(None, capture_groups(pattern, sample)))
        if 1 < len(counts) <= counts.total() / 2 and 4 * counts.total() >= len(sample):
            return pattern, sorted(counts)
    return None


def advise_file_name_pattern(paths: Sequence[str]) -> str:
    """Return a sentence on taking the labels from the file names, with a pattern if one fits."""
    if match := find_file_name_pattern(paths):
        pattern, names = match
        classes = format_name_list(names)
        return f"If the classes are {classes}, from the file names, {_advise_option(pattern)}"
    return f"To take the labels from the paths, {_advise_option('REGEX')}"


def advise_directory_pattern(depth: int, names: Sequence[str]) -> str:
    """Return a sentence on taking the labels from the directories `names`, at `depth` from 0."""
    pattern = "^" + "[^/]+/" * depth + "([^/]+)/"
    return f"If the classes are {format_name_list(names)}, {_advise_option(pattern)}"


def _advise_option(pattern: str) -> str:
    return f"end the source with :label_pattern={pattern} (quote it in a shell)."


def capture_groups(pattern: str, paths: Sequence[str]) -> list[str]:
    """Return what `match_paths` does, without checking that `pattern` is valid and matches."""
    regex = re.compile(pattern)
    return [((match and match[1]) or "").strip() for match in map(regex.search, paths)]
