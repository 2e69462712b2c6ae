"""Write a study's errors as CSV, and read them from that file or from a spreadsheet's."""

import io
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, batched
from pathlib import Path
from typing import NamedTuple

from keras_scaled.architecture.anynet import Stages
from keras_scaled.architecture.families.anynet import AnyStage
from keras_scaled.data.sources.tables.delimited import check_limit, parse_rows, read_text
from keras_scaled.errors import InputError
from keras_scaled.report.tables import to_csv, unescape_cell

MAX_BYTES = 50 << 20
MAX_DATA_SETS = 40
MAX_NETWORKS = 10_000

_MAX_TITLE_LINES = 30
_STAGE_COLUMNS = [f"{field}{number}" for number in range(1, 5) for field in AnyStage._fields]
_ALIASES = {
    **dict.fromkeys(("model", "architecture", "net", "name", "id"), "network"),
    **dict.fromkeys(("data", "source"), "dataset"),
    **dict.fromkeys(("testerror", "top1error", "errorrate", "err"), "error"),
    **dict.fromkeys(("testaccuracy", "top1accuracy", "top1", "acc"), "accuracy"),
    **{name.replace("_", ""): name for name in _STAGE_COLUMNS},
}
_NOT_DATA_SETS = {"network", "", *_STAGE_COLUMNS}
_METADATA = re.compile(
    r"\W*(n|no|num|number of|total|cumulative)?[\W_]*([kmgb]?(macs?|madds|flops?)|param(eter)?s"
    r"|seed|depth|width|layers|classes|epochs|latency|time|size|resolution|notes?|comments?|rank|year"
    r"|mean|average|avg)([\W_]+(\w{1,2}|millions?))?\W*"
)
_SUMMARY_ROWS = {"mean", "average", "avg", "median", "total", "sum", "min", "max", "std", "stdev"}
_FAILED = re.compile("|nan|na|#?n/a|#div/0!|inf|-|failed|diverged|none|null", re.IGNORECASE)


@dataclass(frozen=True)
class ErrorRecord:
    """The error of one network on one data set with one seed."""

    network: str
    dataset: str
    error: float | None  # a fraction; None if the run failed
    seed: int = 0
    classes: int | None = None
    stages: Stages | None = None


def format_error_csv(records: Sequence[ErrorRecord]) -> str:
    """Return CSV text with one row for each record."""

    def create_row(record: ErrorRecord) -> dict[str, object]:
        values = [value for stage in record.stages or () for value in stage]
        keys = ("network", "dataset", "classes", "seed", "error")
        stages = dict(zip(_STAGE_COLUMNS, values, strict=False))
        return {key: getattr(record, key) for key in keys} | stages

    return to_csv(list(map(create_row, records)))


class _Cell(NamedTuple):
    line: int
    network: str
    dataset: str
    heading: str
    text: str
    row: Mapping[str, str]


def read_error_csv(path: Path) -> list[ErrorRecord]:
    """Return the error records in a CSV file.

    It is in long format, with a row for each run, or in wide format, with a row for each network
    and a column for each data set.
    """
    try:
        headings, rows = _read_rows(path)
        cells = list(_iterate_error_cells(headings, rows))
        if not cells:
            raise InputError("it has no network")
        errors = _parse_errors(cells)
        seen: dict[object, _Cell] = {}
        thousands = "." if any("," in cell.text for cell in cells) else ","
        records = [_create_record(*pair, thousands) for pair in zip(cells, errors, strict=True)]
        for cell, record in zip(cells, records, strict=True):
            first = seen.setdefault((record.network, record.dataset, record.seed), cell)
            if first is not cell:
                raise InputError(
                    f"lines {first.line} and {cell.line} both give {cell.network} on "
                    f"{cell.dataset}. Remove one, or tell them apart in a seed column"
                )
        for kind, limit in (("dataset", MAX_DATA_SETS), ("network", MAX_NETWORKS)):
            check_limit(len({getattr(record, kind) for record in records}), limit, f"{kind}s")
    except InputError as error:
        raise InputError(f"Cannot use {path}: {error}.") from None
    return records


