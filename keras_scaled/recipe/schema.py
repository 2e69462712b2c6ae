"""A recipe: every setting of a training run."""

from collections.abc import Mapping
from dataclasses import fields, replace
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from keras_scaled.architecture.scaling import Scaling, compound
from keras_scaled.architecture.spec import INPUT_OUTPUT_KEYS, Spec
from keras_scaled.data.config import Augmentation, DataConfig
from keras_scaled.errors import InputError
from keras_scaled.formats import MODEL, RECIPE
from keras_scaled.models.weights.catalog import (
    ALIASES,
    IMAGENET21K_RESOLUTION,
    is_published,
    resolve_checkpoint,
)
from keras_scaled.validation import parse_image_size

Count = Annotated[int, Field(ge=1, le=1_000_000_000)]
Positive = Annotated[float, Field(gt=0)]
UnitInterval = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
MacroMetric = Literal["balanced_accuracy", "f1", "roc_auc", "average_precision"]

NETWORK_KEYS = [key.name for key in fields(Spec) if key.name not in INPUT_OUTPUT_KEYS]
PATH_KEYS = ("data", "data_dir", "unlabeled", "weights", "teacher")
SIZE_KEYS = ("phi", "scaling", "image_size", "exponent", "alpha", "beta", "gamma")
_LARGE_DATASET_SIZE = 1500
_TEACHER_NETWORKS = {"imagenet": Spec("efficientnet"), "imagenet21k": Spec("efficientnet_v2")}

