"""Open the directory of a `pick` that was started with an earlier selection procedure."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from keras_scaled.experiments.engine.directory import (
    compute_settings,
    find_migration,
    validate_record,
)
from keras_scaled.experiments.engine.plan import Plan
from keras_scaled.experiments.engine.result import ExperimentResult
from keras_scaled.experiments.pick.best import BEST_DIRECTORY
from keras_scaled.formats import EXPERIMENT, EXPERIMENT_RESULT
from keras_scaled.recipe.files import read_recipe
from keras_scaled.recipe.tables import prepare_trial_recipe
from keras_scaled.runs.directory import has_progress, lock_directory

# The recipe of each earlier procedure. The first stored no number.
_EARLIER_RECIPES = {None: "finetune-b0", 2: "finetune", 3: "finetune"}


def is_earlier_pick(directory: Path) -> bool:
    if EXPERIMENT.detect_version(directory) is None or not has_progress(directory):
        return False
    settings = EXPERIMENT.read(directory)["settings"]
    return settings["kind"] == "pick" and settings.get("procedure") in _EARLIER_RECIPES


def upgrade_pick(
    plan: Plan, overrides: Mapping[str, Any], directory: Path
) -> ExperimentResult | None:
    """Return the stored result, or else make `directory` continue with `plan` and return None.

    Raises:
        InputError: the directory was started with other limits, `overrides` or data.
    """
    procedure = EXPERIMENT.read(directory)["settings"].get("procedure")
    recipe = prepare_trial_recipe(read_recipe(_EARLIER_RECIPES[procedure], overrides))
    changes = {"procedure": procedure} | ({} if procedure else {"unlabeled_rows": None})
    settings = plan.settings.model_copy(update=changes)
    migration = find_migration(plan, directory)
    record = validate_record(replace(plan, recipe=recipe, settings=settings), directory, migration)
    if not (directory / EXPERIMENT_RESULT.file).exists():
        with lock_directory(directory):
            EXPERIMENT.write(directory, record | {"settings": compute_settings(plan, migration)})
        return None
    details = EXPERIMENT_RESULT.read(directory)
    answer, notes = details.pop("answer"), details.pop("notes")
    return ExperimentResult(answer, notes, details, (), list, {}, "", [BEST_DIRECTORY], directory)
