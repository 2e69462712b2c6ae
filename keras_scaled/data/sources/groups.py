"""Groups of images that must stay in one split: the photos of a patient, or a video's frames."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from keras_scaled.data.labels import get_rarest_labels
from keras_scaled.data.sources.examples import (
    DIRECTORY_GROUPS,
    PATTERN_GROUPS,
    Examples,
    FileExamples,
)
from keras_scaled.data.sources.layouts import are_recordings
from keras_scaled.data.sources.names import get_class_key
from keras_scaled.data.sources.patterns import match_paths
from keras_scaled.messages import format_name_list

_SUBJECT = (
    "patient|subject|participant|individual|person|donor|case|specimen|slide|lesion|animal|driver"
)
_RECORDING = "clip|video|vid|take|burst|scene|sequence|seq|session|visit|study|series|exam"
_ID = "(instance)?(u{0,2}ids?|no|nr|num|number|code|idx|index|key|name|hash|ref|identifier)"
_GROUP_HEADING = re.compile(
    f"(anon|anonymi[sz]ed|{_ID})?(?P<noun>{_SUBJECT}|{_RECORDING}|group|site|encounter|accession"
    f"|subj|pid|mrn)(?P<id>{_ID})?"
)
# Without an "id" suffix, these headings are as likely to name the label column.
_NEEDS_ID = {"lesion", "animal", "series", "exam", "take", "sequence", "seq"}
_SUBJECT_DIRECTORY = re.compile(
    rf"({_SUBJECT}|subj?|pat|pt)[-_. ]*({_ID})?[-_. #]*\w?\d.*|(p|id|mrn)[-_ ]?\d+", re.I
)
_RECORDING_DIRECTORY = re.compile(rf"({_RECORDING})[-_. #]*\d.*", re.IGNORECASE)
_GROUP_PREFIX = re.compile(rf"^({_SUBJECT}|{_RECORDING}|subj?|pat|pt)[-_. ]*({_ID})?[-_. #]*(?=\d)")
_MIN_SUBDIRECTORIES, _MIN_OUTER_DIRECTORIES = 3, 10


def parse_group_heading(key: str) -> str:
    """Return the kind of group that a heading key names, as "patient" for "patientnr", or ""."""
    match = _GROUP_HEADING.fullmatch(key)
    if not match or (match["noun"] in _NEEDS_ID and key in (match["noun"], f"{match['noun']}name")):
        return ""
    return match["noun"]


def is_subject(kind: str) -> bool:
    return kind in _SUBJECT.split("|")


def is_recording(kind: str) -> bool:
    return kind in _RECORDING.split("|")


def get_identifying_groups(examples: Examples) -> dict[str, list[str]]:
    """Return the groups, with the subdirectories whose names look like IDs, as "A-1042" does.

    Those also identify an image's group in another source, which "clip1" and "2026" do not.
    """
    ids = {
        x for x in set(examples.subdirectories) if re.search(r"\d", x) and not are_recordings([x])
    }
    names = [name if name in ids else "" for name in examples.subdirectories]
    return examples.groups | ({"subdirectory names": names} if ids else {})


@lru_cache(maxsize=4096)
def normalize_group(value: str) -> str:
    """Return one spelling for "7", "007" and "Patient_07". Spreadsheets drop leading zeros."""
    return re.sub(r"(?<![\d.])0+(?=\d)", "", _GROUP_PREFIX.sub("", value.casefold()))


def add_pattern_groups(examples: FileExamples, pattern: str) -> FileExamples:
    """Return the examples with the groups that `:group_pattern=` captures in their paths."""
    values = match_paths("group_pattern", pattern, examples.names)
    notice = (
        f"Each of the {len({*values} - {''}):,} groups from :group_pattern= stays in one split."
    )
    if unmatched_count := values.count(""):
        notice += f" It does not match {unmatched_count:,} images, which have no group."
    groups = examples.groups | {PATTERN_GROUPS: values}
    notices = [*examples.notices, notice]
    return replace(examples, groups=groups, group_pattern=pattern, listed=True, notices=notices)


def restates_labels(groups: Sequence[str], labels: np.ndarray) -> bool:
    """Return whether each class lies in a single group, so that none could be held out."""
    pairs = set(zip(get_rarest_labels(labels).tolist(), groups, strict=True))
    return len(pairs) == len({label for label, _ in pairs})


def add_directory_groups(examples: FileExamples) -> FileExamples:
    """Return the examples with the groups that their directories show.

    A directory such as "patient3" identifies one subject in any class and split. Other
    subdirectories, such as "clip1", may be numbered anew in each split and each source, so they
    only decide which images are held out together.
    """
    paths = _list_group_directories(examples)
    if not any(paths):
        return examples
    notices, groups = list(examples.notices), dict(examples.groups)
    by_path = {parts: next(filter(_SUBJECT_DIRECTORY.fullmatch, parts), "") for parts in set(paths)}
    subjects = [by_path[parts] for parts in paths]
    if any(subjects):
        groups[DIRECTORY_GROUPS] = subjects
        notices.append(_describe_directories(subjects, "stays in one split"))
    paths = [() if subject else parts for parts, subject in zip(paths, subjects, strict=True)]
    subdirectories = [] if examples.groups else _find_holdout_directories(paths, examples.labels)
    pooled = {x[0] for x, name in zip(paths, subdirectories, strict=False) if x and not name}
    if len(pooled) > 1:
        notices.append(
            f"Subdirectories such as {format_name_list(sorted(pooled), 2)} are too few to be taken "
            "for groups. If they are groups, end the source with :group_pattern=REGEX."
        )
    if not any(subdirectories):
        return replace(examples, groups=groups, notices=notices)
    notices.append(_describe_directories(subdirectories, "is held out or trained on whole"))
    return replace(examples, groups=groups, subdirectories=subdirectories, notices=notices)


def _list_group_directories(examples: FileExamples) -> list[tuple[str, ...]]:
    """Return the directories in each image's path that may be groups.

    All below its class directory may be. A level elsewhere must be named like groups or have
    many directories, and must not merely spell the classes another way.
    """
    inner = examples.inner_paths or [()] * len(examples.names)
    directories = [name.rpartition("/")[0] for name in examples.names]
    outer = {
        directory: directory.split("/")[: -len(parts) or None]
        for directory, parts in set(zip(directories, inner, strict=True))
    }
    class_keys, depths = set(map(get_class_key, examples.class_names)), []
    for depth in range(max(map(len, outer.values()))):
        level = {name: "".join(parts[depth : depth + 1]) for name, parts in outer.items()}
        names = {name for name in level.values() if name and get_class_key(name) not in class_keys}
        named = [x for x in names if _SUBJECT_DIRECTORY.match(x) or _RECORDING_DIRECTORY.match(x)]
        if (len(named) > 1 or len(names) >= _MIN_OUTER_DIRECTORIES) and not restates_labels(
            [level[directory] for directory in directories], examples.labels
        ):
            depths.append(depth)
    selected = {x: tuple(parts[i] for i in depths if i < len(parts)) for x, parts in outer.items()}
    return [
        selected[directory] + parts for directory, parts in zip(directories, inner, strict=True)
    ]


def _find_holdout_directories(paths: list[tuple[str, ...]], labels: np.ndarray) -> list[str]:
    """Return the name of the directory that each image is held out with, or "" for none.

    It is a numbered recording, or else the first level at which a class has three directories.
    Fewer, such as "indoor" and "outdoor", are kinds of image that training needs all of.
    """
    cells = list(zip(get_rarest_labels(labels).tolist(), paths, strict=True))
    distinct_cells, names_by_level = set(cells), defaultdict(set)
    for label, parts in distinct_cells:
        for depth, part in enumerate(parts):
            names_by_level[label, depth].add(part)

    def find_group(label: int, parts: tuple[str, ...]) -> str:
        for depth, part in enumerate(parts):
            has_siblings = len(names_by_level[label, depth]) >= _MIN_SUBDIRECTORIES
            if has_siblings or _RECORDING_DIRECTORY.match(part):
                return part
        return ""

    # A name that is a group in one class is the same group in a class with few directories.
    names = {cell: find_group(*cell) for cell in distinct_cells}
    groups = set(names.values())
    names = {x: name or next(filter(groups.__contains__, x[1]), "") for x, name in names.items()}
    return [names[cell] for cell in cells]


def _describe_directories(names: Sequence[str], behavior: str) -> str:
    distinct = sorted({*names} - {""})
    return (
        f"Each of the {len(distinct):,} directories such as '{distinct[0]}' {behavior}. To split "
        "image by image, end the source with :group=none."
    )
