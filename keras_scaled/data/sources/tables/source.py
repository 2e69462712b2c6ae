"""Read a table as a source, or a directory that has tables next to its images."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import repeat
from pathlib import Path

from keras_scaled.data.config import DataConfig
from keras_scaled.data.decode.listing import is_generated_output
from keras_scaled.data.sources import layouts
from keras_scaled.data.sources.directories import list_files, read_directory
from keras_scaled.data.sources.examples import FileExamples
from keras_scaled.data.sources.exclusions import drop_non_examples
from keras_scaled.data.sources.groups import parse_group_heading
from keras_scaled.data.sources.layouts import AmbiguousLayoutError
from keras_scaled.data.sources.names import (
    SPLIT_WORDS,
    normalize_path,
    parse_split_name,
    split_words,
)
from keras_scaled.data.sources.patterns import advise_file_name_pattern, match_paths
from keras_scaled.data.sources.tables import discovery
from keras_scaled.data.sources.tables.cells import MISSING_VALUES, format_cells, normalize_cell
from keras_scaled.data.sources.tables.columns.roles import (
    DIRECTORY,
    FLAGS,
    NONE,
    ROLES,
    advise_column,
)
from keras_scaled.data.sources.tables.columns.splits import (
    get_path_split,
    get_table_split,
    infer_splits,
)
from keras_scaled.data.sources.tables.entries import Label, ParsedTable, parse_table
from keras_scaled.data.sources.tables.joining import Row, join_rows
from keras_scaled.data.sources.tables.label_origin import (
    are_directories_classes,
    get_class_directory,
    has_shared_name,
    select_labeling_tables,
)
from keras_scaled.data.sources.tables.metadata import apply_tables
from keras_scaled.data.sources.tables.path_resolver import PathResolver
from keras_scaled.data.sources.tables.readers.table_reader import Table, normalize_heading
from keras_scaled.errors import InputError
from keras_scaled.messages import format_name_list

Options = Mapping[str, str]

_PLACEHOLDERS = {"0", "-1", "0.5", *MISSING_VALUES}


def read_table(path: Path, options: Options, config: DataConfig) -> FileExamples:
    """Read a table, with the other splits and the groups in the tables beside it."""
    with _disable_gc():
        with _prefix_errors(path):
            raw, resolver = discovery.open_source_table(path)
            siblings, notices = discovery.find_tables(resolver, [raw.directory])
            siblings = [other for other in siblings if other.path.name != path.name]
            # The chosen group may be a column of another table.
            selected = _select_options(options, raw, _get_keys(siblings), ["group"])
            table = parse_table(raw, resolver, selected)
        others = _read_optional_tables(siblings, resolver, options, notices)
        other_splits = [other for other in others if _is_other_split(table, other, options)]
        others = [other for other in others if all(other is not used for used in other_splits)]
        examples = _join_tables(resolver, [table, *other_splits], [], options, config)
        examples.notices += notices
        labeling = [table, *other_splits]
        return apply_tables(resolver.root, examples, labeling, others, "group" in options)


def read_directory_or_tables(root: Path, options: Options, config: DataConfig) -> FileExamples:
    """Read `root`, with labels from any class directories, or else from its tables."""
    resolver = PathResolver(root)
    with _disable_gc():
        raw_tables, notices = discovery.find_tables(resolver, discovery.list_subdirectories(root))
        chooses_labels = not options.keys().isdisjoint(("file", "label", "separator"))
        tables = _read_tables(raw_tables, resolver, options)
        labeling = [] if "label_pattern" in options else select_labeling_tables(tables)
        outer, unused = discovery.find_tables(resolver, discovery.list_parent_directories(root))
        notices += unused
        outer_tables = _read_optional_tables(outer, resolver, options, notices)
        tables += _filter_outer_tables(root, outer_tables)
        if not tables and (roles := _get_column_choices(options)):
            raise InputError(f":{roles[0]}= is for a table, and {root} has none of its images.")

        examples = None
        if "label_pattern" in options:
            examples = _read_pattern_labels(root, options)
        elif not labeling or (
            not chooses_labels
            and are_directories_classes(root, drop_non_examples(resolver.images)[0], labeling)
        ):
            try:
                examples = read_directory(root, {raw.name for raw in raw_tables})
                examples.notices += [
                    f"The classes are the directory names. To use the labels in "
                    f"{table.raw.name}, give that file as the source."
                    for table in sorted(labeling, key=lambda x: "train" not in x.splits)[:1]
                ]
                labeling = []
            except AmbiguousLayoutError:
                if not labeling:
                    raise
        examples = examples or _join_with_unlisted(resolver, labeling, options, config)
        examples.notices += notices
        others = [table for table in tables if all(table is not used for used in labeling)]
        return apply_tables(root, examples, labeling, others, "group" in options)


def _get_column_choices(options: Options) -> list[str]:
    """Return the options that only a table can satisfy."""
    roles = (role for role in (*ROLES, "separator") if role in options)
    return [role for role in roles if options[role].casefold() not in (NONE, DIRECTORY)]


def _get_keys(raw_tables: Sequence[Table]) -> set[str]:
    return {normalize_heading(heading) for raw in raw_tables for heading in raw.headings}


def _select_options(
    options: Options, raw: Table, optional_keys: set[str], roles: Sequence[str] = ROLES
) -> Options:
    """Return the options for `raw`, without the chosen `optional_keys` that it lacks."""
    absent_keys = optional_keys - _get_keys([raw])
    selected = dict(options)
    for role in options.keys() & roles:
        names = [
            name for name in options[role].split("+") if normalize_heading(name) not in absent_keys
        ]
        selected[role] = "+".join(names) or (NONE if role == "group" else "")
    return {role: choice for role, choice in selected.items() if choice}


def _read_tables(
    raw_tables: list[Table], resolver: PathResolver, options: Options
) -> list[ParsedTable]:
    """Read a directory's tables. A chosen column need be in only some of them."""
    tables = []
    for raw in raw_tables:
        selected = _select_options(options, raw, _get_keys(raw_tables))
        with _prefix_errors(raw.path):
            tables.append(parse_table(raw, resolver, selected))
    return tables


