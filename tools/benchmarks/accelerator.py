"""Training throughput in mixed precision, on the default device of the Keras backend.

Run it alone as `python -m benchmarks.accelerator` from `tools/`, with any KERAS_BACKEND.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

NETWORKS = {"b0": ("EfficientNetB0", "efficientnet_b0"), "resnet50": ("ResNet50", "resnet50")}
Runner = Callable[[int], None]
"""Runs that many training steps, and waits for the last to finish."""


def make_keras_runner(build: Callable[[], Any], batch: int, side: int) -> Runner:
    """Return a function that trains the model from `build` on one random batch."""
    import keras

    model = build()
    model.compile(keras.optimizers.SGD(1e-3, 0.9), "sparse_categorical_crossentropy")
    random = np.random.default_rng(0)
    pixels = random.uniform(0, 255, (batch, side, side, 3)).astype("float32")
    # On the device already, so that the network alone is timed.
    tensors = [keras.ops.convert_to_tensor(x) for x in (pixels, random.integers(0, 1000, batch))]

    def run_steps(count: int) -> None:
        for _ in range(count):
            model.train_on_batch(*tensors)

    return run_steps


def make_timm_runner(name: str, batch: int, side: int, precision: str, compiled: bool) -> Runner:
    """Return a function that trains timm's model `name` on one random batch, on CUDA."""
    import timm
    import torch

    layout = {"device": "cuda", "memory_format": torch.channels_last}
    torch.backends.cudnn.benchmark = True
    model = timm.create_model(name).to(**layout)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9, fused=True)
    pixels = torch.randn(batch, 3, side, side).to(**layout)
    labels = torch.arange(batch).cuda() % 1000
    network = torch.compile(model) if compiled else model

    def run_steps(count: int) -> None:
        for _ in range(count):
            with torch.autocast("cuda", getattr(torch, precision.removeprefix("mixed_"))):
                loss = torch.nn.functional.cross_entropy(network(pixels), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loss.item()  # as Keras does

    return run_steps


def compare_throughput(
    network: str,
    options: argparse.Namespace,
    scope: Callable[[], AbstractContextManager] = nullcontext,
) -> None:
    """Print the training images per second of `network` in each implementation."""
    import keras

    import keras_scaled as ks

    keras.config.set_dtype_policy(options.precision)
    sizes = (options.batch, options.side)
    shape = (options.side, options.side, 3)
    builder = ks.EfficientNet if network == "b0" else ks.ResNet
    keras_name, timm_name = NETWORKS[network]
    stock = partial(getattr(keras.applications, keras_name), weights=None)
    with scope():
        runners = {
            "keras_scaled": make_keras_runner(lambda: builder(input_shape=shape), *sizes),
            "keras.applications": make_keras_runner(lambda: stock(input_shape=shape), *sizes),
        }
    if find_spec("timm") and __import__("torch").cuda.is_available():
        for name in ["timm", *["timm, compiled"] * options.compile]:
            runners[name] = make_timm_runner(timm_name, *sizes, options.precision, "," in name)
    rates: dict[str, list[float]] = {name: [] for name in runners}
    for run_steps in runners.values():
        run_steps(3)
    for _ in range(3):
        for name, run_steps in runners.items():
            start = time.perf_counter()
            run_steps(options.steps)
            rates[name].append(options.steps * options.batch / (time.perf_counter() - start))
    for name, values in rates.items():
        median, limits = statistics.median(values), f"{min(values):,.0f} to {max(values):,.0f}"
        print(f"{network:10}{name:20}{median:,.0f} images/s ({limits})", flush=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--networks", nargs="*", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--precision", default="mixed_bfloat16")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--side", type=int, default=224)
    parser.add_argument("--steps", type=int, default=20, help="in each of three rounds")
    parser.add_argument("--compile", action="store_true", help="also time timm under torch.compile")


def run_suite(options: argparse.Namespace) -> None:
    for network in options.networks:
        compare_throughput(network, options)


if __name__ == "__main__":
    add_arguments(arguments := argparse.ArgumentParser(description=__doc__))
    run_suite(arguments.parse_args())
