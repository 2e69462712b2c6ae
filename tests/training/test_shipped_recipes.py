"""Every shipped recipe trains a scaled-down model for a few steps, on a generated tfds data set."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds

import keras_scaled as ks
from keras_scaled.models.applications import build_from_spec
from keras_scaled.recipe.files import EXPERIMENT_TABLES, list_builtin_recipes, read_recipe
from keras_scaled.training.step import read_variables
from tests.training.stages import build_trainer, run_training

SCALING = ks.Scaling(depth=0.25, width=0.1)


class Spots(tfds.core.GeneratorBasedBuilder, skip_registration=True):
    VERSION = tfds.core.Version("1.0.0")
    code_path = Path(__file__)  # which tfds cannot always find in a namespace package

    def _info(self):
        features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names="abc")}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, _):
        return {"train": self._generate_examples(36), "validation": self._generate_examples(9)}

    def _generate_examples(self, count):
        rng = np.random.default_rng(count)
        for index in range(count):
            image = rng.integers(0, 256, (*rng.integers(30, 50, 2), 3), np.uint8)
            yield index, {"image": image, "label": index % 3}


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tfds")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        Spots(data_dir=directory).download_and_prepare()
        yield directory


MULTI_WORKER_RECIPES = [name for name in list_builtin_recipes() if name.endswith("-multi-worker")]


@pytest.mark.parametrize("name", MULTI_WORKER_RECIPES)
def test_multi_worker_recipe_differs_only_in_strategy(name):
    base = read_recipe(name.removesuffix("-multi-worker"), {"strategy": "multi_worker"})
    assert read_recipe(name) == base


# An experiment's recipe has tests of its own, in tests/experiments.
TRAINING_RECIPES = [
    pytest.param(name, marks=[pytest.mark.slow] * name.startswith("efficientnet-imagenet-"))
    for name in list_builtin_recipes()
    if not name.startswith((*EXPERIMENT_TABLES, *MULTI_WORKER_RECIPES))
]


@pytest.mark.parametrize("name", TRAINING_RECIPES)
def test_recipe_applies_every_update_of_a_few_steps(name, data_dir, tmp_path):
    settings = {"data": "tfds:spots", "data_dir": data_dir, "strategy": "default", "steps": 3}
    settings |= {"batch_size": 16, "image_size": 32, "scaling": SCALING}
    if (recipe := read_recipe(name, settings)).weights:
        build_from_spec(recipe.get_spec()).save(tmp_path / "start.keras")
        settings["weights"] = tmp_path / "start.keras"
    if recipe.teacher:
        settings["teacher"] = "start"  # which needs no download
    trainer, pipeline = build_trainer(name, **settings)
    if trainer.recipe.precision == "mixed_float16":
        # At the default loss scale, all three updates could overflow and be skipped.
        trainer.optimizer.dynamic_scale.assign(1)
    before = read_variables(trainer.model.head_weights)
    result = run_training(trainer, pipeline, tmp_path)
    assert [row["epoch"] for row in result.progress.history] == [1, 2]
    optimizer = getattr(trainer.optimizer, "inner_optimizer", trainer.optimizer)
    assert optimizer.iterations.numpy() == 3
    assert (read_variables(trainer.model.head_weights)[0] != before[0]).any()
