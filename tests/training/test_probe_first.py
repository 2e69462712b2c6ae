"""`probe_first`, `refit_head`, and the classifier that keeps the validation images held out."""

import csv
import shutil

import numpy as np
import pytest

import keras_scaled as ks
from keras_scaled.runs.holdout import find_holdout_head
from keras_scaled.runs.metadata import find_metadata
from keras_scaled.training import loop
from keras_scaled.training.head_fitting import extract_sample
from keras_scaled.training.linear_probe import PENALTY_GRID
from keras_scaled.training.step import read_variables
from tests.training.stages import build_trainer, create_loop, run_training

NETWORK = {"family": "resnet", "depth": 20, "scaling": {"depth": 0.3, "width": 0.3}}
PROBE = {"fit_head": True, "probe_first": True, "refit_head": True, "val_fraction": 0.3}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """Recipe keys that start from a saved network with random weights."""
    path = tmp_path_factory.mktemp("initial") / "initial.weights.h5"
    ks.ResNet(20, scaling=ks.Scaling(0.3, 0.3)).save_weights(path)
    return NETWORK | PROBE | {"weights": path, "train_stages": 1, "augment.flip": True}


@pytest.fixture(scope="module")
def probe_run(tiny_recipe, settings, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "MIN_PROBE_ERRORS", 1000)
        return ks.train(tiny_recipe, out=tmp_path_factory.mktemp("probe"), **settings)


def solve_ridge(features, labels, penalties=PENALTY_GRID):
    """Return the kernel of a ridge regression up to a scale, by explicit cross-validation."""
    x, targets = features.astype(float), np.eye(3)[labels]
    unit = x.var(0).sum()

    def fit_kernel(rows, penalty):
        design = np.column_stack([x[rows], np.ones(len(rows))])
        prior = np.sqrt(penalty * unit) * np.eye(x.shape[1], x.shape[1] + 1)
        stacked_targets = np.vstack([targets[rows], np.zeros((x.shape[1], 3))])
        return np.linalg.lstsq(np.vstack([design, prior]), stacked_targets)[0]

    def compute_error(penalty):
        outputs = [np.append(x[i], 1) @ fit_kernel(np.delete(rows, i), penalty) for i in rows]
        return np.sum((outputs - targets) ** 2)

    rows = np.arange(len(x))
    kernel = fit_kernel(rows, min(penalties, key=compute_error))[:-1]
    return kernel / np.linalg.norm(kernel)


def test_probe_with_few_errors_ends_the_run(probe_run, settings):
    assert (probe_run.epochs, probe_run.best_epoch) == (0, 0)
    with (probe_run.path / "history.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert (int(row["epoch"]), float(row["val_accuracy"])) == (
        0,
        pytest.approx(probe_run.val_accuracy),
    )
    initial = ks.ResNet(20, scaling=ks.Scaling(0.3, 0.3), weights=settings["weights"])
    np.testing.assert_equal(ks.load(probe_run).get_weights()[:-2], initial.get_weights()[:-2])


def test_final_head_is_fitted_to_validation_images_too(probe_run, tiny_recipe, settings):
    trainer, pipeline = build_trainer(tiny_recipe, **settings)
    train, val = (extract_sample(trainer, pipeline, name) for name in ("train", "val"))
    both = map(np.concatenate, zip(train, val, strict=True))
    for kernel, sample in (
        (find_holdout_head(probe_run).kernel, train),
        (ks.load(probe_run).get_weights()[-2], both),
    ):
        np.testing.assert_allclose(kernel / np.linalg.norm(kernel), solve_ridge(*sample), atol=2e-3)


def test_validation_is_scored_by_the_head_from_before_the_refit(probe_run, tmp_path):
    assert ks.evaluate(probe_run, split="val")["accuracy"] == probe_run.val_accuracy
    assert ks.evaluate(probe_run)["accuracy"] == probe_run.test_accuracy
    # The earlier head says nothing about a model that has been replaced.
    edited = shutil.copytree(probe_run.path, tmp_path / "edited")
    model = ks.load(edited)
    model.layers[-1].bias.assign_add([1.0, 0.0, 0.0])
    model.save(edited / "model.keras")
    with pytest.raises(ks.InputError, match="trained on all these images"):
        ks.evaluate(edited, split="val")


