"""Layer-wise reconstruction of a pruned network, by least squares on unlabeled images.

Block by block, convolutions are refitted to reproduce the original network's activations. The last
block of a stage thus approximates the blocks that were dropped after it. Re-estimating only the
batch normalization statistics would do harm: it also removes these images' distribution shift.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_scaled.architecture.primitives import BatchNorm, Conv, Merge, Op
from keras_scaled.architecture.spec import Spec
from keras_scaled.models.builder import build_network
from keras_scaled.models.patching import fast_function
from keras_scaled.models.weights.compatibility import Weights, get_block_prefix, infer_spec
from keras_scaled.models.weights.pruning import select_retained_channels
from keras_scaled.models.weights.transfer import transfer_weights

_SAMPLE_SIZE = 12  # A larger feature map is subsampled to about this size on each axis.


class _Block(NamedTuple):
    """A block, or the top layers.

    Attributes:
        end: the name of its last layer before any final activation.
        inner: the convolutions that are fitted to their own original outputs.
        last: the convolution that is fitted to the block's output, which is linear in its kernel.
    """

    end: str
    inner: list[Conv]
    last: Conv | None

    @property
    def stage(self) -> str:
        return self.end.partition("_")[0]


class _Fit(NamedTuple):
    """A convolution to refit, so that the layer `end` reproduces the original's `source_end`."""

    conv: Conv
    end: str
    source_end: str


class _Activations(NamedTuple):
    """A block's output, and by layer name the rows that each `_Fit` reads."""

    output: tf.Tensor
    rows: dict[str, tf.Tensor]


class _BlockRunner:
    """A network that runs block by block, caching the activations at its current layer."""

    def __init__(self, source: Weights, spec: Spec, batches: Sequence[Any]) -> None:
        self.model = build_network(spec)
        transfer_weights(source, spec, self.model)
        self._layers = {layer.name: layer for layer in self.model.layers}
        entry = [x.name for x in self.model.layers[1:3]]  # These normalize the pixels.
        self._remaining_ops: list[Op] = [*map(BatchNorm, entry), *spec.body_ops]
        self.batches = batches

    def trace_block(self, end: str, fits: Sequence[_Fit]) -> Callable[[Any], _Activations]:
        """Return a function that runs one of `batches` through the next layers, up to `end`."""
        # On a new input, since Keras cannot split one model at the same tensor twice.
        start = keras.Input(self.batches[0].shape[1:])
        inputs, outputs = {}, {}

        def connect_ops(ops: Sequence[Op], x: Any) -> Any:
            for op in takewhile(lambda _: end not in outputs, ops):
                inputs[op.name] = x
                if isinstance(op, Merge):
                    x = [connect_ops(branch, x) for branch in op.branches]
                elif padding := self._layers.get(f"{op.name}_pad"):
                    x = padding(x)
                x = outputs[op.name] = x if end in outputs else self._layers[op.name](x)
            return x

        connect_ops(self._remaining_ops, start)
        del self._remaining_ops[: [op.name for op in self._remaining_ops].index(end) + 1]
        tensors = {end: outputs[end]} | {fit.end: outputs[fit.end] for fit in fits}
        tensors |= {fit.conv.name: inputs[fit.conv.name] for fit in fits}
        submodel = keras.Model(start, tensors)

        def run_block(batch: tf.Tensor) -> _Activations:
            maps = submodel(batch)
            return _Activations(maps[end], {name: _sample_rows(x) for name, x in maps.items()})

        return fast_function(run_block, autograph=False)


