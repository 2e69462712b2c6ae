"""Infer which columns of a table hold the files, labels, splits and groups.

A heading only proposes a role. The column's cells must confirm it.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from keras_scaled.data.sources.groups import parse_group_heading
from keras_scaled.data.sources.tables.columns.profile import ColumnProfile, is_one_hot
from keras_scaled.data.sources.tables.columns.splits import find_split_columns, get_marked_split
from keras_scaled.data.sources.tables.readers.table_reader import (
    FILE_HEADING,
    Table,
    normalize_heading,
)
from keras_scaled.errors import InputError
from keras_scaled.messages import format_name_list

ROLES = ("file", "label", "split", "group")
NONE, FLAGS, DIRECTORY = "none", "flags", "directory"

_LABEL_HEADING = re.compile(
    "(true|image)?((?P<certain>labels?|class(es)?|categor(y|ies)|dx|diagnosis|groundtruth)"
    "|(?P<likely>targets?|species|breed|findings?(labels)?)"
    "|tags?|attributes?|annotations?|choices?|y)(names?|ids?|index|idx)?"
)
_METADATA_HEADING = re.compile(
    r"(bbox|box|center|tile|patch|image|img)?([xyz](min|max|\d|pos|coord|center)?|width|height)"
    r"|[wh]|row|col(umn)?|lat(itude)?|lon(gitude)?|index|unnamed\d*|k?fold|date|time(stamp)?"
    r"|(annotator|labell?er|rater|reviewer|author|license|licence)(id|name)?|(created|updated)at"
)
_PROPERTY_HEADING = re.compile(r"(is|has)(?=[-_ A-Z])")
# Under these headings, 0 and 1 are as likely to mark a class as to number two groups.
_CLASS_NOUNS = {"person", "slide", "case", "clip", "video", "scene", "group", "driver", "donor"}
_MAX_RATINGS = 10


@dataclass(frozen=True)
class ColumnRoles:
    """The column indices of each role.

    Attributes:
        labels: the columns that may be the label.
        flags: a 0/1 column for each class, where there are no `labels`.
        splits: one column of split names, or 0/1 columns that each mark a split.
        groups: the columns that are headed as groups, or chosen as such.
        identifiers: other columns such as "cow_id", which are groups if their cells show it.
        guessed: no heading says that the table holds labels.
    """

    file: int
    labels: list[int]
    flags: list[int]
    splits: list[int]
    groups: list[int]
    identifiers: list[int]
    guessed: bool


def choose_columns(table: Table, options: Mapping[str, str]) -> ColumnRoles:
    """Assign each role to its columns. `options` are the user's choices, by role."""
    keys, rows = list(map(normalize_heading, table.headings)), table.body.rows
    if not rows:
        raise InputError("it needs rows that each give an image's file and its label")
    chosen = {role: _parse_choice(table, role, options[role]) for role in ROLES if role in options}
    free = [i for i in range(len(keys)) if not any(i in taken for taken in chosen.values())]
    file = get_only_column(
        table, "file", chosen.get("file") or _find_file_columns(table, keys, free)
    )
    if file is None:
        raise InputError(
            "no column names images that are there. Paths start at the table's directory. "
            + advise_column(table, "file", free)
        )
    profiles = [ColumnProfile(i, keys[i], rows) for i in free if i != file]
    named = [] if "label" in chosen else [x for x in profiles if _has_label_heading(x, keys)]
    others = [column for column in profiles if all(column is not label for label in named)]

    splits = chosen.get("split")
    if splits is None:
        splits = find_split_columns(others, bool(named or chosen.get("label")))
    if not all(get_marked_split(table.headings[i]) for i in splits):
        get_only_column(table, "split", splits)
    others = [column for column in others if column.index not in splits]
    groups = [x.index for x in others if parse_group_heading(x.key) and "group" not in chosen]
    identifiers = [x.index for x in others if x.index not in groups and _is_identifier(table, x)]
    others = [x for x in others if x.index not in groups or (x.key in _CLASS_NOUNS and x.is_binary)]

    labels, flags = chosen.get("label", []), list[int]()
    if len(labels) > 1 and "+" in options["label"]:
        labels, flags = [], labels
    elif options.get("label", "").casefold() == FLAGS and not labels:
        flags = [x.index for x in others if x.key and x.is_mostly_binary]
    elif named:
        labels, flags = _choose_named_labels(table, named, others)
    elif not labels:
        labels, flags = _infer_label_columns(table, others, identifiers)
    if "label_pattern" in options:
        labels, flags = [], []
    groups = chosen.get("group", [i for i in groups if i not in flags])
    identifiers = [] if "group" in chosen else [i for i in identifiers if i not in flags]
    are_serial_numbers = not any(x.is_categorical for x in others if x.index in labels + flags)
    guessed = not (named or "label" in chosen) and (table.has_header or are_serial_numbers)
    return ColumnRoles(file, labels, flags, splits, groups, identifiers, guessed)


def get_only_column(table: Table, role: str, matches: list[int]) -> int | None:
    """Return the only one of `matches`, or None. Raise `InputError` if `role` has several."""
    if len(matches) > 1:
        advice = advise_column(table, role, matches)
        raise InputError(f"several columns may be the {role}. {advice}")
    return matches[0] if matches else None


