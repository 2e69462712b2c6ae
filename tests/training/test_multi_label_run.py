"""A multi-label run on non-square images, from its label table to every export."""

import json
import re

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import keras_scaled as ks
from keras_scaled.cli.main import main
from keras_scaled.exporters import litert, onnx
from keras_scaled.recipe.files import read_recipe
from keras_scaled.runs.evaluate import evaluate_split, load_run_split
from keras_scaled.runs.explain import write_explanations

NAMES = ["blue", "green", "red"]
OVERRIDES = {"family": "resnet", "depth": 20, "scaling": {"depth": 0.3, "width": 0.5}, "crop": 0.9}
OVERRIDES |= {"image_size": [8, 20], "epochs": 8, "fit_head": True, "val_fraction": 0.2}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Each label is a bright patch in its own channel."""
    root, rng, rows = tmp_path_factory.mktemp("patches"), np.random.default_rng(0), []
    for index in range(128):
        pixels, tags = rng.integers(0, 80, (16, 44, 3), np.uint8), []
        for channel, name in enumerate(reversed(NAMES)):
            if index >> channel & 1:
                left = rng.integers(4, 28)
                pixels[2:14, left : left + 12, channel] += 170
                tags.append(name)
        Image.fromarray(pixels).save(root / f"{index}.png")
        rows.append(f"{index}.png,{'|'.join(tags) or 'none'},{'test' if index < 24 else 'train'}")
    (root / "labels.csv").write_text("\n".join(["file,tags,split", *rows]))
    return root


@pytest.fixture(scope="module")
def run(tiny_recipe, table, tmp_path_factory):
    return ks.train(tiny_recipe, table, tmp_path_factory.mktemp("run"), **OVERRIDES)


def test_evaluate_reproduces_the_reported_metrics(run, capsys, undisturbed):
    assert (run.class_names, run.image_size) == (NAMES, [8, 20])
    assert run.test_map > 0.95
    for split in ("val", "test"):
        result = evaluate_split(run, load_run_split(run, None, split))
        assert result["accuracy"] == pytest.approx(getattr(run, f"{split}_accuracy"))
        assert result["mean_average_precision"] == pytest.approx(getattr(run, f"{split}_map"))
    assert [x["support"] for x in result["classes"].values()] == [12, 12, 12]
    assert main(["evaluate", str(run.path)]) == 0
    assert f"Mean average precision {run.test_map:.1%}" in capsys.readouterr().out
    assert f"precision</dt><dd>{run.test_map:.1%}" in (run.path / "report.html").read_text()


def test_stored_recipe_returns_the_finished_run(run):
    assert ks.train(run.path / "recipe.toml", out=run) == run


def test_every_export_agrees_with_predict(run, table, tmp_path):
    files = [table / f"{index}.png" for index in range(8)]
    records = list(ks.predict(run, files))
    scores = np.array([list(record["scores"].values()) for record in records])
    assert (records[0]["labels"], records[5]["label"]) == ([], "blue;red")
    serve = tf.saved_model.load(str(run.path / "serving/1"))
    served = serve.signatures["serving_default"](tf.constant([x.read_bytes() for x in files]))
    np.testing.assert_allclose(served["scores"], scores, atol=1e-4)
    assert [x.decode() for x in served["label"].numpy()] == [x["label"] for x in records]
    np.testing.assert_array_equal(served["present"], scores >= run.thresholds)

    split = load_run_split(run, None, "test")
    pixels = split.images([split.names.index(file.name) for file in files]).astype("float32")
    for name, runtime in (("litert", litert), ("onnx", onnx)):
        path = ks.export(ks.load(run), tmp_path, name)
        assert (
            json.loads(path.with_name(f"{path.name}.json").read_text())["thresholds"]
            == run.thresholds
        )
        with runtime.load(path) as score:
            np.testing.assert_allclose(score(pixels), scores, atol=1e-4)


def test_explain_draws_a_map_per_label(run, table, tmp_path):
    one, three = (
        Image.open(x["overlay"])
        for x in write_explanations([run], [table / "1.png", table / "7.png"], tmp_path)
    )
    assert three.width - one.width == pytest.approx(2 * 224 * 20 / 8, abs=20)  # two more maps


def test_load_data_yields_float_multi_hot_labels(table):
    data = ks.load_data(table, (8, 20), balance=True)
    images, labels = next(iter(data.train))
    assert (data.multi_label, images.shape, labels.shape) == (True, (32, 8, 20, 3), (32, 3))
    assert labels.dtype == tf.float32


def test_class_map_head_is_rejected(tiny_recipe, table, tmp_path):
    with pytest.raises(ks.InputError, match="multi-label"):
        ks.train(tiny_recipe, table, tmp_path)


@pytest.mark.parametrize("size", ["64x128", "64, 128", (64, 128)])
def test_scaling_preserves_the_aspect_ratio(size):
    recipe = read_recipe("finetune", {"image_size": size, "alpha": 1, "beta": 1, "gamma": 1.5})
    assert recipe.get_spec().shape == (96, 192, 3)
    assert recipe.data_config.size == (96, 192)


@pytest.mark.parametrize("size", [[64], [64, 0], "wide", [1, 2, 3]])
def test_invalid_image_sizes_are_rejected(size):
    with pytest.raises(ks.InputError, match=re.escape("image_size must be")):
        read_recipe("finetune", {"image_size": size})
