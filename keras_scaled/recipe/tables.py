"""A recipe's `[search]`, `[compare]` and `[study]` tables. docs/ explains each key."""

from collections.abc import Mapping, Sized
from difflib import get_close_matches
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from keras_scaled.architecture.grid import STEP_RANGE
from keras_scaled.errors import InputError
from keras_scaled.messages import find_closest_match
from keras_scaled.recipe.files import read_recipe, read_table, resolve_paths
from keras_scaled.recipe.overrides import KEYS
from keras_scaled.recipe.schema import (
    Count,
    MacroMetric,
    Positive,
    Recipe,
    StrictModel,
    validate_settings,
)
from keras_scaled.storage import Location

Seeds = Annotated[int, Field(ge=1, le=100)]


class ExperimentSettings(StrictModel):
    kind: ClassVar[str]
    growable: ClassVar[set[str]]
    """Keys that may change when an experiment resumes, since finished trials remain valid."""


class SearchSettings(ExperimentSettings):
    kind, growable = "search", {"seeds", "finalists", "axes"}

    step: Annotated[float, Field(ge=STEP_RANGE[0], le=STEP_RANGE[1])] = 0.05
    rungs: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = (1 / 16, 1 / 4)
    exhaustive: bool = False
    finalists: Count = 1
    axes: bool = False
    seeds: Seeds = 2

    @model_validator(mode="after")
    def _check_rungs(self) -> Self:
        if any(early >= late for early, late in pairwise(self.rungs)):
            raise ValueError("rungs must rise, such as [0.0625, 0.25].")
        return self


class PickSettings(ExperimentSettings):
    kind, growable = "pick", set()

    macs: Positive | None = None
    params: Positive | None = None
    latency_ms: Positive | None = None
    format: str = "savedmodel"
    minutes: Positive | None = None
    # Users set neither of these. They tell stored experiments apart.
    procedure: int | None = 4
    unlabeled_rows: str | None = None

    @property
    def limits(self) -> dict[str, float]:
        return self.model_dump(include={"macs", "params", "latency_ms"}, exclude_none=True)


class CompareSettings(ExperimentSettings):
    kind, growable = "compare", {"seeds", "costs", "variants", "pairs", "measure"}

    variants: dict[str, dict[str, Any]] = Field(default_factory=dict)
    costs: tuple[Annotated[float, Field(gt=1, le=64)], ...] = ()
    pairs: tuple[tuple[str, str], ...] = ()
    measure: Literal["accuracy", "train_accuracy", "shifted_accuracy"] | MacroMetric = "accuracy"
    seeds: Seeds = 3
    shift: Annotated[int, Field(ge=0, le=512)] = 0
    maps: Annotated[int, Field(ge=0, le=32)] = 4


class StudySettings(ExperimentSettings):
    kind, growable = "study", {"networks", "repeats", "seeds", "stages"}

    networks: Count = 500
    macs: tuple[float, float] = (360e6, 400e6)
    head_classes: Count = 1000
    max_depth: Count = 16
    max_width: Count = 1024
    repeats: Annotated[int, Field(ge=0)] = 10
    seeds: Annotated[int, Field(ge=2, le=100)] = 2

    @field_validator("macs", mode="before")
    @classmethod
    def _check_macs_range(cls, macs: object) -> object:
        if isinstance(macs, str) or not isinstance(macs, Sized) or len(macs) != 2:
            raise ValueError(f"macs must be a band such as [360e6, 400e6], not {macs!r}.")
        return macs


def read_experiment[Kind: ExperimentSettings](
    kind: type[Kind], source: Location, overrides: Mapping[str, Any], **fixed: Any
) -> tuple[Recipe, Kind]:
    """Return the training recipe and the experiment settings. `overrides` may target either."""
    table, rest = read_table(source, kind.kind), {}
    for key, value in overrides.items():
        name = key.removeprefix(f"{kind.kind}.")
        # A near match of a table key goes to the table, so that the error suggests that key.
        is_similar = key not in KEYS and get_close_matches(key, kind.model_fields, 1, 0.8)
        if name != key or is_similar:
            table[name] = value
        else:
            rest[key] = value
    if key := next((key for key in table if key in KEYS), ""):
        raise InputError(f"{key} is a training key: put it above [{kind.kind}], not under it.")
    settings = validate_table(kind, table)
    recipe = read_recipe(source, rest | fixed, announce=True)
    if recipe.fold_count:
        raise InputError(f"{kind.kind} does not cross-validate: leave out folds, and raise seeds.")
    return prepare_trial_recipe(recipe), settings


def validate_table[Kind: ExperimentSettings](kind: type[Kind], table: Mapping[str, Any]) -> Kind:
    """Validate an experiment table, and suggest the closest key for an unknown one."""
    for key, value in table.items():
        if key not in kind.model_fields:
            suggestion = find_closest_match(key, kind.model_fields)
            raise InputError(f"[{kind.kind}] has no key '{key}'. The nearest is '{suggestion}'.")
        if isinstance(value, bool) and kind.model_fields[key].annotation is not bool:
            raise InputError(f"{key} cannot be true or false.")
    return validate_settings(kind, table)


def prepare_trial_recipe(recipe: Recipe) -> Recipe:
    """Return `recipe` with absolute paths. Raise `InputError` for multi-worker training."""
    if recipe.strategy == "multi_worker":
        raise InputError(
            "Each trial runs on one machine: pass --set=strategy=auto, and share the trials "
            "between machines with Keras Tuner's workers."
        )
    return resolve_paths(recipe)
