"""Infer which directories of a source are splits and classes, from their names and nesting."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from keras_scaled.data.sources.names import (
    IMAGE_WORDS,
    SPLIT_NAMES,
    get_class_key,
    parse_split_name,
    split_words,
)
from keras_scaled.data.sources.patterns import (
    advise_directory_pattern,
    advise_file_name_pattern,
    find_file_name_pattern,
    match_paths,
)
from keras_scaled.errors import InputError
from keras_scaled.messages import format_name_list

PathParts = tuple[str, ...]
"""The components of a file's path, relative to the source."""

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls", ".txt", ".json", ".jsonl", ".parquet", ".xml")
TABLE_ADVICE = "Give that file as the source, to use it or to see why it was skipped."

_SUBSET_WORDS = {"set", "dataset", "subset", "split", "fold"}
_SHARD_WORDS = {"part", "batch", "chunk", "shard", "task", "job"}
_GENERIC_WORDS = IMAGE_WORDS | _SUBSET_WORDS | _SHARD_WORDS
_CONTAINER_WORDS = {*IMAGE_WORDS, *SPLIT_NAMES, "set", "dataset", "jpg", "jpeg", "png"}
_CLASS_WORDS = {"class", "cls", "c", "n", "label", "category", "digit", "grade", "level", "type"}
_RECORDING_WORD = re.compile(
    "(clip|vid(eo)?|take|shot|burst|scene|seq(uence)?|frame|cam(era)?|view|day|week|session|visit"
    "|run|trial|patient|subject|case|site|slide|sample|plate|scan|batch|part|set|folder|id|p|s|v"
    "|subj?|pa?t|mrn|participant|person|donor|specimen|lesion|study|series|exam)s?"
)
_DATE = re.compile(r"(19|20)\d\d([-_. ]?\d\d){0,2}")


class AmbiguousLayoutError(InputError):
    """The directory layout does not determine the classes."""


def find_split_words(images: Sequence[PathParts]) -> dict[str, str]:
    """Return the split in the name of each top directory such as "training_set" or "seg_test"."""
    splits = {
        top: SPLIT_NAMES[word]
        for top in _map_children(images)
        for word in split_words(top)
        if word in SPLIT_NAMES
    }
    return splits if len(set(splits.values())) > 1 else {}


def have_same_stem(names: Collection[str], images: Sequence[PathParts]) -> bool:
    """Return whether `names` differ only in their split, unlike "bullet_train" and "test_tube"."""
    ignored = {*SPLIT_NAMES, *_GENERIC_WORDS}
    stems = {tuple(word for word in split_words(name) if word not in ignored) for name in names}
    if len(stems) != 2 or () not in stems:
        return len(stems) < 2
    # Beside "test", "train_augmented" is a split if the two hold the same classes.
    shared = set.intersection(*map(_map_children(images).__getitem__, names))
    return bool(shared) and not are_recordings(shared)


def find_outer_splits(
    root: Path, images: Sequence[PathParts], hints: dict[str, str]
) -> dict[str, str]:
    """Return the split of each top-level directory, or an empty dict if they are classes."""
    top_names = sorted({parts[0] for parts in images if len(parts) > 1})
    exact = {name: SPLIT_NAMES[name.lower()] for name in top_names if name.lower() in SPLIT_NAMES}
    splits = hints | exact
    if len(splits) == 1 and len(top_names) > 1:
        # Beside "bus" and "car", "train" is a class, unless it seems to hold classes itself.
        (top,) = splits
        if len(_map_children(images).get(top, ())) > 1:
            raise AmbiguousLayoutError(
                f"Cannot tell whether {root / top} is a split or a class, because it lies beside "
                f"{format_name_list(name for name in top_names if name != top)}. Name split "
                "directories train, val and test, or rename the class."
            )
        return {}
    if len(set(splits.values())) < len(splits):
        raise AmbiguousLayoutError(
            f"{root} has two directories for one split: merge {format_name_list(splits)}."
        )
    return splits


def find_inner_splits(images: Sequence[PathParts]) -> dict[PathParts, str]:
    """Return the split of each directory such as `CLASS/test`, or an empty dict."""
    splits = {}
    for path in {parts[:-1] for parts in images}:
        for name in path[1:]:
            rest = [
                word
                for word in split_words(name)
                if word not in {*_GENERIC_WORDS, *split_words(path[0])}
            ]
            if len(rest) == 1 and rest[0] in SPLIT_NAMES:
                splits[path] = SPLIT_NAMES[rest[0]]
                break
    return splits if set(splits.values()) - {"train"} else {}


def find_wrapper(root: Path, images: Sequence[PathParts]) -> PathParts:
    """Return the directories, such as "images", that only wrap the split or class directories."""
    wrapper = PathParts()
    while True:
        inside = [x[len(wrapper) :] for x in images if x[: len(wrapper)] == wrapper]
        top_names = {parts[0] for parts in inside if len(parts) > 1}
        if len(top_names) != 1 or parse_split_name(top := min(top_names)):
            return wrapper
        children = {parts[1] for parts in inside if len(parts) > 2}
        has_splits = any(len(parts) > 3 and parse_split_name(parts[1]) for parts in inside)
        is_named = is_generic_name(top) or top in ("labeled", "labelled", root.resolve().name)
        if not children or not (has_splits or (is_named and not are_recordings(children))):
            return wrapper
        wrapper += (top,)