def _read_rows(path: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Return the headings, and each data row with its line number. The delimiter is inferred."""
    if not path.is_file():
        raise InputError("there is no such file")
    check_limit(path.stat().st_size, MAX_BYTES, "bytes")
    lines = re.split(r"\r\n?|\n", unicodedata.normalize("NFKC", read_text(path)))
    # The table starts at the row that names the network column, under any title or notes.
    first_rows = list(enumerate(re.split(r"[;\t,]", line) for line in lines[:_MAX_TITLE_LINES]))
    named = (index for index, words in first_rows if _has_network(x.strip('" ') for x in words))
    filled = (index for index, words in first_rows if any(word.strip() for word in words[1:]))
    header_index = next(named, next(filled, 0))
    # A name may hold another separator, so take the one that separates the network column.
    headers = {separator: parse_rows([lines[header_index]], separator)[0] for separator in ";\t,"}
    delimiter = max(headers, key=lambda x: (_has_network(headers[x]), len(headers[x])))
    text = "\n" * header_index + "\n".join(lines[header_index:])
    parsed = parse_rows(io.StringIO(text), delimiter)
    last_lines = accumulate(1 + "".join(row).count("\n") for row in parsed)
    stripped = ([unescape_cell(cell.strip()) for cell in row] for row in parsed)
    rows = list(zip(last_lines, stripped, strict=True))
    rows = [(line, row) for line, row in rows if re.search(r"\w", "".join(row))]
    if len(rows) < 2:
        raise InputError("it needs a row of column names, and rows of errors under that")
    headings = rows[0][1]
    for line, row in rows:
        if any(row[len(headings) :]):
            raise InputError(
                f"line {line} has more cells than there are column names. With decimal commas, "
                "separate the cells with semicolons"
            )
        row += [""] * (len(headings) - len(row))
    return headings, rows[1:]


def _has_network(headings: Iterable[str]) -> bool:
    return "network" in map(_normalize_heading, headings)


def _normalize_heading(heading: str) -> str:
    bare = re.sub(r"[\s_\-()\[\]%]", "", heading.casefold())
    return _ALIASES.get(bare, bare)


def _iterate_error_cells(headings: list[str], rows: list[tuple[int, list[str]]]) -> Iterator[_Cell]:
    """Yield each cell that holds an error or an accuracy, with its network and data set."""
    keys = list(map(_normalize_heading, headings))
    if "network" not in keys and not keys[0] and rows[0][1][0]:
        keys[0] = "network"  # as pandas writes an index
    named = [key for key in keys if key]
    if len(set(named)) < len(named):
        raise InputError(f"two columns both mean '{max(named, key=named.count)}'")
    metric = next((key for key in ("error", "accuracy") if key in keys), None)
    if "network" not in keys or ("dataset" in keys) != bool(metric):
        raise InputError(
            "it needs the columns network, dataset and error, or network and a column of errors "
            f"for each data set. It has {', '.join(filter(None, headings))}"
        )
    columns = [keys.index(metric)] if metric else _find_error_columns(headings, keys)
    spellings: dict[str, dict[str, str]] = defaultdict(dict)

    def normalize_name(kind: str, text: str, line: int) -> str:
        if not text:
            raise InputError(f"line {line} names no {kind}")
        return spellings[kind].setdefault(text.casefold(), text)

    for line, cells in rows:
        row = dict(zip(keys, cells, strict=False))
        for column in columns if row["network"].casefold() not in _SUMMARY_ROWS else ():
            heading = headings[column]
            dataset = row["dataset"] if metric else re.sub(r"\s*[(\[]?%[)\]]?$", "", heading)
            network = normalize_name("network", row["network"], line)
            dataset = normalize_name("dataset", dataset, line)
            yield _Cell(line, network, dataset, heading, cells[column], row)


def _find_error_columns(headings: list[str], keys: list[str]) -> list[int]:
    """Return the indices of the data sets' columns in a wide-format table."""
    columns = [
        column
        for column, key in enumerate(keys)
        if key not in _NOT_DATA_SETS and not _METADATA.fullmatch(headings[column].casefold())
    ]
    if not columns:
        raise InputError("it has no column of errors")
    for column in columns:
        heading = headings[column].casefold()
        if re.search(r"(?<![a-z])(acc(uracy)?|top.?\d)(?![a-z])", heading) and "err" not in heading:
            raise InputError(f"'{headings[column]}' looks like accuracy, and must hold errors")
    return columns


def _parse_number(text: str, line: int, column_name: str) -> float:
    plain = text.removesuffix("%").strip().replace(",", ".")
    if not re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", plain, re.ASCII):
        raise InputError(
            f"on line {line}, {column_name} is '{text[:40]}', which is not a number from 0 up"
        )
    return float(plain)


def _parse_errors(cells: list[_Cell]) -> list[float | None]:
    """Return the errors as fractions, or None for failed runs.

    Numbers without a percent sign must be either all fractions or all percentages.
    """
    values = [
        None if _FAILED.fullmatch(cell.text) else _parse_number(cell.text, cell.line, cell.heading)
        for cell in cells
    ]
    has_percent_sign = ["%" in cell.text + cell.heading for cell in cells]
    unitless: dict[str, list[float]] = defaultdict(list)
    for cell, value, percent in zip(cells, values, has_percent_sign, strict=True):
        if value is not None and not percent:
            unitless[cell.dataset].append(value)
    percent_datasets = {name for name, numbers in unitless.items() if max(numbers) > 1}
    for name, numbers in unitless.items():
        # A fraction among percentages would pass for a very good network.
        small = [number for number in numbers if number <= 1]
        above = min((number for number in numbers if number > 1), default=math.inf)
        if percent_datasets and small and above > 4 * max(small):
            raise InputError(
                f"{name} has {max(small):g}, and other numbers are above 1, so it may be a "
                "fraction or a percentage. Write percentages with their sign, as 12.5%"
            )
    errors: list[float | None] = []
    for cell, value, percent in zip(cells, values, has_percent_sign, strict=True):
        if value is not None:
            value /= 100 if percent or percent_datasets else 1
            if value > 1:
                raise InputError(f"on line {cell.line}, {cell.text} is more than 100%")
            value = round(1 - value if _normalize_heading(cell.heading) == "accuracy" else value, 9)
        errors.append(value)
    return errors


def _create_record(cell: _Cell, error: float | None, thousands: str) -> ErrorRecord:
    """Return the error record of `cell`. `thousands` is the file's thousands separator."""

    def parse_integer(key: str) -> int | None:
        if not cell.row.get(key):
            return None
        digits = re.sub(rf"[{thousands}\s](?=\d{{3}}\b)", "", cell.row[key])
        value = _parse_number(digits, cell.line, key)
        if value % 1:
            raise InputError(f"on line {cell.line}, {key} must be a whole number")
        return int(value)

    values = [value for value in map(parse_integer, _STAGE_COLUMNS) if value is not None]
    if 0 < len(values) < len(_STAGE_COLUMNS):
        missing = next(key for key in _STAGE_COLUMNS if not cell.row.get(key))
        raise InputError(f"line {cell.line} describes the network's stages, but has no {missing}")
    stages = tuple(AnyStage(*row) for row in batched(values, 4)) or None
    seed = parse_integer("seed") or 0
    return ErrorRecord(cell.network, cell.dataset, error, seed, parse_integer("classes"), stages)