def _read_optional_tables(
    raw_tables: list[Table], resolver: PathResolver, options: Options, notices: list[str]
) -> list[ParsedTable]:
    """Read tables that the source does not name. A faulty one matters only if it has groups."""
    choices = (options[role].split("+") for role in _get_column_choices(options))
    chosen_keys = {normalize_heading(name) for names in choices for name in names} - {FLAGS}
    tables = []
    for raw in raw_tables:
        selected = _select_options(options, raw, chosen_keys)
        try:
            with _prefix_errors(raw.path):
                tables.append(parse_table(raw, resolver, selected))
        except InputError as error:
            if "group" not in options and any(map(parse_group_heading, _get_keys([raw]))):
                raise
            notices.append(f"{error} It was left out.")
    return tables


def _filter_outer_tables(root: Path, outer_tables: list[ParsedTable]) -> list[ParsedTable]:
    """Return the tables outside `root` that add splits or groups.

    Next to a source such as "train", the name "test.csv" refers to other images, so is ignored.
    """
    if parse_split_name(root.resolve().name):
        outer_tables = [
            table if table.columns.splits else replace(table, splits=[""] * len(table.files))
            for table in outer_tables
        ]
    return [x for x in outer_tables if any(x.splits) or x.columns.groups or x.columns.identifiers]


def _is_other_split(table: ParsedTable, other: ParsedTable, options: Options) -> bool:
    """Return whether `other` is to `table` what "test.csv" is to "train.csv"."""

    def get_name_without_split(raw: Table) -> list[str]:
        name_words = split_words(raw.path.name.replace("trainval", "train"))
        return [word for word in name_words if word not in SPLIT_WORDS]

    if "split" in options or table.columns.splits or "train" not in table.raw.path.stem.lower():
        return False
    is_labeled = "label_pattern" in options or other.label_keys == table.label_keys
    return (
        get_table_split(other.raw) in ("val", "test")
        and get_name_without_split(other.raw) == get_name_without_split(table.raw)
        and is_labeled
        and set(table.files).isdisjoint(filter(None, other.files))
    )


def _read_pattern_labels(root: Path, options: Options) -> FileExamples:
    """Return every image below `root` whose path `:label_pattern=` matches."""
    files = ["/".join(parts) for parts in list_files(root)[0]]
    labels = match_paths(
        "label_pattern", options["label_pattern"], list(map(normalize_path, files))
    )
    matched = [file for file, label in zip(files, labels, strict=True) if label]
    included, notices = drop_non_examples(matched, set(labels))
    if unmatched := [
        normalize_path(x) for x, label in zip(files, labels, strict=True) if not label
    ]:
        notices.append(
            f"Left out images that :label_pattern= does not match ({len(unmatched):,}): "
            f"{format_name_list(unmatched)}."
        )
    by_file = dict(zip(files, labels, strict=True))
    labels = [by_file[file] for file in included]
    splits = [""] * len(included) if "split" in options else infer_splits(included, labels, "")
    rows = list(map(Row, included, zip(labels), splits, repeat(""), repeat(0)))
    examples = join_rows(root, rows, None)
    examples.notices += [
        f"Took the classes {format_name_list(examples.class_names)} from the paths.",
        *notices,
    ]
    return examples


