"""Grouped convolutions, compared with stock Keras."""

import argparse
import statistics
from typing import Any

from benchmarks.turns import OURS, Benchmark, run_interleaved, time_median

GROUP_WIDTHS = (1, 2, 4, 8, 16, 32)
SHAPES = {"28 px, 64 channels": (8, 28, 28, 64), "7 px, 384 channels": (8, 7, 7, 384)}


def time_convolutions(use_package: bool) -> dict[str, float]:
    """Return the milliseconds of a 3x3 convolution and its two gradients, for each shape."""
    import keras
    import tensorflow as tf

    import keras_scaled

    def time_convolution(shape: tuple[int, ...], width: int) -> float:
        x = tf.random.normal(shape)
        groups = shape[-1] // width
        layer = keras.layers.Conv2D(shape[-1], 3, 1, "same", groups=groups, use_bias=False)
        model = keras.Sequential([keras.Input(shape[1:]), layer])
        model = keras_scaled.tune(model) if use_package else model

        @tf.function
        def run_step(x: tf.Tensor) -> Any:
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = model(x)
            return y, tape.gradient(y, [x, layer.kernel], output_gradients=x)

        return 1000 * time_median(lambda: run_step(x), 15 if use_package else 3, warmup=1)

    return {
        f"{name}, group width {width}": time_convolution(shape, width)
        for name, shape in SHAPES.items()
        for width in GROUP_WIDTHS
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add nothing: this suite has no arguments."""


def run_suite(arguments: argparse.Namespace) -> None:
    labels = (OURS, "Keras")
    benchmarks = [Benchmark(x, time_convolutions, {"use_package": x == OURS}, True) for x in labels]
    results = run_interleaved(benchmarks, arguments.rounds)
    print("\n| 3x3 convolution | ms | Keras, ms | faster by |\n| --- | --- | --- | --- |")
    ratios = []
    for case in [key for key in results[OURS][0] if "group width" in key]:
        patched, stock = ([result[case] for result in results[label]] for label in labels)
        ratios.append(statistics.median(b / a for a, b in zip(patched, stock, strict=True)))
        times = " | ".join(f"{statistics.median(values):.3g}" for values in (patched, stock))
        print(f"| {case} | {times} | {ratios[-1]:.0f}x |")
    print(f"Geometric mean {statistics.geometric_mean(ratios):.0f}x, least {min(ratios):.1f}x")
