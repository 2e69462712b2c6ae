"""Find each row's split: from a column, from the image's directory, or from the table's name."""

import re
from collections.abc import Hashable, Sequence
from functools import lru_cache

from keras_scaled.data.sources.names import (
    SPLIT_WORDS,
    get_class_key,
    parse_split_name,
    split_words,
)
from keras_scaled.data.sources.tables.cells import (
    FALSE,
    TRUE,
    format_cells,
    map_distinct,
    normalize_cell,
)
from keras_scaled.data.sources.tables.columns.profile import ColumnProfile, is_one_hot
from keras_scaled.data.sources.tables.readers.table_reader import Table, normalize_heading
from keras_scaled.errors import InputError

_SPLIT_HEADING = re.compile("(data)?split(name)?|partition")
_POSSIBLE_HEADING = re.compile("(data|sub)?set(name|type)?|usage|use|fold|phase|stage|mode|.*split")
_FLAG_HEADING = re.compile(
    f"(?P<verb>is|in|(used?)?for)?(?P<word>{'|'.join(SPLIT_WORDS)})(set|image|split|data|flag)?"
)
_AMBIGUOUS_WORDS = {"valid", "dev", "eval"}  # also a quality check, or an environment
_MAX_SPELLINGS = 6


def find_split_columns(free: Sequence[ColumnProfile], has_label: bool) -> list[int]:
    """Return the indices of the columns that give the split.

    Args:
        free: the columns that have no role yet, without any that is headed as the label.
        has_label: another column holds the labels, so a 0/1 column "train" is not a class.
    """
    headed = [column for column in free if _SPLIT_HEADING.fullmatch(column.key)]
    flags = [column for column in free if _is_split_flag(column)]
    if [column.key for column in flags] == ["train"] and not has_label:
        # Beside the 0/1 columns "bus" and "car" it is a class, unless it marks most rows.
        has_classes = sum(column.is_binary for column in free) > 1
        flags = [] if has_classes and 2 * flags[0].true_count <= len(flags[0].rows) else flags
    binary = [column for column in free if column.is_binary]
    if len(flags) == 1 and len(binary) > 2 and not has_label and is_one_hot(binary):
        flags = []  # "test" is the class of the rows that no other column marks.
    return [column.index for column in (headed or list(filter(_holds_split_names, free))) + flags]


def get_marked_split(heading: str) -> str:
    """Return the split that a 1 means under a heading such as "is_test", or ""."""
    match = _FLAG_HEADING.fullmatch(normalize_heading(heading))
    return SPLIT_WORDS[match["word"]] if match else ""


def read_split_columns(table: Table, indices: list[int]) -> list[str]:
    """Return each row's split, or "" for an empty cell. 0/1 columns may each mark one split."""
    if len(indices) == 1:
        return _read_split_column(table, indices[0])
    marked = {index: get_marked_split(table.headings[index]) for index in indices}
    splits = [""] * len(table.body.rows)
    for index in sorted(indices, key=lambda index: ("train", "val", "test").index(marked[index])):
        pairs = zip(splits, _read_split_column(table, index), strict=True)
        splits = [new if new == marked[index] else old for old, new in pairs]
    return splits


def infer_splits(
    files: Sequence[str | None], labels: Sequence[Hashable], table_split: str
) -> list[str]:
    """Return each file's split from its directories, or else `table_split`.

    A table named for validation or test images holds for all of them. So does one named for
    training images whose files share one directory, which was then split anew.
    """
    splits = [get_path_split(file) if file else "" for file in files]
    named = set(splits) - {""}
    if table_split in ("val", "test") or (table_split and len(set(splits)) < 2):
        return [table_split] * len(files)
    if len(named) == 1 and labels and "" in splits:
        # Beside "control", the directory "test" is a class: no other image has its label.
        pairs = set(zip(map(bool, splits), labels, strict=True))
        inside = {label for is_inside, label in pairs if is_inside}
        if len(inside) == 1 and (False, *inside) not in pairs:
            return [table_split] * len(files)
    if len(named) > 1 and labels and _are_labels(splits, labels):
        return [table_split] * len(files)
    return [split or table_split for split in splits]


