"""Tests of the SavedModel through the components that TensorFlow Serving is built from."""

import json
import os
import signal
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.tools import saved_model_cli, saved_model_utils
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2

from keras_scaled.exporters.export import export_model
from keras_scaled.exporters.savedmodel import publish

NAMES = ["daisy", "rosé", "two\nlines"]


@pytest.fixture(scope="module")
def model(build_model):
    return build_model()


@pytest.fixture(scope="module")
def export_path(model, tmp_path_factory):
    return export_model(model, tmp_path_factory.mktemp("serving"), class_names=NAMES).path


@pytest.fixture(scope="module")
def predict(export_path):
    """Run a PredictRequest in a session, as the server does."""
    session = tf.compat.v1.Session(graph=tf.Graph())
    signatures = tf.compat.v1.saved_model.load(session, ["serve"], str(export_path)).signature_def

    def run_request(request):
        signature = signatures[request.model_spec.signature_name or "serving_default"]
        feed = {signature.inputs[k].name: tf.make_ndarray(v) for k, v in request.inputs.items()}
        return session.run({key: info.name for key, info in signature.outputs.items()}, feed)

    yield run_request
    session.close()


def build_request(files):
    request = predict_pb2.PredictRequest()
    request.inputs["image_bytes"].CopyFrom(tf.make_tensor_proto(files))
    return request


def test_predict_matches_keras_after_failed_request(model, predict, make_images, encode):
    images = make_images(12, (16, 16, 3)).astype("uint8")
    files = [encode(image, "PNG") for image in images]
    with pytest.raises(tf.errors.InvalidArgumentError, match="Image 12 is not a JPEG"):
        predict(build_request([*files, b"text"]))
    response, expected = predict(build_request(files)), model(images).numpy()
    np.testing.assert_allclose(response["scores"], expected, atol=1e-5)
    assert [label.decode() for label in response["label"]] == [NAMES[i] for i in expected.argmax(1)]


def test_large_request_runs_in_bounded_chunks(model, make_images, encode, tmp_path, monkeypatch):
    monkeypatch.setattr("keras_scaled.exporters.savedmodel._CHUNK_PIXELS", 4 * 16 * 16)
    images = make_images(10, (16, 16, 3)).astype("uint8")
    files = [encode(image, "PNG") for image in images]
    path = export_model(model, tmp_path).path
    v1 = tf.compat.v1
    options = v1.RunOptions(trace_level=v1.RunOptions.SOFTWARE_TRACE)
    with closing(v1.Session(graph=tf.Graph())) as session:
        signatures = v1.saved_model.load(session, ["serve"], str(path)).signature_def
        for name, batch in (("pixels", images), ("serving_default", files)):
            (inputs,) = signatures[name].inputs.values()
            output_name = signatures[name].outputs["scores"].name
            trace = v1.RunMetadata()
            scores = session.run(output_name, {inputs.name: batch}, options, trace)
            np.testing.assert_allclose(scores, model(images), atol=1e-5)
            nodes = (node for device in trace.step_stats.dev_stats for node in device.node_stats)
            shapes = [x.tensor_description.shape.dim for node in nodes for x in node.output]
            feature_maps = [dims for dims in shapes if [x.size for x in dims[1:]] == [8, 8, 8]]
            assert {dims[0].size for dims in feature_maps} == {4, 2}
        with pytest.raises(tf.errors.InvalidArgumentError, match="Image 5 is not a JPEG"):
            session.run(output_name, {inputs.name: [*files[:5], b"text"]}, options)


def test_warmup_requests_run(export_path, predict):
    records = tf.data.TFRecordDataset(str(export_path / "assets.extra/tf_serving_warmup_requests"))
    logs = map(prediction_log_pb2.PredictionLog.FromString, records.as_numpy_iterator())
    output_names = {
        log.predict_log.request.model_spec.signature_name: set(predict(log.predict_log.request))
        for log in logs
    }
    assert output_names == {"pixels": {"scores"}, "serving_default": {"scores", "label"}}


def test_labels_asset_has_one_line_per_class(export_path):
    assert (export_path / "assets/labels.txt").read_text("utf-8") == "daisy\nrosé\ntwo lines\n"


def test_graph_has_no_python_xla_or_training_state(export_path):
    graph = saved_model_utils.get_meta_graph_def(str(export_path), "serve").graph_def
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    assert not [node.op for node in nodes if "PyFunc" in node.op or "Random" in node.op]
    assert not [node.name for node in nodes if node.attr["_XlaMustCompile"].b]
    variables = [node for node in nodes if node.op == "VarHandleOp"]
    assert [node.attr["dtype"].type for node in variables] == [tf.string]  # the asset's path


def test_saved_model_cli_shows_signature(export_path, capsys):
    saved_model_cli._show_inputs_outputs(str(export_path), "serve", "serving_default")
    output = capsys.readouterr().out
    assert all(f"['{key}']" in output for key in ("image_bytes", "scores", "label"))


def test_publish_uses_next_version_number(tmp_path):
    for name in ("1", "007", "old", "new"):
        (tmp_path / name).mkdir()
    assert publish(tmp_path / "new", tmp_path) == tmp_path / "8"
    assert {path.name for path in tmp_path.iterdir()} == {"1", "007", "old", "8"}


SCRIPT = """
import os, signal, sys
import tensorflow as tf
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
import keras
from keras import layers
from keras_scaled.exporters.export import export_model

with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    model = keras.Sequential([
        keras.Input((8, 8, 4)),
        layers.Conv2D(8, 3, groups=2, bias_initializer="random_normal"),
        layers.BatchNormalization(synchronized=True),
        layers.Activation("relu"),
        layers.LayerNormalization(),
    ])
    print(export_model(model, sys.argv[1]).max_difference, flush=True)
# The last step of writing: a loadable model is on disk by then.
tf.io.TFRecordWriter = lambda path: os.kill(os.getpid(), signal.SIGKILL)
export_model(model, sys.argv[1])
"""


def test_mirrored_grouped_model_exports_without_onednn_and_kill_publishes_nothing(tmp_path):
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT, tmp_path],
        capture_output=True,
        text=True,
        env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": "0", "TMPDIR": str(tmp_path)},
    )
    assert process.returncode == -signal.SIGKILL, process.stderr
    assert json.loads(process.stdout) < 1e-4
    assert len(list(tmp_path.rglob("saved_model.pb"))) == 2
    assert [path.name for path in tmp_path.iterdir() if path.name.isdecimal()] == ["1"]
