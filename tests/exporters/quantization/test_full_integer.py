import zipfile

import keras
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import number_types, table
from keras import layers

import keras_scaled as ks
from keras_scaled.data.config import DataConfig
from keras_scaled.exporters.litert import convert_to_litert
from keras_scaled.exporters.litert_runtime import LiteRTRuntime
from keras_scaled.exporters.quantization import equalization, hard_activations
from keras_scaled.exporters.quantization.equalization import equalize_channels
from keras_scaled.exporters.quantization.full_integer import quantize_full_integer
from keras_scaled.exporters.quantization.graph import Graph
from keras_scaled.exporters.quantization.hard_activations import amplify_gates, decompose_hard_swish
from keras_scaled.exporters.quantization.ranges import collect_statistics
from keras_scaled.exporters.tracing import trace_model

SMALL = {"scaling": ks.Scaling(0.3, 0.25), "input_shape": (32, 32, 3), "small_images": True}


def skew_ranges(model, images):
    """Give early channels very different ranges, and fit batch normalization to `images`."""
    rng = np.random.default_rng(0)
    for batch_norm in (layer for layer in model.layers if hasattr(layer, "gamma")):
        batch_norm.momentum = 0.0
        if "stage1" in batch_norm.name:
            batch_norm.gamma.assign(np.exp(rng.normal(0, 1.5, batch_norm.gamma.shape)))
    model(images, training=True)
    return model


@pytest.mark.parametrize(
    ("builder", "options"),
    [
        (ks.EfficientNet, {}),
        (ks.MobileNet, {"version": 2}),
        (ks.MobileNet, {"version": 3, "variant": "small"}),
        (ks.ResNet, {"depth": 18}),
    ],
)
def test_equalization_preserves_outputs_and_all_families_quantize(builder, options, make_images):
    images = make_images(24, (32, 32, 3)).round()
    model = skew_ranges(builder(**options, **SMALL, classes=7, classifier_activation=None), images)
    content, expected = (
        convert_to_litert(trace_model(model, None, DataConfig())),
        model(images).numpy(),
    )
    floors = decompose_hard_swish(graph := Graph(content))
    amplify_gates(graph, stats := collect_statistics(graph, images))
    equalize_channels(graph, stats, floors)
    assert graph.serialize() != Graph(content).serialize()
    np.testing.assert_allclose(
        LiteRTRuntime(graph.serialize(), 1)(images)["scores"], expected, atol=1e-3
    )
    quantize_full_integer(graph := Graph(content), images)
    # A deep untrained network amplifies small errors far more than a trained one does.
    actual = LiteRTRuntime(graph.serialize(), 1)(images)["scores"]
    assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.8


@pytest.mark.parametrize("activation", ["silu", "hard_swish", "relu"])
def test_equalization_reduces_error_of_narrow_channels(activation, make_images, monkeypatch):
    images = make_images(24, (16, 16, 3)).round()
    stack = [keras.Input((16, 16, 3)), layers.Rescaling(1 / 128, -1), layers.Conv2D(16, 3)]
    stack += [layers.BatchNormalization(name="stage1"), layers.Activation(activation)]
    stack += [layers.DepthwiseConv2D(3), layers.BatchNormalization(), layers.Conv2D(8, 1)]
    model = skew_ranges(keras.Sequential(stack), images)
    content, expected = (
        convert_to_litert(trace_model(model, None, DataConfig())),
        model(images).numpy(),
    )
    errors = []
    for max_factor in (equalization.MAX_FACTOR, 1):  # A limit of 1 disables equalization.
        monkeypatch.setattr(equalization, "MAX_FACTOR", max_factor)
        quantize_full_integer(graph := Graph(content), images)
        errors.append((LiteRTRuntime(graph.serialize(), 1)(images)["scores"] - expected).std())
    assert errors[0] < min(errors[1] / 2, expected.std() / 15)


def test_gate_amplification_reduces_error_of_nearly_closed_gates(make_images, monkeypatch):
    images = make_images(24, (16, 16, 3)).round()
    pixels = keras.Input((16, 16, 3))
    maps = layers.Conv2D(8, 1, activation="relu")(layers.Rescaling(1 / 128, -1)(pixels))
    gate = layers.Conv2D(8, 1, activation="hard_sigmoid")
    gated = layers.Multiply()([maps, gate(layers.GlobalAveragePooling2D(keepdims=True)(maps))])
    projection = layers.Conv2D(4, 1)
    model = keras.Model(pixels, projection(gated))
    # One gate is open. The others are near 0.02, and the projection compensates for that.
    gate.set_weights([gate.kernel * 0.05, np.array([3, *[-2.88] * 7])])
    projection.kernel.assign(projection.kernel * np.float32([1, *[50] * 7])[:, None])
    content = convert_to_litert(trace_model(model, None, DataConfig()))
    errors = []
    for max_factor in (hard_activations.MAX_FACTOR, 1):  # A limit of 1 disables amplification.
        monkeypatch.setattr(hard_activations, "MAX_FACTOR", max_factor)
        quantize_full_integer(graph := Graph(content), images)
        scores = LiteRTRuntime(graph.serialize(), 1)(images)["scores"]
        errors.append(np.std(scores - model(images).numpy()))
    assert errors[0] < errors[1] / 3


def test_metadata_has_one_label_for_a_single_score(build_model, tmp_path):
    model = build_model(classes=1, activation="sigmoid")
    path = ks.export(model, tmp_path, "litert", ["no", "yes"])
    assert zipfile.Path(path, "labels.txt").read_text("utf-8") == "yes\n"
    assert path.with_suffix(".tflite.labels.txt").read_text() == "no\nyes\n"


def test_metadata_references_label_file(build_model, tmp_path):
    path = ks.export(build_model(), tmp_path, "litert", class_names=["é", "b", "c"])
    assert zipfile.Path(path, "labels.txt").read_text("utf-8") == "é\nb\nc\n"
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    (entry,) = (entry for entry in model.metadata if entry.name == b"TFLITE_METADATA")
    content = model.buffers[entry.buffer].data.tobytes()
    assert content[4:8] == b"M001"
    node = table.Table(content, int.from_bytes(content[:4], "little"))
    for slot in (3, 3, 6):  # the first subgraph, its first output, and that one's first file
        node = table.Table(content, node.Indirect(node.Vector(node.Offset(4 + 2 * slot))))
    assert node.String(node.Pos + node.Offset(4)) == b"labels.txt"
    assert node.GetSlot(8, 0, number_types.Int8Flags) == 2  # TENSOR_AXIS_LABELS
