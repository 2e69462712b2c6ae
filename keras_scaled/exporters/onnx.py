"""Write and load ONNX models, for ONNX Runtime and OpenVINO."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import onnx
import tensorflow as tf
import tf2onnx

from keras_scaled.errors import InputError
from keras_scaled.exporters.tracing import Scorer, TracedModel
from keras_scaled.process import get_cpu_count

if not find_spec("onnxruntime"):  # It is imported lazily, but its absence should fail early.
    raise ModuleNotFoundError("No module named 'onnxruntime'", name="onnxruntime")

_OPSET = 17


def write(traced: TracedModel, file: Path, channels_first: bool = False) -> None:
    """Write an ONNX file with a dynamic batch size, and labels and preprocessing as metadata."""
    function = tf.function(lambda pixels: traced.compute_outputs(pixels), autograph=False)
    pixels = tf.TensorSpec((None, *traced.shape), name="pixels")
    nchw_inputs = ["pixels:0"] * channels_first
    model, _ = tf2onnx.convert.from_function(
        function, [pixels], opset=_OPSET, inputs_as_nchw=nchw_inputs
    )
    props = {"labels": traced.class_names, "channels_first": channels_first} | traced.metadata
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in props.items()})
    for value_info in (*model.graph.input, *model.graph.output):
        value_info.type.tensor_type.shape.dim[0].dim_param = "batch"
    file.write_bytes(model.SerializeToString())
    try:  # tf2onnx only logs an unsupported op, and still writes it.
        onnx.checker.check_model(file)
    except onnx.checker.ValidationError as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"ONNX cannot run this model ({cause}). Export a SavedModel.") from error


@contextmanager
def load(file: Path) -> Iterator[Scorer]:
    """Yield a function from NHWC pixels to scores that runs `file` in ONNX Runtime."""
    # ONNX Runtime reports its use to Microsoft unless this is set before it is first imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_cpu_count()
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    channels_first = json.loads(session.get_modelmeta().custom_metadata_map["channels_first"])
    axes = (0, 3, 1, 2) if channels_first else (0, 1, 2, 3)
    yield lambda pixels: session.run(["scores"], {"pixels": pixels.transpose(axes).copy()})[0]
