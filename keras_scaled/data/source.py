"""A data source, together with the assignment of its images to splits."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from keras_scaled.data.config import DataConfig
from keras_scaled.data.sources.dispatch import open_source
from keras_scaled.data.sources.examples import Examples
from keras_scaled.data.sources.groups import normalize_group
from keras_scaled.data.splits.grouping import group_near_duplicates, merge_groups
from keras_scaled.data.splits.manifest import SplitManifest
from keras_scaled.data.splits.partition import GroupKeys, Partition, assign_splits
from keras_scaled.storage import Location

if TYPE_CHECKING:
    from keras_scaled.data.decoded_images import DecodedImages
    from keras_scaled.data.sources.streams import StreamedSource


@dataclass(frozen=True)
class Source:
    """A source as `load_data` takes it. With a `manifest`, the split is the one stored there."""

    location: Location
    manifest: SplitManifest | None = None

    def configure(self, config: DataConfig) -> DataConfig:
        """Return the settings with which this source is read."""
        return config

    def open(self, config: DataConfig, announce: bool = False) -> "Examples | StreamedSource":
        """List the examples without decoding them. With `announce`, print what was decided."""
        return open_source(self.location, config, announce)

    def split(
        self,
        examples: Examples,
        decoded: "DecodedImages",
        config: DataConfig,
        inherited: SplitManifest,
    ) -> Partition:
        """Return the indices of each split, with no copy, near-duplicate or group in two of them.

        Images that are related to the training images in `inherited` are never held out.
        """
        if self.manifest:
            return Partition(self.manifest.get_split_indices())
        duplicates = group_near_duplicates(examples, decoded.keys, *decoded.find_near_duplicates())
        groups = duplicates
        for index, names in enumerate(examples.groups.values()):
            groups = merge_groups(groups, _qualify_names(names, "\0" * index), decoded.unreadable)
        holdout = merge_groups(
            groups, _qualify_names(examples.subdirectories, "/"), decoded.unreadable
        )
        seen = decoded.get_trained_mask() | inherited.match_groups(examples, decoded.keys)
        seen |= inherited.match_near_duplicates(decoded.keys, decoded.signatures)
        keys = GroupKeys(decoded.keys, duplicates, groups, holdout, np.isin(groups, groups[seen]))
        parts = assign_splits(examples, decoded.filter_readable(examples.parts), keys, config)
        return Partition(parts, np.where(np.isin(holdout, holdout[keys.seen]), 0, holdout))


def as_source(source: Location | Source) -> Source:
    return source if isinstance(source, Source) else Source(source)


def _qualify_names(names: list[str], namespace: str) -> list[str]:
    """Prefix the group names, so that patient 1 is not site 1."""
    return [name and namespace + normalize_group(name) for name in names]
