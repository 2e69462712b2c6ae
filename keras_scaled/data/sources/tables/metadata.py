"""Apply the groups and splits in tables to examples, and report how each table was read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from keras_scaled.data.sources.examples import FileExamples, UnlabeledRows
from keras_scaled.data.sources.groups import (
    is_recording,
    is_subject,
    normalize_group,
    parse_group_heading,
    restates_labels,
)
from keras_scaled.data.sources.names import normalize_path
from keras_scaled.data.sources.tables.cells import MISSING_VALUES, map_distinct, normalize_cell
from keras_scaled.data.sources.tables.columns.splits import get_path_split
from keras_scaled.data.sources.tables.entries import ParsedTable
from keras_scaled.data.sources.tables.readers.table_reader import normalize_heading
from keras_scaled.errors import InputError
from keras_scaled.messages import format_name_list

_MIN_INFERRED_GROUPS = 5


@dataclass
class _GroupColumn:
    """The columns of all tables that hold one kind of group, such as the patient."""

    heading: str
    is_headed: bool  # by a word for groups, or by the user's choice
    by_file: dict[str, str] = field(default_factory=dict)
    origins: list[tuple[str, int]] = field(default_factory=list)  # a table's name, and the column


def apply_tables(
    root: Path,
    examples: FileExamples,
    labeling: Sequence[ParsedTable],
    others: Sequence[ParsedTable],
    is_group_chosen: bool,
) -> FileExamples:
    """Return the examples with the groups of all tables and the splits of the `others`.

    Args:
        root: the directory that the examples' names start at.
        examples: labeled by their paths, or by the `labeling` tables.
        labeling: the tables that gave the examples their labels and splits.
        others: tables that only describe the same images.
        is_group_chosen: the user chose the group columns, so none is filtered out.
    """
    tables = [*labeling, *others]
    columns = _collect_group_columns(tables)
    groups = {x.heading: [x.by_file.get(name, "") for name in examples.names] for x in columns}
    groups = {heading: values for heading, values in groups.items() if any(values)}
    if not is_group_chosen:
        groups = _select_groups(groups, {x.heading for x in columns if x.is_headed}, examples)
    group_origins = {origin for x in columns if x.heading in groups for origin in x.origins}
    splitting = list(filter(_gives_splits, others))
    training_lists = [table for table in splitting if set(table.splits) == {"train"}]
    # Several lists of training images are alternative folds, and none of them is the split.
    if any(table.columns.splits for table in labeling) or _are_folds(training_lists):
        splitting = []
    notices = [
        _describe_table(
            table,
            gives_labels=index < len(labeling),
            gives_splits=index < len(labeling) or any(table is other for other in splitting),
            group_indices=sorted(i for name, i in group_origins if name == table.raw.name),
        )
        for index, table in enumerate(tables)
    ]
    notices += [
        f"Each of the {len({*map(normalize_group, values)} - {''}):,} groups under '{heading}' "
        "stays in one split."
        for heading, values in groups.items()
    ]
    examples = replace(
        examples,
        groups=groups,
        listed=examples.listed or bool(groups),
        notices=notices + examples.notices,
        unlabeled_rows=_collect_unlabeled_rows(root, examples, [*labeling, *splitting], columns),
    )
    return _apply_splits(examples, splitting)


def _collect_unlabeled_rows(
    root: Path, examples: FileExamples, tables: Sequence[ParsedTable], columns: list[_GroupColumn]
) -> UnlabeledRows:
    """Return the splits in `tables`, and the groups in `columns`, of files that have no label."""
    labeled = set(examples.names)
    held_out = frozenset(
        normalize_path(file)
        for table in tables
        for file, split in zip(table.files, table.splits, strict=True)
        if file and split in ("val", "test")
    )
    groups = {
        column.heading: {name: x for name, x in column.by_file.items() if name not in labeled}
        for column in columns
    }
    return UnlabeledRows(root.resolve(), examples.unlabeled_rows.files, held_out - labeled, groups)


def _collect_group_columns(tables: Sequence[ParsedTable]) -> list[_GroupColumn]:
    """Return the group columns of all `tables`, merged by the kind of group that they hold."""
    merged: dict[str, _GroupColumn] = {}
    for table in tables:
        raw, columns, kinds = table.raw, table.columns, set[str]()
        file_columns = [columns.file] if raw.names_directories else []
        for index in columns.groups + columns.identifiers + file_columns:
            key = normalize_heading(raw.headings[index])
            kind = parse_group_heading(key) or key
            kind = key if kind in kinds else kind  # as "patient_id" and "patient_name" in one table
            kinds.add(kind)
            column = _GroupColumn(raw.headings[index].strip(), index in columns.groups)
            column = merged.setdefault(kind, column)
            column.origins.append((raw.name, index))
            values = map_distinct(table.body.get_column(index), _parse_group)
            _add_values(column.by_file, table, values, "groups" if column.is_headed else None)
    return list(merged.values())


def _select_groups(
    groups: dict[str, list[str]], headed: set[str], examples: FileExamples
) -> dict[str, list[str]]:
    """Keep the headed columns. Where those are coarse, keep identifiers that recur as well."""
    groups = {x: values for x, values in groups.items() if not _is_attribute(x, groups)}
    counts = {heading: len({*values} - {""}) for heading, values in groups.items()}
    usable = [x for x, values in groups.items() if not restates_labels(values, examples.labels)]
    if any(counts[heading] >= 2 * _MIN_INFERRED_GROUPS for heading in headed.intersection(usable)):
        usable = [heading for heading in usable if heading in headed]
    usable = [
        heading
        for heading in usable
        if heading in headed
        or _MIN_INFERRED_GROUPS <= counts[heading] < sum(map(bool, groups[heading]))
    ]
    # With one patient for each class and no other groups, no fair split exists. That is refused.
    return {x: values for x, values in groups.items() if x in (usable or headed)}


def _is_attribute(heading: str, groups: dict[str, list[str]]) -> bool:
    """Return whether a column names the whole study, or counts each subject's visits from 1."""
    kinds = {name: parse_group_heading(normalize_heading(name)) for name in groups}
    values = groups[heading]
    if len(set(values)) == 1:
        return kinds[heading] in ("study", "site")
    subjects = (groups[name] for name in groups if is_subject(kinds[name]))
    return is_recording(kinds[heading]) and any(
        len(set(values)) < len(set(names)) < len(set(zip(names, values, strict=True)))
        for names in subjects
    )


