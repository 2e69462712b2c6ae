"""The balanced objective, `min_recall` and cross-validation, through `train` and `evaluate`."""

import csv
import json

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import keras_scaled as ks
from keras_scaled.cli.main import main
from keras_scaled.exporters import litert, onnx
from keras_scaled.recipe.files import read_recipe, to_toml
from keras_scaled.recipe.overrides import parse_override
from keras_scaled.training import cross_validation

NETWORK = {"family": "resnet", "depth": 20, "scaling": {"depth": 0.3, "width": 0.5}}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """A table of noise images, three for each part. A defect is redder, with overlap."""
    root, rng = tmp_path_factory.mktemp("parts"), np.random.default_rng(0)
    rows = ["file,label,patient,split"]
    for index in range(420):
        is_test = index >= 300
        is_defect = index >= 360 if is_test else index < 30
        red = rng.normal(25 * is_defect, 12)
        pixels = rng.integers(70, 130, (16, 16, 3)) + np.array([red, 0, 0])
        Image.fromarray(pixels.astype(np.uint8)).save(root / f"{index}.png")
        label, split = "defect" if is_defect else "good", "test" if is_test else "train"
        rows.append(f"{index}.png,{label},p{index // 3},{split}")
    (root / "labels.csv").write_text("\n".join(rows))
    return root


@pytest.fixture(scope="module")
def train_probe(tiny_recipe, photos, tmp_path_factory):
    """Return a function that trains a linear probe on fixed random features."""
    path = tmp_path_factory.mktemp("initial") / "initial.weights.h5"
    model, rng = ks.ResNet(20, scaling=ks.Scaling(0.3, 0.5)), np.random.default_rng(0)
    for weight in model.weights:
        if weight.name == "kernel":
            weight.assign(rng.normal(0, np.prod(weight.shape[:-1]) ** -0.5, weight.shape))
    model.save_weights(path)
    keys = NETWORK | dict.fromkeys(("fit_head", "probe_first", "refit_head", "freeze_norm"), True)
    keys |= {"weights": path, "train_stages": 0}

    def train(**overrides):
        return ks.train(tiny_recipe, photos, tmp_path_factory.mktemp("run"), **keys | overrides)

    return train


@pytest.fixture(scope="module")
def balanced(train_probe):
    return train_probe()


@pytest.fixture(scope="module")
def sensitive(train_probe):
    return train_probe(min_recall={"defect": 0.95})


def get_recall(run):
    return run.metrics["test"]["classes"]["defect"]["recall"]


