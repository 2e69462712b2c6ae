"""Map an experiment's recipes and data to the values under which it stored its trials."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from keras_scaled.data.config import DataConfig
from keras_scaled.data.source import Source
from keras_scaled.formats import EXPERIMENT, FORMAT_VERSION
from keras_scaled.recipe.identity import compute_identity
from keras_scaled.recipe.schema import Recipe
from keras_scaled.runs.directory import has_progress
from keras_scaled.runs.migrations import format1
from keras_scaled.runs.migrations.source import restore_source


@dataclass(frozen=True)
class ExperimentMigration:
    """The default instance changes nothing.

    Attributes:
        version: the format that the experiment stays in, so that its trials remain comparable.
        sources: by a data set's current fingerprint, its stored one and its restored source.
    """

    version: int = FORMAT_VERSION
    sources: dict[str, tuple[str, Source]] = field(default_factory=dict)

    def get_identity(self, recipe: Recipe) -> dict[str, Any]:
        return format1.get_identity(recipe) if self.version == 1 else compute_identity(recipe)

    def get_fingerprint(self, fingerprint: str) -> str:
        return self.sources[fingerprint][0] if fingerprint in self.sources else fingerprint

    def get_source(self, fingerprint: str, default: Source) -> Source:
        return self.sources[fingerprint][1] if fingerprint in self.sources else default


def read_migration(
    directory: Path, locations: Mapping[str, str], config: DataConfig
) -> ExperimentMigration:
    """Return the migration of an experiment. `locations` are its sources, by their fingerprint."""
    version = EXPERIMENT.detect_version(directory) or FORMAT_VERSION
    if version not in range(1, FORMAT_VERSION) or not has_progress(directory):
        return ExperimentMigration()
    sources = {}
    stored = list(EXPERIMENT.read(directory)["data"].values())
    for fingerprint, location in locations.items():
        for candidate in [fingerprint] if fingerprint in stored else stored:
            if source := restore_source(location, config, version, candidate):
                sources[fingerprint] = candidate, source
                break
    return ExperimentMigration(version, sources)
