"""Warm starts from another run, and the metadata that a model keeps outside its run."""

import json
import shutil
from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import keras_scaled as ks
from keras_scaled.runs.evaluate import load_run_split
from keras_scaled.runs.explain import write_explanations
from keras_scaled.tasks.metrics import Evaluation
from keras_scaled.training.step import assign_variables, read_variables
from tests.training.stages import build_trainer, create_loop, run_steps, run_training

RESNET = {"family": "resnet", "depth": 20, "scaling": {"depth": 0.3, "width": 0.3}, "crop": 0.9}


@pytest.fixture(scope="module")
def photos(stripes, tmp_path_factory):
    """Grayscale 16-bit PNGs with 12-bit values."""
    root, data = tmp_path_factory.mktemp("photos"), np.load(stripes)
    for index, (image, label) in enumerate(zip(data["x_train"], data["y_train"], strict=True)):
        (root / "abc"[label]).mkdir(exist_ok=True)
        Image.fromarray(image[..., 0] * np.uint16(16)).save(root / "abc"[label] / f"{index}.png")
    return root


@pytest.fixture(scope="module")
def first_run(tiny_recipe, photos, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return ks.train(tiny_recipe, photos, out, val_fraction=0.3, **RESNET)


def build_resnet(recipe, data, **overrides):
    return build_trainer(recipe, **RESNET | {"data": data} | overrides)


def get_names(run, split):
    return set(load_run_split(run, None, split).names)


def test_evaluation_excludes_the_training_images_of_initial_weights(
    first_run, tiny_recipe, photos, tmp_path
):
    shutil.copy(first_run.path / "model.keras", tmp_path / "copy.keras")
    ks.load(first_run).save_weights(weights_path := tmp_path / "copy.weights.h5")
    ks.load(first_run).load_weights(weights_path)
    for weights in (
        first_run,
        first_run.path / "model.keras",
        tmp_path / "copy.keras",
        weights_path,
    ):
        splits = build_resnet(tiny_recipe, photos, weights=weights, seed=1)[1].data.splits
        assert set(splits["val"].names) < get_names(first_run, "val")

    # The second run also excludes the first run's training images from evaluation.
    subset = shutil.copytree(
        photos, tmp_path / "subset", ignore=shutil.ignore_patterns("*[0-6].png")
    )
    second_run = ks.train(
        tiny_recipe, subset, tmp_path / "second", weights=first_run, epochs=1, **RESNET
    )
    scored = set(load_run_split(second_run, photos, None).names)
    assert scored == get_names(first_run, "val") - get_names(second_run, "train")

    shutil.copytree(subset, tmp_path / "split/train")
    for name in get_names(first_run, "train") - get_names(second_run, "train"):
        (tmp_path / "split/test" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(photos / name, tmp_path / "split/test" / name)
    assert (
        "test"
        not in build_resnet(tiny_recipe, tmp_path / "split", weights=second_run)[1].data.splits
    )
    for name in get_names(second_run, "val"):
        (subset / name).unlink()
    with pytest.raises(ks.InputError, match="none is left to validate"):
        build_resnet(tiny_recipe, subset, weights=second_run)


def test_head_is_remapped_by_class_name(first_run, tiny_recipe, photos, tmp_path, monkeypatch):
    expected_head = ks.load(first_run).get_layer("predictions").get_weights()
    for weights in (first_run, first_run.path / "model.keras"):
        trainer, pipeline = build_resnet(tiny_recipe, photos, weights=weights, fit_head=True)
        monkeypatch.setattr(trainer, "train_step", lambda *_: np.zeros(2))
        run_training(trainer, pipeline, tmp_path)
        (tmp_path / "checkpoint.npz").unlink()
        np.testing.assert_equal(read_variables(trainer.model.head_weights), expected_head)
    images, labels = np.random.default_rng(0).random((6, 4, 4)), np.arange(6) % 3
    for classes, expected in (
        (["c", "a", "b"], expected_head[0][:, [2, 0, 1]]),
        (["x", "y", "z"], 0),
    ):
        np.savez(tmp_path / "other.npz", x_train=images, y_train=labels, class_names=classes)
        head = build_resnet(tiny_recipe, tmp_path / "other.npz", weights=first_run)[
            0
        ].model.head_weights
        np.testing.assert_array_equal(head[0], expected)


@pytest.mark.parametrize(("losses", "fraction"), [((2, 1), 0.5), ((1, 2), 1)])
def test_warm_start_selects_interpolated_weights_by_val_loss(
    first_run, tiny_recipe, photos, tmp_path, monkeypatch, losses, fraction
):
    trainer, pipeline = build_resnet(tiny_recipe, photos, weights=first_run, steps=1)
    losses = iter(losses)
    initial_weights = read_variables(trainer.weights)

    def increment_weights(*_):
        assign_variables(trainer.weights, [weight + 1 for weight in initial_weights])
        return np.zeros(2)

    monkeypatch.setattr(trainer, "train_step", increment_weights)
    monkeypatch.setattr(
        trainer, "evaluate", lambda *_, **__: Evaluation(*np.full((4, 1), next(losses)))
    )
    run_training(trainer, pipeline, tmp_path)
    for actual, weight in zip(read_variables(trainer.weights), initial_weights, strict=True):
        np.testing.assert_allclose(actual, weight + fraction, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("growth", [{"depth": 0.6, "width": 0.3}, {"depth": 0.3, "width": 1}])
def test_grown_layers_are_trained_in_frozen_stages(first_run, tiny_recipe, photos, growth):
    frozen = {"train_stages": 1, "freeze_norm": True, "weight_decay": 0}
    trainer, pipeline = build_resnet(
        tiny_recipe, photos, weights=first_run, scaling=growth, **frozen
    )
    model = trainer.model.network
    before = {weight.path: weight.numpy() for weight in model.weights}
    run_steps(trainer, pipeline, 3)
    changed = {w.path for w in model.weights if (w.numpy() != before[w.path]).any()}
    assert not {path for path in changed if path.startswith("stem") or "block1_1_bn" in path}
    if growth["width"] == 1:
        assert model.get_layer("stage1_block1_1_conv").kernel.numpy()[:, :, -1, 0].any()
    else:
        assert {path for path in before if "_block2_" in path} <= changed
        assert not {path for path in changed if path.startswith(("stage1_block1", "stage2_block1"))}


def test_predict_and_savedmodel_use_the_stored_pixel_range(first_run, photos, tmp_path):
    samples = np.asarray(Image.open(photos / "a/0.png")) // 20
    Image.fromarray(samples).save(tmp_path / "dark.png")
    Image.fromarray(np.uint8(np.rint(samples * (255 / 4095)))).save(tmp_path / "bytes.png")
    dark, rescaled = ks.predict(first_run, [tmp_path / "dark.png", tmp_path / "bytes.png"])
    served = tf.saved_model.load(first_run.path / "serving/1").signatures["serving_default"]
    scores = served(tf.constant([(tmp_path / "dark.png").read_bytes()]))["scores"]
    assert (
        dark["score"] == pytest.approx(rescaled["score"]) == pytest.approx(np.max(scores), abs=1e-5)
    )


def test_model_keeps_its_classes_and_crop_outside_its_run(first_run, tmp_path):
    shutil.copy(first_run.path / "model.keras", tmp_path / "copy.keras")
    ks.grow(ks.load(first_run), scaling=ks.Scaling(0.6, 0.3)).save(tmp_path / "grown.keras")
    assert keras.saving.load_model(tmp_path / "grown.keras").output_shape == (None, 3)

    def export_metadata(source, **options):
        path = ks.export(source, tmp_path / "model.tflite", "litert", **options)
        assert path.with_suffix(".tflite.labels.txt").read_text() == "a\nb\nc\n"
        return json.loads(path.with_suffix(".tflite.json").read_text())

    for source in (ks.load(first_run), tmp_path / "copy.keras", tmp_path / "grown.keras"):
        metadata = export_metadata(source)
        assert (metadata["crop"], metadata["levels"]) == (0.9, {"whole": [0, 4095]})
    assert export_metadata(first_run, crop=None)["crop"] is None
    for int8, cause in ((False, "Only int8"), (True, "no file or directory")):
        with pytest.raises(ks.InputError, match=cause):
            export_metadata(first_run, validation="missing", int8=int8)


def test_explain_handles_extreme_aspect_ratios_without_a_crop(first_run, tmp_path):
    for size in ((3000, 1), (1, 3000)):
        Image.new("RGB", size).save(tmp_path / f"{size[0]}.png")
    uncropped = replace(first_run, crop=None)
    rows = list(write_explanations([uncropped], sorted(tmp_path.glob("*.png")), tmp_path / "out"))
    assert [Image.open(row["overlay"]).height > 224 for row in rows] == [True, True]


def test_classes_can_be_added_and_removed(first_run, tiny_recipe, photos, tmp_path):
    kernel, bias = ks.load(first_run).get_layer("predictions").get_weights()
    for old, new in (("c", "c"), ("a", "b2"), ("b", "b")):
        shutil.copytree(photos / old, tmp_path / new)
    shutil.copytree(tmp_path / "b2", tmp_path / "z", ignore=shutil.ignore_patterns("*[1-9].png"))
    for file in (tmp_path / "z").iterdir():
        Image.open(file).rotate(90).save(file)
        (tmp_path / "b2" / file.name).unlink()
    trainer, pipeline = build_resnet(tiny_recipe, tmp_path, weights=first_run, fit_head=True)
    assert pipeline.data.class_names == ["b", "b2", "c", "z"]
    loop = create_loop(trainer, pipeline, tmp_path)
    head = read_variables(trainer.model.head_weights)
    np.testing.assert_equal([head[0][:, [0, 2]], head[1][[0, 2]]], [kernel[:, 1:], bias[1:]])
    assert not np.allclose(head[0][:, 1], head[0][:, 3])
    np.testing.assert_equal(loop._initial_weights[-2:], head)
