"""Resolve each row of a table to its image files, label and split."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from operator import itemgetter

from keras_scaled.data.sources.exclusions import is_annotation_directory
from keras_scaled.data.sources.names import get_class_key
from keras_scaled.data.sources.tables.cells import FALSE, MINUS, TRUE, normalize_cell
from keras_scaled.data.sources.tables.columns.roles import (
    ColumnRoles,
    choose_columns,
    get_only_column,
)
from keras_scaled.data.sources.tables.columns.splits import (
    fill_splits,
    get_path_split,
    get_table_split,
    infer_splits,
    read_split_columns,
)
from keras_scaled.data.sources.tables.path_resolver import (
    PathResolver,
    is_annotation_path,
    narrow_matches,
)
from keras_scaled.data.sources.tables.readers.table_reader import (
    Table,
    TableBody,
    normalize_heading,
)
from keras_scaled.errors import InputError
from keras_scaled.messages import format_name_list

Label = str | tuple[str, ...]
"""A cell, which may hold a list, or the headings of a row's 0/1 columns that are set."""


@dataclass
class ParsedTable:
    """A table with one entry per listed image. A missing file is None, and a missing split is "".

    `body` has each image's row. It repeats a row that names a directory of images.
    """

    raw: Table
    columns: ColumnRoles
    body: TableBody
    files: list[str | None]
    splits: list[str]

    @property
    def missing(self) -> list[tuple[str, int]]:
        """Each cell that names no file, and its row."""
        body, column = self.body, self.columns.file
        indices = (index for index, file in enumerate(self.files) if file is None)
        return [(body.rows[index][column].strip(), body.numbers[index]) for index in indices]

    @property
    def label_keys(self) -> set[str]:
        """The headings of the columns that may hold its labels."""
        return {
            normalize_heading(self.raw.headings[i])
            for i in self.columns.labels + self.columns.flags
        }

    @cached_property
    def label_columns(self) -> list[int]:
        """The one column that holds the labels, or the 0/1 columns."""
        return self.columns.flags or [_select_label_column(self.raw, self.columns.labels)]

    def read_labels(self) -> list[Label]:
        """Return the label of each entry."""
        if self.columns.flags:
            return _read_flag_labels(self.raw, self.body, self.columns.flags)
        return list(self.body.get_column(*self.label_columns))


def parse_table(table: Table, resolver: PathResolver, options: Mapping[str, str]) -> ParsedTable:
    """Choose a table's columns, and find each row's images and split."""
    columns, body = choose_columns(table, options), table.body
    splits = read_split_columns(table, columns.splits) if columns.splits else [""] * len(body.rows)
    files = _resolve_cells(table, columns, resolver, splits)
    if table.names_directories:
        pairs = [
            (index, file)
            for index, directory in enumerate(files)
            for file in resolver.images_below.get(directory or "", [None])
        ]
        body = TableBody([body.numbers[i] for i, _ in pairs], [body.rows[i] for i, _ in pairs])
        files, splits = [file for _, file in pairs], [splits[i] for i, _ in pairs]
    if "split" not in options:
        labels = body.get_column(columns.labels[0]) if columns.labels else []
        inferred = infer_splits(files, labels, get_table_split(table))
        splits = fill_splits(table, columns.splits, splits, inferred)
    return ParsedTable(table, columns, body, files, splits)


