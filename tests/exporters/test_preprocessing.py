"""An export preprocesses images as the model's training data did."""

import json

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers
from PIL import Image

import keras_scaled as ks
from keras_scaled.cli.main import main
from keras_scaled.data.config import DataConfig
from keras_scaled.exporters.decode import decode_request
from keras_scaled.models.provenance import infer_preprocessing

SIZE = (16, 16)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Noise, on which any two interpolations or JPEG decoders disagree."""
    directory = tmp_path_factory.mktemp("photos")
    rng = np.random.default_rng(0)
    for index in range(12):
        path = directory / "ab"[index % 2] / f"{index}.jpg"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (50, 41 + index, 3), np.uint8)).save(path)
    return directory


@pytest.fixture(scope="module")
def keras_dataset(photos):
    return keras.utils.image_dataset_from_directory(photos, image_size=SIZE, shuffle=False)


@pytest.fixture(scope="module")
def data(photos):
    return ks.load_data(photos, SIZE, crop=0.8, val_fraction=0.3)


def build_model(kind):
    if kind == "plain":
        stack = [layers.Rescaling(1 / 128, -1), layers.Flatten(), layers.Dense(2, "softmax")]
        return keras.Sequential([keras.Input((*SIZE, 3)), *stack])
    model = ks.NiN(unit="linear", scaling=ks.Scaling(1, 0.04), input_shape=(*SIZE, 3), classes=2)
    if kind == "wrapper":
        return keras.Model(model.input, layers.Dense(2, "softmax")(model.output))
    return model


def fit_model(model, *inputs, **options):
    model.compile(keras.optimizers.SGD(1e-4), "sparse_categorical_crossentropy", run_eagerly=True)
    model.fit(*inputs, verbose=0, shuffle=False, **options)
    return model


def serve_files(export_path, paths):
    loaded = tf.saved_model.load(str(export_path))
    return loaded.signatures["serving_default"](tf.stack(list(map(tf.io.read_file, paths))))


def get_interpolation(model):
    return infer_preprocessing(model)["interpolation"]


def test_served_scores_match_keras_loader(keras_dataset, tmp_path, capsys):
    model = fit_model(build_model("plain"), keras_dataset)
    served = serve_files(ks.export(model, tmp_path), keras_dataset.file_paths)
    np.testing.assert_allclose(served["scores"], model(next(iter(keras_dataset))[0]), atol=1e-5)
    assert "bilinear interpolation" in capsys.readouterr().err


def test_served_scores_match_load_data_with_its_crop(data, photos, tmp_path, capsys):
    derived = data.train.map(lambda x, y: (x, y)).take(1).cache().prefetch(1)
    fit_model(build_model("plain"), derived).save(tmp_path / "model.keras")
    paths = [str(photos / name) for name in data.splits["val"].names]
    served = serve_files(ks.export(tmp_path / "model.keras", tmp_path), paths)
    expected = ks.load(tmp_path / "model.keras")(next(iter(data.val))[0])
    np.testing.assert_allclose(served["scores"], expected, atol=1e-5)
    assert "bicubic interpolation" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["builder", "wrapper", "plain"])
def test_latest_fit_sets_interpolation_across_reloads(kind, data, keras_dataset, tmp_path):
    model = build_model(kind)
    path = tmp_path / "model.keras"
    steps = [(keras_dataset, "bilinear"), (data.train, "bicubic"), (keras_dataset, "bilinear")]
    for dataset, expected in steps:
        name = model.name
        fit_model(model, dataset.take(1), callbacks=[keras.callbacks.ModelCheckpoint(path)])
        assert model.name == name
        reloaded = keras.saving.load_model(path, compile=False)
        with_softmax = keras.Sequential([keras.Input((*SIZE, 3)), model, layers.Softmax()])
        candidates = (model, ks.load(path), reloaded, with_softmax)
        assert list(map(get_interpolation, candidates)) == [expected] * 4
        model = reloaded


def test_record_survives_weights_file_and_fit_on_arrays(keras_dataset, tmp_path):
    fit_model(build_model("builder"), keras_dataset).save_weights(tmp_path / "a.weights.h5")
    model = build_model("builder")
    assert get_interpolation(model) == "bicubic"
    model.load_weights(tmp_path / "a.weights.h5")
    fit_model(model, np.zeros((2, *SIZE, 3), "float32"), np.arange(2))
    assert get_interpolation(model) == "bilinear"


def test_first_fit_in_a_process_is_recorded(photos, python):
    code = """
import sys
import keras
import keras_scaled as ks
from keras_scaled.models.provenance import infer_preprocessing
model = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(2)])
model.compile("sgd", "sparse_categorical_crossentropy", run_eagerly=True)
model.fit(ks.load_data(sys.argv[1], 16).train, verbose=0)
print(infer_preprocessing(model)["interpolation"])
"""
    assert python(code, photos).strip() == "bicubic"


def test_unrelated_model_is_not_modified(data, keras_dataset):
    assert data.train is not None  # which installs the hook on keras.Model
    model = fit_model(build_model("plain"), keras_dataset)
    assert not {"save", "get_config", "fit"} & set(vars(model))


def test_argument_overrides_and_is_recorded(data, tmp_path, capsys, undisturbed):
    model = fit_model(build_model("plain"), data.train)
    path = ks.export(model, tmp_path, "onnx", interpolation="bilinear")
    properties = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    assert json.loads(properties["interpolation"]) == "bilinear"
    model.save(tmp_path / "model.keras")
    command = ["export", str(tmp_path / "model.keras"), f"--out={tmp_path}", "--format=litert"]
    assert main([*command, "--interpolation=bilinear", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["interpolation"] == "bilinear"
    for name in ("model.onnx.json", "model.tflite.json"):
        assert json.loads((tmp_path / name).read_text())["interpolation"] == "bilinear"
    with pytest.raises(ks.InputError, match=r"interpolation.*bicubic.*bilinear"):
        ks.export(model, tmp_path, interpolation="nearest")


@pytest.mark.parametrize(("color_mode", "channels"), [("rgb", 3), ("grayscale", 1)])
def test_bilinear_pixels_match_keras_loader(color_mode, channels, tmp_path):
    rgba = np.random.default_rng(0).integers(0, 256, (40, 30, 4), np.uint8)
    Image.fromarray(rgba[..., :3]).save(tmp_path / "0.jpg")
    Image.fromarray(rgba[..., 0]).save(tmp_path / "1.jpg", progressive=True)
    Image.fromarray(rgba).save(tmp_path / "2.png")
    Image.fromarray(rgba[..., 0].astype(np.uint16) * 16).save(tmp_path / "3.png")
    dataset = keras.utils.image_dataset_from_directory(
        tmp_path, labels=None, color_mode=color_mode, image_size=SIZE, shuffle=False
    )
    config = DataConfig(SIZE, interpolation="bilinear")
    decode = tf.function(lambda files: decode_request(files, channels, config), autograph=False)
    actual = decode(tf.stack(list(map(tf.io.read_file, dataset.file_paths))))
    expected = next(iter(dataset))
    np.testing.assert_array_equal(actual[:2], expected[:2])
    np.testing.assert_allclose(actual[2:], expected[2:], atol=1.001)  # libpng truncates
    content = (tmp_path / "0.jpg").read_bytes()
    with pytest.raises(tf.errors.InvalidArgumentError, match="Image 1 is damaged or cut short"):
        decode(tf.constant([content, content[:-500] + content[-2:], content, content]))
