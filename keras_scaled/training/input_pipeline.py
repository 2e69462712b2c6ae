"""The trainer's distributed batches: of images, or of the frozen layers' cached outputs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_scaled.data.augment.pipeline import shift_images
from keras_scaled.data.batches import (
    evaluation_batches,
    get_steps_per_epoch,
    sample_training_records,
    training_batches,
)
from keras_scaled.data.config import Augmentation
from keras_scaled.data.loading import Data
from keras_scaled.data.records import CachedSplit, Shard, Split
from keras_scaled.models.patching import fast_function
from keras_scaled.recipe.schema import Recipe
from keras_scaled.training.distillation import Teacher
from keras_scaled.training.model import TrainingModel
from keras_scaled.training.strategy import is_remote

MAX_FEATURE_BYTES = 2 << 30


@dataclass
class InputPipeline:
    """Distributes micro-batches of images. A `teacher` adds its targets and unlabeled images."""

    recipe: Recipe
    data: Data
    strategy: tf.distribute.Strategy
    teacher: Teacher | None = None

    @property
    def batch_size(self) -> int:
        """The size of a micro-batch, over all replicas."""
        return self.recipe.batch_size // self.recipe.accumulate

    def get_split(self, name: str) -> Split:
        """Return a split of the data. "train" includes a teacher's pseudo-labeled images."""
        return (
            self.teacher.training_split
            if self.teacher and name == "train"
            else self.data.splits[name]
        )

    @property
    def steps_per_epoch(self) -> int:
        return get_steps_per_epoch(self.get_split("train"), self.recipe.batch_size)

    def iterate_training(self, start: int, stop: int) -> Iterator[Any]:
        """Yield (inputs, labels, any teacher maps) `accumulate` times for each step in a range."""
        options = {"start": start, "stop": stop, "balance": self.recipe.balance}
        return self._distribute(lambda shard: self._create_train_dataset(shard=shard, **options))

    def iterate_split(self, name: str) -> Iterator[Any]:
        """Yield (inputs, labels, indices) without augmentation. Padding has the index -1."""
        batches = self._distribute(lambda shard: self._create_eval_dataset(name, shard))
        batch_count = math.ceil(len(self.get_split(name)) / self.batch_size)
        return (next(batches) for _ in range(batch_count))

    def iterate_augmented_sample(self, image_count: int) -> Iterator[Any]:
        """Yield about `image_count` augmented training images, in the form of `iterate_split`."""
        steps = math.ceil(min(image_count, len(self.data.splits["train"])) / self.recipe.batch_size)
        options = {"start": 0, "stop": steps, "balance": False}

        @tf.autograph.experimental.do_not_convert
        def add_indices(inputs: tf.Tensor, labels: tf.Tensor, *_: tf.Tensor) -> Any:
            return inputs, labels, np.zeros(inputs.shape[0], np.int32)

        batches = self._distribute(
            lambda shard: self._create_train_dataset(shard=shard, **options).map(add_indices)
        )
        return (next(batches) for _ in range(steps * self.recipe.accumulate))

    def _create_train_dataset(self, **options: Any) -> tf.data.Dataset:
        recipe, split = self.recipe, self.get_split("train")
        maps = self.teacher and self.teacher.precomputed_maps
        options |= {"batch_size": recipe.batch_size, "seed": recipe.seed}
        # Pixels stay uint8 until they are on the device, which saves memory and bandwidth.
        options |= {"parts": recipe.accumulate, "dtype": tf.uint8, "maps": maps}
        return training_batches(split, size=split.size, augmentation=recipe.augment, **options)

    def _create_eval_dataset(self, name: str, shard: Shard) -> tf.data.Dataset:
        split = self.get_split(name)
        return evaluation_batches(split, batch_size=self.batch_size, shard=shard, dtype=tf.uint8)

    def _distribute(self, create_dataset: Callable[[Shard], tf.data.Dataset]) -> Iterator[Any]:
        """Return an iterator of per-replica batches. Each worker reads its own shard."""
        if is_remote(self.strategy) and self.data.splits["train"].is_local:
            return map(self._send_to_replicas, create_dataset((0, 1)))

        def create_shard(context: tf.distribute.InputContext) -> tf.data.Dataset:
            dataset = create_dataset((context.input_pipeline_id, context.num_input_pipelines))
            size = context.get_per_replica_batch_size(self.batch_size)
            has_size = dataset.element_spec[0].shape[0] == size
            return dataset if has_size else dataset.rebatch(size, drop_remainder=True)

        return iter(self.strategy.distribute_datasets_from_function(create_shard))

    def _send_to_replicas(self, batch: tuple[tf.Tensor, ...]) -> Any:
        """Split a local batch, since a remote worker cannot read local files or call Python."""
        shards = [tf.split(tensor, self.strategy.num_replicas_in_sync) for tensor in batch]
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: tuple(x[context.replica_id_in_sync_group] for x in shards)
        )


