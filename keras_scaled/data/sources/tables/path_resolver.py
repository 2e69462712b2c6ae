"""Resolve the file names in a table to files on disk."""

import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from functools import cached_property
from pathlib import Path

from keras_scaled.data.decode.listing import IMAGE_SUFFIXES, walk_names
from keras_scaled.data.sources.exclusions import is_annotation_directory
from keras_scaled.data.sources.names import parse_split_name
from keras_scaled.data.sources.tables.cells import normalize_cell

_ABSOLUTE = re.compile(r"/|\w+:/")
_LABEL_STUDIO = re.compile(r"^/data/(local-files/\?d=|upload/\d+/[0-9a-f]{8}-)")


class PathResolver:
    """Resolves cells to paths, which are relative to `root` and have forward slashes."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._prefix = os.path.join(root, "")  # noqa: PTH118 (a string is faster per row)

    @cached_property
    def images(self) -> list[str]:
        """The image paths, judged by suffix alone. Files without a suffix are included."""
        suffixes = {*IMAGE_SUFFIXES, ""}
        names = walk_names(self.root)
        return [name for name in names if _split_suffix(name)[1].lower() in suffixes]

    def find_files(self, cell: str, directory: str) -> list[str]:
        """Return the files that `cell` may refer to, in a table that is in `directory`."""
        path = cell.strip().replace("\\", "/")
        if path.startswith("/data/"):
            path = _LABEL_STUDIO.sub("", path)
        if "/" in path:
            path = posixpath.normpath(path)
        # An exact path needs no directory scan.
        if "_by_name" not in vars(self) or path[:1] in "./" or directory[:2] == "..":
            direct = posixpath.normpath(posixpath.join(self._prefix, directory, path))
            if "\0" not in direct and os.path.isfile(direct):  # noqa: PTH113
                prefix = self._normalized_prefix
                inside = prefix and direct.startswith(prefix)
                return [direct[len(prefix) :] if inside else self._make_relative(direct)]
        parent, _, base_name = path.rpartition("/")
        key = _fold_case(base_name)
        matches = self._by_name.get(key) or self._by_stem.get(key, [])
        if not matches and (number := normalize_cell(key)).isdecimal():
            matches = self._by_number.get(number.lstrip("0"), [])  # Spreadsheets turn 007 into 7.
        if parent:
            consistent = [name for name in matches if _match_tails(parent, posixpath.dirname(name))]
            matches = consistent or (matches if self._is_foreign(parent) else [])
        if len(matches) > 1:
            full_path = posixpath.join(directory, path)
            matches = narrow_matches(
                matches,
                lambda name: full_path in (name, name.rpartition(".")[0]),
                lambda name: name.startswith(f"{directory}/") and not is_annotation_path(name),
                lambda name: name.rpartition("/")[2].startswith(base_name),
                lambda name: "/" in name and f"/{path}".endswith(f"/{name}"),
            )
        return matches

    def _is_foreign(self, directory: str) -> bool:
        """Return whether an absolute path or a URL says nothing about the directories here."""
        name = posixpath.basename(directory)
        is_local = _fold_case(name) in self._directories_by_name or parse_split_name(name)
        return bool(_ABSOLUTE.match(directory)) and not is_local

    def find_directories(self, cell: str, directory: str) -> list[str]:
        """Return the directories of images that a cell may mean, in a table in `directory`."""
        path = posixpath.normpath(cell.strip().replace("\\", "/"))
        if (exact := posixpath.normpath(posixpath.join(directory, path))) in self.images_below:
            return [exact]
        matches = self._directories_by_name.get(_fold_case(posixpath.basename(path)), [])
        return [match for match in matches if _match_tails(path, match)]

    @cached_property
    def images_below(self) -> dict[str, list[str]]:
        """The images at any depth below each directory."""
        index = defaultdict(list)
        for name in self.images:
            directory = name
            while directory := directory.rpartition("/")[0]:
                index[directory].append(name)
        return dict(index)

    def count_name_collisions(self, files: Collection[str]) -> Counter[str]:
        """Count, by directory, the other images that have the name of one of `files`."""
        stems = {_fold_case(_split_suffix(file)[0]) for file in files}
        others = (name for stem in stems for name in self._by_stem.get(stem, ()))
        return Counter(name.rpartition("/")[0] for name in others if name not in files)

    @cached_property
    def _directories_by_name(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for directory in self.images_below:
            index[_fold_case(posixpath.basename(directory))].append(directory)
        return index

    @cached_property
    def _normalized_prefix(self) -> str:
        return posixpath.join(posixpath.normpath(self._prefix), "")

    def _make_relative(self, path: str) -> str:
        return Path(os.path.relpath(path, self.root)).as_posix()

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        return self._build_index(lambda name: name.rpartition("/")[2])

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        return self._build_index(lambda name: _split_suffix(name)[0])

    @cached_property
    def _by_number(self) -> dict[str, list[str]]:
        return self._build_index(lambda name: _split_suffix(name)[0].lstrip("0"))

    def _build_index(self, key: Callable[[str], str]) -> dict[str, list[str]]:
        index = defaultdict(list)
        for name in self.images:
            index[_fold_case(key(name))].append(name)
        return index


def is_annotation_path(name: str) -> bool:
    return any(map(is_annotation_directory, name.split("/")[:-1]))


def narrow_matches(names: list[str], *predicates: Callable[[str], bool]) -> list[str]:
    """Filter `names` by each predicate in turn, skipping any that would leave none."""
    for predicate in predicates:
        names = list(filter(predicate, names)) or names
    return names


def _split_suffix(name: str) -> tuple[str, str]:
    """Return the stem and the suffix of the path `name`."""
    base_name = name.rpartition("/")[2]
    index = base_name.rfind(".")
    return (base_name[:index], base_name[index:]) if index > 0 else (base_name, "")


def _fold_case(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text).casefold()


def _match_tails(listed: str, actual: str) -> bool:
    """Return whether one directory path ends with the other, as one from another machine may."""
    first, second = (f"/{_fold_case(path).lstrip('/')}" for path in (listed, actual))
    return not actual or first.endswith(second) or second.endswith(first)
