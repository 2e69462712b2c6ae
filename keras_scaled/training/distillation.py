"""Knowledge distillation: a teacher's last feature maps are a second target for the student.

They hold far more information than a label, and the two networks need no classes in common.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_scaled.data.batches import create_ordered_batches
from keras_scaled.data.config import NO_AUGMENTATION, DataConfig
from keras_scaled.data.loading import Data, reload_split
from keras_scaled.data.records import CachedSplit, Split, concatenate_splits
from keras_scaled.models.feature_maps import get_spatial_feature_maps
from keras_scaled.models.patching import fast_function
from keras_scaled.recipe.schema import Recipe
from keras_scaled.storage import get_or_compute
from keras_scaled.tasks.base import Task
from keras_scaled.tasks.metrics import Evaluation
from keras_scaled.training.linear_probe import (
    PENALTY_GRID,
    fit_linear_probe,
    get_penalty_unit,
    sample_by_class,
)
from keras_scaled.training.model import use_policy_and_seed
from keras_scaled.training.teacher_model import load_teacher_model

MAX_PRECOMPUTED_IMAGES = 12_000
"""For a larger training split, the teacher runs in every training step."""
_PCA_SAMPLE_SIZE = 1024
_MAX_COMPONENTS = 384
_MAX_MAP_SIZE = 9
_MIN_RELATED_COSINE = 0.1
_BATCH_SIZE = 16


class TeacherFeatures(NamedTuple):
    """A teacher's feature maps, reduced by principal component analysis (PCA).

    Attributes:
        maps: those of each training and then each unlabeled image if they are precomputed, or else
            those of the PCA's sample.
        val_features: the pooled maps of the validation images, if they are precomputed.
    """

    maps: np.ndarray
    mean: np.ndarray
    components: np.ndarray
    val_features: np.ndarray = np.empty(0)

    def project_maps(self, maps: Any) -> tf.Tensor:
        """Center the teacher's raw `maps`, and project them onto the principal components."""
        return tf.tensordot(maps, self.components, 1) - self.mean @ self.components