def read_folds(run):
    with (run.path / "folds.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def assert_groups_share_folds(rows, fold_count):
    assert len({row["file"] for row in rows}) == len(rows) == 300
    pairs = {(int(row["file"].removesuffix(".png")) // 3, row["fold"]) for row in rows}
    assert (len(pairs), len({fold for _, fold in pairs})) == (100, fold_count)


def test_uneven_classes_get_the_balanced_objective(balanced, sensitive, train_probe):
    plain = train_probe(objective="accuracy", folds=0)
    assert (balanced.objective, plain.objective) == ("balanced_accuracy", "accuracy")
    assert plain.cv_accuracy is None
    assert get_recall(plain) + 0.15 < get_recall(balanced) < get_recall(sensitive)
    assert get_recall(sensitive) >= 0.9


def test_default_folds_predict_every_image_and_keep_groups(balanced):
    rows = read_folds(balanced)
    assert_groups_share_folds(rows, 10)
    result = json.loads((balanced.path / "result.json").read_text())
    assert result["cv_accuracy"] == np.mean([row["label"] == row["prediction"] for row in rows])
    assert result["cv_interval"][0] < result["cv_accuracy"] < result["cv_interval"][1]
    assert "Precision-recall curves" in (balanced.path / "report.html").read_text()


def test_top_score_of_every_export_is_the_operating_point(sensitive, photos, tmp_path):
    files = [photos / f"{index}.png" for index in range(300, 420)]
    expected = [sensitive.class_names.index(x["label"]) for x in ks.predict(sensitive, files)]
    assert np.mean(np.array(expected[60:]) == 0) == get_recall(sensitive)
    served = tf.saved_model.load(str(sensitive.path / "serving/1"))
    outputs = served.signatures["serving_default"](tf.constant([x.read_bytes() for x in files]))
    assert np.argmax(outputs["scores"], 1).tolist() == expected
    pixels = np.float32([Image.open(file) for file in files])
    for name, runtime in (("litert", litert), ("onnx", onnx)):
        with runtime.load(ks.export(sensitive, tmp_path, name)) as score:
            assert np.argmax(score(pixels), 1).tolist() == expected


def test_runs_are_compared_on_the_same_images(balanced, sensitive, photos, capsys, undisturbed):
    result = ks.evaluate([balanced, sensitive])
    assert [x["accuracy"] for x in result["runs"]] == [
        x.test_accuracy for x in (balanced, sensitive)
    ]
    files = [photos / f"{index}.png" for index in range(300, 420)]
    pairs = zip(ks.predict(balanced, files), ks.predict(sensitive, files), files, strict=True)
    expected = {file.name for a, b, file in pairs if a["label"] != b["label"]}
    assert {x["file"] for x in result["disagreements"]} == expected != set()
    assert main(["evaluate", str(balanced.path), str(sensitive.path)]) == 0
    assert f"differ on {len(expected)} images" in capsys.readouterr().out


def test_trained_folds_resume_and_end_with_a_model_of_all_images(
    tiny_recipe, photos, tmp_path, monkeypatch
):
    keys = NETWORK | {"folds": 3, "epochs": 1, "batch_size": 32}
    expected = ks.train(tiny_recipe, photos, tmp_path / "whole", **keys)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(cross_validation.FoldTrainer, "train_on_all", lambda _: 1 / 0)
        ks.train(tiny_recipe, photos, tmp_path / "resumed", **keys)
    assert len(list(tmp_path.glob("resumed/folds/*/checkpoint.npz"))) == 2
    run = ks.train(tiny_recipe, photos, tmp_path / "resumed", **keys)
    assert read_folds(run) == read_folds(expected)
    assert_groups_share_folds(read_folds(run), 3)
    assert ks.evaluate(run)["accuracy"] == run.test_accuracy
    assert not (run.path / "folds").exists()
    with pytest.raises(ks.InputError, match="trained on all these images"):
        ks.evaluate(run, split="val")


def test_monitor_selects_the_epoch_by_a_macro_metric(tiny_recipe, photos, tmp_path):
    run = ks.train(tiny_recipe, photos, tmp_path, monitor="roc_auc", epochs=3, **NETWORK)
    with (run.path / "history.csv").open() as file:
        values = [float(row["val_roc_auc"]) for row in csv.DictReader(file)]
    assert values[run.best_epoch - 1] == max(values)
    assert run.metrics["val"]["roc_auc"] == pytest.approx(max(values), abs=0.02)


@pytest.mark.parametrize(
    "text", ['min_recall={"v1.2"=0.9}', 'min_recall={"v1.2": 0.9}', "min_recall.v1.2=0.9"]
)
def test_min_recall_is_read_in_each_spelling(text, tmp_path):
    recipe = read_recipe("finetune", dict([parse_override(text)]))
    assert recipe.min_recall == {"v1.2": 0.9}
    (tmp_path / "copy.toml").write_text(to_toml(recipe))
    assert read_recipe(tmp_path / "copy.toml") == recipe


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"min_recall": {"defects": 0.9}}, "names 'defects', but the classes are"),
        ({"min_recall": {"defect": 90}}, "less than 1"),
        ({"min_recall": 0.9}, "needs a class"),
        ({"folds": 1}, "at least 2"),
    ],
)
def test_invalid_min_recall_is_refused(train_probe, overrides, message):
    with pytest.raises(ks.InputError, match=message):
        train_probe(**overrides)