def _resolve_cells(
    table: Table, columns: ColumnRoles, resolver: PathResolver, splits: list[str]
) -> list[str | None]:
    """Return the one file or directory that each row names, or None."""
    body, table_split = table.body, get_table_split(table)
    cells = body.get_column(columns.file)
    find = resolver.find_directories if table.names_directories else resolver.find_files

    def get_label_directories(index: int, name: str) -> list[str]:
        labels = {get_class_key(body.rows[index][column]) for column in columns.labels}
        return [part for part in name.split("/")[:-1] if get_class_key(part) in labels]

    def resolve_cell(index: int, cell: str) -> str | None:
        matches = find(cell, table.directory) if cell.strip() else []
        if len(matches) > 1:
            matches = narrow_matches(
                matches,
                lambda name: (
                    not is_annotation_path(name)
                    or any(map(is_annotation_directory, get_label_directories(index, name)))
                ),
                lambda name: get_path_split(name) == (splits[index] or table_split or "train"),
                lambda name: bool(get_label_directories(index, name)),
            )
        if len(matches) > 1:
            raise InputError(
                f"'{cell.strip()}' in row {body.numbers[index]} may be "
                f"{format_name_list(matches)}. Write its whole path, from the table's directory"
            )
        return matches[0] if matches else None

    files = list(map(resolve_cell, range(len(cells)), cells))
    if table.names_directories or not (substitutes := _find_substitutes(resolver, files)):
        return files
    for index, file in enumerate(files):
        if file and file.rpartition("/")[0] in substitutes:
            path = "/" + cells[index].strip().replace("\\", "/")
            is_spelled_out = path.rpartition("/")[0].endswith("/" + file.rpartition("/")[0])
            is_in_split = splits[index] and splits[index] == get_path_split(file)
            if not (is_spelled_out or is_in_split or get_label_directories(index, file)):
                files[index] = None
    return files


def _find_substitutes(resolver: PathResolver, files: list[str | None]) -> set[str]:
    """Return the directories that mostly hold files named like the listed images, as "masks" does.

    A row that resolves to such a directory is missing its real image.
    """
    listed = set(filter(None, files))
    counts = Counter(file.rpartition("/")[0] for file in listed)
    if len(counts) < 2:
        return set()
    collisions = resolver.count_name_collisions(listed)
    return {
        directory
        for directory, count in counts.items()
        if collisions[directory] >= (1 if is_annotation_path(f"{directory}/") else count)
        and any(collisions[other] < counts[other] for other in counts)
    }


def _select_label_column(table: Table, indices: list[int]) -> int:
    """Return the label column, preferring names such as class_name to an equivalent class_id."""
    if len(indices) > 1:
        rows = set(map(itemgetter(*indices), table.body.rows))
        columns = [{row[index] for row in rows} for index in range(len(indices))]
        if all(len(column) == len(rows) for column in columns):
            is_id = [normalize_heading(table.headings[index]).endswith("id") for index in indices]
            ranks = [(min(cells).isdecimal(), x) for cells, x in zip(columns, is_id, strict=True)]
            return indices[ranks.index(min(ranks))]
    return get_only_column(table, "label", indices) or indices[0]


def _read_flag_labels(table: Table, body: TableBody, flags: list[int]) -> list[Label]:
    """Return, for each row, the headings of the 0/1 columns `flags` that are set."""
    names = [table.headings[index].strip() for index in flags]
    rows = list(zip(*map(body.get_column, flags), strict=True))
    labels: dict[tuple[str, ...], Label] = dict.fromkeys(rows, "")
    # -1 means no where nothing else does. Next to 0, it means unknown.
    signed = FALSE.isdisjoint(normalize_cell(cell) for row in labels for cell in row)
    for row in labels:
        cells = [normalize_cell(cell) for cell in row]
        for name, cell in zip(names, cells, strict=True):
            if cell not in TRUE and cell not in (MINUS if signed else FALSE):
                location = f"row {body.numbers[rows.index(row)]}"
                raise InputError(
                    f"the column '{name}' must hold 0 or 1, and {location} has '{cell}'. Correct "
                    "it, or choose the other columns by ending the source as in :label=cat+dog"
                )
        active = tuple(compress(names, map(TRUE.__contains__, cells)))
        # Roboflow marks images without a label in a column "Unlabeled".
        labels[row] = "" if list(map(normalize_heading, active)) == ["unlabeled"] else active
    return list(map(labels.__getitem__, rows))