class Teacher:
    """Computes the distillation targets. Runs on the same data share them in `cache_directory`.

    Attributes:
        is_precomputed: the targets are computed once, and not in every step.
        sample_indices: the training images that the PCA and the `Projection` are fitted to.
    """

    def __init__(
        self,
        recipe: Recipe,
        task: Task,
        data: Data,
        strategy: tf.distribute.Strategy,
        cache_directory: Path | None,
    ) -> None:
        self._recipe = recipe
        self._task = task
        self._data = data
        self._cache_directory = cache_directory
        size = len(data.splits["train"])
        is_cached = isinstance(data.splits["train"], CachedSplit)
        # Feature maps can be cropped and flipped with their image, but not rotated or recolored.
        is_supported = is_cached and not recipe.augment.randaugment
        self.is_precomputed = is_supported and size <= MAX_PRECOMPUTED_IMAGES
        sample_size = min(_PCA_SAMPLE_SIZE, size)
        stop = size if is_cached else sample_size
        self.sample_indices = np.arange(sample_size) * stop // sample_size
        if not self.is_precomputed:
            with strategy.scope():
                self._network  # noqa: B018 (built in the scope, since each replica runs it)

    @cached_property
    def features(self) -> TeacherFeatures:
        if not self.is_precomputed:
            images = self._data.splits["train"].images(self.sample_indices).astype(np.float32)
            batches = np.array_split(images, range(_BATCH_SIZE, len(images), _BATCH_SIZE))
            return _fit_pca(map(self._maps_fn, batches))
        parts = self._data.splits["train"], self._data.splits["val"], self._data.unlabeled
        names = [list(part.names) for part in parts if part]
        key = self._recipe.resolve_teacher(), str(self._data.source.location), names, self._crop
        return get_or_compute(self._cache_directory, key, self._precompute_features)

    @cached_property
    def precomputed_maps(self) -> tf.Tensor | None:
        """The target of each image in `training_split`, unless the step computes them."""
        with tf.device("CPU"):
            return tf.constant(self.features.maps) if self.is_precomputed else None

    @cached_property
    def training_split(self) -> Split:
        """The training images, then any unlabeled ones with the linear probe's pseudo-labels."""
        labeled, unlabeled = self._data.splits["train"], self._data.unlabeled
        if unlabeled is None:
            return labeled
        assert isinstance(labeled, CachedSplit)
        if self.is_precomputed:
            features = self.features.maps[len(labeled) :].mean((1, 2))
        else:
            features = self._pool_maps(self.features, unlabeled.load(self._data_config))
        scores = self._task.compute_scores(self._apply_probe(features)).numpy()
        pseudo_labels = self._task.predict_labels(scores).astype(labeled.labels.dtype)
        labels = np.concatenate([labeled.labels, pseudo_labels])
        return concatenate_splits(labeled, unlabeled.load(self._data.data_config), labels)

    def pool_sample_features(self) -> np.ndarray:
        """Return the average-pooled targets of the images at `sample_indices`."""
        pooled = self.features.maps.mean((1, 2))
        return pooled[self.sample_indices] if self.is_precomputed else pooled

    def compute_features(self, images: tf.Tensor) -> tf.Tensor:
        """Return the targets for a batch of the student's augmented `images`."""
        return self.features.project_maps(self._compute_maps(tf.cast(images, tf.float32)))

    def evaluate_probe(self) -> Evaluation | None:
        """Evaluate a linear probe on the validation split, if the targets are precomputed."""
        if not self.is_precomputed:
            return None
        logits = self._apply_probe(self.features.val_features)
        return self._task.evaluate_logits(self._data.splits["val"].labels, logits)

    def _apply_probe(self, features: np.ndarray) -> np.ndarray:
        kernel, bias = self._probe
        return features @ kernel + bias

    @cached_property
    def _probe(self) -> list[np.ndarray]:
        """The kernel and the bias of a linear probe on the labeled images' pooled targets."""
        labels = self._data.splits["train"].labels
        labels = labels if self.is_precomputed else labels[self.sample_indices]
        pooled = self.features.maps[: len(labels)].mean((1, 2))
        sample = sample_by_class(self._task, [(pooled, labels)])
        smoothing = self._recipe.label_smoothing
        return fit_linear_probe(self._task, *sample, smoothing, PENALTY_GRID)[:2]

    def _precompute_features(self) -> TeacherFeatures:
        """Run the teacher once on each training, unlabeled and validation image."""
        train, unlabeled = self._data.splits["train"], self._data.unlabeled
        features = _fit_pca(self._iterate_maps(self._reload_split(train, self.sample_indices)))
        maps = np.empty((len(train) + len(unlabeled or ()), *features.maps.shape[1:]), np.float32)
        maps[self.sample_indices] = features.maps
        pending = np.delete(np.arange(len(maps)), self.sample_indices)
        train_indices = pending[pending < len(train)]
        splits = [self._reload_split(train, train_indices)] if len(train_indices) else []
        splits += [unlabeled.load(self._data_config)] if unlabeled else []
        batches = (features.project_maps(x).numpy() for y in splits for x in self._iterate_maps(y))
        for index, row in zip(pending, chain.from_iterable(batches), strict=True):
            maps[index] = row
        val_features = self._pool_maps(features, self._reload_split(self._data.splits["val"]))
        return features._replace(maps=maps, val_features=val_features)

    def _pool_maps(self, features: TeacherFeatures, split: Split) -> np.ndarray:
        """Return the average-pooled targets of `split`, in the components of `features`."""
        pooled = np.concatenate([np.mean(x, (1, 2)) for x in self._iterate_maps(split)])
        return features.project_maps(pooled).numpy()

    def _reload_split(self, split: Split, indices: Any = slice(None)) -> Split:
        """Decode the images at `indices` again, at the teacher's size."""
        names = np.array(split.names)[indices].tolist()
        return reload_split(self._data.source, names, self._data_config)

    def _iterate_maps(self, split: Split) -> Iterator[tf.Tensor]:
        return (self._maps_fn(x) for x, _ in create_ordered_batches(split, batch_size=_BATCH_SIZE))

    @property
    def _data_config(self) -> DataConfig:
        """The preprocessing of the teacher's images."""
        config = replace(self._data.data_config, image_size=self._input_size, crop=self._crop)
        return replace(config, augmentation=NO_AUGMENTATION)

    @property
    def _crop(self) -> float | None:
        """None for random resized crops, since those are taken from the whole image."""
        return None if self._recipe.augment.crop == "resized" else self._recipe.data_config.crop

    @cached_property
    def _network(self) -> keras.Model:
        with use_policy_and_seed("float32", 0):
            model = load_teacher_model(self._recipe)
            return keras.Model(model.input, get_spatial_feature_maps(model))

    @property
    def _input_size(self) -> tuple[int, int]:
        sides = zip(self._network.input_shape[1:3], self._recipe.data_config.size, strict=True)
        height, width = (teacher_side or student_side for teacher_side, student_side in sides)
        return height, width

    @cached_property
    def _maps_fn(self) -> Any:
        return fast_function(self._compute_maps, autograph=False, reduce_retracing=True)

    def _compute_maps(self, images: tf.Tensor) -> tf.Tensor:
        if images.shape[1:3] != self._input_size:
            images = tf.image.resize(images, self._input_size)
        maps = tf.cast(self._network(images, training=False), tf.float32)
        is_too_large = max(maps.shape[1:3]) > _MAX_MAP_SIZE
        return tf.image.resize(maps, (_MAX_MAP_SIZE, _MAX_MAP_SIZE)) if is_too_large else maps