def test_copied_model_counts_validation_images_as_trained(probe_run, tmp_path):
    path = shutil.copy(probe_run.path / "model.keras", tmp_path / "copy.keras")
    assert np.isin(find_holdout_head(probe_run).keys, find_metadata(path).trained_keys).all()


def test_warm_start_validates_with_the_earlier_head(probe_run, tiny_recipe, tmp_path):
    """The recipe's family is NiN, so the network must come from the run."""
    trainer, pipeline = build_trainer(tiny_recipe, weights=probe_run, val_fraction=0.3)
    head = find_holdout_head(probe_run)
    np.testing.assert_equal(read_variables(trainer.model.head_weights), [head.kernel, head.bias])
    assert np.isin(pipeline.data.splits["val"].keys, head.keys).all()


def test_warm_start_learns_known_classes_without_an_epoch(
    probe_run, tiny_recipe, stripes, tmp_path
):
    arrays = dict(np.load(stripes))
    relabeled = {"x_train": 255 - arrays["x_train"], "y_train": (arrays["y_train"] + 1) % 3}
    np.savez(tmp_path / "new.npz", class_names=arrays["class_names"], **relabeled)
    trainer, pipeline = build_trainer(
        tiny_recipe, data=tmp_path / "new.npz", weights=probe_run, **PROBE
    )
    inherited_loss = trainer.evaluate(pipeline.iterate_split("val")).loss
    assert create_loop(trainer, pipeline, tmp_path).progress.probe["val_loss"] < inherited_loss / 2


@pytest.mark.parametrize("helps", [True, False])
def test_epoch_replaces_probe_only_if_validation_improves(
    helps, tiny_recipe, settings, tmp_path, monkeypatch
):
    monkeypatch.setattr(loop, "MIN_PROBE_ERRORS", 0)
    changes = {"epochs": 4, "learning_rate": 1e-4}
    trainer, pipeline = build_trainer(tiny_recipe, **settings | changes)
    # Either the probe or the epochs are given wrong labels.
    split = pipeline.data.splits["train"]
    labels, wrong_labels = split.labels, (split.labels + 1) % 3
    split.labels = wrong_labels if helps else labels
    training_loop = create_loop(trainer, pipeline, tmp_path)
    probe_weights = read_variables(trainer.weights)
    split.labels = labels if helps else wrong_labels
    training_loop.run_until(4 * pipeline.steps_per_epoch)
    resumed = run_training(trainer, pipeline, tmp_path)
    assert len(resumed.progress.history) == 4
    assert (resumed.progress.best_epoch > 0) == helps
    is_probe = all(map(np.array_equal, read_variables(trainer.weights), probe_weights))
    assert is_probe != helps


def test_midpoint_replaces_weights_that_training_has_damaged(tiny_recipe, settings, tmp_path):
    """The head must be the probe of the midpoint's own features."""
    trainer, pipeline = build_trainer(
        tiny_recipe, **settings | {"probe_first": False, "steps": 1, "learning_rate": 1e-9}
    )
    training_loop = create_loop(trainer, pipeline, tmp_path)
    variable = trainer.model.network.get_layer("stage3_block1_2_bn").beta
    variable.assign(np.full(variable.shape, -1000.0))  # After the ReLU, no feature is left.
    index = [id(x) for x in trainer.weights].index(id(variable))
    training_loop._initial_weights[index] = np.full(variable.shape, 1000.0, np.float32)
    training_loop.run_until(1)
    np.testing.assert_allclose(training_loop.best_weights[index], 0, atol=1e-3)
    with trainer.use_weights(training_loop.best_weights):
        expected = solve_ridge(*extract_sample(trainer, pipeline, "train"), penalties=[2])
    kernel = training_loop.best_weights[-2]
    np.testing.assert_allclose(kernel / np.linalg.norm(kernel), expected, atol=2e-3)


def test_near_duplicates_of_validation_images_are_not_scored_after_the_refit(
    tiny_recipe, settings, scene, tmp_path
):
    for source, size, count in (("photos", (120, 90), 30), ("resized", (100, 75), 34)):
        for index in range(count):
            (directory := tmp_path / source / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
            scene(index).resize(size).save(directory / f"{index}.png")
    run = ks.train(tiny_recipe, data=tmp_path / "photos", out=tmp_path / "run", **settings)
    assert ks.evaluate(run, tmp_path / "resized")["images"] == 4
    assert ks.evaluate(run)["accuracy"] == run.val_accuracy
