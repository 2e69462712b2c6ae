"""Decode and parse delimited text (CSV, TSV). Callers add the file's name to error messages."""

import csv
from collections.abc import Iterable
from pathlib import Path

from keras_scaled.errors import InputError

Rows = list[list[str]]


def read_text(path: Path) -> str:
    """Return the file's UTF-8 text, without a byte order mark and with its own line endings."""
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError('it is not UTF-8 text. Save it again as "CSV UTF-8"') from None


def parse_rows(lines: Iterable[str], delimiter: str, strict: bool = False) -> Rows:
    """Return the cells of `lines`. Unless `strict`, an unclosed quote absorbs the later rows."""
    rows: Rows = []
    try:
        rows.extend(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict))
    except csv.Error:
        raise InputError(f"row {len(rows) + 1} has a stray double quote, or a huge cell") from None
    if delimiter == " ":  # Such lists often start with comments.
        return [[] if row and row[0].startswith("#") else row for row in rows]
    return rows


def check_limit(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InputError(f"it has {count:,} {unit}, and the limit is {limit:,}")
