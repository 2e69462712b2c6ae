"""`Spec`: the complete description of a network, from which its model and its cost follow."""

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any, Self

from keras_scaled.architecture import layout
from keras_scaled.architecture.baselines import Baseline, adapt_to_small_images
from keras_scaled.architecture.cost import Cost, compute_cost
from keras_scaled.architecture.families import FAMILIES, FAMILY_KEYS, create_baseline
from keras_scaled.architecture.primitives import Flatten, GlobalPool, Op, compute_total_stride
from keras_scaled.architecture.scaling import Scaling, interpolate_dropout, resolve_scaling
from keras_scaled.errors import InputError
from keras_scaled.messages import find_closest_match
from keras_scaled.validation import check_choice, check_count, check_rate

MAX_BLOCKS = 1_000
MAX_PARAMS = 2_000_000_000
MAX_RESOLUTION = 4_096
MAX_MULTIPLIER = 1_000
INPUT_OUTPUT_KEYS = (
    "input_shape",
    "classes",
    "include_top",
    "pooling",
    "classifier_activation",
    "features_only",
)
_BUILDERS = {family.builder_name: name for name, family in FAMILIES.items()}
_BLOCK_PREFIX = re.compile(r"stage\d+_block\d+")
BATCH_NORM_EPSILON = {"tf": 1e-3, "torch": 1e-5}


@dataclass(frozen=True)
class Spec:
    """A network's family, scaling and options, validated on construction.

    The fields are the builders' arguments, and also a recipe's keys and `describe`'s flags. None
    selects the family's default. The properties hold the resolved values.
    """

    family: str = "efficientnet"
    _: KW_ONLY
    phi: float | None = None
    scaling: Scaling | None = None
    dropout: float | None = None
    small_images: bool = False
    convention: str | None = None

    # Family options: each is a parameter of a `create_baseline` in `families`.
    drop_path: float | None = None
    depth: int | None = None
    shortcut: str | None = None
    version: int | None = None
    variant: str | None = None
    head: str | None = None
    unit: str | None = None
    batch_norm: bool | None = None
    stages: tuple[tuple[int, ...], ...] | None = None

    # The `INPUT_OUTPUT_KEYS`. In a run, the data determines them.
    input_shape: Sequence[int | None] | None = None
    classes: int | None = None
    include_top: bool = True
    pooling: str | None = None
    classifier_activation: Any = "softmax"
    features_only: bool = False

    def __post_init__(self) -> None:
        check_choice("pooling", self.pooling, (None, "avg", "max"))
        check_choice("include_top", self.include_top, (True, False))
        check_choice("features_only", self.features_only, (True, False))
        for key in ("pooling", "classes"):
            if self.features_only and getattr(self, key) is not None:
                raise InputError(f"features_only=True returns feature maps, so leave {key} out.")
        check_choice("small_images", self.small_images, (True, False))

        def check_limit(limit: int, amount: float, unit: str, other_causes: str = "") -> None:
            if amount > limit:
                cause = ("scaling" if self.phi is None else "phi") + other_causes
                raise InputError(f"{cause} asks for {amount:,.0f} {unit}; the limit is {limit:,}.")

        # In this order, so that a huge network is rejected before its primitives are created.
        check_limit(MAX_MULTIPLIER, max(vars(self.multipliers).values()), "times the baseline")
        check_limit(MAX_BLOCKS, layout.count_blocks(self.baseline, self.multipliers), "blocks")
        check_limit(MAX_RESOLUTION, self.resolution, "pixels a side")
        check_limit(MAX_PARAMS, self.cost.params, "weights", ", with classes and input_shape,")

    @cached_property
    def multipliers(self) -> Scaling:
        return resolve_scaling(self.phi, self.scaling)

    @cached_property
    def baseline(self) -> Baseline:
        """The family's baseline, with `classes`, `convention` and `small_images` applied."""
        baseline = create_baseline(self.family, **{key: getattr(self, key) for key in FAMILY_KEYS})
        classes = check_count("classes", baseline.classes if self.classes is None else self.classes)
        convention = baseline.convention if self.convention is None else self.convention
        check_choice("convention", convention, BATCH_NORM_EPSILON)
        baseline = replace(baseline, classes=classes, convention=convention)
        return adapt_to_small_images(baseline) if self.small_images else baseline

    @cached_property
    def dropout_rate(self) -> float:
        rate = self.baseline.dropout if self.dropout is None else self.dropout
        rate = interpolate_dropout(self.multipliers) if rate is None else rate
        return check_rate("dropout", rate)

    @cached_property
    def body_ops(self) -> Sequence[Op]:
        return layout.create_body_ops(self.baseline, self.multipliers, self.dropout_rate)

    @cached_property
    def hidden_ops(self) -> Sequence[Op]:
        """The layers between the body and a classifier. Only MobileNetV3 has any."""
        return layout.create_hidden_ops(self.baseline, self.multipliers)

    @property
    def has_classifier(self) -> bool:
        return self.include_top and not self.features_only

    @cached_property
    def head_ops(self) -> Sequence[Op]:
        if self.has_classifier:
            activation = self.classifier_activation
            return layout.create_classifier_ops(self.baseline, self.dropout_rate, activation)
        return [GlobalPool(f"{self.pooling}_pool", self.pooling)] if self.pooling else []

    @property
    def ops(self) -> Sequence[Op]:
        return (*self.body_ops, *(self.hidden_ops if self.has_classifier else ()), *self.head_ops)

    @cached_property
    def total_stride(self) -> int:
        return compute_total_stride(self.body_ops)

    @cached_property
    def ops_by_stride(self) -> list[Sequence[Op]]:
        """`body_ops`, in groups that each end with the last feature maps at one stride."""
        blocks = groupby(self.body_ops, lambda op: (_BLOCK_PREFIX.match(op.name) or [op.name])[0])
        groups: list[list[Op]] = []
        for block_ops in (list(ops) for _, ops in blocks):
            if not groups or compute_total_stride(block_ops) > 1:
                groups.append([])
            groups[-1] += block_ops
        return [*groups]

    @cached_property
    def resolution(self) -> int:
        """The baseline's resolution after scaling, regardless of `input_shape`."""
        return max(self.total_stride, self.multipliers.scale_resolution(self.baseline.resolution))

    @cached_property
    def shape(self) -> tuple[int | None, int | None, int]:
        """The input's height, width and channel count. A variable side is None."""
        shape = self.input_shape
        stride = self.total_stride
        if shape is None:
            return self.resolution, self.resolution, 3
        if not isinstance(shape, Sized) or len(shape) != 3:
            raise InputError(f"input_shape must be (height, width, channels), not {shape!r}.")
        height, width = (
            n if n is None else check_count("input_shape's size", n) for n in shape[:2]
        )
        if None in (height, width) and any(isinstance(op, Flatten) for op in self.head_ops):
            raise InputError("input_shape needs a height and a width under a dense head.")
        if min(height or stride, width or stride) < stride:
            hint = " Pass small_images=True for inputs of 28 to 64 px." if stride > 8 else ""
            raise InputError(
                f"input_shape {tuple(shape)} is too small: this network needs at least "
                f"{stride}x{stride} pixels, with the channels last.{hint}"
            )
        return height, width, check_count("input_shape's channel count", shape[2])

    @property
    def sides(self) -> tuple[int, int]:
        """The input's height and width, with `resolution` for a variable side."""
        return self.shape[0] or self.resolution, self.shape[1] or self.resolution

    @property
    def size(self) -> int:
        """The side of a square with the input's area."""
        return round(math.sqrt(math.prod(self.sides)))

    @property
    def image_size(self) -> int | tuple[int, int]:
        """The value of the recipe key `image_size`: one side if the input is square."""
        return self.sides[0] if self.sides[0] == self.sides[1] else self.sides

    @property
    def size_label(self) -> str:
        """The input size for display, as in "224 px" or "96x128 px"."""
        return "x".join(map(str, dict.fromkeys(self.sides))) + " px"

    @cached_property
    def cost(self) -> Cost:
        """The cost of one image."""
        return compute_cost(self.ops, (*self.sides, self.shape[2]))[0]

    def is_clamped_by(self, growth: Scaling) -> bool:
        """Return whether `scale_by(growth)` clamps a side of `input_shape` to the total stride."""
        sides = filter(None, (self.input_shape or ())[:2])
        return any(growth.scale_resolution(side) < self.total_stride for side in sides)

    def scale_by(self, growth: Scaling) -> Self:
        """Return this spec with its scaling and its `input_shape` multiplied by `growth`.

        Like the scaled `resolution`, a fixed side never falls below the network's total stride.
        """
        if shape := self.input_shape:
            sides = (x and max(self.total_stride, growth.scale_resolution(x)) for x in shape[:-1])
            shape = (*sides, shape[-1])
        return replace(self, phi=None, scaling=self.multipliers * growth, input_shape=shape)


