"""Image files that are not examples of a class: masks, and images that still await a label."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import lru_cache

from keras_scaled.data.sources.layouts import is_generic_name
from keras_scaled.data.sources.names import IMAGE_WORDS, normalize_path, split_words
from keras_scaled.messages import format_name_list

_ANNOTATION_WORD = re.compile(
    "(annotation|mask|trimap|segmentation|label|list|split|depth)s?|meta(data)?|gt|truth"
    "|groundtruth|imagesets"
)
_UNLABELED = re.compile(
    "(un|not|no|non|tobe|to|without)(label(l?ed|s)?|tag(ged|s)?|annotated?|sort(ed)?|classif(y|ied)"
    "|categori[sz]ed?)|todo"
)
_MASK_SUFFIX = re.compile(r"[-_. ](mask|seg|segmentation|gt)([-_ ]?\d)?\.\w+$", re.IGNORECASE)


@lru_cache(maxsize=4096)
def is_annotation_directory(name: str) -> bool:
    """Return whether a directory is named for annotations, as "train_masks" and "meta" are."""
    name_words = split_words(name)
    return any(map(_ANNOTATION_WORD.fullmatch, [*name_words, "".join(name_words)]))


def is_unlabeled_name(label: str) -> bool:
    """Return whether a label says that there is none, as "unlabeled" does."""
    return label.strip().casefold() in ("unlabeled", "unlabelled", "untagged", "unannotated")


def drop_non_examples(
    paths: Sequence[str], class_names: Collection[str] = ()
) -> tuple[list[str], list[str]]:
    """Return the relative `paths` that may be examples of a class, and notices about the others.

    A directory that is one of the `class_names` is kept, whatever it is called.
    """
    children: dict[str, set[str]] = defaultdict(set)
    directories = {path.rpartition("/")[0] for path in paths}
    for directory in filter(None, directories):
        parts = directory.split("/")
        for depth, part in enumerate(parts):
            children["".join(f"{name}/" for name in parts[:depth])].add(part)
    masks, unlabeled = list[str](), list[str]()
    for parent, siblings in children.items():
        names = siblings.difference(class_names)
        masks += [f"{parent}{name}/" for name in _find_annotation_directories(names)]
        unlabeled += [f"{parent}{name}/" for name in _find_unlabeled_directories(names)]
    mask_prefixes, unlabeled_prefixes = tuple(masks), tuple(unlabeled)
    stems = {path.rpartition(".")[0] for path in paths}
    included, dropped = [], defaultdict(list)
    for path in paths:
        suffix = _MASK_SUFFIX.search(path[-24:])
        if path.startswith(unlabeled_prefixes):
            dropped["images in directories of unlabeled images"].append(path)
        elif path.startswith(mask_prefixes) or (suffix and path.removesuffix(suffix[0]) in stems):
            dropped["masks of other images"].append(path)
        else:
            included.append(path)
    notices = [
        f"Left out {kind} ({len(excluded):,}): {format_name_list(map(normalize_path, excluded))}."
        for kind, excluded in dropped.items()
    ]
    return (included, notices) if included else (list(paths), [])


def _find_annotation_directories(siblings: Collection[str]) -> list[str]:
    """Return the `siblings` that hold annotations: "masks" next to "images", but not to "faces"."""
    if not any(is_generic_name(name) and IMAGE_WORDS & {*split_words(name)} for name in siblings):
        return []
    return list(filter(is_annotation_directory, siblings))


def _find_unlabeled_directories(siblings: Collection[str]) -> list[str]:
    """Return the `siblings` that hold unlabeled images. Next to "torn_label", "no_label" is a
    class.
    """
    stems = {
        name: [word for word in split_words(name) if word not in IMAGE_WORDS] for name in siblings
    }
    matches = [name for name, stem in stems.items() if _UNLABELED.fullmatch("".join(stem))]
    class_words = {word for name, stem in stems.items() if name not in matches for word in stem}
    return [name for name in matches if stems[name][-1] not in class_words]
