"""The table's rows for building, training, predicting and explaining, on random images."""

import statistics
import time
from functools import partial
from itertools import pairwise

from benchmarks.networks import NETWORKS
from benchmarks.turns import Job, time_median

WARMUP = 2
FIT_BATCHES = {
    "B0 at 131 px": 1,
    "B4 at 331 px": 2,
    "phi -2.5 at 97 px": 64,
    "ResNet-20": 128,
    "MobileNetV1 at 96 px": 48,
    "NiN": 128,
    "AnyNet at 32 px": 64,
}
INFERENCE_NETWORKS = ("B0", "B2", "phi -2.5 at 97 px", "ResNet-50", "MobileNetV2", "NiN")
_STEP, _FIRST, _BUILD = "`fit`, batch {}", "build and first step", "build"
_FROZEN, _MAPS = "`fit` of a new head on a frozen backbone, batch 16", "`activation_maps`, batch 8"
_AVX2 = dict.fromkeys(("ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS"), "AVX2")
_AVX2["ATEN_CPU_CAPABILITY"] = "avx2"
_PREDICT = "`predict`, batch {}"


def list_jobs(arguments):
    for name, network in NETWORKS.items():
        batch = FIT_BATCHES.get(name, 16)
        macs = network.spec.cost.macs
        kwargs = {"name": name, "batch": batch, "steps": _count_repeats(3 * macs * batch)}
        rows = {_STEP.format(batch): 3 * macs * batch}
        rows |= {_FIRST: None} if network.application else {}
        # Stock grouped convolutions are too slow here: the `grouped` suite times them.
        stock = network.family != "anynet" and time_keras_fit
        peers = (time_keras_fit, stock, time_torch_fit, arguments.peer_python)
        if name == "B0":
            yield Job.from_peers(name, rows | {_BUILD: None}, kwargs, *peers)
            yield Job.from_peers("B0, nobody tuned", rows, kwargs, *peers, tuned=False)
            rows = {_STEP.format(batch): None}
            yield Job.from_peers("B0, held to AVX2", rows, kwargs, *peers, **_AVX2)
        else:
            yield Job.from_peers(name + network.footnote_mark, rows, kwargs, *peers)
    for name in INFERENCE_NETWORKS:
        macs = NETWORKS[name].spec.cost.macs
        rows = {_PREDICT.format(batch): macs * batch for batch in (32, 1)}
        rows |= {_FROZEN: 16 * macs, _MAPS: 8 * macs} if name == "B0" else {}
        kwargs = {"name": name, "all_rows": name == "B0"}
        peers = (time_keras_predict, time_keras_predict, time_torch_predict, arguments.peer_python)
        yield Job.from_peers(name + NETWORKS[name].footnote_mark, rows, kwargs, *peers)


def _count_repeats(macs):
    """Return how many times to repeat a workload of `macs`."""
    return min(max(round(1.5e11 / macs), 5), 30)


def _make_data(network, count):
    import numpy as np

    random = np.random.default_rng(0)
    images = random.integers(0, 256, (count, network.size, network.size, 3), np.uint8)
    return images.astype("float32"), random.integers(0, network.classes, count)


def _get_step_time(ends):
    """Return the median seconds between the timestamps `ends`, after the warm-up."""
    return statistics.median(b - a for a, b in pairwise(ends[WARMUP - 1 :]))


def _summarize_times(batch, start, built, ends):
    step_seconds = _get_step_time(ends)
    return {_BUILD: built - start, _FIRST: ends[0] - start, _STEP.format(batch): step_seconds}


def _fit_keras(model, images, labels, batch):
    """Fit `model`, and return the timestamp at the end of each step."""
    import keras

    ends = []
    callback = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter())
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(images, labels, batch, verbose=0, callbacks=[callback])
    return ends


def _fit_torch(model, images, labels, batch):
    """Train a PyTorch `model`, and return the timestamp at the end of each step."""
    import torch

    optimizer, ends = torch.optim.Adam(model.parameters(), fused=True), []
    batches = zip(_to_nchw(images).split(batch), torch.from_numpy(labels).split(batch), strict=True)
    for x, y in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        ends.append(time.perf_counter())
    return ends