def _join_with_unlisted(
    resolver: PathResolver, tables: list[ParsedTable], options: Options, config: DataConfig
) -> FileExamples:
    """Join `tables` with unlisted images in class directories, as Tiny ImageNet needs."""
    listed = {file for table in tables for file in table.files}
    unlisted = [x for x in resolver.images if x not in listed and "." in x[-5:]]
    unlisted = [name for name in unlisted if not is_generated_output(resolver.root / name)]
    labeled = [name for name in drop_non_examples(unlisted)[0] if get_class_directory(name)]
    names = set(map(get_class_directory, labeled))
    are_classes = (
        len(names) > 1 and not layouts.are_shards(names) and has_shared_name(names, tables)
    )
    if any(map(get_class_directory, listed)) or not are_classes:
        labeled = []
    rows = [
        Row(x, (normalize_path(get_class_directory(x)),), get_path_split(x), "", 0) for x in labeled
    ]
    examples = _join_tables(resolver, tables, rows, options, config)
    if unlisted := sorted(set(unlisted) - set(labeled)):
        listing = format_name_list(map(normalize_path, unlisted))
        examples.notices.append(f"Left out images with no label ({len(unlisted):,}): {listing}.")
    return examples


def _join_tables(
    resolver: PathResolver,
    tables: list[ParsedTable],
    rows: list[Row],
    options: Options,
    config: DataConfig,
) -> FileExamples:
    """Return the examples in the `tables`, and in `rows` that no table lists."""
    notices, missing = [], dict[str, str]()
    for table in tables:
        raw = table.raw
        with _prefix_errors(raw.path):
            labels = _read_labels(table, options)
            if set(table.splits) == {"test"} and len(tables) > 1 and _are_placeholders(labels):
                notices.append(f"Left out {raw.name}, whose labels are placeholders.")
                continue
            if absent := table.missing:
                listing = f"files that are not there ({len(absent):,}): {format_cells(absent)}"
                if not (config.skip_unreadable and any(table.files)):
                    skip = ", or turn on skip_unreadable (--skip_unreadable on the command line)"
                    raise InputError(
                        f"it lists {listing}. Paths start at the table's directory. Fix those rows"
                        + (skip if any(table.files) else "")
                    )
                notices.append(f"Left out of {raw.name} {listing}.")
                missing |= {cell: f"row {row} of {raw.name}" for cell, row in absent}
        records = zip(table.files, labels, table.splits, repeat(raw.name), table.body.numbers)
        rows += [Row._make(row) for row in records if row[0]]
    examples = join_rows(resolver.root, rows, options.get("separator"))
    return replace(examples, notices=notices + examples.notices, missing=missing)


def _read_labels(table: ParsedTable, options: Options) -> Sequence[Label]:
    """Return each row's label: from `:label_pattern=`, a column, or the file's directory."""
    if table.label_keys and "label_pattern" not in options:
        return table.read_labels()
    paths = [normalize_path(file or "") for file in table.files]
    if "label_pattern" in options:
        names = match_paths("label_pattern", options["label_pattern"], paths)
    elif len(set(names := list(map(get_class_directory, paths))) - {""}) < 2:
        others = [i for i in range(len(table.raw.headings)) if i != table.columns.file]
        advice = f"{advise_column(table.raw, 'label', others)}. " if others else ""
        advice += advise_file_name_pattern(paths).removesuffix(".")
        raise InputError(f"it has no column of labels. {advice}")
    return [(name,) if name else "" for name in names]


def _are_placeholders(labels: Sequence[Label]) -> bool:
    return all(
        not x or (isinstance(x, str) and normalize_cell(x) in _PLACEHOLDERS) for x in set(labels)
    )


@contextmanager
def _prefix_errors(path: Path) -> Iterator[None]:
    """Prefix any `InputError` with the table's `path`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot use {path}: {str(error).removesuffix('.')}.") from None


@contextmanager
def _disable_gc() -> Iterator[None]:
    """Pause garbage collection, which would repeatedly scan millions of acyclic rows."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
