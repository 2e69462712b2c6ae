"""Inference on a CPU in float32: this package's exports, Keras's own export and timm.

Every benchmark runs after `tune_process()`, with one thread per core, from an array to an array.
"""

import os
import sys
import tempfile
from pathlib import Path

from benchmarks.networks import NETWORKS
from benchmarks.turns import Benchmark, Job, print_table, run_interleaved, time_median

MODELS = {"b0": "B0", "b2": "B2", "resnet50": "ResNet-50", "nin": "NiN"}
EXPORTS = ("SavedModel", "LiteRT", "ONNX")
_TABLE_BATCHES = (1, 32)


def add_arguments(parser):
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--folder", type=Path, help="a directory in which to cache the exports")


def run_suite(arguments):
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.models:
            directory = Path(arguments.folder or scratch, name).resolve()
            _compare_runtimes(MODELS[name], directory, arguments)


def list_jobs(arguments):
    """Yield the table's rows, for a network that this suite's own tables do not have."""
    name = "MobileNetV1 at 96 px"
    directory = Path(arguments.scratch, "exports")
    macs = NETWORKS[name].spec.cost.macs
    rows = {f"{format}, batch {n}": n * macs for format in EXPORTS for n in _TABLE_BATCHES}
    kwargs = {"name": name, "directory": str(directory)}
    peers = (time_keras_formats, time_keras_formats, time_timm_formats, arguments.peer_python)
    job = Job.from_peers(name, rows, kwargs, *peers)
    yield job.with_setup(lambda: _export_all(name, directory, arguments.peer_python) or {})


def _time_formats(timers, name, directory):
    """Return the seconds of each row, from each format's timing function and file in `timers`."""
    times = {x: x[0](f"{directory}/{x[1]}", name, _TABLE_BATCHES) for x in set(timers)}
    return {
        f"{format}, batch {n}": times[timer][_get_key(n)] * n / 1000
        for format, timer in zip(EXPORTS, timers, strict=True)
        for n in _TABLE_BATCHES
    }


def time_keras_formats(use_package, name, directory):
    timers = (time_savedmodel, "1"), (time_litert, "model.tflite"), (time_onnx, "model.onnx")
    if not use_package:
        timers = [(time_savedmodel, "keras")] * len(EXPORTS)
    return _time_formats(timers, name, directory)


def time_timm_formats(name, directory):
    return _time_formats([(time_timm, "")] * len(EXPORTS), name, directory)


def _export_all(name, directory, peer_python):
    """Write all exports of the network `name`, unless `directory` has them already."""
    if not (directory / "timm.onnx").exists():
        kwargs = {"name": name, "directory": str(directory)}
        Benchmark("Keras exports", export_keras, kwargs).measure()
        Benchmark("timm's export", export_timm, kwargs, python=peer_python).measure()


def _compare_runtimes(name, directory, options):
    """Time the network `name` in every runtime, and print a table for each batch size."""
    batches, rounds, peer_python = options.batches, options.rounds, options.peer_python
    _export_all(name, directory, peer_python)

    def make_benchmark(label, function, file, python=sys.executable):
        arguments = {"file": str(directory / file), "name": name, "batches": batches}
        return Benchmark(label, function, arguments, tuned=True, python=python)

    benchmarks = [
        make_benchmark("SavedModel", time_savedmodel, "1"),
        make_benchmark("keras.applications, model.export", time_savedmodel, "keras"),
        make_benchmark("LiteRT", time_litert, "model.tflite"),
        make_benchmark("timm, channels-last", time_timm, "", peer_python),
        make_benchmark("ONNX", time_onnx, "model.onnx"),
        make_benchmark("timm in ONNX Runtime", time_onnx, "timm.onnx"),
        make_benchmark("ONNX in OpenVINO", time_openvino, "model.onnx"),
        make_benchmark("timm in OpenVINO", time_openvino, "timm.onnx"),
    ]
    results = run_interleaved(benchmarks, rounds)
    for batch in batches if rounds else ():
        print_table(name, results, _get_key(batch), EXPORTS)


def _get_key(batch):
    return f"ms per image, batch {batch}"