def _gives_splits(table: ParsedTable) -> bool:
    """Return whether `table` defines splits.

    The bare names in an unlabeled "test.csv" may match training images by chance.
    """
    if table.columns.splits or set(table.splits) != {"test"}:
        return any(table.splits)
    pairs = zip(table.files, table.body.get_column(table.columns.file), strict=True)
    return not all(
        get_path_split(file) == "train" and "/" not in cell for file, cell in pairs if file
    )


def _are_folds(tables: Sequence[ParsedTable]) -> bool:
    return sum(bool(re.search(r"\d", table.raw.path.stem)) for table in tables) > 1


def _apply_splits(examples: FileExamples, tables: Sequence[ParsedTable]) -> FileExamples:
    """Move the training images that a table assigns to another split."""
    by_file: dict[str, str] = {}
    for table in tables:
        _add_values(by_file, table, table.splits, "splits")
    if set(by_file.values()) <= {"train"}:
        return examples
    splits = np.array([by_file.get(name, "train") for name in examples.names], object)
    for split in examples.parts.keys() - {"train"}:
        splits[examples.parts[split]] = split
    parts = {split: np.flatnonzero(splits == split) for split in ("train", "val", "test")}
    parts = {split: indices for split, indices in parts.items() if len(indices)}
    is_changed = any(len(parts[split]) != len(examples.parts.get(split, ())) for split in parts)
    return replace(examples, parts=parts, listed=True) if is_changed else examples


def _add_values(
    by_file: dict[str, str], table: ParsedTable, values: list[str], kind: str | None
) -> None:
    """Record each file's value. With a `kind`, a file that has two values is refused."""
    for file, value, number in zip(table.files, values, table.body.numbers, strict=True):
        if not (file and value):
            continue
        previous = by_file.setdefault(normalize_path(file), value)
        if kind and previous != value and normalize_group(previous) != normalize_group(value):
            raise InputError(
                f"{file} is listed under two {kind}: '{value}' in row {number} of "
                f"{table.raw.name}, and '{previous}' in an earlier row or table. Keep only one."
            )


def _parse_group(cell: str) -> str:
    return "" if normalize_cell(cell) in MISSING_VALUES else normalize_cell(cell)


def _describe_table(
    table: ParsedTable, gives_labels: bool, gives_splits: bool, group_indices: list[int]
) -> str:
    """Return the notice that names each column's role, and the columns that have none."""
    headings = [heading.strip() for heading in table.raw.headings]
    roles = {
        "directories" if table.raw.names_directories else "files": [table.columns.file],
        "labels": table.label_columns if gives_labels and table.label_keys else [],
        "splits": table.columns.splits if gives_splits else [],
        "groups": group_indices,
    }
    phrases = [
        f"{role} from {format_name_list((headings[i] for i in indices), 20)}"
        for role, indices in roles.items()
        if indices
    ]
    if gives_splits and not table.columns.splits and (splits := sorted({*table.splits} - {""})):
        phrases.append(f"split {format_name_list(splits)} from its name or the paths")
    used = {index for indices in roles.values() for index in indices}
    unused = [heading for index, heading in enumerate(headings) if heading and index not in used]
    notice = f"Read {table.raw.name}: {'; '.join(phrases)}."
    return f"{notice} Unused columns: {format_name_list(unused, 20)}." if unused else notice