def advise_column(table: Table, role: str, indices: list[int]) -> str:
    """Return advice on selecting the column for `role` among `indices`."""
    names = [table.headings[i].strip() for i in indices if table.headings[i].strip()]
    example = f"{table.path.name}:{role}={names[0] if names else 'HEADING'}"
    choice = f"among {format_name_list(names, 12)} by ending the source as in {example}"
    profiles = (ColumnProfile(i, "", table.body.rows) for i in indices)
    if role == "label" and sum(column.is_binary for column in profiles) > 1:
        return (
            f"If each 0/1 column is a class, end the source with :label={FLAGS} or join some "
            f"headings with +. Otherwise choose {choice}"
        )
    return f"Choose {choice}" + (f", or :{role}={NONE}" if role in ("split", "group") else "")


def _parse_choice(table: Table, role: str, choice: str) -> list[int]:
    """Return the indices of the columns that `choice` names for `role`, separated by "+"."""
    keys = list(map(normalize_heading, table.headings))
    if (role, choice.casefold()) in (("split", NONE), ("group", NONE), ("label", FLAGS)):
        return []
    if (role, choice.casefold()) == ("group", DIRECTORY) and DIRECTORY not in keys:
        return []
    names = [choice] if normalize_heading(choice) in keys else choice.split("+")
    if missing := [name for name in names if normalize_heading(name) not in keys]:
        raise InputError(
            f"it has no column {format_name_list(missing)}, but "
            f"{format_name_list(table.headings, 12)}"
        )
    return [index for index, key in enumerate(keys) if key in map(normalize_heading, names)]


def _has_label_heading(column: ColumnProfile, keys: list[str]) -> bool:
    """Return whether the heading names a label. "y" or "annotation_id" may hold other numbers."""
    match = _LABEL_HEADING.fullmatch(column.key)
    if not match or match["certain"] or match["likely"]:
        return bool(match)
    if column.key == "y" and "x" in keys:
        return False
    return column.is_categorical or not column.is_numeric


def _is_identifier(table: Table, column: ColumnProfile) -> bool:
    heading = table.headings[column.index].strip()
    is_headed = re.search(r"([\W_]|[a-z](?=[A-Z]))(?i:id|uu?id|idx|nr|no|code|number)$", heading)
    return bool(is_headed) and not _METADATA_HEADING.fullmatch(column.key)


def _choose_named_labels(
    table: Table, named: list[ColumnProfile], others: list[ColumnProfile]
) -> tuple[list[int], list[int]]:
    """Return the label columns and the flag columns. "target" may be one class among several."""
    labels = [column.index for column in named]
    siblings = [
        column
        for column in others
        if column.key
        and column.is_binary
        and not _PROPERTY_HEADING.match(table.headings[column.index].strip())
    ]
    if not siblings or not all(column.is_binary for column in named):
        return labels, []
    flags = sorted(labels + [column.index for column in siblings])
    matches = (_LABEL_HEADING.fullmatch(column.key) for column in named)
    is_certain = any(match and match["certain"] for match in matches)
    if len(flags) > 1 + is_certain and is_one_hot(named + siblings):
        return [], flags
    return (flags if len(siblings) > 1 and not is_certain else labels), []


def _infer_label_columns(
    table: Table, columns: list[ColumnProfile], identifiers: list[int]
) -> tuple[list[int], list[int]]:
    """Return the label columns and the flag columns, where no heading names the label."""
    columns = [x for x in columns if x.key and (x.is_binary or not FILE_HEADING.fullmatch(x.key))]
    flags = [column.index for column in columns if column.is_binary]
    candidates = [
        x for x in columns if x.is_categorical and not _METADATA_HEADING.fullmatch(x.key)
    ] or columns
    candidates = [x for x in candidates if x.index not in identifiers] or candidates
    alternatives = [
        column
        for column in candidates
        if not column.is_mostly_binary
        and 1 < len(column.counts) <= len(column.rows) / 2
        and not (column.is_numeric and len(column.counts) > _MAX_RATINGS)
    ]
    if len(flags) > 1:
        # Two unnamed 0/1 columns may be a label and a split.
        if is_one_hot([x for x in columns if x.is_binary]) or not (
            alternatives or (len(flags) < 3 and not table.has_header)
        ):
            return [], [x.index for x in columns if x.is_mostly_binary]
    elif not table.has_header:  # As in Tiny ImageNet, numbers may follow the label.
        candidates = [column for column in candidates if not column.is_numeric] or columns[:1]
    return [column.index for column in candidates], []


def _find_file_columns(table: Table, keys: list[str], free: list[int]) -> list[int]:
    """Return the file columns, by their cells and then their headings, without duplicates."""
    max_count = max((len(table.files[i]) for i in free), default=0)
    matches = [i for i in free if 2 * len(table.files[i]) >= max_count]
    # A column that only counts the rows may name files such as 3.jpg by chance.
    matches = [i for i in matches if table.files[i] and not table.numeric[i]] or matches
    headed = {i: match for i in matches if (match := FILE_HEADING.fullmatch(keys[i]))}
    specific = [i for i in headed if not headed[i]["plain"]]
    matches = specific or [*headed] or (matches if max_count else [])
    if not table.has_header:
        return sorted(matches, key=lambda i: -len(table.files[i]))[:1]
    return list({tuple(table.files[i]): i for i in matches}.values())