def parse_builder_arguments(
    builder: Callable[..., Any], options: Mapping[str, Any]
) -> tuple[Spec, dict[str, Any]]:
    """Return the `Spec` of `builder(**options)`, and the `weights` and `name` among `options`.

    `builder` is a public builder such as `ResNet`, or a `functools.partial` of one.
    """
    if isinstance(builder, partial):
        names = inspect.signature(builder.func).parameters
        bound_arguments = dict(zip(names, builder.args, strict=False)) | builder.keywords
        return parse_builder_arguments(builder.func, {**bound_arguments, **options})
    # Compare the module and the name, since importing the builders would import TensorFlow.
    module, name = (getattr(builder, key, None) for key in ("__module__", "__name__"))
    if module != "keras_scaled.models.applications" or name not in _BUILDERS:
        raise InputError(
            f"Give one of keras_scaled's own builders, {', '.join(_BUILDERS)}, with its arguments "
            "as keywords: (ks.ResNet, depth=18, ...)."
        )
    spec_options = dict(options)
    model_options = {key: spec_options.pop(key) for key in options if key in ("weights", "name")}
    spec_keys = {key.name for key in fields(Spec)} - {"family"}
    if unknown_key := min(spec_options.keys() - spec_keys, default=None):
        closest = find_closest_match(unknown_key, spec_keys)
        raise TypeError(f"{unknown_key!r} is not a supported argument. The nearest is {closest!r}.")
    return Spec(_BUILDERS[builder.__name__], **spec_options), model_options
