"""Data-free structured pruning of trained weights to a shallower or narrower network.

Each batch normalization layer records the mean and variance of its channels. From those, a forward
pass estimates the variance of every channel, and a backward pass the scores' sensitivity to it.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from keras_scaled.architecture.primitives import Activation, BatchNorm, Conv, Merge, Op
from keras_scaled.architecture.spec import BATCH_NORM_EPSILON, Spec
from keras_scaled.models.weights.compatibility import (
    LayerArrays,
    Weights,
    get_block_prefix,
    get_widths,
)

_HEAD, _PIXELS = "predictions", "pixels"
_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(15)
_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "swish": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "hard_sigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "hard_swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
}

Backward = Callable[[np.ndarray], np.ndarray]
"""Maps the scores' sensitivity to each output channel to that for each input channel."""


class _Moments(NamedTuple):
    """The estimated mean and variance of each channel of a tensor."""

    group: str  # the convolution that produced these channels
    mean: np.ndarray
    variance: np.ndarray


def prune_weights(source: Weights, target: Spec) -> Weights:
    """Return `source` pruned to fit `target`. It must have passed `check_compatible`."""
    return replace(source, arrays=_rank_channels(source, target).prune_arrays())


def select_retained_channels(source: Weights, target: Spec) -> dict[str, np.ndarray]:
    """Return the indices of the retained channels of each retained batch normalization layer."""
    pruner = _rank_channels(source, target)
    return {name: pruner.select_channels(group) for name, group in pruner.groups.items()}


def _rank_channels(source: Weights, target: Spec) -> "_ChannelPruner":
    """Drop the blocks that `target` lacks, and compute the saliency of the remaining channels."""
    # Each stage retains its first blocks. Later ones contribute less, and depend on the first.
    blocks = {None, *map(get_block_prefix, get_widths(target))}
    arrays = {
        name: values for name, values in source.arrays.items() if get_block_prefix(name) in blocks
    }
    pruner = _ChannelPruner(arrays, BATCH_NORM_EPSILON[target.baseline.convention])
    count = arrays["stem_conv"][0].shape[2]
    pruner.widths[_PIXELS] = count
    pixels = _Moments(_PIXELS, np.zeros(count), np.ones(count))
    features, backward = pruner.propagate([*target.body_ops, *target.hidden_ops], pixels)
    if _HEAD in arrays and arrays[_HEAD][0].any():
        head_backward = pruner.apply_kernel(_HEAD, features, arrays[_HEAD][0].shape[1])[1]
        backward(head_backward(np.ones(arrays[_HEAD][0].shape[1])))
    else:
        # No head ranks the features, so retain the first, where growth puts the original ones.
        width = pruner.widths[pruner.find_root(features.group)]
        is_retained = np.arange(len(features.mean)) < width
        pruner.saliency[features.group] = is_retained.astype(float)
        if _HEAD in arrays:
            pruner.apply_kernel(_HEAD, features, arrays[_HEAD][0].shape[1])
        backward(is_retained.astype(float))
    return pruner