def reconstruct_pruned_weights(source: Weights, target: Spec, batches: Sequence[Any]) -> Weights:
    """Return `source` pruned to `target` and refitted on `batches` of images of its size."""
    source_spec = replace(infer_spec(source, target), input_shape=target.shape, include_top=False)
    original = _BlockRunner(source, source_spec, batches)
    pruned = _BlockRunner(source, target, batches)
    retained = select_retained_channels(source, target)
    target_blocks, source_blocks = _list_blocks(target), _list_blocks(source_spec)
    source_ends = {block.end for block in source_blocks}
    has_diverged = False

    def has_pruned_inputs(conv: Conv) -> bool:
        before, after = (x.model.get_layer(conv.name).kernel.shape[2] for x in (original, pruned))
        return after < before

    for block in (block for block in target_blocks if block.end in source_ends):
        source_end = block.end
        if block == [x for x in target_blocks if x.stage == block.stage][-1]:
            source_end = [x for x in source_blocks if x.stage == block.stage][-1].end
        inner = [conv for conv in block.inner if has_pruned_inputs(conv) and conv.stride == 1]
        fits = [_Fit(conv, _get_norm_name(conv), _get_norm_name(conv)) for conv in inner]
        targets = list(map(original.trace_block(source_end, fits), original.batches))
        original.batches = [x.output for x in targets]
        last = block.last
        has_diverged |= source_end != block.end or bool(last and has_pruned_inputs(last))
        if last and has_diverged:
            fits.append(_Fit(last, block.end, source_end))
        run_block = pruned.trace_block(block.end, fits)
        for fit in fits:
            samples = zip(map(run_block, pruned.batches), targets, strict=True)
            _refit_conv(pruned.model, fit, samples, retained[_get_norm_name(fit.conv)])
        pruned.batches = [run_block(batch).output for batch in pruned.batches]
    return Weights(source.name, {layer.name: layer.get_weights() for layer in pruned.model.layers})


def _list_blocks(spec: Spec) -> list[_Block]:
    """Return the blocks of `spec` after the stem."""
    blocks = []
    for name, group in groupby(spec.body_ops, lambda op: get_block_prefix(op.name) or op.name[:4]):
        ops: Sequence[Op] = list(group)
        end = [op for op in ops if isinstance(op, BatchNorm | Merge)][-1]
        main = end.branches[0] if isinstance(end, Merge) else ops
        convolutions = [x for x in main if isinstance(x, Conv) and not x.depthwise]
        # Only an unexpanded fused MBConv has an activation between its projection and its sum.
        if any(op.name.endswith("_project_act") for op in main):
            blocks.append(_Block(end.name, convolutions, None))
        elif name != "stem":
            blocks.append(_Block(end.name, convolutions[:-1], convolutions[-1]))
    return blocks


def _get_norm_name(conv: Conv) -> str:
    return conv.name.removesuffix("conv") + "bn"


def _sample_rows(maps: tf.Tensor) -> tf.Tensor:
    """Subsample `maps` spatially, and return one row for each position."""
    step = max(1, min(maps.shape[1:3]) // _SAMPLE_SIZE)
    return tf.reshape(maps[:, ::step, ::step], (-1, maps.shape[-1]))


def _refit_conv(
    model: keras.Model,
    fit: _Fit,
    samples: Iterable[tuple[_Activations, _Activations]],
    indices: np.ndarray,
) -> None:
    """Update the kernel's center and the batch norm's beta, by ridge regression.

    `samples` pairs the activations of `model` with the original's, whose channels `indices` remain.
    """
    conv = fit.conv
    layer, norm = model.get_layer(conv.name), model.get_layer(_get_norm_name(conv))
    inputs, errors = [], []
    for pruned, original in samples:
        target = tf.gather(original.rows[fit.source_end], indices, axis=1)
        errors.append(target - pruned.rows[fit.end][:, : len(indices)])
        inputs.append(pruned.rows[conv.name])
    x = tf.pad(tf.concat(inputs, 0), [[0, 0], [0, 1]], constant_values=1)
    gram, cross = (np.asarray(tf.matmul(x, y, True), float) for y in (x, tf.concat(errors, 0)))
    rows, scatter = gram[-1, -1], (np.diag(gram) - gram[-1] ** 2 / gram[-1, -1]).clip(0)[:-1]
    # The ridge penalty grows with the ratio of unknowns to rows.
    penalty = (0.01 + 2 * len(scatter) / rows) * scatter + 1e-4 * scatter.mean() + 1e-6 * rows
    delta = np.linalg.solve(gram + np.diag([*penalty, 0]), cross)
    kernel, (gamma, beta, _, variance) = layer.kernel.numpy(), norm.get_weights()
    gain = (gamma / np.sqrt(variance + norm.epsilon))[: len(indices)]
    is_active = np.abs(gain) > 1e-3 * np.abs(gain).max()
    center = kernel[conv.kernel // 2, conv.kernel // 2, :, : len(indices)]
    center += np.divide(delta[:-1], gain, np.zeros_like(delta[:-1]), where=is_active)
    beta[: len(indices)] += delta[-1] * is_active
    layer.kernel.assign(kernel)
    norm.beta.assign(beta)
