"""Normalize cell values, and format row numbers for messages."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache

TRUE, FALSE, MINUS = {"1", "true", "yes", "y", "x"}, {"0", "false", "no", "n", ""}, {"-1"}
_EXCEL_ERRORS = {"#n/a", "#div/0!", "#ref!", "#value!", "#name?"}
MISSING_VALUES = {"", "nan", "n/a", "na", "null", "?", "-", *_EXCEL_ERRORS}
_MAX_SHOWN = 5
_NUMBER = re.compile(r"[-+]?\d{1,15}([.,]\d*)?(e[-+]?\d{1,2})?")


@lru_cache(maxsize=4096)
def normalize_cell(cell: str) -> str:
    """Return `cell` NFKC-normalized and casefolded, with an integer such as "1.0" as "1"."""
    text = unicodedata.normalize("NFKC", cell).strip().casefold()
    if text.isdecimal() or not _NUMBER.fullmatch(text):
        return text
    number = float(text.replace(",", "."))
    return str(int(number)) if number.is_integer() else text


def map_distinct[Value](cells: list[str], read: Callable[[str], Value]) -> list[Value]:
    """Return `read` of each cell, calling it once for each distinct cell."""
    return list(map({cell: read(cell) for cell in set(cells)}.__getitem__, cells))


def format_cells(cells: Iterable[tuple[str, int]]) -> str:
    """Format (value, row number) pairs, as in "'a' (rows 2, 9) and 4 more"."""
    rows = defaultdict(list)
    for value, row in cells:
        rows[value].append(row)
    items = [f"'{value}' ({format_row_numbers(rows[value])})" for value in list(rows)[:_MAX_SHOWN]]
    return ", ".join(items) + _format_overflow(len(rows))


def format_row_numbers(rows: list[int]) -> str:
    noun = "rows" if len(rows) > 1 else "row"
    return f"{noun} {', '.join(map(str, rows[:_MAX_SHOWN]))}{_format_overflow(len(rows))}"


def _format_overflow(count: int) -> str:
    return f" and {count - _MAX_SHOWN:,} more" if count > _MAX_SHOWN else ""
