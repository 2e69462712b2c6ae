"""Tables for reports and the terminal, and CSV output that is safe from formula injection."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# A spreadsheet evaluates a cell with one of these prefixes. The apostrophe is the escape.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "'")


class Table(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]


def to_csv(rows: Sequence[Mapping[str, object]], columns: Sequence[str] = ()) -> str:
    """Return CSV text with a byte-order mark, which makes Excel read it as UTF-8."""
    return "\ufeff" + format_csv(rows, columns)


def format_csv(rows: Sequence[Mapping[str, object]], columns: Sequence[str] = ()) -> str:
    """Return CSV text with formula prefixes escaped.

    `columns` is required if `rows` may be empty.
    """
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for cells in (columns or rows[0], *(row.values() for row in rows)):
        writer.writerow(
            f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES) else cell
            for cell in cells
        )
    return text.getvalue()


def unescape_cell(cell: str) -> str:
    """Undo the formula escaping of `to_csv` for one cell."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_PREFIXES) else cell
