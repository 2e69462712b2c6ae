import importlib
import json
import os
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_scaled as ks
from keras_scaled.data.config import DataConfig
from keras_scaled.errors import InputError
from keras_scaled.exporters import folding, litert
from keras_scaled.exporters.export import FORMATS, export_model
from keras_scaled.models.applications import AnyNet, EfficientNet, MobileNet, NiN, ResNet

SHAPE = (33, 33, 3)
SMALL = {"input_shape": SHAPE, "classes": 5}
FAMILIES = {
    "efficientnet": lambda: EfficientNet(-6, **SMALL),
    "mobilenet": lambda: MobileNet(2, phi=-8, **SMALL),
    "efficientnet_v2": lambda: ks.EfficientNetV2(scaling=ks.Scaling(0.1, 0.2), **SMALL),
    "mobilenet3": lambda: MobileNet(3, variant="small", phi=-8, **SMALL),
    "resnet": lambda: ResNet(18, phi=-8, **SMALL),
    "resnet-option-a": lambda: ResNet(20, phi=-6, shortcut="pad", **SMALL),
    "nin": lambda: NiN(phi=-8, unit="maxout", head="dense", batch_norm=True, **SMALL),
    "anynet": lambda: AnyNet([(1, 8, 1, 1), (1, 16, 2, 2), (1, 24, 1, 8), (1, 64, 1, 4)], **SMALL),
}


@pytest.fixture(scope="module", params=FAMILIES)
def family_model(request, randomize_weights):
    keras.utils.set_random_seed(0)
    return randomize_weights(FAMILIES[request.param]())


@pytest.mark.parametrize("format", FORMATS)
def test_all_families_match_keras_in_all_formats(family_model, format, make_images, tmp_path):
    path = export_model(family_model, tmp_path, format).path
    images = make_images(3, SHAPE, seed=3)
    expected = family_model(images).numpy()
    assert np.ptp(expected, axis=0).max() > 1e-3, "the scores must depend on the image"
    with importlib.import_module(f"keras_scaled.exporters.{format}").load(path) as scorer:
        np.testing.assert_allclose(scorer(images), expected, atol=1e-4)
        np.testing.assert_allclose(scorer(images[:1]), expected[:1], atol=1e-4)


@pytest.mark.parametrize(("format", "name"), [("litert", "a.tflite"), ("onnx", "a.onnx")])
def test_single_file_export_is_verified_and_has_sidecars(
    build_model, tmp_path, capsys, format, name
):
    model = build_model((None, None, 1))
    options = {
        "class_names": ["x", "y", "z"],
        "data_config": DataConfig(crop=0.9),
        "image_size": (8, 10),
    }
    exported = export_model(model, tmp_path / "new" / name, format, **options)
    assert exported.path == tmp_path / "new" / name
    assert exported.bytes == exported.path.stat().st_size
    assert exported.max_difference < 1e-5
    assert f"{exported.latency_ms:.2f} ms" in exported.summary
    sidecars = {path.name: path for path in exported.path.parent.iterdir() if path != exported.path}
    assert sidecars.pop(f"{name}.labels.txt").read_text() == "x\ny\nz\n"
    metadata = json.loads(sidecars.pop(f"{name}.json").read_text())
    assert metadata == {
        "format": 1,
        "input_shape": [8, 10, 1],
        "crop": 0.9,
        "interpolation": "bicubic",
    }
    assert not sidecars
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(("activation", "threshold"), [("sigmoid", 0.5), (None, 0)])
def test_single_output_is_binary_classifier(
    build_model, make_images, encode, tmp_path, activation, threshold
):
    model = build_model(classes=1, activation=activation)
    images = make_images(9, (16, 16, 3)).astype("uint8")
    scores = model(images).numpy()[:, 0]
    logits = np.log(scores / (1 - scores)) if activation else scores
    model.layers[-1].bias.assign_sub([np.sort(logits)[3:5].mean()])
    path = export_model(model, tmp_path, class_names=["no", "yes"]).path
    files = tf.constant([encode(image, "PNG") for image in images])
    labels = tf.saved_model.load(str(path)).signatures["serving_default"](files)["label"].numpy()
    assert list(labels) == [b"yes" if score > threshold else b"no" for score in model(images)[:, 0]]
    assert list(labels).count(b"yes") == 5


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.json", "model.onnx.labels.txt"])
def test_export_does_not_overwrite_unrelated_file(build_model, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"{name} is not from an earlier export"):
        export_model(build_model(), tmp_path, "onnx")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "mine"}


@pytest.mark.parametrize("format", FORMATS)
def test_path_may_contain_glob_and_non_utf8_characters(build_model, tmp_path, format):
    directory, model = tmp_path / os.fsdecode(b"Flowers [2027] caf\xe9*"), build_model()
    for _ in range(2):
        assert export_model(model, directory, format).path.exists()


def test_backbone_exports_features_without_label(tmp_path):
    model = ResNet(20, phi=-6, include_top=False, input_shape=(16, 16, 1))
    loaded = tf.saved_model.load(str(export_model(model, tmp_path).path))
    outputs = loaded.signatures["serving_default"].structured_outputs
    assert {key: tuple(spec.shape) for key, spec in outputs.items()} == {
        "scores": model.output_shape
    }