def _to_nchw(images):
    import torch

    return torch.from_numpy(images).permute(0, 3, 1, 2)


def time_keras_fit(use_package, name, batch, steps):
    import keras  # noqa: F401

    data = _make_data(NETWORKS[name], batch * (WARMUP + steps))
    start = time.perf_counter()
    model = NETWORKS[name].build_keras(use_package)
    built = time.perf_counter()
    return _summarize_times(batch, start, built, _fit_keras(model, *data, batch))


def time_torch_fit(name, batch, steps):
    import timm  # noqa: F401

    images, labels = _make_data(NETWORKS[name], batch * (WARMUP + steps))
    images /= 255
    start = time.perf_counter()
    model = NETWORKS[name].build_torch()
    built = time.perf_counter()
    return _summarize_times(batch, start, built, _fit_torch(model, images, labels, batch))


def _time_predict(network, predict):
    images, macs = _make_data(network, 32)[0], network.spec.cost.macs
    times = {}
    for n in (1, 32):
        repeats = _count_repeats(3 * macs * n)
        times[_PREDICT.format(n)] = time_median(lambda n=n: predict(images[:n]), repeats, 1)
    return times


def time_keras_predict(use_package, name, all_rows):
    """Time `predict`, and with `all_rows` also Grad-CAM and training on a frozen backbone."""
    import keras
    import tensorflow as tf

    import keras_scaled

    network = NETWORKS[name]
    model = network.build_keras(use_package)
    times = _time_predict(network, lambda x: model.predict(x, verbose=0))
    if not all_rows:
        return times
    images, labels = _make_data(network, 16 * (WARMUP + 8))
    feature_model = keras.Model(model.input, [model.get_layer("avg_pool").input, model.output])

    @tf.function
    def compute_grad_cam(x):
        with tf.GradientTape() as tape:
            features, scores = feature_model(x)
            top_scores = tf.reduce_max(scores, 1)
        weights = tf.reduce_mean(tape.gradient(top_scores, features), (1, 2), keepdims=True)
        return tf.image.resize(tf.nn.relu(tf.reduce_sum(weights * features, 3, True)), x.shape[1:3])

    explain = partial(keras_scaled.activation_maps, model) if use_package else compute_grad_cam
    times[_MAPS] = time_median(lambda: explain(images[:8]), 10)
    backbone = network.build_keras(use_package, include_top=False, pooling="avg")
    backbone.trainable = False
    classifier = keras.Sequential([backbone, keras.layers.Dense(network.classes, "softmax")])
    return times | {_FROZEN: _get_step_time(_fit_keras(classifier, images, labels, 16))}


def time_torch_predict(name, all_rows):
    """Time the PyTorch equivalents of `time_keras_predict`."""
    import torch

    network = NETWORKS[name]
    model = network.build_torch().requires_grad_(False)
    # With the initial batch norm statistics, the activations would decay to denormals.
    for module in model.modules():
        module.momentum = 1.0
    model(_to_nchw(_make_data(network, 4)[0]))
    model.eval()
    with torch.inference_mode():
        times = _time_predict(network, lambda x: model(_to_nchw(x)))
    if not all_rows:
        return times
    images, labels = _make_data(network, 16 * (WARMUP + 8))

    def compute_grad_cam(x):
        features = model.forward_features(x).requires_grad_()
        (gradients,) = torch.autograd.grad(model.forward_head(features).amax(1).sum(), features)
        coarse = (gradients.mean((2, 3), True) * features).sum(1, True).relu()
        return torch.nn.functional.interpolate(coarse, x.shape[2:], mode="bilinear")

    times[_MAPS] = time_median(lambda: compute_grad_cam(_to_nchw(images[:8])), 10)
    model.get_classifier().requires_grad_()
    return times | {_FROZEN: _get_step_time(_fit_torch(model, images, labels, 16))}