@dataclass(kw_only=True)
class ShiftedInputPipeline(InputPipeline):
    """Translates evaluation images by `pixels` along both axes, toward each corner in turn."""

    pixels: int

    def _create_eval_dataset(self, name: str, shard: Shard) -> tf.data.Dataset:
        def shift_batch(images: tf.Tensor, labels: tf.Tensor, indices: tf.Tensor) -> Any:
            corners = tf.cast(tf.stack([indices % 2, indices // 2 % 2], 1), tf.float32)
            return shift_images(images, 0.9999 * corners, self.pixels), labels, indices

        return super()._create_eval_dataset(name, shard).map(shift_batch)


class CachedFeaturePipeline(InputPipeline):
    """Runs the frozen layers once per image and flip, instead of once per epoch."""

    def __init__(self, frozen_part: keras.Model, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._frozen_fn = fast_function(
            lambda images: frozen_part(tf.cast(images, tf.float32), training=False), autograph=False
        )
        self._cached_batches: dict[str, list[tuple[tf.Tensor, ...]]] = {}

    def iterate_split(self, name: str) -> Iterator[Any]:
        batches = super().iterate_split(name)
        if name == "train":
            size = self.batch_size
            pairs = enumerate(batches)
            return ((self._train_features[i * size : (i + 1) * size], *x[1:]) for i, x in pairs)
        batches = ((self._frozen_fn(images), *rest) for images, *rest in batches)
        if name == "test":  # It is evaluated only once.
            return batches
        if name not in self._cached_batches:
            self._cached_batches[name] = list(batches)
        return iter(self._cached_batches[name])

    @cached_property
    def _train_features(self) -> tf.Tensor:
        return self._compute_train_features(flip=False)

    @cached_property
    def _train_views(self) -> list[tf.Tensor]:
        """The outputs for each flip. A run that ends at its linear probe never needs the second."""
        flipped = [self._compute_train_features(flip=True)] if self.recipe.augment.flip else []
        return [self._train_features, *flipped]

    def _compute_train_features(self, flip: bool) -> tf.Tensor:
        batches = (images for images, _, _ in self._create_eval_dataset("train", (0, 1)))
        return tf.concat([self._frozen_fn(tf.reverse(x, [2]) if flip else x) for x in batches], 0)

    def _create_train_dataset(self, **options: Any) -> tf.data.Dataset:
        recipe, split = self.recipe, self.data.splits["train"]
        views = self._train_views
        assert isinstance(split, CachedSplit)

        @tf.autograph.experimental.do_not_convert
        def gather_features(step: tf.Tensor, indices: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            indices = tf.ensure_shape(indices, [recipe.batch_size])
            key = tf.stack([tf.constant(recipe.seed, tf.int64), step])
            flips = tf.random.stateless_uniform(indices.shape, key, 0, len(views), indices.dtype)
            features = tf.stack([tf.gather(view, indices) for view in views], 1)
            return tf.gather(features, flips, batch_dims=1), split.gather_labels(indices)

        records = sample_training_records(
            split, batch_size=recipe.batch_size, seed=recipe.seed, **options
        )
        return records.map(gather_features).prefetch(1)


def create_input_pipeline(
    recipe: Recipe,
    data: Data,
    strategy: tf.distribute.Strategy,
    model: TrainingModel,
    teacher: Teacher | None,
) -> InputPipeline:
    """Return a pipeline of cached features where they are constant and fit, or else of images."""
    if (
        model.frozen_part is not None
        and strategy is tf.distribute.get_strategy()
        and recipe.augment == Augmentation(flip=recipe.augment.flip)
        and isinstance(data.splits["train"], CachedSplit)
        and not teacher
    ):
        count = len(data.splits["train"]) * (1 + recipe.augment.flip) + len(data.splits["val"])
        if 4 * count * math.prod(model.frozen_part.output_shape[1:]) <= MAX_FEATURE_BYTES:
            return CachedFeaturePipeline(model.frozen_part, recipe, data, strategy)
    return InputPipeline(recipe, data, strategy, teacher)
