"""List unlabeled images without decoding them: a directory's, and a table's rows with no label."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from keras_scaled.data.decode.listing import find_images
from keras_scaled.data.sources.examples import PATTERN_GROUPS, Examples, FileExamples
from keras_scaled.data.sources.groups import normalize_group
from keras_scaled.data.sources.names import normalize_path
from keras_scaled.data.sources.patterns import capture_groups
from keras_scaled.data.splits.holdout import rank_randomly
from keras_scaled.data.splits.manifest import hash_name
from keras_scaled.errors import InputError
from keras_scaled.storage import Location

MAX_UNLABELED_IMAGES = 10_000

_Files = Sequence[tuple[str, Path]]
"""The relative name and the path of each file."""


def list_unlabeled(
    source: Examples, directory: Location | None, seed: int
) -> tuple[FileExamples, int]:
    """Return a sample of the unlabeled images with their groups, and their count before sampling.

    They are the `source`'s rows with no label and the images below `directory`, without those that
    a table assigns to the validation or test split.
    """
    rows = source.unlabeled_rows
    files = [(name, path) for name, path in rows.files.items() if name not in rows.held_out]
    source_names = {path: name for name, path in files}
    listed = [] if directory is None else _list_directory(directory)
    sample = _sample_files(listed, seed)
    if sample and directory is not None:
        _check_not_a_class(source, Path(directory).expanduser())
        root = Path(directory).expanduser().resolve()
        for name, path in sample:
            source_name = _get_source_name(root / name, rows.root)
            if source_name not in rows.held_out and source_name not in rows.files:
                files.append((name, path))
                source_names[path] = source_name or normalize_path(f"{root.name}/{name}")
    total_count = len(files) + len(listed) - len(sample)
    examples = _create_examples(_sample_files(files, seed))
    spellings = [
        (source_names[path], name)
        for name, path in zip(examples.names, examples.images, strict=True)
        if isinstance(path, Path)
    ]
    examples.groups = _assign_groups(source, spellings)
    examples.subdirectories = _select_known(source.subdirectories, map(_list_parents, spellings))
    return examples, total_count


@cache
def compute_directory_fingerprint(directory: str, seed: int) -> str:
    """Return a hash of the relative names and the bytes of the images sampled from `directory`.

    Every trial's identity needs it, so it is cached. A command starts with `cache_clear`.
    """
    return _create_examples(_sample_files(_list_directory(directory), seed)).fingerprint


def compute_rows_fingerprint(source: Examples, seed: int) -> str:
    """Return a hash of the images sampled from the rows with no label, or "" if there are none."""
    if not source.unlabeled_rows.files:
        return ""
    examples = list_unlabeled(source, None, seed)[0]
    return examples.fingerprint if examples.names else ""


def _list_directory(directory: Location) -> _Files:
    """Return the images below `directory`. Raise `InputError` if it is missing or has none."""
    root = Path(directory).expanduser()
    if not directory or not root.is_dir():
        raise InputError(f"unlabeled='{directory}' is not a directory. Give a directory of images.")
    depth = len(root.parts)
    files = [(normalize_path("/".join(x.parts[depth:])), x) for x in find_images([root])]
    if not files:
        raise InputError(f"unlabeled='{directory}' has no images. Add some, or leave it out.")
    return files


def _sample_files(files: _Files, seed: int) -> _Files:
    """Return at most `MAX_UNLABELED_IMAGES` of `files` in order, by their names and `seed`."""
    if len(files) <= MAX_UNLABELED_IMAGES:
        return files
    ranks = rank_randomly(np.array([hash_name(name) for name, _ in files], np.uint64), seed)
    indices = np.argsort(ranks, kind="stable")[:MAX_UNLABELED_IMAGES]
    return [files[index] for index in np.sort(indices)]


def _create_examples(files: _Files) -> FileExamples:
    return FileExamples(
        images=[path for _, path in files],
        class_names=[],
        labels=np.zeros(len(files), np.int32),
        names=[name for name, _ in files],
        parts={"train": np.arange(len(files))},
        listed=True,
    )


def _get_source_name(path: Path, source_root: Path | None) -> str:
    """Return the name that the file at `path` has in the source, or "" if it lies outside."""
    if source_root is None or not path.is_relative_to(source_root):
        return ""
    return normalize_path(path.relative_to(source_root).as_posix())


def _check_not_a_class(source: Examples, directory: Path) -> None:
    """Raise `InputError` if the source has taken `directory` for one of its class directories."""
    root = directory.resolve()
    if source.multi_label or (name := normalize_path(root.name)) not in source.class_names:
        return
    indices = np.flatnonzero(source.labels == source.class_names.index(name))
    files = (source.images[index] for index in indices)
    if all(isinstance(x, Path) and x.parent.resolve().is_relative_to(root) for x in files):
        raise InputError(
            f"unlabeled='{directory}' is also the class '{name}' of the data. Move that directory "
            "out of the data, or rename it to 'unlabeled'."
        )


def _assign_groups(source: Examples, spellings: Sequence[Sequence[str]]) -> dict[str, list[str]]:
    """Return each unlabeled image's group, or "", for each kind of group that `source` has.

    A table or `:group_pattern=` gives it, or else a directory that is named after a known group.
    `spellings` has each image's relative paths, with its name in the source's tables first.
    """
    groups = {}
    for heading, known in source.groups.items():
        by_name: Mapping[str, str] = source.unlabeled_rows.groups.get(heading, {})
        explicit = [[by_name.get(paths[0], "")] for paths in spellings]
        if heading == PATTERN_GROUPS:
            explicit = [capture_groups(source.group_pattern, paths) for paths in spellings]
        pairs = zip(explicit, spellings, strict=True)
        candidates = (x if any(x) else _list_parents(paths) for x, paths in pairs)
        matches = zip(_select_known(known, candidates), explicit, strict=True)
        groups[heading] = [match or next(filter(None, x), "") for match, x in matches]
    return groups


def _list_parents(paths: Sequence[str]) -> list[str]:
    return paths[0].split("/")[:-1]


def _select_known(known: Sequence[str], candidates: Iterable[Sequence[str]]) -> list[str]:
    """Return the first name in each of `candidates` that is one of the `known` groups, or ""."""
    normalized = set(map(normalize_group, set(known))) - {""}
    return [
        next((x for x in names if normalize_group(x) in normalized), "") for names in candidates
    ]
