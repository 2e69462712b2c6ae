"""Generate `pick`'s candidate networks within limits on MACs and parameters. Imports no Keras."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

from keras_scaled.architecture.scaling import Scaling
from keras_scaled.architecture.spec import Spec
from keras_scaled.models.weights.catalog import compute_test_resolution, pretrained_weights
from keras_scaled.recipe.overrides import get_network_keys

TEACHER = "timm/tf_efficientnetv2_s.in21k"
# The first checkpoint is pruned to any size, and the teacher in depth only. The others are
# candidates only where they fit unpruned.
CHECKPOINTS = [
    "timm/mobilenetv3_large_100.ra_in1k",
    TEACHER,
    "timm/mobilenetv3_small_100.lamb_in1k",
    "timm/tf_efficientnet_b0.ns_jft_in1k",
    "timm/resnet18.a1_in1k",
]
# A step of Muon has an absolute size, and this checkpoint's kernels are a third of the usual size.
LEARNING_RATE_SCALES = {"timm/mobilenetv3_small_100.lamb_in1k": 0.3}
DEPTHS = (1, 0.66, 0.5, 0.25)
TEACHER_DEPTHS = (1, 0.5)
WIDTHS = (1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1)
NARROW_RATIO = 0.8
# Width is pruned before the resolution falls below the first of these sizes that is feasible.
MIN_SIZES = (64, 32)
# Accuracy is best at multiples of the total stride. Multiples of half of it are tried too.
STRIDE, STEP = 32, 16
# If the unpruned network fits at this size, pruning it for a higher resolution does not help.
SUFFICIENT_SIZE = 160
MIN_OTHER_SIZE = 96


@dataclass(frozen=True)
class Candidate:
    """The network `base_spec` with its `weights`, pruned to these fractions of depth and width.

    `size` is the side of a square with the input's area, and `aspect` is its width over its height.
    `crop` is the center crop that the network sees, or None for the recipe's own.
    """

    weights: str
    base_spec: Spec
    depth: float = 1
    width: float = 1
    size: int = MIN_SIZES[-1]
    aspect: float = 1
    crop: float | None = None

    @property
    def spec(self) -> Spec:
        return _create_spec(self)

    @property
    def is_pruned(self) -> bool:
        return min(self.depth, self.width) < 1

    @property
    def is_teacher(self) -> bool:
        """Whether it is an ImageNet-21k EfficientNetV2 at full size, which needs no teacher."""
        is_full_size = not self.is_pruned and self.size == self.sizes[-1]
        return is_full_size and self.weights.endswith(".in21k")

    @property
    def name(self) -> str:
        phi = "" if self.base_spec.phi is None else f"-b{self.base_spec.phi:g}"
        axes = {"depth": self.depth, "width": self.width}
        suffix = "".join(f", {axis} x{value:g}" for axis, value in axes.items() if value < 1)
        network = self.base_spec.baseline.name + phi
        crop = f" with crop {self.crop:g}" if self.crop else ""
        return f"{network}{suffix}{',' * bool(suffix)} at {self.spec.size_label}{crop}"

    @property
    def overrides(self) -> dict[str, Any]:
        """The recipe keys that select this candidate."""
        crop = {"crop": self.crop} if self.crop else {}
        return get_network_keys(self.spec) | {"weights": self.weights} | crop

    @property
    def sizes(self) -> range:
        checkpoint = pretrained_weights().get(self.weights)
        max_size = (
            checkpoint.transfer_resolution
            if checkpoint
            else compute_test_resolution(self.base_spec.resolution)
        )
        return range(MIN_SIZES[-1], max_size + 1, STEP)

    def maximize_resolution(self, macs: float, step: int = STEP) -> Self | None:
        """Return this candidate at the largest multiple of `step` within `macs`, or None."""
        sized = [replace(self, size=size) for size in self.sizes if not size % step]
        count = bisect_right(sized, macs, key=lambda x: x.spec.cost.macs)
        return sized[count - 1] if count else None


@lru_cache(maxsize=1024)
def _create_spec(candidate: Candidate) -> Spec:
    base_spec, stretch = candidate.base_spec, math.sqrt(candidate.aspect)
    # The short side is a whole number of steps, and the long one follows from it.
    short = max(MIN_SIZES[-1], STEP * round(candidate.size * min(stretch, 1 / stretch) / STEP))
    sides = round(short * max(1, 1 / candidate.aspect)), round(short * max(1, candidate.aspect))
    scaling = base_spec.multipliers * Scaling(candidate.depth, candidate.width)
    return replace(base_spec, phi=None, scaling=scaling, input_shape=(*sides, 3))


def list_published_candidates(classes: int) -> list[Candidate]:
    """Return an unpruned candidate with `classes` outputs for each of `CHECKPOINTS`."""
    checkpoints = (pretrained_weights()[name] for name in CHECKPOINTS)
    return [Candidate(x.name, replace(x.spec, classes=classes)) for x in checkpoints]


def prune_to_smallest(base: Candidate) -> Candidate:
    return replace(base, depth=DEPTHS[-1], width=WIDTHS[-1], size=MIN_SIZES[-1])


def generate_candidates(
    bases: Sequence[Candidate], macs: float, params: float = math.inf
) -> list[Candidate]:
    """Return the candidates within the limits that no other with the same weights dominates."""
    first, *others = bases
    prunings = (list(_generate_prunings(first, macs, params, size)) for size in MIN_SIZES)
    options = next(filter(None, prunings))
    if (best := options[0]).size >= SUFFICIENT_SIZE and not best.is_pruned:
        options = [best]
    if aligned := best.maximize_resolution(macs, STRIDE):
        options.append(aligned)
    for base in others:
        for depth in TEACHER_DEPTHS if base.weights == TEACHER else [1]:
            sized = replace(base, depth=depth).maximize_resolution(macs)
            if sized and sized.size >= MIN_OTHER_SIZE and sized.spec.cost.params <= params:
                options.append(sized)
                break  # At equal cost, `search-photos` found no pruning to beat a lower resolution.

    def dominates(outer: Candidate, inner: Candidate) -> bool:
        larger = all(
            getattr(outer, key) >= getattr(inner, key) for key in ("depth", "width", "size")
        )
        aligned = outer.size % STRIDE <= inner.size % STRIDE
        return larger and aligned and outer.weights == inner.weights and outer != inner

    undominated = (x for x in options if not any(dominates(other, x) for other in options))
    return list({(x.weights, x.spec): x for x in undominated}.values())


def _generate_prunings(
    base: Candidate, macs: float, params: float, min_size: int
) -> Iterator[Candidate]:
    """Yield the widest network within the limits at each depth, and a narrower one at depth 1."""
    for depth in DEPTHS:
        prunings = (replace(base, depth=depth, width=width, size=min_size) for width in WIDTHS)
        fitting = [x for x in prunings if x.spec.cost.macs <= macs and x.spec.cost.params <= params]
        narrower = [x for x in fitting if depth == 1 and x.width <= NARROW_RATIO * fitting[0].width]
        selected = (*fitting[:1], *narrower[:1])
        yield from filter(None, (x.maximize_resolution(macs) for x in selected))
