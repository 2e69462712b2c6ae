"""Load the network that a recipe names as its `teacher`."""

from dataclasses import replace
from pathlib import Path

import keras

from keras_scaled.errors import InputError
from keras_scaled.models.applications import build_from_spec
from keras_scaled.models.weights.catalog import (
    Pretrained,
    is_published,
    pretrained_weights,
)
from keras_scaled.models.weights.compatibility import Weights, infer_spec
from keras_scaled.models.weights.loading import read_weights
from keras_scaled.models.weights.timm import read_timm_checkpoint
from keras_scaled.models.weights.timm_file import is_timm_file, read_timm_file
from keras_scaled.recipe.schema import Recipe
from keras_scaled.runs.metadata import load


def load_teacher_model(recipe: Recipe) -> keras.Model:
    """Load the teacher from a published checkpoint, a weights file or a run."""
    name = str(recipe.resolve_teacher())
    if is_published(name):
        checkpoint = pretrained_weights()[name]
        return _build_pretrained_model(checkpoint, read_timm_checkpoint(checkpoint))
    if is_timm_file(name):
        return _build_pretrained_model(*read_timm_file(Path(name).expanduser()))
    if recipe.teacher == "start" and (path := recipe.teacher_file) and path.suffix == ".h5":
        weights = read_weights(path, recipe.get_spec(), announce=False)
        return build_from_spec(infer_spec(weights, recipe.get_spec()), weights)
    try:
        return load(name)
    except InputError as error:
        remedy = "A checkpoint's name or a .safetensors file is also accepted."
        raise InputError(f"Cannot use the teacher: {error} {remedy}") from None


def _build_pretrained_model(checkpoint: Pretrained, weights: Weights) -> keras.Model:
    side = checkpoint.transfer_resolution
    spec = replace(checkpoint.spec, input_shape=(side, side, 3), classes=2)  # Its head is unused.
    return build_from_spec(spec, weights)
