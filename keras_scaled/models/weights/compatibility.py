"""Weights by layer name, and their compatibility with a target network."""

import re
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from keras_scaled.architecture.families import FAMILIES, FAMILY_BY_BASELINE
from keras_scaled.architecture.primitives import Conv, walk_ops
from keras_scaled.architecture.scaling import Scaling
from keras_scaled.architecture.spec import Spec
from keras_scaled.errors import InputError

LayerArrays = dict[str, list[np.ndarray]]
"""Each layer's weights in Keras's order and layout. A layer that has none has an empty list."""

LayerWidths = Mapping[str, int]
"""Each layer's name, with its channel count if it is a convolution and 0 if not."""

_RESIZABLE = [family.resizable.description for family in FAMILIES.values() if family.resizable]
RESIZABLE_NAMES = f"{', '.join(_RESIZABLE[:-1])} and {_RESIZABLE[-1]}"
_BODY = re.compile(r"(stem|stage\d+|top)_.*(?<!_drop)(?<!_dropout)(?<!_conv_pad)(?<!_pool_pad)")
_BLOCK = re.compile(r"stage\d+_block\d+_")


@dataclass(frozen=True)
class Weights:
    """The weights of a network from one of the builders. `name` is for error messages."""

    name: str
    arrays: LayerArrays

    @property
    def baseline(self) -> str:
        matches = [name for name in FAMILY_BY_BASELINE if f"{name}_normalization" in self.arrays]
        if len(matches) != 1:
            raise InputError(f"{self.name} is not a network from one of keras_scaled's builders.")
        return matches[0]

    @property
    def convention(self) -> str:
        has_padding_layers = any(name.endswith(("_conv_pad", "_pool_pad")) for name in self.arrays)
        return "torch" if has_padding_layers else "tf"

    @property
    def widths(self) -> LayerWidths:
        def get_width(name: str, arrays: list[np.ndarray]) -> int:
            if not arrays or arrays[0].ndim != 4:
                return 0
            return arrays[0].shape[2 if name.endswith("_depthwise_conv") else 3]

        return {key: get_width(key, x) for key, x in self.arrays.items() if _BODY.fullmatch(key)}


def get_widths(spec: Spec) -> LayerWidths:
    """Return the channel count of each layer in the body of `spec`."""
    ops = (op for op in walk_ops(spec.body_ops) if _BODY.fullmatch(op.name))
    return {op.name: op.width if isinstance(op, Conv) else 0 for op in ops}


def infer_spec(source: Weights, template: Spec) -> Spec:
    """Return `template` with the depth and width of the network that `source` is from."""
    template = replace(template, **FAMILIES[template.family].baseline_options[source.baseline])
    blocks = set(map(get_block_prefix, source.widths)) - {None}
    depth = min(
        sum(str(block).startswith(f"stage{number}_") for block in blocks) / stage.depth
        for number, stage in enumerate(template.baseline.stages, 1)
    )

    def scale_width(thousandths: int) -> Spec:
        return replace(template, phi=None, scaling=Scaling(depth, thousandths / 1000))

    stem = template.baseline.stem
    candidates = range(1, 2000 * max(8, source.widths["stem_conv"]) // stem.width if stem else 0)
    total = sum(source.widths.values())
    index = bisect_left(candidates, total, key=lambda x: sum(get_widths(scale_width(x)).values()))
    return scale_width(candidates[index])


def get_weight_group(baseline: str) -> str:
    """Return a key that is equal for baselines whose weights can initialize each other."""
    family = FAMILY_BY_BASELINE[baseline]
    return family.name if family.shares_weights else baseline


def is_resizable(baseline: str, layers: LayerWidths) -> bool:
    """Return whether new blocks can start as the identity, with new channels appended."""
    resizable = FAMILY_BY_BASELINE[baseline].resizable
    if resizable is None or baseline not in resizable.baselines:
        return False
    return any(name.endswith(resizable.required_layer_suffix) for name in layers)


def get_block_prefix(layer: str) -> str | None:
    """Return the name prefix of the block that contains `layer`, or None outside of blocks."""
    block = _BLOCK.match(layer)
    return block and block[0]


def find_pruning_reason(layers: LayerWidths, target: Spec) -> str | None:
    """Describe the first of `layers` that is missing or narrower in `target`, or return None."""
    target_widths = get_widths(target)
    for name, width in layers.items():
        if name not in target_widths:
            return f"it has {name}, which does not exist at this depth"
        if width > target_widths[name]:
            return f"its {name} has {width} channels, and this size has {target_widths[name]}"
    return None


def find_incompatibility(baseline: str, layers: LayerWidths, target: Spec) -> str | None:
    """Return why weights of `baseline` with `layers` cannot initialize `target`, or None."""
    if get_weight_group(baseline) != get_weight_group(target.baseline.name):
        return f"it is {baseline}, and this network is {target.baseline.name}"
    expected = get_widths(target)
    for name in (*layers, *expected):
        if (name in layers) != (name in expected) and not _is_extra_layer(name, layers, expected):
            return f"only one of the two networks has {name}, so they are of different kinds"
    if expected != layers and not is_resizable(baseline, layers):
        return f"it is of another size than this network, and only {RESIZABLE_NAMES} can be resized"
    return None


def _is_extra_layer(name: str, *networks: LayerWidths) -> bool:
    """Return whether layer `name` is in a repeated block that one of `networks` lacks."""
    block = get_block_prefix(name)
    if block is None or block.endswith("_block1_"):
        return False
    return not all(any(other.startswith(block) for other in names) for names in networks)


def check_compatible(name: str, baseline: str, layers: LayerWidths, target: Spec) -> None:
    """Raise `InputError` unless the weights called `name` can initialize `target`."""
    if reason := find_incompatibility(baseline, layers, target):
        raise InputError(f"{name} does not fit: {reason}.")


def check_convention(name: str, convention: str, target: Spec) -> None:
    """Raise `InputError` unless `target` has this padding and batch-norm `convention`."""
    if convention != target.baseline.convention:
        raise InputError(
            f"{name} was trained with other padding and batch-norm epsilon than this network has: "
            f'pass convention="{convention}".'
        )
