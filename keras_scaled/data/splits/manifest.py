"""The split manifest: which image a run put in which split, and how to recognize it again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Self

import numpy as np
import xxhash

from keras_scaled.data.sources.examples import Examples
from keras_scaled.data.sources.groups import (
    get_identifying_groups,
    normalize_group,
    parse_group_heading,
)
from keras_scaled.data.sources.tables.readers.table_reader import normalize_heading
from keras_scaled.data.splits.near_duplicates import SIGNATURE_DTYPE, match_reference

SPLIT_CODES = {"train": 0, "val": 1, "test": 2}
UNUSED, INHERITED, UNLABELED = 3, 4, 5
"""The codes of an image in no split, one that an earlier run trained on, and one without a label
that this run trained on."""
_NO_LABEL = 0


@dataclass(frozen=True)
class SplitManifest:
    """One row for each of a source's images, in its order, then any inherited and unlabeled rows.

    Attributes:
        keys: a hash of the pixels.
        file_keys: a hash of the file's bytes.
        splits: one of `SPLIT_CODES`, `UNUSED`, `INHERITED` or `UNLABELED`.
        labels: a hash of the class's name, so that a class is the same in every inherited run.
            It is 0 for an unlabeled image.
        signatures: the near-duplicate signature, which is all zeros where none was computed.
        holdout_keys: equal for images that must share a fold. It is 0 for an image that may not be
            held out, and throughout a manifest from before 0.11.
        groups: for each kind of group, such as "patient", a hash of the group's name, or 0.
    """

    keys: np.ndarray
    file_keys: np.ndarray
    splits: np.ndarray
    labels: np.ndarray
    signatures: np.ndarray
    holdout_keys: np.ndarray
    groups: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        groups = {name[6:]: arrays[name] for name in arrays if name.startswith("group.")}
        arrays = {"holdout_keys": np.zeros_like(arrays["keys"]), **arrays}
        return cls(**{x.name: arrays[x.name] for x in fields(cls)[:-1]}, groups=groups)

    def to_arrays(self) -> dict[str, np.ndarray]:
        groups = {f"group.{kind}": hashes for kind, hashes in self.groups.items()}
        return {x.name: getattr(self, x.name) for x in fields(self)[:-1]} | groups

    @property
    def is_trained(self) -> np.ndarray:
        return np.isin(self.splits, (SPLIT_CODES["train"], INHERITED, UNLABELED))

    def get_split_indices(self) -> dict[str, np.ndarray]:
        """Return the indices in the source of each split's images."""
        parts = {name: np.flatnonzero(self.splits == code) for name, code in SPLIT_CODES.items()}
        return {name: indices for name, indices in parts.items() if len(indices)}

    def get_training_holdout_keys(self) -> np.ndarray:
        return self.holdout_keys[self.splits == SPLIT_CODES["train"]]

    def get_class_indices(self, rows: np.ndarray) -> np.ndarray:
        """Return an index for the class of each of the `rows`, or -1 for an unlabeled image."""
        labels = self.labels[rows]
        return np.where(labels == _NO_LABEL, -1, np.unique(labels, return_inverse=True)[1])

    def inherit(self, earlier: "SplitManifest") -> Self:
        """Return this manifest with the rows that an `earlier` run trained on, as inherited."""
        return self._append_trained(earlier, INHERITED)

    def inherit_val(self) -> Self:
        """Return this manifest with its validation rows repeated as inherited ones.

        Their near-duplicates and groups then match, while they themselves stay in their split.
        """
        is_val = self.splits == SPLIT_CODES["val"]
        return self.inherit(replace(self, splits=np.where(is_val, INHERITED, UNUSED)))

    def add_unlabeled(self, unlabeled: "SplitManifest") -> Self:
        """Return this manifest with the training rows of `unlabeled`, without their labels."""
        labels = np.full_like(unlabeled.labels, _NO_LABEL)
        return self._append_trained(replace(unlabeled, labels=labels), UNLABELED)

    def _append_trained(self, manifest: "SplitManifest", split_code: int) -> Self:
        rows = manifest.is_trained
        current, other = self.to_arrays(), {x: y[rows] for x, y in manifest.to_arrays().items()}
        other["splits"] = np.full(rows.sum(), split_code, np.uint8)
        blanks = np.zeros(len(self.keys), np.uint64), np.zeros(rows.sum(), np.uint64)
        return self.from_arrays(
            {
                x: np.concatenate([current.get(x, blanks[0]), other.get(x, blanks[1])])
                for x in current | other
            }
        )

    def match_groups(self, examples: Examples, keys: np.ndarray) -> np.ndarray:
        """Return a mask of the `examples` that share a group with a trained image.

        Kinds that both sides have are compared with each other. The rest may be one kind under two
        headings, as "patient" and "subject" are, so they are compared too.
        """
        hashed = hash_groups(get_identifying_groups(examples))
        matched = np.zeros(len(keys), bool)
        for kind, hashes in hashed.items():
            for stored in [kind] if kind in self.groups else self.groups.keys() - hashed.keys():
                matched |= (hashes > 0) & np.isin(hashes, self.groups[stored][self.is_trained])
        return matched & ~np.isin(keys, self.keys[~self.is_trained])  # Keep the stored split.

    def match_near_duplicates(self, keys: np.ndarray, signatures: np.ndarray) -> np.ndarray:
        """Return a mask of the images that are near-duplicates of a trained one.

        The run itself has already compared its own images, and that result is kept.
        """
        queries = ~np.isin(keys, self.keys) & signatures["gray"].any((1, 2))
        reference = self.is_trained & self.signatures["gray"].any((1, 2))
        matched = np.zeros(len(keys), bool)
        labels = self.get_class_indices(reference)
        matched[queries] = match_reference(signatures[queries], self.signatures[reference], labels)
        return matched


EMPTY_MANIFEST = SplitManifest(
    keys=np.empty(0, np.uint64),
    file_keys=np.empty(0, np.uint64),
    splits=np.empty(0, np.uint8),
    labels=np.empty(0, np.uint64),
    signatures=np.empty(0, SIGNATURE_DTYPE),
    holdout_keys=np.empty(0, np.uint64),
)


def hash_name(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode(errors="replace"))


def hash_groups(groups: Mapping[str, Sequence[str]]) -> dict[str, np.ndarray]:
    """Return each column of group names as hashes, by the kind of group that its heading names."""
    hashed: dict[str, np.ndarray] = {}
    for heading, names in groups.items():
        key = normalize_heading(heading)
        kind = parse_group_heading(key) or key
        hashes = {name: hash_name(normalize_group(name)) for name in set(names) - {""}}
        hashed[key if kind in hashed else kind] = np.array([hashes.get(x, 0) for x in names], "<u8")
    return hashed
