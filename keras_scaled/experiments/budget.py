"""`ks.fit_budget`: scale a network to cost limits. Only a latency limit imports TensorFlow."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from keras_scaled.architecture.budget import Budget
from keras_scaled.architecture.scaling import Scaling
from keras_scaled.architecture.spec import Spec, parse_builder_arguments
from keras_scaled.errors import InputError
from keras_scaled.messages import print_status

_MIN_SECONDS = 0.05  # of each latency measurement


def fit_budget(
    builder: Callable[..., Any],
    macs: float | None = None,
    params: float | None = None,
    latency_ms: float | None = None,
    *,
    format: str = "savedmodel",
    triple: Sequence[float] | None = None,
    **options: Any,
) -> Scaling:
    """Return the largest scaling for `builder(scaling=..., **options)` within every limit given.

    Args:
        builder: a family's builder, such as `EfficientNet` or `ResNet`.
        macs: the maximum multiply-adds per image.
        params: the maximum number of trainable parameters.
        latency_ms: the maximum latency per image, measured on this machine.
        format: the export that is timed: "savedmodel", "litert" or "onnx".
        triple: an alpha, beta and gamma to follow from any `phi` or `scaling`, and not the table.
        **options: the builder's other arguments, with `input_shape` in place of `input_tensor`.
    """
    spec, _ = parse_builder_arguments(builder, options)
    return fit_spec(spec, (macs, params, latency_ms), format, triple)


def fit_spec(
    spec: Spec, limits: Sequence[float | None], format: str, triple: Sequence[float] | None
) -> Scaling:
    """Return `fit_budget` of `spec`. `limits` is (macs, params, latency_ms)."""
    base = spec.multipliers
    macs, params, latency_ms = limits
    if triple is None and base != Scaling():
        raise InputError("A budget decides the size: leave out phi and scaling, or give a triple.")
    has_fixed_size = all((spec.input_shape or (None,))[:2])

    def apply_growth(growth: Scaling) -> Scaling:
        return base * (replace(growth, resolution=1) if has_fixed_size else growth)

    def create_spec(growth: Scaling) -> Spec:
        return replace(spec, phi=None, scaling=apply_growth(growth))

    def measure_latency(scaling: Scaling) -> float:
        from keras_scaled.exporters.export import export_model
        from keras_scaled.models.builder import build_network

        network = create_spec(scaling)
        with tempfile.TemporaryDirectory() as directory:
            exported = export_model(
                build_network(network),
                directory,
                format,
                image_size=network.sides,
                timing=_MIN_SECONDS,
            )
        print_status(f"{network.cost.macs:,} MACs take {exported.latency_ms:.2f} ms as {format}.")
        return exported.latency_ms

    return apply_growth(Budget(create_spec, triple).fit(macs, params, latency_ms, measure_latency))