# Each of these has an effect only where another key has one of these values.
DEPENDENT_KEYS = {
    "nesterov": ("optimizer", ("sgd",)),
    "cuts": ("schedule", ("step",)),
    "cuts_of": ("schedule", ("step",)),
    "decay": ("schedule", ("step", "exponential")),
    "decay_epochs": ("schedule", ("exponential",)),
}


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Recipe(StrictModel):
    """Training settings; see docs/recipes.md. In TOML, the keys of `network` are top-level."""

    format: int = RECIPE.format

    data: str = ""
    data_dir: str | None = None
    unlabeled: str | None = None
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    split_seed: Seed | None = None
    skip_unreadable: bool = False
    pixel_range: tuple[float, float] | None = None
    near_duplicates: bool = True
    balance: bool = False
    image_size: Count | tuple[Count, Count] | None = None
    crop: Annotated[float, Field(gt=0, le=1)] | None = None
    crop_margin: Count | None = None
    augment: Augmentation = Augmentation()

    network: Spec = Spec()
    exponent: float | None = None
    alpha: float | None = None
    beta: float | None = None
    gamma: float | None = None
    weights: str | None = None
    train_stages: Annotated[int, Field(ge=0)] | Literal["auto"] | None = None
    freeze_norm: bool = False
    fit_head: bool = False
    probe_first: bool = False
    refit_head: bool = False
    norm_momentum: UnitInterval = 0.9
    teacher: str | None = None
    teacher_weight: Positive = 16.0

    epochs: Count | None = None
    steps: Count | None = None
    batch_size: Annotated[int, Field(ge=1, le=65_536)] = 128
    optimizer: Literal["sgd", "rmsprop", "adamw", "muon"] = "adamw"
    learning_rate: Positive = 1e-3
    rate_batch: Count | None = None
    momentum: UnitInterval = 0.9
    nesterov: bool = False
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    label_smoothing: UnitInterval = 0.0
    average: UnitInterval = 0.0
    schedule: Literal["cosine", "linear", "step", "exponential"] = "cosine"
    warmup_epochs: Annotated[float, Field(ge=0)] = 0.0
    cuts: tuple[Positive, ...] = ()
    cuts_of: Positive | None = None
    decay: Annotated[float, Field(gt=0, le=1)] = 0.1
    decay_epochs: Positive = 1.0
    monitor: Literal["accuracy", "loss", "last"] | MacroMetric = "accuracy"
    patience: Count | None = None
    seed: Seed = 0

    objective: Literal["auto", "accuracy", "balanced_accuracy"] = "auto"
    min_recall: dict[str, Annotated[float, Field(gt=0, lt=1)]] | None = None
    folds: Annotated[int, Field(ge=0, le=100)] | Literal["auto"] = "auto"

    strategy: Literal["auto", "default", "mirrored", "multi_worker", "tpu"] = "auto"
    tpu: str | None = None
    precision: Literal["float32", "mixed_float16", "mixed_bfloat16"] = "float32"
    xla: bool = False
    accumulate: Count = 1
    sync_norm: bool = False
    checkpoint_minutes: Positive = 10.0

    @field_validator("image_size", mode="before")
    @classmethod
    def _parse_size(cls, size: Any) -> Any:
        if not isinstance(size, str | list | tuple):
            return size
        height, width = parse_image_size(size)
        return height if height == width else (height, width)

    @field_validator("min_recall", mode="before")
    @classmethod
    def _check_class_is_named(cls, value: Any) -> Any:
        if not isinstance(value, Mapping | None):
            raise ValueError(f"min_recall needs a class, as in min_recall.defect=0.9, not {value}.")
        return value

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if (self.epochs is None) == (self.steps is None):
            raise ValueError("Give epochs or steps, one of the two.")
        if self.crop and self.crop_margin:
            raise ValueError("Give crop or crop_margin, not both.")
        if self.batch_size % self.accumulate:
            raise ValueError("batch_size must be a multiple of accumulate.")
        if self.schedule == "step" and not (self.cuts and max(self.cuts) < self.cuts_span):
            raise ValueError('schedule = "step" needs cuts, each before the end of the run.')
        if self.weights is None and (self.train_stages is not None or self.freeze_norm):
            raise ValueError(
                "train_stages and freeze_norm would freeze random weights: set weights, or leave "
                "them out."
            )
        if self.teacher == "start" and self.weights is None:
            raise ValueError('teacher = "start" means the starting weights: set weights too.')
        if self.folds == 1:
            raise ValueError("folds must be at least 2, or 0 for no cross-validation.")
        self.data_config  # noqa: B018 (it checks the sizes and the keys about data)
        if self.fit_head and self.network.baseline.head != "linear":
            raise ValueError("NiN has no linear head to fit: set fit_head=false.")
        has_offsets = self.min_recall or self.objective == "balanced_accuracy"
        if has_offsets and self.network.baseline.head == "maps":
            raise ValueError('min_recall and objective need a linear classifier: set head="dense".')
        if not self.fit_head and (self.probe_first or self.refit_head):
            raise ValueError("probe_first and refit_head need the linear probe: set fit_head=true.")
        return self

    @property
    def data_config(self) -> DataConfig:
        spec = self.get_spec()
        shared_keys = ("balance", "skip_unreadable", "data_dir", "pixel_range")
        return DataConfig(
            image_size=spec.image_size,
            crop=self.get_crop(spec.size),
            val_fraction=1 / self.fold_count if self.fold_count else self.val_fraction,
            near_duplicates=self.near_duplicates,
            seed=self.seed if self.split_seed is None else self.split_seed,
            augmentation=self.augment,
            **{key: getattr(self, key) for key in shared_keys},
        )

    @property
    def fold_count(self) -> int | None:
        """The number of folds, if the recipe asks for cross-validation whatever its cost."""
        return None if self.folds == "auto" else self.folds or None

    def get_crop(self, size: int) -> float | None:
        """Return the center crop fraction at image size `size`."""
        return size / (size + self.crop_margin) if self.crop_margin else self.crop

    @property
    def weights_file(self) -> Path | None:
        """The local file of the initial weights, or None if they are not a file or a run."""
        return _find_weights_file(self.weights)

    @property
    def teacher_source(self) -> str | None:
        """The teacher's weights, with "start" resolved to the initial weights."""
        return self.weights if self.teacher == "start" else self.teacher

    def resolve_teacher(self) -> str | None:
        """Return the teacher's path or full checkpoint name.

        "imagenet" selects EfficientNet-B0, "imagenet21k" EfficientNetV2-S, and "start" the initial
        weights.
        """
        if not is_published(name := self.teacher_source):
            return name
        network = _TEACHER_NETWORKS.get(str(self.teacher), self.get_spec())
        return resolve_checkpoint(str(name), network).name

    @property
    def teacher_file(self) -> Path | None:
        return _find_weights_file(self.teacher_source)

    @property
    def trained_files(self) -> list[Path]:
        """The local model files that provide the initial weights or the teacher."""
        return sorted({file for file in (self.weights_file, self.teacher_file) if file})

    def get_trainable_stages(self, image_count: int) -> int | None:
        """Return `train_stages`. "auto" trains more stages on more images, which overfit less."""
        if self.train_stages == "auto":
            return 2 if image_count < _LARGE_DATASET_SIZE else 4
        return self.train_stages

    @property
    def is_smaller(self) -> bool:
        """Whether pretrained weights initialize a pruned or low-resolution network."""
        spec = self.get_spec()
        resolution = min(spec.baseline.resolution, IMAGENET21K_RESOLUTION)
        sizes = spec.multipliers.depth, spec.multipliers.width, spec.size / resolution
        return self.weights is not None and min(sizes) < 1

    @property
    def cuts_span(self) -> float:
        """The length of the run, in the unit of `cuts`."""
        return self.cuts_of or self.epochs or self.steps or 0

    @property
    def compound_scaling(self) -> Scaling | None:
        """The compound scaling, if any of its keys is set. It multiplies the other sizes."""
        values = self.model_dump(include={"exponent", "alpha", "beta", "gamma"}, exclude_none=True)
        return compound(**{"exponent": 1} | values) if values else None

    def get_spec(self, classes: int | None = None) -> Spec:
        """Return the spec of `network` at `image_size`, with any compound scaling applied."""
        return _build_spec(self.network, self.image_size, classes, self.compound_scaling)

    def offset_seed(self, repeat: int) -> Self:
        """Return a copy with the training seed offset by `repeat`, and the same split seed."""
        keys = {"seed": (self.seed + repeat) % 2**31, "split_seed": self.data_config.seed}
        return self.model_copy(update=keys if repeat else {})

    def to_dict(self) -> dict[str, Any]:
        """Return all settings that are not None, as TOML-serializable values."""
        # Pydantic would replace the bytes of a path that are not UTF-8.
        paths = {key: value for key in PATH_KEYS if (value := getattr(self, key))}
        without_paths = self.model_copy(update=dict.fromkeys(paths, ""))
        settings: dict[str, Any] = {}
        for key, value in without_paths.model_dump(mode="json", exclude_none=True).items():
            settings |= value if key == "network" else {key: value}
        return {key: settings[key] for key in settings if key not in INPUT_OUTPUT_KEYS} | paths


def _find_weights_file(weights: str | None) -> Path | None:
    if weights is None or weights in ALIASES:
        return None
    path = Path(weights).expanduser()
    return next((file for file in (path, path / MODEL) if file.is_file()), None)


@lru_cache
def _build_spec(
    network: Spec, size: int | tuple[int, int] | None, classes: int | None, scaling: Scaling | None
) -> Spec:
    shape = (*parse_image_size(size), 3) if size else None
    spec = replace(network, input_shape=shape, classes=classes)
    return spec.scale_by(scaling) if scaling else spec


def validate_settings[Model: BaseModel](model: type[Model], settings: Mapping[str, Any]) -> Model:
    """Validate `settings` with pydantic, and raise the first error as `InputError`."""
    try:
        return model.model_validate(settings)
    except ValidationError as error:
        first = error.errors()[0]
        cause = first["msg"].removeprefix("Value error, ")
        if first["type"] != "value_error":
            key = ".".join(map(str, first["loc"])).removeprefix("network.")
            key = key.removesuffix(".constrained-int")  # pydantic's name for one side of a union
            cause = f"{key} = {first['input']!r}: {cause.lower()}."
        raise InputError(cause) from None
