"""Read a CSV, TSV, Excel or JSON file as headings and rows, detecting its delimiter and header."""

import io
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from keras_scaled.data.sources.tables.delimited import Rows, check_limit, parse_rows, read_text
from keras_scaled.data.sources.tables.path_resolver import PathResolver, is_annotation_path
from keras_scaled.data.sources.tables.readers.json_table import read_json_table
from keras_scaled.data.sources.tables.readers.workbook import read_workbook
from keras_scaled.errors import InputError

MAX_ROWS = 5_000_000
MAX_BYTES = 1 << 30

WORKBOOKS = (".xlsx", ".xlsm")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOKS, *JSON_SUFFIXES)
FILE_HEADING = re.compile(
    "(?P<plain>id|name|idcode)|(image|img|photo|picture|pic|file|f|rel(ative)?|full|isic)?"
    "(file)?(image|img|photo|picture|file|name|path|id|location)s?"
)
"""Headings of file columns. A match of the group `plain` may name something else."""

_HEAD_BYTES, _HEAD_ROWS = 1 << 18, 200
_TOTAL_WORDS = {"total", "totals", "sum", "grandtotal", "count"}
_WORD = re.compile(r"\w")
_DELIMITERS = "\t;,| "
_NO_DELIMITER = "\x1f"  # No text holds this control character, so each line is one cell.

Lookup = Callable[[str], list[str]]


class TableBody(NamedTuple):
    numbers: list[int]  # of the rows, as a spreadsheet shows them
    rows: Rows  # each as long as the headings

    def get_column(self, index: int) -> list[str]:
        return [row[index] for row in self.rows]


@dataclass(frozen=True)
class Table:
    """A table, as detected from its first rows. Without a header, the headings count from "1"."""

    path: Path
    directory: str  # the table's directory, relative to the resolver's root
    headings: list[str]
    has_header: bool
    files: list[list[str]]  # for each column, the images that its first cells name
    numeric: list[bool]  # whether those cells are bare numbers
    names_directories: bool  # `files` are directories of images
    _start: int
    _source: str | Rows  # the delimiter, or a workbook's rows
    _lookup: Lookup

    @property
    def name(self) -> str:
        return f"{self.directory}/{self.path.name}".lstrip("/")

    @property
    def lists_images(self) -> bool:
        """Whether a column names images. Bare numbers may match files such as 3.jpg by chance."""
        matches = (FILE_HEADING.fullmatch(normalize_heading(heading)) for heading in self.headings)
        pairs = zip(self.files, matches, self.numeric, strict=False)
        return any(files and (bool(match) or not numeric) for files, match, numeric in pairs)

    @cached_property
    def body(self) -> TableBody:
        """The data rows, padded to full width, without blank rows, repeated headers or totals."""
        source = self._source
        rows = source if isinstance(source, list) else _read_rows(self.path, source)
        width, body = len(self.headings), TableBody([], [])
        # The records of JSON count from 1, since its header is not in the file.
        first_number = self._start + (self.path.suffix.lower() not in JSON_SUFFIXES)
        for number, row in enumerate(islice(rows, self._start, None), first_number):
            if (self.has_header and row == self.headings) or not _WORD.search("".join(row)):
                continue
            if len(row) != width:
                if self.has_header and "".join(row[width:]).strip():
                    raise InputError(
                        f"row {number} has more cells than there are headings. Put a cell that "
                        "holds the separator in double quotes"
                    )
                row = (row + [""] * width)[:width]
            body.numbers.append(number)
            body.rows.append(row)
        if body.rows and width and self._is_totals_row(body.rows[-1]):
            del body.numbers[-1], body.rows[-1]
        return body

    def _is_totals_row(self, row: list[str]) -> bool:
        """Return whether `row` is a total. It is not if it names a file, even a missing one."""
        if normalize_heading(row[0]) not in _TOTAL_WORDS:
            return False
        cell = row[max(range(len(self.files)), key=lambda i: len(self.files[i]), default=0)]
        return not re.search(r"\.[a-zA-Z]{3,4}$", cell) and not (cell and self._lookup(cell))


