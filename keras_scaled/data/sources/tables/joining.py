"""Join the rows of a source's tables into examples, and report inconsistent rows."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_scaled.data.sources.examples import FileExamples, UnlabeledRows, index_splits
from keras_scaled.data.sources.exclusions import is_unlabeled_name
from keras_scaled.data.sources.names import get_class_key, normalize_path, unify_spellings
from keras_scaled.data.sources.tables.cells import (
    MISSING_VALUES,
    format_cells,
    format_row_numbers,
    normalize_cell,
)
from keras_scaled.data.sources.tables.entries import Label
from keras_scaled.data.sources.tables.lists import may_be_lists, parse_label_lists
from keras_scaled.errors import InputError
from keras_scaled.messages import format_name_list

MAX_FLAGS = 2_000_000_000
"""The maximum number of images times classes in a multi-hot label matrix."""

_MAX_SHOWN = 5

_ClassesByLabel = dict[Label, tuple[str, ...]]


class Row(NamedTuple):
    file: str
    label: Label
    split: str
    table: str  # empty for an image that its directory labels
    number: int


def join_rows(root: Path, rows: list[Row], separator: str | None) -> FileExamples:
    """Return the examples in `rows`, sorted like a directory listing so that row order is
    irrelevant.
    """
    classes, notices = _parse_labels(rows, separator)
    multi_label = any(len(labels) > 1 for labels in classes.values())
    classes = {cell: labels for cell, labels in classes.items() if labels or multi_label}
    if unlabeled := [row for row in rows if row.label not in classes]:
        notices.append(
            f"Left out rows with no label: {_format_rows(unlabeled)}. Only distillation uses them."
        )
        rows = [row for row in rows if row.label in classes]
    if not rows:
        raise InputError(
            f"No row has a label: {_format_rows(unlabeled)}. If formulas give them, save the table "
            "in a spreadsheet program, so that it holds their values."
        )
    by_split: dict[str, list[Row]] = {"train": [], "val": [], "test": []}
    rows = _deduplicate_rows(rows, classes)
    for row in sorted(rows, key=lambda row: row.file.replace("/", "\0")):
        by_split[row.split or "train"].append(row)
    rows = [row for members in by_split.values() for row in members]

    class_names = sorted({name for labels in classes.values() for name in labels})
    indices = {name: index for index, name in enumerate(class_names)}
    label_ids = {cell: index for index, cell in enumerate(classes)}
    if multi_label:
        if len(rows) * len(class_names) > MAX_FLAGS:
            raise InputError(
                f"{len(rows):,} images times {len(class_names):,} classes is over the limit of "
                f"{MAX_FLAGS:,}. If the cells are not lists, end the source with :separator=none."
            )
        encoded = np.zeros((len(label_ids), len(class_names)), np.uint8)
        for flags, labels in zip(encoded, classes.values(), strict=True):
            flags[[indices[name] for name in labels]] = 1
    else:
        encoded = np.array([indices[name] for (name,) in classes.values()], np.int32)
    unlabeled_names = sorted({row.file for row in unlabeled} - {row.file for row in rows})
    unlabeled_files = {normalize_path(name): Path(root, name) for name in unlabeled_names}
    return FileExamples(
        class_names=class_names,
        labels=encoded[[label_ids[row.label] for row in rows]],
        names=[normalize_path(row.file) for row in rows],
        parts=index_splits({name: len(x) for name, x in by_split.items() if x}),
        notices=notices,
        images=[Path(root, row.file) for row in rows],
        inner_paths=None if multi_label else _get_inner_paths(rows, classes),
        listed=True,
        unlabeled_rows=UnlabeledRows(files=unlabeled_files),
    )


def _parse_labels(rows: list[Row], separator: str | None) -> tuple[_ClassesByLabel, list[str]]:
    """Return the class names of each distinct label, and notices on how they were parsed."""
    counts = Counter(row.label for row in rows)
    cells = _drop_missing_values([label for label in counts if isinstance(label, str)], rows)
    lists, delimiter = parse_label_lists(cells, separator)
    raw: _ClassesByLabel = {x: x for x in counts if isinstance(x, tuple)}
    raw.update(lists.items())
    cleaned = {name: _normalize_label(name) for names in raw.values() for name in names}
    for name, canonical in cleaned.items():  # Ignore trailing periods and full-width letters.
        if (stripped := unicodedata.normalize("NFKC", canonical).removesuffix(".")) in cleaned:
            cleaned[name] = cleaned[stripped]
    usage = Counter[str]()
    for label, names in raw.items():
        usage.update(dict.fromkeys(map(cleaned.__getitem__, names), counts[label]))
    spelling = unify_spellings(usage)[0]
    spellings = defaultdict(list)
    for name in cleaned:
        spellings[spelling[cleaned[name]]].append(name)
    merged = {canonical: names for canonical, names in spellings.items() if len(names) > 1}
    variants = {name for canonical, names in merged.items() for name in names if name != canonical}
    locations = defaultdict(list)
    for row in rows if variants else ():
        for name in variants.intersection(raw.get(row.label, ())):
            locations[spelling[cleaned[name]], row.table].append((name, row.number))
    notices = [
        f"Took {format_cells(items)} in {table} as the class '{canonical}'."
        for (canonical, table), items in locations.items()
        if table
    ]
    if delimiter and separator is None:
        notices.append(
            f"Read the labels as lists, separated by {delimiter!r}. If each cell is one class, "
            "end the source with :separator=none."
        )
    elif separator is None and may_be_lists(cells):
        notices.append(
            "Read each cell as one class. If the cells are lists of labels, end the source with "
            ":separator=space or :separator=,"
        )
    if overlapping := [x for x in rows if isinstance(x.label, tuple) and len(x.label) > 1]:
        notices.append(
            f"Images have several labels, since the 0/1 columns {format_name_list(usage)} overlap "
            f"in {_format_rows(overlapping)}. To select some, end the source as in :label=cat+dog."
        )
    classes = {x: tuple(sorted({spelling[cleaned[name]] for name in raw[x]})) for x in raw}
    return classes, notices


def _drop_missing_values(cells: list[str], rows: list[Row]) -> list[str]:
    """Return the distinct cells that are labels, and not missing-value markers.

    "-" is a class beside "+" or "a", and "Na" is one beside "Fe". Beside words, "-" may mean
    either "no finding" or "not labeled yet", which is refused.
    """
    labels = [
        cell
        for cell in cells
        if normalize_cell(cell) not in MISSING_VALUES and not is_unlabeled_name(cell)
    ]
    names = [cell.strip() for cell in labels]
    has_symbols = any(len(name) == 1 and not name.isdecimal() for name in names)
    has_symbols |= any(not re.search(r"\w", name) for name in names)
    symbols = {"-", "?"} if has_symbols else {"-"} if len(names) == 1 else set()
    if any(len(name) == 2 and name.isalpha() for name in names):
        symbols |= {"Na", "na"}
    if "-" not in symbols and (dashes := {cell for cell in cells if cell.strip() == "-"}) and names:
        raise InputError(
            f"The label '-' in {_format_rows([row for row in rows if row.label in dashes])} may "
            "be a class, or mark a missing label. Give that class a name, or empty those cells."
        )
    return labels + [cell for cell in cells if cell.strip() in symbols]


def _normalize_label(name: str) -> str:
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", " ".join(name.split()))


def _deduplicate_rows(rows: list[Row], classes: _ClassesByLabel) -> list[Row]:
    """Return one row per file. Raise `InputError` if a file's rows differ in label or split."""
    first: dict[str, Row] = {}
    rows = sorted(rows, key=lambda row: not row.split)  # A list of all images names no split.
    repeats = [(x, row) for row in rows if (x := first.setdefault(row.file, row)) is not row]
    getters = {
        "labels": lambda row: ", ".join(classes[row.label]),
        "splits": lambda row: row.split or _get_implied_split(row, first[row.file]),
    }
    for kind, get in getters.items():
        if conflicts := [pair for pair in repeats if get(pair[0]) != get(pair[1])]:
            lines = (
                f"\n  {a.file}: '{get(a)}' in {_format_rows([a])}, "
                f"and '{get(b)}' in {_format_rows([b])}"
                for a, b in conflicts[:_MAX_SHOWN]
            )
            advice = " To give an image several, list them in one cell, as in cat;dog."
            raise InputError(
                f"Files are listed under two {kind} ({len(conflicts):,}). Keep one row for each."
                f"{advice if kind == 'labels' else ''}{''.join(lines)}"
            )
    return list(first.values())


def _get_implied_split(row: Row, first: Row) -> str:
    return "train" if row.table == first.table else first.split or "train"


def _format_rows(rows: Sequence[Row]) -> str:
    numbers = defaultdict(list)
    for row in rows:
        numbers[row.table].append(row.number)
    return "; ".join(f"{format_row_numbers(x)} of {table}" for table, x in numbers.items())


def _get_inner_paths(rows: list[Row], classes: _ClassesByLabel) -> list[tuple[str, ...]]:
    """Return each row's directories below the one that is named after its class, if any."""
    locations = [(row.file.rpartition("/")[0], row.label) for row in rows]
    inner = {}
    for directory, label in set(locations):
        parts, key = directory.split("/"), get_class_key(classes[label][0])
        depths = compress(range(len(parts)), (get_class_key(part) == key for part in parts))
        inner[directory, label] = tuple(parts[next(depths, len(parts)) + 1 :])
    return list(map(inner.__getitem__, locations))