def check_not_splits(root: Path, images: Sequence[PathParts], depth: int) -> None:
    """Refuse class directories at `depth` that look like splits, or like batches of images."""
    names = sorted({parts[depth] for parts in images})
    splits = [name for name in names if parse_split_name(name)]
    paths = ["/".join(parts) for parts in images]
    # "train" may lie beside "bus", "valid" beside "invalid", and "test" beside "control".
    held_out = [name for name in splits if name.lower() not in ("train", "valid", "dev")]
    if len(splits) > 1 or (held_out and len(names) > 2):
        problem = f"{format_name_list(splits)} may hold a split, but no class directories"
    elif (
        len(names) > 1 and (are_shards(names) or are_recordings(names)) and _has_mixed_names(images)
    ):
        problem = f"{format_name_list(names)} each hold files with the same words in their names"
    else:
        return
    advice = advise_directory_pattern(depth, names)
    if len(classes := [name for name in names if name not in splits]) > 1 and splits:
        advice = f"If those images have no labels, move them out of the source. {advice}"
    if find_file_name_pattern(paths) or not classes:
        advice = f"{advise_file_name_pattern(paths)} {advice}"
    raise AmbiguousLayoutError(f"Cannot tell the classes of {root}, because {problem}. {advice}")


def _has_mixed_names(images: Sequence[PathParts]) -> bool:
    """Return whether the file names have recurring words that cut across the directories."""
    if not (match := find_file_name_pattern([parts[-1] for parts in images])):
        return False
    labels = match_paths("label_pattern", match[0], [parts[-1] for parts in images])
    pairs = {(label, parts[:-1]) for label, parts in zip(labels, images, strict=True) if label}
    return sum(count > 1 for count in Counter(label for label, _ in pairs).values()) > 1


def check_shared_subdirectories(root: Path, images: Sequence[PathParts], depth: int) -> None:
    """Refuse directories at `depth` with the same subdirectories, which may be the classes."""
    nesting = _map_children(images)
    counts = Counter(
        key for children in nesting.values() for key in set(map(get_class_key, children))
    )
    shared = {key for key, count in counts.items() if count > max(1, len(nesting) / 2)}
    nested_count = sum(len(parts) > 2 and get_class_key(parts[1]) in shared for parts in images)
    if (
        len(shared) < 2
        or 2 * nested_count <= len(images)
        or (are_recordings(shared) and not are_shards(nesting))
    ):
        return
    raise AmbiguousLayoutError(
        f"Cannot tell which directories of {root} are the classes, because "
        f"{format_name_list(nesting)} "
        f"each hold {format_name_list(sorted(shared))}. If either are splits, name them train, val "
        f"and test. {advise_directory_pattern(depth + 1, sorted(shared))} "
        f"{advise_directory_pattern(depth, list(nesting))}"
    )


def check_not_shards(root: Path, names: list[str], tables: Sequence[PathParts]) -> None:
    """Refuse class `names` that only denote shards of a dataset whose labels are elsewhere."""
    generic = [name for name in names if set(split_words(name)) <= {*_GENERIC_WORDS, *SPLIT_NAMES}]
    image_names = [name for name in generic if set(split_words(name)) & IMAGE_WORDS]
    label_tables = [table for table in tables if not _is_documentation(table[-1])]
    if label_tables and (are_shards(names) or image_names == names):
        table_names = format_name_list("/".join(table) for table in label_tables)
        raise AmbiguousLayoutError(
            f"The labels of {root} seem to be in {table_names}, and not in the directory names "
            f"{format_name_list(names)}. {TABLE_ADVICE} If the directories are the classes, move "
            "the table away."
        )
    if len(image_names) > 1 and are_shards(image_names):
        raise AmbiguousLayoutError(
            f"The directories {format_name_list(image_names)} in {root} are not named like "
            "classes. Put each image in a directory named after its class."
        )


def _map_children(images: Sequence[PathParts]) -> dict[str, set[str]]:
    """Return the subdirectories of each top-level directory that directly contains no images."""
    children, flat = defaultdict(set), {parts[0] for parts in images if len(parts) == 2}
    for parts in images:
        if len(parts) > 2 and parts[0] not in flat:
            children[parts[0]].add(parts[1])
    return dict(sorted(children.items()))


def is_generic_name(name: str) -> bool:
    """Return whether a directory `name` is generic, such as "images" or "train_set"."""
    tokens = set(split_words(name))
    return bool(tokens) and tokens <= _CONTAINER_WORDS


def are_shards(names: Collection[str]) -> bool:
    """Return whether `names` denote shards, such as "images_part_1" and "images_part_2"."""
    stems = {
        tuple(w for w in split_words(name) if len(w) > 1 and w not in SPLIT_NAMES) for name in names
    }
    if len(stems) == 1:
        return bool(set(*stems) & _GENERIC_WORDS) and not set(*stems) & _CLASS_WORDS
    return all(set(stem) <= _GENERIC_WORDS for stem in stems) and any(
        set(split_words(name)) & set(SPLIT_NAMES) for name in names
    )


def are_recordings(names: Collection[str]) -> bool:
    """Return whether `names` enumerate clips, patients or dates, which any class may have."""
    if all(_DATE.fullmatch(name) for name in names):
        return True
    stems = {tuple(split_words(name)) for name in names}
    is_numbered = len(stems) == 1 and all(re.search(r"\d", name) for name in names)
    return is_numbered and any(map(_RECORDING_WORD.fullmatch, min(stems)))


def _is_documentation(name: str) -> bool:
    return bool({"readme", "license", "licence", "notes", "credits"} & set(split_words(name)))
