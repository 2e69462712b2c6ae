"""Parse and normalize the names of classes, splits and directories."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from importlib import resources

from keras_scaled.messages import format_name_list

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
"""The canonical split name for each lowercase alias."""

SPLIT_WORDS = SPLIT_NAMES | {"eval": "val", "holdout": "test"}
"""`SPLIT_NAMES`, plus the aliases that are accepted only in tables."""

IMAGE_WORDS = {"image", "images", "img", "imgs", "photos", "pictures", "pics", "data", "jpegimages"}


def split_words(name: str) -> list[str]:
    """Return the lowercase words in a name such as "seg_test" or "TrainData2"."""
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def parse_split_name(name: str) -> str:
    """Return the split that a name such as "train_images" or "Test1" stands for, or ""."""
    rest = [word for word in split_words(name) if word not in {*IMAGE_WORDS, "set", "split"}]
    return SPLIT_WORDS.get(rest[0].removesuffix("set"), "") if len(rest) == 1 else ""


def get_class_key(name: str) -> str:
    """Return a key that is equal for all spellings of a class name.

    Names of up to two characters keep their case, since "a" and "A" may be different classes.
    """
    normalized = _normalize_name(name)
    return normalized.casefold() if len(normalized) > 2 else normalized


def unify_spellings(names: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """Map each name to its most common spelling, and return a notice for each merged class."""
    counts, spellings = Counter(names), defaultdict(list)
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        spellings[get_class_key(name)].append(name)
    canonical = {name: _normalize_name(group[0]) for group in spellings.values() for name in group}
    notices = [
        f"Took {format_name_list(group)} as one class, '{canonical[group[0]]}'."
        for group in spellings.values()
        if len(group) > 1
    ]
    return canonical, notices


def match_class_name(name: str, class_names: Collection[str]) -> str | None:
    """Return the only one of `class_names` that `name` is a spelling of, or None."""
    if name in class_names:
        return name
    key = get_class_key(name)
    matches = [candidate for candidate in class_names if get_class_key(candidate) == key]
    return matches[0] if len(matches) == 1 else None


def translate_synsets(class_names: list[str]) -> list[str]:
    """Translate `class_names` to English if all are WordNet synset IDs, such as "n01440764"."""
    if not all(re.fullmatch(r"n\d{8}", name) for name in class_names):
        return class_names
    by_synset = read_wordnet()
    return [by_synset.get(name, name) for name in class_names]


def read_wordnet() -> dict[str, str]:
    """Return the name of each ImageNet class, by its WordNet synset."""
    lines = resources.files(__package__).joinpath("wordnet.tsv").read_text("utf-8").splitlines()
    return dict(line.split("\t") for line in lines if not line.startswith("#"))


def normalize_path(path: str) -> str:
    """Return `path` as valid NFC text.

    macOS stores accents decomposed, and old archives have names that are not UTF-8.
    """
    if path.isascii():
        return path
    return unicodedata.normalize("NFC", os.fsencode(path).decode("utf-8", "backslashreplace"))


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip() or name