def _time_call(call, name, batches, channels_first=False):
    """Return the milliseconds per image of `call`, for each batch size in `batches`."""
    import numpy as np

    side, results = NETWORKS[name].size, {}
    for batch in batches:
        shape = (batch, 3, side, side) if channels_first else (batch, side, side, 3)
        images = np.random.default_rng(0).uniform(0, 255, shape).astype("float32")
        seconds = time_median(lambda x=images: call(x), max(5, 40 // batch))
        results[_get_key(batch)] = 1000 * seconds / batch
    return results


def _count_cores():
    return len(os.sched_getaffinity(0))


def export_keras(name, directory):
    import keras
    import numpy as np

    from keras_scaled.exporters.export import FORMATS, export_model

    def simulate_training(model):
        """Randomize zero biases, which a runtime may skip, and stop activations from vanishing."""
        random = np.random.default_rng(0)
        for variable in model.weights:
            if variable.name in ("bias", "beta"):
                variable.assign(random.normal(0, 0.1, variable.shape))
        for layer in model.layers:
            if isinstance(layer, keras.layers.BatchNormalization):
                layer.momentum = 0.0
        model(random.uniform(0, 255, (4, *model.input_shape[1:])), training=True)
        return model

    model = simulate_training(NETWORKS[name].build_keras(use_package=True))
    for format in FORMATS:
        export_model(model, directory, format)
    model = simulate_training(NETWORKS[name].build_keras(use_package=False))
    model.export(f"{directory}/keras")
    return {}


def _build_torch_model(name):
    """Return the PyTorch model in inference mode, with realistic batch norm weights."""
    import torch
    from torch import nn

    model, side = NETWORKS[name].build_torch(), NETWORKS[name].size
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 1.0
                module.weight.fill_(1)
                module.bias.normal_(0, 0.1)
        model(255 * torch.rand(4, 3, side, side))
    return model.eval()


def export_timm(name, directory):
    import torch

    images = torch.zeros(1, 3, NETWORKS[name].size, NETWORKS[name].size)
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "dynamo": False}
    torch.onnx.export(_build_torch_model(name), (images,), f"{directory}/timm.onnx", **options)
    return {}


def time_timm(file, name, batches):
    import torch

    torch.set_num_threads(_count_cores())
    model = _build_torch_model(name).to(memory_format=torch.channels_last)
    with torch.inference_mode():
        return _time_call(lambda x: model(torch.from_numpy(x).permute(0, 3, 1, 2)), name, batches)


def time_savedmodel(file, name, batches):
    import tensorflow as tf

    loaded = tf.saved_model.load(file)
    signature = loaded.signatures.get("pixels") or loaded.signatures["serving_default"]
    # Pass by keyword: a positional call first formats an error message that contains the images.
    (key,), (output,) = signature.structured_input_signature[1], signature.structured_outputs
    return _time_call(lambda x: signature(**{key: tf.constant(x)})[output].numpy(), name, batches)


def time_litert(file, name, batches):
    from ai_edge_litert.interpreter import Interpreter

    signature = Interpreter(file, num_threads=_count_cores()).get_signature_runner()
    return _time_call(lambda x: signature(pixels=x), name, batches)


def time_onnx(file, name, batches):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _count_cores()
    session = onnxruntime.InferenceSession(file, options)
    key = session.get_inputs()[0].name
    return _time_call(lambda x: session.run(None, {key: x}), name, batches, key != "pixels")


def time_openvino(file, name, batches):
    sys.modules["openvino.tools.ovc"] = None  # Importing this converter sends telemetry.
    import openvino

    # By default it computes in bfloat16 where the processor can, and on physical cores only.
    options = {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_HYPER_THREADING": True}
    options["INFERENCE_NUM_THREADS"] = _count_cores()
    core, results, channels_first = openvino.Core(), {}, file.endswith("timm.onnx")
    for batch in batches:  # It is faster with a fixed shape.
        model = core.read_model(file)
        model.reshape([batch, *model.input().partial_shape.get_max_shape()[1:]])
        compiled = core.compile_model(model, "CPU", options)
        results |= _time_call(compiled, name, [batch], channels_first)
    return results