def normalize_heading(heading: str) -> str:
    """Return `heading` casefolded, with only its letters and digits."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", heading).casefold())


def open_table(path: Path, directory: str, resolver: PathResolver) -> Table:
    """Open `path` with the worksheet or delimiter for which the most cells name images.

    Where no cell names an image, the cells may name directories of images.
    """
    suffix, parses = path.suffix.lower(), list[tuple[str | Rows, Rows]]()
    if suffix == ".xml":
        raise InputError("XML is not a table. Export the labels as CSV or JSON")
    if suffix in (*WORKBOOKS, *JSON_SUFFIXES):
        for rows in read_workbook(path) if suffix in WORKBOOKS else [read_json_table(path)]:
            check_limit(len(rows) - 1, MAX_ROWS, "rows")
            parses.append((rows, rows[:_HEAD_ROWS]))
    else:
        check_limit(path.stat().st_size, MAX_BYTES, "bytes")
        check_limit(max(map(path.read_bytes().count, (b"\n", b"\r"))) - 1, MAX_ROWS, "rows")
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            lines = file.read(_HEAD_BYTES).splitlines(keepends=True)[:_HEAD_ROWS]
        parses = [(char, parse_rows(lines, char)) for char in _DELIMITERS + _NO_DELIMITER]

    def rank_table(table: Table) -> tuple[int, bool, bool, bool]:
        named = any(FILE_HEADING.fullmatch(normalize_heading(x)) for x in table.headings)
        file_count = max(map(len, table.files), default=0)
        return file_count, named, len(table.headings) > 1, table._source == ","

    build_table = partial(_build_table, path, directory, resolver)
    tables = [build_table(False, *parse) for parse in parses]
    if not any(table.lists_images for table in tables):
        tables += [build_table(True, *parse) for parse in parses]
    if suffix in WORKBOOKS and sum(any(table.files) for table in tables[: len(parses)]) > 1:
        raise InputError("several of its sheets list images. Save each as a file of its own")
    best = max(tables, key=rank_table)
    if best.lists_images and not best.has_header and isinstance(best._source, str):
        file_index = max(range(len(best.files)), key=lambda index: len(best.files[index]))
        if rows := _join_ragged_cells(_read_rows(path, best._source), file_index, best._source):
            return build_table(best.names_directories, rows, rows[:_HEAD_ROWS])
    return best


def _join_ragged_cells(rows: Rows, file_index: int, delimiter: str) -> Rows:
    """Return headerless rows with all cells after the file as one, if those vary in number.

    Spaces then lie inside a label, as in "Boeing 707", and other delimiters between an image's
    labels. The result is empty where the rows are regular.
    """
    tails = [list(filter(None, row[file_index + 1 :])) for row in rows]
    if len(set(map(len, tails)) - {0}) < 2:
        return []
    first_cells = {tail[0] for tail in tails if tail}
    if delimiter != " " and not any(first_cells.intersection(tail[1:]) for tail in tails):
        return []
    separator = " " if delimiter == " " else ";"
    pairs = zip(rows, tails, strict=True)
    return [[*row[: file_index + 1], separator.join(tail)] for row, tail in pairs]


def _build_table(
    path: Path,
    directory: str,
    resolver: PathResolver,
    by_directory: bool,
    source: str | Rows,
    head: Rows,
) -> Table:
    """Detect the header and the file columns in `head`, the first rows of `source`."""

    def lookup(cell: str) -> list[str]:
        return (resolver.find_directories if by_directory else resolver.find_files)(cell, directory)

    # A title row has one cell, as does each row of a plain list.
    cell_counts = [sum(bool(cell.strip()) for cell in row) for row in head]
    is_list = source == _NO_DELIMITER or (isinstance(source, list) and set(cell_counts) <= {0, 1})
    rows = {i: row for i, row in enumerate(head) if cell_counts[i] > (not is_list)}
    width = max(map(len, rows.values()), default=0)
    cells = {cell for row in rows.values() for cell in row if cell.strip()}
    paths = {cell: min(hits, key=is_annotation_path) for cell in cells if (hits := lookup(cell))}
    named = [
        {paths[row[j]]: i for i, row in reversed(rows.items()) if j < len(row) and row[j] in paths}
        for j in range(width)
    ]
    best = max(range(width), key=lambda column: len(named[column]), default=0)
    start = min(named[best].values(), default=len(head)) if width else len(head)
    above = [i for i in rows if i < start]
    headers = [
        i for i in above if any(map(FILE_HEADING.fullmatch, map(normalize_heading, head[i])))
    ]
    if path.suffix.lower() in JSON_SUFFIXES:
        headers = [0]
    # As R writes a table, the header may have no heading for the files.
    is_short = above and start < len(head) and cell_counts[above[-1]] + 1 == cell_counts[start] > 3
    if is_short and not (best or headers or re.search(r"\.\w+$", head[above[-1]][0])):
        headers = above[-1:]
        head = [["file", *filter(None, x)] if i in headers else x for i, x in enumerate(head)]
    # Rows whose files are missing may come first, and are not to be taken for the header.
    while not headers and above and re.search(r"\d|\.\w+$", "".join(head[above[-1]][best:][:1])):
        start = above.pop()
    numbers = [str(column + 1) for column in range(width)]
    headings = numbers
    if header := (headers or above)[-1:]:
        start, headings = header[0] + 1, head[header[0]]
    files = [[name for name, i in hits.items() if i >= start] for hits in named]
    files = (files + [[]] * len(headings))[: len(headings)]
    numeric = [all(head[i][n].strip().isdecimal() for i in x.values()) for n, x in enumerate(named)]
    has_header = headings != numbers
    return Table(
        path, directory, headings, has_header, files, numeric, by_directory, start, source, lookup
    )


def _read_rows(path: Path, delimiter: str) -> Rows:
    lines = io.StringIO(read_text(path).replace("\0", ""), newline="")
    return parse_rows(lines, delimiter, strict=True)