class Projection:
    """A trainable linear map from the student's channels to the teacher's principal components.

    It is initialized to `components` if the networks are equally wide, and discarded after the run.
    """

    def __init__(self, width: int, components: np.ndarray) -> None:
        kernel = components if width == len(components) else np.zeros((width, components.shape[1]))
        self.kernel = keras.Variable(kernel, dtype="float32", name="kernel")
        self.bias = keras.Variable(np.zeros(kernel.shape[1]), dtype="float32", name="bias")
        self.variables = [self.kernel, self.bias]

    def fit(self, features: np.ndarray, targets: np.ndarray) -> None:
        """Fit pooled `features` to `targets`, by ridge regression around the current kernel."""
        x = features - features.mean(0)
        kernel = self.kernel.numpy()
        similarity = _compute_cosine((x @ kernel)[None, None], targets[None, None])
        if similarity < _MIN_RELATED_COSINE:
            kernel = np.zeros_like(kernel)  # The networks are equally wide by coincidence.
        gram = x.T @ x + get_penalty_unit(x) * np.eye(x.shape[1])
        kernel = kernel + np.linalg.solve(gram, x.T @ (targets - x @ kernel))
        self.kernel.assign(kernel)
        self.bias.assign(targets.mean(0) - features.mean(0) @ kernel)

    def compute_losses(self, maps: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """Return each image's cosine distance between the maps, plus that between their means.

        A student's 1x1 maps, as in MobileNetV3, have only the second distance.
        """
        projected = tf.tensordot(tf.cast(maps, tf.float32), self.kernel.value, 1) + self.bias.value
        if maps.shape[1:3] == (1, 1):
            return 1 - _compute_cosine(projected, tf.reduce_mean(targets, (1, 2), keepdims=True))
        upsampled = tf.image.resize(targets, [2 * side for side in maps.shape[1:3]])
        pair = projected, tf.nn.avg_pool2d(upsampled, 2, 2, "VALID")
        means = [tf.reduce_mean(x, (1, 2), keepdims=True) for x in pair]
        return 2 - _compute_cosine(*pair) - _compute_cosine(*means)


def _compute_cosine(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    first, second = (tf.math.l2_normalize(x, (1, 2, 3)) for x in (first, second))
    return tf.reduce_sum(first * second, (1, 2, 3))


def _fit_pca(batches: Iterable[tf.Tensor]) -> TeacherFeatures:
    """Fit a PCA to batches of maps. Their mean is removed, since it would dominate every cosine."""
    maps = tf.concat(list(batches), 0)
    mean = tf.reduce_mean(maps, (0, 1, 2))
    rows = tf.reshape(maps, (-1, maps.shape[-1]))
    rows = rows[:: math.ceil(len(rows) / 20_000) | 1] - mean
    pooled = tf.reduce_mean(maps, (1, 2)) - mean
    # Pooled features get the same total weight as spatial ones, though their variance is lower.
    normalized = [x / (tf.norm(x) + 1e-12) for x in (rows, pooled)]
    covariance = sum(tf.matmul(x, x, transpose_a=True) for x in normalized)
    components = np.linalg.eigh(covariance)[1][:, : -_MAX_COMPONENTS - 1 : -1].copy()
    features = TeacherFeatures(np.empty(0), mean.numpy(), components)
    return features._replace(maps=features.project_maps(maps).numpy())