def build_linear_classifier(kernel):
    model = keras.Sequential([keras.Input((32, 32, 3)), layers.Flatten(), layers.Dense(16)])
    model.layers[-1].kernel.assign(kernel)
    return model


def test_int8_quarters_size_and_reports_accuracies(make_images, tmp_path):
    model = build_linear_classifier(np.random.default_rng(0).normal(0, 1e-4, (3072, 16)))
    images = np.random.default_rng(1).uniform(-255, 255, (40, 32, 32, 3)).astype("float32")
    scores = model(images).numpy()
    confident = np.argsort(np.diff(np.sort(scores))[:, -1])[-20:]
    labels = (scores[confident].argmax(1) + (np.arange(20) < 5)) % 16
    validation = tf.data.Dataset.from_tensor_slices((images[confident], labels)).batch(8)
    exported = export_model(model, tmp_path, "litert", int8=True, validation=validation)
    assert (exported.float_accuracy, exported.int8_accuracy) == (0.75, 0.75)
    assert exported.bytes < 0.27 * 4 * model.count_params()
    with litert.load(exported.path) as scorer:
        np.testing.assert_allclose(scorer(images), scores, atol=0.05)


def test_int8_accuracy_loss_writes_nothing(make_images, tmp_path):
    kernel = np.random.default_rng(0).normal(0, 1e-3, (3072, 16))
    kernel[0] = 1  # sets every scale, so that all the other weights round to zero
    model, images = build_linear_classifier(kernel), make_images(20, (32, 32, 3))
    validation = [(images, np.eye(16)[model(images).numpy().argmax(1)])]
    with pytest.raises(InputError, match=r"20 validation images from 100\.00% to"):
        export_model(model, tmp_path / "a/b", "litert", int8=True, validation=validation)
    assert not list(tmp_path.iterdir())


class Noisy(layers.Layer):
    def call(self, x):
        return x + tf.random.normal(tf.shape(x), stddev=50)


@pytest.mark.parametrize(
    ("layer", "message"), [(Noisy(), "differs from the model"), (layers.Rescaling(np.nan), "NaN")]
)
def test_failed_verification_publishes_nothing(layer, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export_model(keras.Sequential([keras.Input((4, 4, 2)), layer]), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("out", {"format": "tflite"}, "choose from savedmodel, litert, onnx"),
        ("out.onnx", {}, "named like onnx"),
        ("out", {"int8": True}, "litert"),
        ("out", {"format": "litert", "int8": True}, "needs validation"),
        ("out", {"class_names": ["a", "b"]}, "2 class_names, but the model gives 3 scores"),
        ("out", {"class_names": "abc"}, "not one string"),
        ("out", {"image_size": 20}, "does not fit"),
        ("out", {"crop": 224}, "share of the short side"),
        ("file", {}, "is a file"),
        ("file/out", {}, "Not a directory"),
    ],
)
def test_invalid_options_raise(build_model, tmp_path, path, options, message):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=message):
        ks.export(build_model(), tmp_path / path, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_unsupported_models_raise(build_model, tmp_path):
    dynamic = build_model((None, None, 3))
    two_outputs = keras.Model(dynamic.inputs, [layer.output for layer in dynamic.layers[:2]])
    cases = (dynamic, "image_size"), (two_outputs, "one output"), ("a.keras", "Functional")
    for model, message in cases:
        with pytest.raises(InputError, match=message):
            export_model(model, tmp_path)


@pytest.mark.parametrize(("format", "package"), [("onnx", "tf2onnx"), ("onnx", "onnxruntime")])
def test_missing_extra_error_has_install_command(
    build_model, tmp_path, monkeypatch, format, package
):
    for name in [name for name in sys.modules if name.startswith(f"{package}.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"keras_scaled.exporters.{format}", raising=False)
    with pytest.raises(InputError, match=rf'pip install "\.\[{format}\]"'):
        export_model(build_model(), tmp_path, format)


@pytest.mark.parametrize(("format", "name"), [("litert", "LiteRT"), ("onnx", "ONNX")])
def test_unsupported_op_error_names_op(tmp_path, format, name):
    model = keras.Sequential([keras.Input((4, 4, 3)), layers.Lambda(tf.math.bessel_i0e)])
    with pytest.raises(InputError, match=f"{name} cannot run this model.*BesselI0e"):
        export_model(model, tmp_path, format)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("factor", "bias"), [(1e-12, 0), (1, 30)])
def test_verification_detects_error_under_constant_or_saturated_scores(
    build_model, tmp_path, monkeypatch, factor, bias
):
    model, read = build_model(), folding._to_numpy
    head = model.layers[-1]
    head.set_weights([factor * head.get_weights()[0], np.array([0, 0, bias])])
    assert 0 <= export_model(model, tmp_path).max_difference < 1e-4
    monkeypatch.setattr(
        folding, "_to_numpy", lambda x, *args: read(x, *args) * (1 + (x is head.kernel))
    )
    with pytest.raises(InputError, match="differs from the model"):
        export_model(model, tmp_path)
