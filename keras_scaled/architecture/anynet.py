"""Rejection sampling of the AnyNetX design space (Radosavovic et al., 2020) by cost."""

import math
import random
from collections.abc import Callable, Sequence
from functools import cache

from keras_scaled.architecture.baselines import Stage
from keras_scaled.architecture.blocks import BlockContext, Grouped
from keras_scaled.architecture.cost import compute_cost
from keras_scaled.architecture.families.anynet import AnyStage
from keras_scaled.architecture.primitives import Conv
from keras_scaled.architecture.spec import MAX_PARAMS, Spec
from keras_scaled.errors import InputError
from keras_scaled.validation import check_count, check_number, parse_image_size

BOTTLENECKS = (1, 2, 4)
GROUP_WIDTHS = (1, 2, 4, 8, 16, 32)
MAX_NETWORKS = 100_000
MAX_CONSECUTIVE_REJECTIONS = 300_000

Stages = tuple[AnyStage, ...]


def sample_anynet(
    count: int,
    macs: Sequence[float] = (360e6, 400e6),
    seed: int = 0,
    *,
    max_depth: int = 16,
    max_width: int = 1024,
    image_size: int | tuple[int, int] | None = None,
    classes: int | None = None,
    small_images: bool = False,
) -> list[Stages]:
    """Return distinct networks within a range of MACs, each as the `stages` that `AnyNet` takes.

    Each stage's four values are drawn log-uniformly.

    Args:
        count: the number of networks. A larger count continues the same sequence.
        macs: the minimum and the maximum cost.
        seed: the random seed.
        max_depth, max_width: the limits of one stage.
        image_size, classes, small_images: those of the `AnyNet` that the cost is counted for.
    """
    check_count("count", count, 1, MAX_NETWORKS)
    check_count("max_depth", max_depth, 1, 250)
    check_count("max_width", max_width, 8, 8192)
    if check_number("seed", seed, 0, 2**53) % 1:
        raise InputError(f"seed must be a whole number, not {seed!r}.")
    try:
        low, high = (check_number("macs", bound, 0, math.inf) for bound in macs)
    except (TypeError, ValueError):
        raise InputError(f"macs must be a band such as (360e6, 400e6), not {macs!r}.") from None
    if low > high:
        raise InputError(f"Give the lower end of macs first: {high:,.0f}, then {low:,.0f}.")
    count_macs = _create_macs_counter(image_size, classes, small_images)
    min_macs = count_macs((AnyStage(1, 8, 4, 1),) * 4, math.inf)
    max_macs = count_macs((AnyStage(max_depth, max_width // 8 * 8, 1, 32),) * 4, math.inf)
    if high < min_macs or low > max_macs:
        raise InputError(
            f"No network costs {low:,.0f} to {high:,.0f} MACs: this space runs from "
            f"{min_macs:,} to {max_macs:,}."
        )

    def is_buildable(stages: Stages) -> bool:
        # Each weight costs at least one MAC, so only a costly network can exceed `MAX_PARAMS`.
        if high < MAX_PARAMS / 2:
            return True
        try:
            for class_count in {None, classes}:
                Spec("anynet", stages=stages, classes=class_count)
        except InputError:
            return False
        return True

    draw_uniform = random.Random(int(seed)).random
    networks: dict[Stages, None] = {}
    rejection_count = 0
    while len(networks) < count:
        stages = tuple(_sample_stage(draw_uniform, max_depth, max_width) for _ in range(4))
        is_in_range = low <= count_macs(stages, high) <= high
        if is_in_range and stages not in networks and is_buildable(stages):
            networks[stages] = None
            rejection_count = 0
        elif (rejection_count := rejection_count + 1) == MAX_CONSECUTIVE_REJECTIONS:
            raise InputError(
                f"Found only {len(networks)} networks of {low:,.0f} to {high:,.0f} MACs, and no "
                f"more in {MAX_CONSECUTIVE_REJECTIONS:,} draws. Widen the band, or change "
                "max_depth or max_width."
            )
    return list(networks)


def _sample_stage(draw_uniform: Callable[[], float], max_depth: int, max_width: int) -> AnyStage:
    """Return a stage whose four values are drawn log-uniformly.

    `draw_uniform` is `Random.random`, the only method whose sequence is the same in every version
    of Python.
    """
    depth = round(max_depth ** draw_uniform())
    width = 8 * (max_width / 8) ** draw_uniform()
    bottleneck = BOTTLENECKS[int(draw_uniform() * len(BOTTLENECKS))]
    group_width = GROUP_WIDTHS[int(draw_uniform() * len(GROUP_WIDTHS))]
    while bottleneck * group_width > width:
        group_width //= 2
    multiple = max(8, bottleneck * group_width)
    rounded_width = min(round(width / multiple), max_width // multiple) * multiple
    return AnyStage(depth, rounded_width, bottleneck, group_width)


def _create_macs_counter(
    image_size: int | tuple[int, int] | None, classes: int | None, small_images: bool
) -> Callable[[Stages, float], int]:
    """Return a function of `(stages, cutoff)` that counts MACs, and stops early above `cutoff`.

    It caches each distinct block's cost. Most samples are rejected, so creating a `Spec` for each
    would take minutes.
    """
    shape = None if image_size is None else (*parse_image_size(image_size), 3)
    template = Spec(
        "anynet",
        stages=((1, 8, 1, 1),) * 4,
        input_shape=shape,
        classes=classes,
        small_images=small_images,
    )
    stem = template.body_ops[0]
    side = template.size
    assert isinstance(stem, Conv)
    stem_cost, (side, _, stem_width) = compute_cost([stem], (side, side, 3))
    strides = [stage.stride for stage in template.baseline.stages if isinstance(stage, Stage)]
    sides = [side]
    for stride in strides:
        sides.append(-(-sides[-1] // stride))

    @cache
    def count_block_macs(side: int, channels: int, stride: int, width: int, *options: int) -> int:
        context = BlockContext("", 0, channels, width, stride, False, "relu", 0)
        return compute_cost(Grouped(*options).create_ops(context), (side, side, channels))[0].macs

    @cache
    def count_head_macs(width: int) -> int:
        return compute_cost(template.head_ops, (1, 1, width))[0].macs

    def count_macs(stages: Stages, cutoff: float) -> int:
        total = stem_cost.macs + count_head_macs(stages[-1].width)
        for side, stage in zip(sides[1:], stages, strict=True):
            total += (stage.depth - 1) * count_block_macs(side, stage.width, 1, *stage[1:])
        widths = (stem_width, *(stage.width for stage in stages))
        for side, channels, stride, stage in zip(sides, widths, strides, stages, strict=False):
            if total > cutoff:
                break
            total += count_block_macs(side, channels, stride, *stage[1:])
        return total

    return count_macs
