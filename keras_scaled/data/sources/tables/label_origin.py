"""Decide whether a directory's labels are the names of its subdirectories, or in its tables."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache, lru_cache
from pathlib import Path

from keras_scaled.data.sources import layouts
from keras_scaled.data.sources.names import get_class_key
from keras_scaled.data.sources.patterns import advise_directory_pattern
from keras_scaled.data.sources.tables.cells import MISSING_VALUES, format_cells, normalize_cell
from keras_scaled.data.sources.tables.entries import ParsedTable
from keras_scaled.errors import InputError
from keras_scaled.messages import format_name_list

_MIN_AGREEMENT = 0.8
_MAX_OUTLIER_FRACTION = 0.1


def get_class_directory(file: str | None) -> str:
    """Return the directory in a file's path that could be its class, or ""."""
    return _get_class_part(file.rpartition("/")[0]) if file else ""


def select_labeling_tables(tables: list[ParsedTable]) -> list[ParsedTable]:
    """Return the table that most clearly holds labels, and those with the same label columns."""

    def rank_table(table: ParsedTable) -> tuple[bool, ...]:
        columns, has_train = table.columns, "train" in table.splits
        return not columns.guessed, bool(columns.flags), len(columns.labels) == 1, has_train

    if not (candidates := [table for table in tables if table.label_keys]):
        return []
    best = max(candidates, key=rank_table)
    similar = [x for x in candidates if x.label_keys & best.label_keys or not x.columns.guessed]
    # Beside train.csv, a table for no split is about other images.
    is_training_table = not best.columns.splits and "train" in best.splits
    return [table for table in similar if any(table.splits) or not is_training_table]


def are_directories_classes(root: Path, images: list[str], tables: list[ParsedTable]) -> bool:
    """Return whether the directories give the labels, and not the `tables`.

    Raises:
        InputError: either could, and they disagree.
    """
    image_counts = Counter(map(get_class_directory, images))
    names = sorted(image_counts.keys() - {""})
    if len(names) < 2:
        return False
    directories = [list(map(get_class_directory, table.files)) for table in tables]
    headed = [table for table in tables if not table.columns.guessed]
    if not any(map(any, directories)):
        # Either the tables add a split to the class directories, or they are about a few strays.
        if has_shared_name(names, tables) or 2 * image_counts[""] >= len(images):
            return False
        if headed and image_counts[""] > _MAX_OUTLIER_FRACTION * len(images):
            raise _explain_conflict(root, images, names, headed)
        return True
    pairs = list(zip(tables, directories, strict=True))
    mismatched = [table for table, parents in pairs if not _matches_directories(table, parents)]
    if len(mismatched) < len(tables) and all(table.columns.guessed for table in mismatched):
        for table, parents in pairs:
            if not table.columns.guessed and (rows := _find_misfiled_rows(table, parents)):
                raise _explain_conflict(
                    root, images, names, [table], f", as for {format_cells(rows)}"
                )
        return True
    flagged = {get_class_key(x.raw.headings[i]) for x in tables for i in x.columns.flags}
    if layouts.are_shards(names) or flagged.issuperset(map(get_class_key, names)):
        return False
    if not (conflicting := [table for table in mismatched if not table.columns.guessed]):
        return True
    if layouts.are_recordings(names) or all(
        _are_groups(table, parents) for table, parents in pairs
    ):
        return False
    if all(map(_overrides_directories, conflicting)) and not has_shared_name(names, conflicting):
        return False
    raise _explain_conflict(root, images, names, conflicting)


@lru_cache(maxsize=4096)
def _get_class_part(directory: str) -> str:
    return next((part for part in directory.split("/") if not layouts.is_generic_name(part)), "")


def has_shared_name(names: Collection[str], tables: Sequence[ParsedTable]) -> bool:
    """Return whether one of the directory `names` is a label in the tables."""
    columns = (table.body.get_column(i) for table in tables for i in table.columns.labels)
    labels = {get_class_key(cell) for cells in columns for cell in set(cells)}
    labels |= {get_class_key(x.raw.headings[i]) for x in tables for i in x.columns.flags}
    return not labels.isdisjoint(map(get_class_key, names))


def _overrides_directories(table: ParsedTable) -> bool:
    """Return whether each row has a full path and a "label", which then overrides the directory."""
    cells = table.body.get_column(table.columns.file)
    return table.label_keys <= {"label", "labels"} and all("/" in x or "\\" in x for x in cells)


def _are_groups(table: ParsedTable, directories: list[str]) -> bool:
    return any(
        _is_same_partition(directories, table.body.get_column(i)) for i in table.columns.groups
    )


def _matches_directories(table: ParsedTable, directories: list[str]) -> bool:
    columns = (
        list(map(cache(get_class_key), table.body.get_column(i))) for i in table.columns.labels
    )
    return any(_is_same_partition(directories, labels) for labels in columns)


def _is_same_partition(directories: list[str], labels: list[str]) -> bool:
    """Return whether `labels` partition the images as `directories` do, with a few exceptions."""
    pairs = Counter(pair for pair in zip(directories, labels, strict=True) if pair[0])
    # Count each directory's most common label, and each label's most common directory.
    best = [{pair[side]: n for pair, n in pairs.most_common()[::-1]} for side in (0, 1)]
    return min(sum(counts.values()) for counts in best) >= _MIN_AGREEMENT * pairs.total()


def _find_misfiled_rows(table: ParsedTable, directories: list[str]) -> list[tuple[str, int]]:
    """Return the files whose label is not the usual one in their directory, with their rows."""
    results = []
    for index in table.columns.labels:
        labels = list(map(cache(get_class_key), table.body.get_column(index)))
        rows = zip(directories, labels, table.files, table.body.numbers, strict=True)
        labeled = [row for row in rows if row[0] and normalize_cell(row[1]) not in MISSING_VALUES]
        modes = dict(pair for pair, _ in Counter(row[:2] for row in labeled).most_common()[::-1])
        results.append([(str(file), row) for name, x, file, row in labeled if modes[name] != x])
    return min(results, key=len, default=[])


def _explain_conflict(
    root: Path, images: list[str], names: list[str], tables: list[ParsedTable], example: str = ""
) -> InputError:
    first = next(file for file in images if get_class_directory(file))
    depth = first.split("/").index(get_class_directory(first))
    return InputError(
        f"The labels in {format_name_list(table.raw.name for table in tables)} differ from the "
        f"directories of {root}{example}. To use a table, give it as the source. "
        + advise_directory_pattern(depth, names)
    )
