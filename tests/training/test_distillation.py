"""Knowledge distillation."""

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import keras_scaled as ks
from keras_scaled.data.batches import training_batches
from keras_scaled.runs.evaluate import load_run_split
from keras_scaled.training.head_fitting import extract_sample
from keras_scaled.training.results import create_metadata
from keras_scaled.training.step import read_variables
from tests.training.stages import build_trainer, create_loop, run_steps, run_training

CROPS = {"augment.crop": "resized", "augment.min_area": 0.5, "augment.flip": True}


@pytest.fixture(scope="module")
def teacher(tiny_recipe, tmp_path_factory):
    out = tmp_path_factory.mktemp("teacher")
    return ks.train(tiny_recipe, out=out, image_size=24, val_fraction=0.3, scaling={"width": 0.1})


@pytest.mark.parametrize("crop", ["none", "pad", "resized"])
def test_teacher_maps_are_cropped_and_flipped_with_their_images(crop, tmp_path):
    """Each target is a downsampled copy of its image, so the two must match after augmentation."""
    y, x = np.mgrid[:32, :32]
    ramps = np.stack([np.stack([6 * x + n, 6 * y + n, 0 * x + 8 * n], -1) for n in range(20)])
    np.savez(tmp_path / "ramps.npz", x_train=ramps.astype(np.uint8), y_train=np.arange(20) % 2)
    augmentation = ks.Augmentation(crop=crop, min_area=0.2, flip=True)
    split = ks.load_data(tmp_path / "ramps.npz", 32, augmentation=augmentation).splits["train"]

    def downsample(images):
        return tf.nn.avg_pool2d(tf.cast(images, tf.float32), 4, 4, "VALID")

    maps, order = downsample(split.images(range(len(split)))), {"seed": 0, "start": 0, "stop": 3}
    batches = training_batches(
        split, size=32, batch_size=8, augmentation=augmentation, maps=maps, **order
    )
    for images, _, targets in batches:
        np.testing.assert_allclose(
            targets[:, 1:-1, 1:-1], downsample(images)[:, 1:-1, 1:-1], atol=4
        )


@pytest.mark.parametrize(
    "augment", [CROPS, {"augment.randaugment": 1}], ids=["precomputed", "online"]
)
def test_distillation_loss_decreases(tiny_recipe, teacher, augment, tmp_path):
    trainer, pipeline = build_trainer(tiny_recipe, teacher=teacher, optimizer="adamw", **augment)
    assert trainer.teacher.is_precomputed == (augment is CROPS)
    images = tf.cast(pipeline.data.splits["val"].images(range(8)), tf.float32)

    def compute_distillation_loss():
        maps = trainer.model.compute_logits_and_maps(images, training=True)[1]
        return np.mean(
            trainer.projection.compute_losses(maps, trainer.teacher.compute_features(images))
        )

    create_loop(trainer, pipeline, tmp_path)
    before = compute_distillation_loss()
    run_steps(trainer, pipeline, 40, 0.02)
    assert compute_distillation_loss() < before / 2


def test_distillation_resumes_exactly(tiny_recipe, teacher, tmp_path):
    def train_until(directory, fraction):
        directory.mkdir(exist_ok=True)
        trainer, pipeline = build_trainer(tiny_recipe, teacher=teacher, **CROPS)
        run_training(trainer, pipeline, directory, fraction)
        return read_variables(trainer.state)

    train_until(tmp_path / "stopped", 0.4)
    np.testing.assert_equal(
        *(train_until(tmp_path / name, 1) for name in ("stopped", "uninterrupted"))
    )


def test_validation_excludes_the_training_images_of_the_teacher(tiny_recipe, teacher):
    _, pipeline = build_trainer(tiny_recipe, teacher=teacher, seed=1)
    assert set(pipeline.data.splits["val"].names) < set(load_run_split(teacher, None, "val").names)


def test_pruned_student_with_frozen_stages_is_reconstructed_and_distilled(tiny_recipe, tmp_path):
    ks.ResNet(20, scaling=ks.Scaling(0.5, 0.5)).save_weights(file := tmp_path / "start.weights.h5")
    network = {"family": "resnet", "depth": 20, "scaling": {"depth": 0.3, "width": 0.3}}
    trainer, pipeline = build_trainer(
        tiny_recipe, teacher="start", weights=file, train_stages=0, fit_head=True, **network
    )
    assert trainer.teacher.features.maps.shape[1:] == (4, 4, 32)
    assert run_training(trainer, pipeline, tmp_path).val_accuracy > 0.6


def test_missing_teacher_raises_input_error(tiny_recipe, tmp_path):
    for name, cause in (("nowhere", "teacher: nowhere"), ("timm/resnet18", "closest is")):
        with pytest.raises(ks.InputError, match=cause):
            ks.train(tiny_recipe, out=tmp_path, teacher=name)
    with pytest.raises(ks.InputError, match="set weights too"):
        ks.train(tiny_recipe, out=tmp_path, teacher="start")


@pytest.fixture(scope="module")
def unlabeled(stripes, tmp_path_factory):
    """A directory of 30 new images like those of `stripes`. The class is the name modulo 3."""
    directory = tmp_path_factory.mktemp("unlabeled")
    arrays = np.load(stripes)
    patterns = [arrays["x_train"][label::3].mean(0) - 78 for label in range(3)]
    rng = np.random.default_rng(1)
    for index in range(30):
        pixels = patterns[index % 3] + rng.integers(0, 156, (16, 16, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory / f"{index:02}.png")
    return directory


@pytest.mark.parametrize(
    "augment", [CROPS, {"augment.randaugment": 1}], ids=["precomputed", "online"]
)
def test_unlabeled_images_train_with_pseudo_labels(tiny_recipe, teacher, unlabeled, augment):
    trainer, pipeline = build_trainer(tiny_recipe, teacher=teacher, unlabeled=unlabeled, **augment)
    labeled_count = len(pipeline.data.splits["train"])
    split = pipeline.get_split("train")
    assert pipeline.steps_per_epoch == (labeled_count + 30) // 16
    expected = [int(name[-6:-4]) % 3 for name in split.names[labeled_count:]]
    assert np.mean(split.labels[labeled_count:] == expected) > 0.9
    assert np.isin(
        pipeline.data.unlabeled.keys,
        create_metadata(trainer.recipe, pipeline.data, trainer.task).trained_keys,
    ).all()
    probe_labels = extract_sample(trainer, pipeline, "train").labels
    np.testing.assert_array_equal(probe_labels, split.labels)
    assert all(np.isfinite(x).all() for x in run_steps(trainer, pipeline, 2))


def test_precomputed_targets_belong_to_their_images(tiny_recipe, teacher, unlabeled, monkeypatch):
    monkeypatch.setattr("keras_scaled.training.distillation._PCA_SAMPLE_SIZE", 40)
    trainer, pipeline = build_trainer(
        tiny_recipe, teacher=teacher, unlabeled=unlabeled, image_size=24
    )
    images = pipeline.get_split("train").images(range(len(pipeline.get_split("train"))))
    expected = trainer.teacher.compute_features(images)
    np.testing.assert_allclose(trainer.teacher.precomputed_maps, expected, atol=1e-3)


def test_unlabeled_images_need_a_teacher(tiny_recipe, unlabeled, tmp_path):
    with pytest.raises(ks.InputError, match="has no teacher"):
        ks.train(tiny_recipe, out=tmp_path, unlabeled=unlabeled)