class _ChannelPruner:
    """Groups of channels that must be pruned together, and the saliency of each channel."""

    def __init__(self, arrays: LayerArrays, epsilon: float) -> None:
        self._arrays, self._epsilon = arrays, epsilon
        self._parents: dict[str, str] = {}
        self._inputs: dict[str, _Moments] = {}  # by convolution
        self.groups: dict[str, str] = {}  # of batch norms and depthwise convolutions
        self.widths: dict[str, int] = {}
        self.saliency: dict[str, np.ndarray | float] = defaultdict(float)

    def find_root(self, group: str) -> str:
        """Return the representative of the groups that are merged with `group` (union-find)."""
        return self.find_root(self._parents[group]) if group in self._parents else group

    def propagate(self, ops: Sequence[Op], moments: _Moments) -> tuple[_Moments, Backward]:
        """Propagate `moments` through `ops`, and return the result and its backward function."""
        steps = []
        for op in ops:
            if op.name in self._arrays:  # False in a block that growth will add
                moments, step = self._apply_op(op, moments)
                steps.append(step)

        def backward(sensitivity: np.ndarray) -> np.ndarray:
            for step in reversed(steps):
                sensitivity = step(sensitivity)
            return sensitivity

        return moments, backward

    def _apply_op(self, op: Op, moments: _Moments) -> tuple[_Moments, Backward]:
        """Return the moments after `op`, and its backward function."""
        match op:
            case Conv(depthwise=True):
                self.groups[op.name] = moments.group
                return _apply_scale(moments, np.sum(self._arrays[op.name][0] ** 2, (0, 1, 3)))
            case Conv():
                linear, conv_backward = self.apply_kernel(op.name, moments, op.width)
                moments, activation_backward = _apply_activation(linear, op.activation)
                return moments, lambda sensitivity: conv_backward(activation_backward(sensitivity))
            case BatchNorm():
                self.groups[op.name] = moments.group
                gamma, beta, _, variance = (x.astype(float) for x in self._arrays[op.name])
                gain = gamma**2 / (variance + self._epsilon)
                output = _Moments(moments.group, beta, gain * variance)
                return output, lambda sensitivity: sensitivity * gain
            case Activation():
                return _apply_activation(moments, op.function)
            case Merge():
                return self._apply_merge(op, moments)
        return moments, lambda sensitivity: sensitivity

    def apply_kernel(self, name: str, moments: _Moments, width: int) -> tuple[_Moments, Backward]:
        """Propagate through a kernel. The backward function accumulates its inputs' saliency."""
        self._inputs[name], self.widths[name] = moments, width
        total, power = _sum_kernel(self._arrays[name][0])

        def backward(sensitivity: np.ndarray) -> np.ndarray:
            input_sensitivity = power @ sensitivity
            saliency = input_sensitivity * moments.variance
            self.saliency[moments.group] = self.saliency[moments.group] + saliency
            return input_sensitivity

        mean = moments.mean @ total + sum(self._arrays[name][1:])
        return _Moments(name, mean, moments.variance @ power), backward

    def _apply_merge(self, op: Merge, moments: _Moments) -> tuple[_Moments, Backward]:
        """Propagate through a residual sum or a gate, and merge the groups of its branches."""
        branches = (self.propagate(ops, moments) for ops in op.branches)
        (main, main_backward), (side, side_backward) = branches
        self._parents[self.find_root(main.group)] = self.find_root(side.group)
        if op.mode == "add":
            total = _Moments(side.group, main.mean + side.mean, main.variance + side.variance)
            return total, lambda x: main_backward(x) + side_backward(x)
        gated, gate_backward = _apply_scale(main, side.mean**2 + side.variance)

        def backward(sensitivity: np.ndarray) -> np.ndarray:
            # A squeeze-and-excitation gate reads spatial means, whose variance no batch norm
            # records. So this ranks the gate's hidden channels, but not its input channels.
            previous = self.saliency[moments.group]
            side_backward(sensitivity * (main.mean**2 + main.variance))
            self.saliency[moments.group] = previous
            return gate_backward(sensitivity)

        return gated, backward

    def select_channels(self, group: str) -> np.ndarray:
        """Return the sorted indices of the most salient channels of `group`."""
        if group in (_PIXELS, _HEAD):
            return np.arange(self.widths[group])
        root = self.find_root(group)
        saliency = sum(x for other, x in self.saliency.items() if self.find_root(other) == root)
        return np.sort(np.argsort(np.negative(saliency), kind="stable")[: self.widths[group]])

    def prune_arrays(self) -> LayerArrays:
        """Return the arrays without the pruned channels."""
        arrays = {name: list(values) for name, values in self._arrays.items()}
        for name, moments in self._inputs.items():
            kernel, *bias = arrays[name]
            total, power = _sum_kernel(kernel)
            inputs, outputs = self.select_channels(moments.group), self.select_channels(name)
            pruned = np.ones(len(total))
            pruned[inputs] = 0
            # Correct the bias or batch norm for the mean and variance of the pruned inputs.
            shift = pruned * moments.mean @ total
            if not bias:
                norm = arrays[name.removesuffix("conv") + "bn"]
                fraction = pruned * moments.variance @ power / (moments.variance @ power + 1e-30)
                norm[2:] = norm[2] - shift, norm[3] * (1 - fraction)
            kernel = kernel[..., inputs, :][..., outputs]
            arrays[name] = [kernel, *((values + shift)[outputs] for values in bias)]
        for name, group in self.groups.items():
            indices = self.select_channels(group)
            arrays[name] = [x[indices] if x.ndim == 1 else x[:, :, indices] for x in arrays[name]]
        return arrays


def _sum_kernel(kernel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the spatial sums of the weights and of their squares, by input and output channel."""
    taps = kernel.reshape(-1, *kernel.shape[-2:])
    # Without a float64 copy of the kernel, since an ImageNet-21k head has 28 million weights.
    return taps.sum(0, float), np.einsum("tio,tio->io", taps, taps, dtype=float)


def _apply_scale(moments: _Moments, power: np.ndarray) -> tuple[_Moments, Backward]:
    """Propagate through a per-channel scale whose square is `power`."""
    scaled = _Moments(moments.group, moments.mean * np.sqrt(power), moments.variance * power)
    return scaled, lambda sensitivity: sensitivity * power


def _apply_activation(moments: _Moments, function: str | None) -> tuple[_Moments, Backward]:
    """Propagate through an activation by Gauss-Hermite quadrature, assuming normal channels."""
    if function is None:
        return moments, lambda sensitivity: sensitivity
    values = _ACTIVATIONS[function](moments.mean + np.outer(_NODES, np.sqrt(moments.variance)))
    mean = np.average(values, 0, _NODE_WEIGHTS)
    variance = np.average((values - mean) ** 2, 0, _NODE_WEIGHTS)
    slope = variance / (moments.variance + 1e-12)
    return _Moments(moments.group, mean, variance), lambda sensitivity: sensitivity * slope
