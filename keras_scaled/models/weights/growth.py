"""Resize a trained network, by function-preserving growth or by structured pruning."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import layers

from keras_scaled.architecture.baselines import FIRST_LAYER, SMALL_FIRST_LAYER
from keras_scaled.architecture.families import FAMILY_BY_BASELINE
from keras_scaled.architecture.primitives import walk_ops
from keras_scaled.architecture.scaling import Scaling
from keras_scaled.architecture.spec import Spec
from keras_scaled.errors import InputError
from keras_scaled.models.attachment import attach_metadata, get_attached_metadata
from keras_scaled.models.builder import build_network
from keras_scaled.models.weights.compatibility import (
    RESIZABLE_NAMES,
    Weights,
    check_compatible,
    find_pruning_reason,
    get_block_prefix,
    get_widths,
    is_resizable,
)
from keras_scaled.models.weights.transfer import transfer_weights


def grow(
    model: keras.Model,
    phi: float | None = None,
    *,
    scaling: Scaling | None = None,
    input_shape: Sequence[int | None] | None = None,
) -> keras.Model:
    """Return a model with the width and depth of `phi` or `scaling`, and the outputs of `model`.

    New channels get random incoming and zero outgoing weights, and new blocks end in a zero
    batch-norm scale. The head and the dropout are kept.

    Args:
        model: an EfficientNet (V1 or V2), a MobileNetV2 or V3, or a ResNet with projection
            shortcuts.
        phi, scaling: the new size, relative to the baseline as in the builders. Pass one.
        input_shape: the new input shape. By default it is unchanged.
    """
    source, spec = _prepare_resize(model, phi, scaling, input_shape)
    if reason := find_pruning_reason(source.widths, spec):
        raise InputError(f"{source.name} cannot shrink losslessly: {reason}. Use shrink.")
    return _build_resized(model, source, spec)


def shrink(
    model: keras.Model,
    phi: float | None = None,
    *,
    scaling: Scaling | None = None,
    input_shape: Sequence[int | None] | None = None,
) -> keras.Model:
    """Return a copy of `model` that is pruned to the width and depth of `phi` or `scaling`.

    It retains the most important blocks and channels, and needs retraining. One of width and depth
    may grow while the other shrinks.

    Args:
        model: an EfficientNet (V1 or V2), a MobileNetV2 or V3, or a ResNet with projection
            shortcuts.
        phi, scaling: the new size, relative to the baseline as in the builders. Pass one.
        input_shape: the new input shape. By default it is unchanged.
    """
    source, spec = _prepare_resize(model, phi, scaling, input_shape)
    if not find_pruning_reason(source.widths, spec) and source.widths != get_widths(spec):
        raise InputError(f"{source.name} is smaller than that already. Use grow.")
    return _build_resized(model, source, spec)


def _build_resized(model: keras.Model, source: Weights, spec: Spec) -> keras.Model:
    """Build `spec` with the weights `source` and the metadata of `model`."""
    resized = build_network(spec)
    transfer_weights(source, spec, resized)
    return attach_metadata(resized, get_attached_metadata(model))


def _prepare_resize(
    model: keras.Model,
    phi: float | None,
    scaling: Scaling | None,
    input_shape: Sequence[int | None] | None,
) -> tuple[Weights, Spec]:
    """Validate `model`, and return its weights and its spec at the new size."""
    if phi is None and scaling is None:
        raise InputError("Give phi or scaling: the new size.")
    if not isinstance(model, keras.Model):
        raise InputError(f"model must be a Keras model, not {model!r}. Use load for a file.")
    by_name = {x.name: x for x in model.layers if not isinstance(x, layers.InputLayer)}
    if nested := [name for name, layer in by_name.items() if isinstance(layer, keras.Model)]:
        raise InputError(
            f"{model.name!r} wraps another model: resize model.get_layer({nested[0]!r}) instead."
        )
    source = Weights(f"Model {model.name!r}", {n: x.get_weights() for n, x in by_name.items()})
    if not is_resizable(source.baseline, source.widths):
        raise InputError(f"{source.name} cannot be resized: only {RESIZABLE_NAMES} can.")

    shape = model.input_shape[1:] if input_shape is None else input_shape
    spec = Spec(phi=phi, scaling=scaling, input_shape=shape, **_infer_options(source, by_name))
    check_compatible(source.name, source.baseline, source.widths, spec)
    known_names = {op.name for op in walk_ops(spec.ops)}
    known_names |= {f"{name}_pad" for name in known_names}
    known_names |= {FIRST_LAYER, SMALL_FIRST_LAYER, f"{source.baseline}_normalization"}
    blocks = {None, *map(get_block_prefix, known_names)}
    retained = (op.name for op in model.operations[1:] if get_block_prefix(op.name) in blocks)
    if unknown := [name for name in retained if name not in known_names]:
        raise InputError(
            f"{source.name} has an extra layer, {unknown[0]!r}, which would be lost. "
            "Resize the builder's own model, then add your layers to the result."
        )
    return source, spec


def _infer_options(source: Weights, by_name: dict[str, keras.Layer]) -> dict[str, Any]:
    """Infer the other `Spec` fields from the layers, which are all that a saved model has."""
    head = by_name.get("predictions")
    family = FAMILY_BY_BASELINE[source.baseline]
    return {
        "family": family.name,
        **family.baseline_options[source.baseline],
        "drop_path": _infer_drop_path(by_name) if "drop_path" in family.option_defaults else None,
        "include_top": isinstance(head, layers.Dense),
        "pooling": next((kind for kind in ("avg", "max") if f"{kind}_pool" in by_name), None),
        "classes": getattr(head, "units", None),
        "classifier_activation": getattr(head, "activation", None),
        "dropout": getattr(by_name.get("top_dropout"), "rate", 0),
        "convention": source.convention,
        "small_images": by_name["stem_conv"].strides == (1, 1),
    }


def _infer_drop_path(by_name: dict[str, keras.Layer]) -> float:
    """Infer the builder's `drop_path` from the rate and the index of one block."""
    blocks = [name.removesuffix("project_bn") for name in by_name if name.endswith("_project_bn")]
    for index, block in enumerate(blocks):
        if dropout := by_name.get(f"{block}drop"):
            return round(dropout.rate * len(blocks) / index, 6)
    return 0.0
