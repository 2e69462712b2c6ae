"""Restore the examples and the split with which a stored run or experiment began."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from keras_scaled.data.config import DataConfig
from keras_scaled.data.decode.pixel_range import LITERAL_RANGES, UNSET_RANGES
from keras_scaled.data.source import Source
from keras_scaled.data.sources.examples import Examples
from keras_scaled.data.splits.grouping import merge_groups
from keras_scaled.data.splits.manifest import SplitManifest
from keras_scaled.data.splits.partition import GroupKeys, Partition, assign_splits
from keras_scaled.errors import InputError
from keras_scaled.formats import FORMAT_VERSION
from keras_scaled.runs.migrations import format1, format5
from keras_scaled.runs.migrations.listings import iterate_listings
from keras_scaled.runs.migrations.metadata import FORMAT1_LEVELS
from keras_scaled.storage import Location

if TYPE_CHECKING:
    from keras_scaled.data.decoded_images import DecodedImages
    from keras_scaled.data.sources.streams import StreamedSource


def restore_source(
    location: Location, config: DataConfig, version: int, fingerprint: str
) -> Source | None:
    """Return the source as work of format `version` read it, or None if its content differs."""
    source = Source(location)
    if version < FORMAT_VERSION:
        source = _EarlierSource(location, version=version, fingerprint=fingerprint)
    with suppress(InputError):
        return source if source.open(source.configure(config)).fingerprint == fingerprint else None
    return None


@dataclass(frozen=True, kw_only=True)
class _EarlierSource(Source):
    """A source of work that stored a fingerprint, and no split manifest."""

    version: int
    fingerprint: str

    def configure(self, config: DataConfig) -> DataConfig:
        if config.levels == UNSET_RANGES:
            config = replace(config, levels=FORMAT1_LEVELS if self.version == 1 else LITERAL_RANGES)
        return replace(config, near_duplicates=config.near_duplicates and self.version == 5)

    def open(self, config: DataConfig, announce: bool = False) -> "Examples | StreamedSource":
        listings = iterate_listings(self.location, config)
        examples = next((x for x in listings if x.fingerprint == self.fingerprint), None)
        return examples or super().open(config, announce)

    def split(
        self,
        examples: Examples,
        decoded: "DecodedImages",
        config: DataConfig,
        inherited: SplitManifest,
    ) -> Partition:
        seen = decoded.get_trained_mask()
        if self.version == 1:  # It identified an image by its file's bytes.
            keys = examples.digests[:, 0]
            skipped = [x for x in decoded.unreadable if not format1.has_header(examples, x)]
            parts = {name: x[~np.isin(x, skipped)] for name, x in examples.parts.items()}
            group_keys = GroupKeys(keys, keys, keys, keys, np.zeros_like(seen))
            return Partition(assign_splits(examples, parts, group_keys, config))
        keys = decoded.compute_sha256_keys() if self.version == 2 else decoded.keys
        pairs = decoded.find_near_duplicates(find_bursts=False)[0]
        groups = duplicates = format5.link_near_duplicates(examples, keys, pairs)
        for names in examples.groups.values():
            groups = merge_groups(groups, names, decoded.unreadable)
        seen = np.isin(groups, groups[seen]) if self.version == 5 else seen
        group_keys = GroupKeys(keys, duplicates, groups, groups, seen)
        parts = decoded.filter_readable(examples.parts)
        select = format5.select_validation_by_class
        return Partition(assign_splits(examples, parts, group_keys, config, select))
