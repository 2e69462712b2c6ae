"""K-fold cross-validation: a held-out prediction for every training and validation image.

Fold 0 is the validation split, so the run's own training is the first of the k. The training split
is divided into the other folds. Each of those has a checkpoint, so an interrupted run resumes.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from keras_scaled.data.loading import Data, reload_split
from keras_scaled.data.splits.folds import NO_FOLD, assign_folds
from keras_scaled.formats import FOLD_DIRECTORY
from keras_scaled.messages import print_status
from keras_scaled.recipe.schema import Recipe
from keras_scaled.tasks.decision import HeldOutPredictions
from keras_scaled.training.calibration import predict_validation
from keras_scaled.training.head_fitting import FeatureSample, fit_head, should_refit_head
from keras_scaled.training.input_pipeline import InputPipeline
from keras_scaled.training.loop import LoopOptions, TrainingResult, train_model
from keras_scaled.training.step import BatchOutputs, Trainer

_DEFAULT_FOLD_RANGE = 2, 10

TrainerFactory = Callable[[Recipe, Data], tuple[Trainer, InputPipeline]]


class CrossValidation(NamedTuple):
    """The out-of-fold predictions, with the validation images first, and those images' names."""

    predictions: HeldOutPredictions
    names: list[str]


class FoldTrainer(NamedTuple):
    """Trains `recipe` on other divisions of `data`."""

    recipe: Recipe
    data: Data
    options: LoopOptions
    create_trainer: TrainerFactory

    def train_without(
        self, held_out: np.ndarray, name: str
    ) -> tuple[Trainer, InputPipeline, TrainingResult]:
        """Train on the validation split, and on the training split without the mask `held_out`."""
        data, options = self.data, self.options
        names = np.array(data.splits["train"].names)
        train_names = [*data.splits["val"].names, *names[~held_out].tolist()]
        splits = {"train": reload_split(data.source, train_names, data.data_config, training=True)}
        if held_out.any():
            splits["val"] = reload_split(data.source, names[held_out].tolist(), data.data_config)
        recipe = self.recipe.model_copy(update={"probe_first": options.is_probe_final})
        trainer, pipeline = self.create_trainer(recipe, replace(data, splits=data.splits | splits))
        directory = options.directory / FOLD_DIRECTORY / name
        if options.is_chief:
            directory.mkdir(parents=True, exist_ok=True)
        # With nothing held out, the validation figures are of training images, so none is printed.
        options = options._replace(directory=directory, verbose=options.verbose and "val" in splits)
        return trainer, pipeline, train_model(recipe, trainer, pipeline, options)

    def train_on_all(self) -> tuple[Trainer, InputPipeline, TrainingResult]:
        if self.options.verbose:
            print_status("Training the final model on the images of all folds.")
        return self.train_without(np.zeros(len(self.data.splits["train"]), bool), "all")


def has_cached_folds(trainer: Trainer, pipeline: InputPipeline, result: TrainingResult) -> bool:
    """Return whether the model is a linear probe, so that a fold needs only another probe."""
    is_probe = not result.progress.best_epoch and not trainer.model.known_classes.any()
    return is_probe and should_refit_head(pipeline) and not pipeline.data.unlabeled


def cross_validate_probe(
    trainer: Trainer, pipeline: InputPipeline, train: FeatureSample | None, val: BatchOutputs
) -> CrossValidation | None:
    """Fit a linear probe for each fold. Return None if `folds` is off or none can be made."""
    data = pipeline.data
    if not (trainer.recipe.fold_count or trainer.recipe.folds == "auto"):
        return None
    labels = data.splits["train"].labels
    if train is None or len(train.labels) < len(labels):  # A sample caps the size of each class.
        batches = trainer.run_inference(pipeline.iterate_split("train"))
        train = FeatureSample(np.concatenate([batch.features for batch in batches]), labels)
    features = train.features

    def predict_fold(held_out: np.ndarray, _: int) -> np.ndarray:
        rest = np.vstack([features[~held_out], val.features])
        sample = FeatureSample(rest, np.concatenate([labels[~held_out], val.labels]))
        kernel, bias = fit_head(trainer, sample, is_fine_tuned=False)
        return features[held_out] @ kernel + bias

    return _collect_folds(trainer.recipe, data, val, predict_fold)


def cross_validate_training(folds: FoldTrainer, val: BatchOutputs) -> CrossValidation | None:
    """Train a model for each fold. Return None if no training image may be held out."""

    def predict_fold(held_out: np.ndarray, fold: int) -> np.ndarray:
        if folds.options.verbose:
            print_status(f"Fold {fold + 1} of {folds.recipe.fold_count}.")
        trainer, pipeline, _ = folds.train_without(held_out, str(fold))
        return predict_validation(trainer, pipeline).logits

    return _collect_folds(folds.recipe, folds.data, val, predict_fold)


def _collect_folds(
    recipe: Recipe,
    data: Data,
    val: BatchOutputs,
    predict_fold: Callable[[np.ndarray, int], np.ndarray],
) -> CrossValidation | None:
    """Divide the training split, and call `predict_fold` with each fold's mask and number."""
    train = data.splits["train"]
    default_count = int(np.clip(round(1 / recipe.val_fraction), *_DEFAULT_FOLD_RANGE))
    other_count = (recipe.fold_count or default_count) - 1
    keys = data.manifest.get_training_holdout_keys()
    folds = assign_folds(keys, train.labels, other_count, data.data_config.seed)
    if not (is_used := folds != NO_FOLD).any():
        return None
    logits = np.zeros((len(train), val.logits.shape[1]), np.float32)
    for fold in np.unique(folds[is_used]).tolist():
        logits[folds == fold] = predict_fold(folds == fold, fold + 1)
    val_columns = val.logits, val.labels, np.zeros(len(val.labels), int)
    train_columns: Sequence[np.ndarray] = logits, train.labels, folds + 1
    pairs = zip(val_columns, train_columns, strict=True)
    predictions = HeldOutPredictions(*(np.concatenate([a, b[is_used]]) for a, b in pairs))
    names = [*data.splits["val"].names, *np.array(train.names)[is_used].tolist()]
    return CrossValidation(predictions, names)
