"""Choose an experiment's output directory, and check that it belongs to the same experiment."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock

from keras_scaled.errors import InputError
from keras_scaled.experiments.engine.datasets import DatasetInfo
from keras_scaled.experiments.engine.plan import Plan
from keras_scaled.formats import EXPERIMENT
from keras_scaled.recipe.identity import describe_differences
from keras_scaled.runs.directory import (
    DEFAULT_PARENT,
    check_no_differences,
    has_progress,
    read_marker,
)
from keras_scaled.runs.migrations.experiment import ExperimentMigration, read_migration
from keras_scaled.runs.migrations.run import iterate_earlier_directories
from keras_scaled.storage import hash_json


def get_default_directory(plan: Plan, name: str) -> Path:
    """Return the default output directory: a matching one of an earlier format, or a new one."""
    stem, fingerprint = f"{name}-{plan.settings.kind}", plan.data[0].fingerprint
    for directory in iterate_earlier_directories(stem, EXPERIMENT, plan.recipe):
        with suppress(InputError):
            validate_record(plan, directory, migration := find_migration(plan, directory))
            if fingerprint in migration.sources:
                return directory
    migration = ExperimentMigration()
    directory = (
        DEFAULT_PARENT / f"{stem}-{hash_json(compute_settings(plan, migration), fingerprint)[:8]}"
    )
    # A study's directory accepts new data sets, but not a modified version of an existing one.
    while changed := _find_changed(plan, _read_record(directory), find_migration(plan, directory)):
        directory = directory.with_name(f"{directory.name}-{hash_json(changed[0].fingerprint)[:8]}")
    return directory


def find_migration(plan: Plan, directory: Path) -> ExperimentMigration:
    """Return the migration for the format version in which `directory` was written."""
    sources = {data.fingerprint: data.source for data in plan.data}
    return read_migration(directory, sources, plan.recipe.data_config)


def validate_record(plan: Plan, directory: Path, migration: ExperimentMigration) -> dict[str, Any]:
    """Return the record to store for `plan`. Raise if `directory` holds another experiment."""
    new = compute_settings(plan, migration)
    fingerprints = {data.name: migration.get_fingerprint(data.fingerprint) for data in plan.data}
    if stored := _read_record(directory):
        old, fingerprints = stored["settings"], stored["data"] | fingerprints
        mismatches = (
            describe_differences(old, new) if old["kind"] == new["kind"] else [f"a {old['kind']}"]
        )
        changed = _find_changed(plan, stored, migration)
        mismatches += [f"the images or labels of {data.name} differ" for data in changed]
        check_no_differences("experiment", directory, mismatches)
    return {"format": migration.version, "settings": new, "data": fingerprints}


def write_record(plan: Plan, directory: Path, migration: ExperimentMigration) -> None:
    """Write the record of `plan` under its own lock, since workers do not lock `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(directory / ".claim"):
        EXPERIMENT.write(directory, validate_record(plan, directory, migration))
        (directory / "trials").mkdir(exist_ok=True)


def _read_record(directory: Path) -> dict[str, Any] | None:
    """Return the stored experiment record, or None if `directory` has no results yet."""
    record = read_marker(directory, EXPERIMENT)
    return record if has_progress(directory) else None


def compute_settings(plan: Plan, migration: ExperimentMigration) -> dict[str, Any]:
    """Return the settings that identify the experiment, without those that may grow on resume."""
    settings = {
        "kind": plan.settings.kind,
        **migration.get_identity(plan.recipe),
        **plan.settings.model_dump(mode="json"),
    }
    return {key: value for key, value in settings.items() if key not in plan.settings.growable}


def _find_changed(
    plan: Plan, record: dict[str, Any] | None, migration: ExperimentMigration
) -> list[DatasetInfo]:
    """Return the data sets that conflict with `record`. A study may add ones with new names."""
    stored = record["data"] if record else {}
    new = (x for x in plan.data if migration.get_fingerprint(x.fingerprint) not in stored.values())
    return [x for x in new if stored and (plan.settings.kind != "study" or x.name in stored)]