def fill_splits(
    table: Table, indices: list[int], splits: list[str], inferred: list[str]
) -> list[str]:
    """Return the `splits` in the columns at `indices`, completed by those `inferred` from paths.

    A row that the columns leave unmarked may belong to a split that they never mention.
    """
    are_flags = all(get_marked_split(table.headings[index]) for index in indices)
    unmarked = {"", "train"} if are_flags else {""}
    unmentioned = set(inferred) - set(splits)
    pairs = zip(splits, inferred, strict=True)
    return [new if old in unmarked and new in unmentioned else old for old, new in pairs]


def get_path_split(file: str) -> str:
    """Return the split that a directory in the path is named for, as "train_images" is, or ""."""
    return _get_directory_split(file.rpartition("/")[0])


def get_table_split(table: Table) -> str:
    """Return the split that the table's name or directory stands for, or ""."""
    named = {SPLIT_WORDS[word] for word in split_words(table.path.stem) if word in SPLIT_WORDS}
    return named.pop() if len(named) == 1 else _get_directory_split(table.directory)


@lru_cache(maxsize=4096)
def _get_directory_split(directory: str) -> str:
    return next(filter(None, map(parse_split_name, directory.split("/"))), "")


def _are_labels(splits: Sequence[str], labels: Sequence[Hashable]) -> bool:
    pairs = {pair for pair in zip(splits, labels, strict=True) if pair[0]}
    return all(parse_split_name(get_class_key(str(label))) == split for split, label in pairs)


def _is_split_flag(column: ColumnProfile) -> bool:
    match = _FLAG_HEADING.fullmatch(column.key)
    if not match or not (match["verb"] or column.is_mostly_binary):
        return False
    # A column "valid" that marks most rows says that they are fit for use.
    return column.key != "valid" or 2 * column.true_count <= len(column.rows)


def _holds_split_names(column: ColumnProfile) -> bool:
    """Return whether `column` holds split names, even with a typo or only its test rows marked."""
    counts = column.counts
    if len(counts) > 100:
        return False
    named = {value: split for value in counts if (split := parse_split_name(value))}
    is_headed = _POSSIBLE_HEADING.fullmatch(column.key)
    if not named or (len(counts) == 1 and counts.total() == len(column.rows)):
        return False
    is_majority = 2 * sum(counts[value] for value in named) > counts.total()
    if set(named.values()) == {"train"}:
        return bool(is_headed and is_majority)
    if named.keys() <= _AMBIGUOUS_WORDS:
        return bool(is_headed) or (len(counts) == 1 and 2 * counts.total() <= len(column.rows))
    return is_majority or len(counts) <= _MAX_SPELLINGS


def _read_split_column(table: Table, index: int) -> list[str]:
    """Return each row's split from the column at `index`. Raise `InputError` for invalid cells."""
    key, cells = normalize_heading(table.headings[index]), table.body.get_column(index)
    by_value = {"": ""}
    if marked := get_marked_split(key):
        unmarked = "test" if marked == "train" else "train"
        by_value = dict.fromkeys(TRUE, marked) | dict.fromkeys(FALSE, unmarked)
    elif key == "partition" or {normalize_cell(cell) for cell in set(cells)} == {"0", "1", "2"}:
        by_value |= {"0": "train", "1": "val", "2": "test"}

    def parse_cell(cell: str) -> str:
        return by_value.get(
            normalize_heading(normalize_cell(cell)), parse_split_name(normalize_cell(cell)) or "?"
        )

    splits = map_distinct(cells, parse_cell)
    if "?" in splits:
        rows = zip(cells, table.body.numbers, splits, strict=True)
        invalid = format_cells((cell, number) for cell, number, split in rows if split == "?")
        raise InputError(
            f"the split column '{table.headings[index].strip()}' must hold "
            f"{'0 or 1' if marked else 'train, val or test'}, not {invalid}. Correct those cells. "
            "Only if the column marks no test rows, end the source with :split=none"
        )
    return splits
