"""Fit a trainer's classifier in closed form: the linear probe, and the refit on all images."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from keras_scaled.data.records import CachedSplit
from keras_scaled.training.input_pipeline import InputPipeline
from keras_scaled.training.linear_probe import (
    MAX_SAMPLES,
    PENALTY_GRID,
    fit_linear_probe,
    sample_by_class,
    update_classes,
)
from keras_scaled.training.step import BatchOutputs, Trainer, assign_variables, read_variables

# Features that were trained on the sample separate it too well for leave-one-out to choose.
_FINE_TUNED_PENALTIES = (2,)


class FeatureSample(NamedTuple):
    """The pooled features and the labels of images, without augmentation."""

    features: np.ndarray
    labels: np.ndarray


def collect_sample(trainer: Trainer, outputs: Iterable[BatchOutputs]) -> FeatureSample:
    return FeatureSample(*sample_by_class(trainer.task, ((x.features, x.labels) for x in outputs)))


def extract_sample(trainer: Trainer, pipeline: InputPipeline, split_name: str) -> FeatureSample:
    return collect_sample(trainer, trainer.run_inference(pipeline.iterate_split(split_name)))


def fit_head(trainer: Trainer, sample: FeatureSample, is_fine_tuned: bool) -> list[np.ndarray]:
    """Return a kernel and a bias that are fitted to `sample`.

    A warm start keeps what it knows. Only with `probe_first`, where no epoch may follow, are its
    known classes updated too.
    """
    task, known_classes = trainer.task, trainer.model.known_classes
    if not known_classes.any():
        penalties: Sequence[float] = (1,)
        if trainer.recipe.refit_head:  # The probe is the final classifier, so its penalty matters.
            penalties = _FINE_TUNED_PENALTIES if is_fine_tuned else PENALTY_GRID
        return fit_linear_probe(task, *sample, trainer.recipe.label_smoothing, penalties)[:2]
    head = read_variables(trainer.model.head_weights)
    if not known_classes.all():
        head = update_classes(task, *sample, head, ~known_classes)
    if trainer.recipe.probe_first:
        head = update_classes(task, *sample, head, np.ones_like(known_classes))
    return head


def interpolate_weights(
    start: Sequence[np.ndarray], end: Sequence[np.ndarray], fraction: float
) -> list[np.ndarray]:
    pairs = zip(start, end, strict=True)
    return [((1 - fraction) * a + fraction * b).astype(a.dtype) for a, b in pairs]


def replace_head(
    trainer: Trainer, pipeline: InputPipeline, weights: Sequence[np.ndarray]
) -> tuple[list[np.ndarray], FeatureSample]:
    """Return `weights` with their head averaged with a linear probe, and the probe's features.

    A head that is refitted at the end is replaced whole, so that validation sees the same kind.
    """
    variables = trainer.model.head_weights
    fraction = 1 if should_refit_head(pipeline) else 0.5
    with trainer.use_weights(weights):
        sample = extract_sample(trainer, pipeline, "train")
        probe = fit_head(trainer, sample, is_fine_tuned=True)
        assign_variables(variables, interpolate_weights(read_variables(variables), probe, fraction))
        return read_variables(trainer.weights), sample


def should_refit_head(pipeline: InputPipeline) -> bool:
    """Return whether `refit_head` is set, and the images are few enough to gain from it."""
    train, val = pipeline.data.splits["train"], pipeline.data.splits["val"]
    is_small = isinstance(val, CachedSplit) and len(train) + len(val) <= MAX_SAMPLES
    return pipeline.recipe.refit_head and is_small


def refit_head(
    trainer: Trainer, pipeline: InputPipeline, train: FeatureSample | None, is_fine_tuned: bool
) -> list[np.ndarray]:
    """Return a head for the training and validation images. `train` has any known features."""
    train = train or extract_sample(trainer, pipeline, "train")
    pairs = zip(train, extract_sample(trainer, pipeline, "val"), strict=True)
    return fit_head(trainer, FeatureSample(*map(np.concatenate, pairs)), is_fine_tuned)
