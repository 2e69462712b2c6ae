"""Detect whether cells are lists of labels, or class names that contain a space or a comma."""

import re
from collections import defaultdict
from collections.abc import Collection

from keras_scaled.data.sources.tables.columns.roles import NONE
from keras_scaled.errors import InputError

_BRACKETED = re.compile(r'\s*(?:\{"choices":\s*)?[\[({](.*?)[])}]\}?\s*', re.DOTALL)
_HAS_QUOTES = re.compile("['\"]")
_WHOLE_NUMBER = re.compile(r"\s*\d+,0+\s*")  # with a decimal comma
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)"|([^,\s][^,]*)""")


def parse_label_lists(
    cells: Collection[str], option: str | None
) -> tuple[dict[str, tuple[str, ...]], str]:
    """Return the labels in each of the distinct `cells`, and the delimiter or "".

    `option` is the value of `:separator=`, or None to infer it.
    """
    if option not in (None, NONE, "space") and len(option or "") != 1:
        raise InputError(f":separator= takes one character, space or none, not '{option}'.")
    if option is None and cells:
        bracketed = {cell: match[1] for cell in cells if (match := _BRACKETED.fullmatch(cell))}
        if len(bracketed) == len(cells) or any(map(_HAS_QUOTES.search, bracketed.values())):
            inner = {cell: _QUOTED.findall(text) for cell, text in bracketed.items()}
            lists = {cell: tuple("".join(x).strip() for x in inner[cell]) for cell in inner}
            return {cell: lists.get(cell, (cell,)) for cell in cells}, ","
    if option is None and all(map(_WHOLE_NUMBER.fullmatch, cells)):
        option = NONE
    if option is None:
        option = next((char for char in ";|,\n " if _is_delimiter(cells, char)), NONE)
    if option == NONE:
        return {cell: (cell,) for cell in cells}, ""
    delimiter = " " if option == "space" else option
    parts = {cell: _split_cell(cell, delimiter) for cell in cells}
    parts |= {cell: () for cell in cells if cell.strip().casefold() == NONE}
    return parts, delimiter


def _split_cell(cell: str, delimiter: str) -> tuple[str, ...]:
    return tuple(part.strip() for part in cell.split(delimiter) if part.strip())


def _is_delimiter(cells: Collection[str], delimiter: str) -> bool:
    """Return whether `delimiter` separates labels in `cells`.

    Labels in lists vary in position or occur alone, unlike the words of a name such as "red rose".
    """
    lists = {_split_cell(cell.casefold(), delimiter) for cell in cells}
    multiple = [parts for parts in lists if len(parts) > 1]
    if not multiple or delimiter in ";|":
        return bool(multiple)
    indices = defaultdict(set)
    for parts in lists:
        for i, part in enumerate(parts):
            indices[part].add(i if len(parts) > 1 else -1)
    if delimiter == " ":
        # A number never contains a space.
        if all(map(str.isdecimal, indices)):
            return True
        list_count = sum(all(-1 in indices[part] for part in parts) for parts in multiple)
        varies = any(len(indices[part]) > 1 for part in indices)
        return 2 * list_count > len(multiple) or (varies and len(lists) > 1.2 * len(indices))
    varying_count = sum(any(len(indices[part]) > 1 for part in parts) for parts in multiple)
    return 2 * varying_count >= len(multiple)


def may_be_lists(cells: Collection[str]) -> bool:
    """Return whether a word of one cell is the whole of another."""
    values = {cell.strip().casefold() for cell in cells}
    words = (re.split("[ ,]+", cell) for cell in values)
    return any(len(parts) > 1 and not values.isdisjoint(parts) for parts in words)
