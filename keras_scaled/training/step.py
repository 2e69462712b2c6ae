"""The training step and the evaluation step, for every `tf.distribute` strategy.

Keras's `fit` cannot run on several workers, so recipes use `strategy.run` directly.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_scaled import batch_norm_warmup
from keras_scaled.models.feature_maps import get_final_feature_maps
from keras_scaled.models.patching import fast_function
from keras_scaled.recipe.schema import Recipe
from keras_scaled.tasks.base import Task
from keras_scaled.tasks.metrics import Evaluation, concatenate_evaluations
from keras_scaled.tasks.ood import OodDetector
from keras_scaled.training.distillation import Projection, Teacher
from keras_scaled.training.model import TrainingModel
from keras_scaled.training.optimizers import build_optimizer, get_l2_factor, has_weight_decay

BATCH_NORM_STEPS = 6

_SUM, _MEAN = tf.distribute.ReduceOp.SUM, tf.distribute.ReduceOp.MEAN


class BatchOutputs(NamedTuple):
    """The evaluation step's arrays. `features` are pooled, and `indices` are within the split."""

    features: np.ndarray
    labels: np.ndarray
    indices: np.ndarray
    logits: np.ndarray
    scores: np.ndarray
    losses: np.ndarray


class Trainer:
    """The optimizer, and the compiled steps that update and evaluate a model.

    Attributes:
        weights: the model's floating-point variables, trainable or not.
        ema_weights: their exponential moving average (EMA), if the recipe sets `average`.
        projection: the trainable part of the distillation loss, if there is a teacher.
    """

    def __init__(
        self,
        recipe: Recipe,
        task: Task,
        model: TrainingModel,
        strategy: tf.distribute.Strategy,
        teacher: Teacher | None = None,
    ) -> None:
        self.recipe = recipe
        self.task = task
        self.model = model
        self.strategy = strategy
        self.teacher = teacher
        self.weights = [w for w in model.network.weights if keras.backend.is_float_dtype(w.dtype)]
        # The teacher's features are computed here, outside the strategy's scope.
        arguments = teacher and (
            get_final_feature_maps(model.network).shape[-1],
            teacher.features.components,
        )
        with strategy.scope():
            self.projection = Projection(*arguments) if arguments else None
            self._projection_weights = self.projection.variables if self.projection else []
            self._trainable = [*model.trainable_part.trainable_weights, *self._projection_weights]
            self.optimizer = build_optimizer(recipe, self._trainable)
            self.ema_weights = [tf.Variable(w.numpy()) for w in self.weights if recipe.average]
            accumulated = self._trainable if recipe.accumulate > 1 else ()
            self._accumulators = [tf.Variable(tf.zeros(w.shape)) for w in accumulated]
        layers = model.trainable_part.layers
        self._seeds = [x.seed_generator.state for x in layers if type(x) is keras.layers.Dropout]
        self._batch_norms = [x for x in layers if hasattr(x, "moving_mean") and x.trainable]
        self._gradient_fn = self._compute_gradients
        if recipe.xla:
            self._gradient_fn = tf.function(self._gradient_fn, jit_compile=True, autograph=False)
        self._train_fn = fast_function(self._train_micro_batch, autograph=False)
        self._apply_fn = fast_function(self._apply_accumulated_gradients, autograph=False)
        self._evaluate_fn = fast_function(self._evaluate_batch, autograph=False)
        self._gather_fn = tf.function(self._gather_from_replicas, autograph=False)
        self._sync_fn = tf.function(self._average_moving_statistics, autograph=False)

    @property
    def state(self) -> list[Any]:
        """The variables of a checkpoint. With the step number, they determine every later step."""
        optimizer_state = self.optimizer.variables
        return [*self.weights, *optimizer_state, *self.ema_weights, *self._projection_weights]

    def restore_state(self, values: Sequence[np.ndarray], step: int) -> None:
        """Assign a checkpoint's `values` to `state`. Call it before the first step.

        If the checkpoint's optimizer had other variables, this one keeps its initial state.
        """
        for layer in self._batch_norms:
            if batch_norm_warmup.is_initial_variance(layer.moving_variance):
                batch_norm_warmup.set_step_count(layer, step * self.recipe.accumulate)
        if [value.shape for value in values] != [tuple(x.shape) for x in self.state]:
            end = len(values) - len(self.ema_weights) - len(self._projection_weights)
            optimizer_state = read_variables(self.optimizer.variables)
            values = [*values[: len(self.weights)], *optimizer_state, *values[end:]]
        assign_variables(self.state, values)

    def train_step(self, batches: Iterator[Any], step: int, learning_rate: float) -> tf.Tensor:
        """Update the weights once. Return the batch's mean loss and accuracy, without blocking."""
        step_tensor = tf.constant(step)
        rate_tensor = tf.constant(learning_rate, tf.float32)
        metrics = [
            self._train_fn(next(batches), step_tensor, tf.constant(index), rate_tensor)
            for index in range(self.recipe.accumulate)
        ]
        if self._accumulators:
            self._apply_fn(step_tensor, rate_tensor)
        return tf.add_n(metrics)

    def evaluate(
        self,
        batches: Iterable[Any],
        task: Task | None = None,
        ood_detector: OodDetector | None = None,
        weights: Sequence[np.ndarray] | None = None,
    ) -> Evaluation:
        """Evaluate each sample once, and return the results in the order of the split.

        Args:
            batches: from `InputPipeline.iterate_split`.
            task: replaces the trainer's task, to apply tuned thresholds.
            ood_detector: sets the result's `sure`.
            weights: replace the current weights during this call.
        """
        task = task or self.task
        indices, parts = [], []
        with self.use_weights(weights) if weights else nullcontext():
            for x in self.run_inference(batches):
                sure = ood_detector.is_sure(task, x.scores, x.features) if ood_detector else None
                parts.append(task.evaluate_scores(x.labels, x.scores, losses=x.losses, sure=sure))
                indices.append(x.indices)
        return concatenate_evaluations(parts, np.argsort(np.concatenate(indices)))

    @contextmanager
    def use_weights(self, weights: Sequence[np.ndarray]) -> Iterator[None]:
        """Assign `weights` to the model, and restore its current ones on exit."""
        current_weights = read_variables(self.weights)
        assign_variables(self.weights, weights)
        try:
            yield
        finally:
            assign_variables(self.weights, current_weights)

    def run_inference(self, batches: Iterable[Any]) -> Iterator[BatchOutputs]:
        """Run the evaluation step on each batch, and remove the padding from its outputs."""
        for batch in batches:
            outputs = BatchOutputs(*read_variables(self._evaluate_fn(batch)))
            yield BatchOutputs(*(array[outputs.indices >= 0] for array in outputs))

    def recompute_batch_norm_statistics(self, batches: Iterator[Any]) -> None:
        """Estimate the moving statistics anew, from `BATCH_NORM_STEPS` steps at learning rate 0.

        Mid-run they lag behind the weights, often so far that validation accuracy is at chance.
        """
        for layer in self._batch_norms:
            batch_norm_warmup.set_step_count(layer)
        moving = [w for x in self._batch_norms for w in (x.moving_mean, x.moving_variance)]
        assign_variables(moving, [np.zeros(w.shape) for w in moving])
        weights = read_variables(self._trainable)
        for step in range(BATCH_NORM_STEPS):
            self.train_step(batches, step, 0)
            assign_variables(self._trainable, weights)  # Momentum changes them even at rate 0.
        self.sync_batch_norm_statistics()
        correction = 1 - self.recipe.norm_momentum ** (BATCH_NORM_STEPS * self.recipe.accumulate)
        assign_variables(moving, [value / correction for value in read_variables(moving)])

    def sync_batch_norm_statistics(self) -> None:
        """Average the moving statistics of batch normalization over the replicas."""
        if self.strategy.num_replicas_in_sync > 1:
            self._sync_fn()

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        """Return each value's maximum over the workers. Every worker must call it."""
        if not isinstance(self.strategy, tf.distribute.MultiWorkerMirroredStrategy):
            return list(values)
        return self._gather_fn(tf.constant([values], tf.int64)).numpy().max(0).tolist()

    def _gather_from_replicas(self, values: tf.Tensor) -> tf.Tensor:
        return self.strategy.gather(self.strategy.run(lambda: tf.identity(values)), axis=0)

    def _compute_gradients(
        self, key: tf.Tensor, inputs: tf.Tensor, labels: tf.Tensor, *teacher_maps: tf.Tensor
    ) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Return one replica's gradients, and its terms of the batch's mean loss and accuracy."""
        recipe = self.recipe
        seeds = tf.random.stateless_uniform((len(self._seeds), 2), key, 0, 2**30, tf.int32)
        for state, seed in zip(self._seeds, tf.unstack(seeds), strict=True):
            state.assign(tf.cast(seed, state.dtype))
        if self.teacher and not teacher_maps:
            teacher_maps = (self.teacher.compute_features(inputs),)
        # Balanced sampling has the effect of the class weights already.
        task = replace(self.task, class_weights=None) if recipe.balance else self.task
        mean = partial(tf.nn.compute_average_loss, global_batch_size=recipe.batch_size)
        with tf.GradientTape() as tape:
            if self.projection:
                logits, maps = self.model.compute_logits_and_maps(inputs, training=True)
                distances = self.projection.compute_losses(maps, *teacher_maps)
                distillation_loss = recipe.teacher_weight * mean(distances)
            else:
                logits = self.model.compute_logits(inputs, training=True)
                distillation_loss = 0.0
            loss = mean(task.compute_losses(logits, labels, recipe.label_smoothing))
            scaled_loss = self.optimizer.scale_loss(loss + distillation_loss)
        metrics = tf.stack([loss, self.task.count_correct(logits, labels) / recipe.batch_size])
        return tape.gradient(scaled_loss, self._trainable), metrics

    def _train_micro_batch(
        self, batch: Any, step: tf.Tensor, index: tf.Tensor, learning_rate: tf.Tensor
    ) -> Any:
        """Apply the gradients of micro-batch `index`, or add them to the accumulators."""

        def run_replica(*replica_batch: tf.Tensor) -> tf.Tensor:
            # Dropout depends on (seed, step, replica), so replicas differ and resuming is exact.
            replica_id = tf.distribute.get_replica_context().replica_id_in_sync_group
            stream = tf.cast(replica_id, tf.int32) * self.recipe.accumulate + index
            key = tf.random.fold_in(tf.stack([self.recipe.seed, step]), stream)
            gradients, metrics = self._gradient_fn(key, *replica_batch)
            if not self._accumulators:
                self._apply_gradients(gradients, step)
            for accumulator, gradient in zip(self._accumulators, gradients, strict=False):
                accumulator.assign_add(gradient)
            return metrics

        if not self._accumulators:
            self.optimizer.learning_rate = learning_rate
        return self.strategy.reduce(_SUM, self.strategy.run(run_replica, batch), axis=None)

    def _apply_accumulated_gradients(self, step: tf.Tensor, learning_rate: tf.Tensor) -> None:
        def run_replica() -> None:
            self._apply_gradients([x.read_value() for x in self._accumulators], step)
            for accumulator in self._accumulators:
                accumulator.assign(tf.zeros_like(accumulator))

        self.optimizer.learning_rate = learning_rate
        self.strategy.run(run_replica)

    def _apply_gradients(self, gradients: list[tf.Tensor], step: tf.Tensor) -> None:
        """Add L2 regularization, run the optimizer and update the EMA, on one replica."""
        if l2_factor := get_l2_factor(self.recipe):
            # The optimizer sums over replicas, and divides by the loss scale.
            factor = self.optimizer.scale_loss(l2_factor / self.strategy.num_replicas_in_sync)
            pairs = zip(gradients, self._trainable, strict=True)
            gradients = [g + factor * w.value if has_weight_decay(w) else g for g, w in pairs]
        if self.recipe.precision == "mixed_float16" and self.strategy.num_replicas_in_sync > 1:
            # Keras skips an update that overflowed, but checks only the first replica. So an
            # overflow on any replica is propagated to all.
            is_finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(g)) for g in gradients])
            local_overflow = tf.where(is_finite, 0.0, np.inf)
            overflow = tf.distribute.get_replica_context().all_reduce(_SUM, local_overflow)
            gradients = [gradients[0] + overflow, *gradients[1:]]
        self.optimizer.apply(gradients, self._trainable)
        count = tf.cast(step, tf.float32)
        # Without this warm-up, the EMA of a short run would stay near the initial weights.
        decay = tf.minimum(self.recipe.average, (1 + count) / (10 + count))
        for average, weight in zip(self.ema_weights, self.weights, strict=False):
            average.assign_sub((1 - decay) * (average - weight.value))

    def _evaluate_batch(self, batch: Any) -> Any:
        """Return the fields of `BatchOutputs`, gathered from all replicas."""

        def run_replica(inputs: tf.Tensor, labels: tf.Tensor, indices: tf.Tensor) -> Any:
            logits, maps = self.model.compute_logits_and_maps(inputs, training=False)
            features = tf.reduce_mean(tf.cast(maps, tf.float32), (1, 2))
            losses = self.task.compute_losses(logits, labels)
            return features, labels, indices, logits, self.task.compute_scores(logits), losses

        return [self.strategy.gather(x, axis=0) for x in self.strategy.run(run_replica, batch)]

    def _average_moving_statistics(self) -> None:
        indices = [i for i, w in enumerate(self.weights) if w.name.startswith("moving_")]
        variables = [self.weights[i].value for i in indices]
        variables += [self.ema_weights[i] for i in indices if self.ema_weights]
        if not variables:
            return
        joined = self.strategy.run(lambda: tf.concat([v.read_value() for v in variables], 0))
        means = tf.split(self.strategy.reduce(_MEAN, joined, None), [v.shape[0] for v in variables])
        assign_variables(variables, means)


def read_variables(variables: Sequence[Any]) -> list[np.ndarray]:
    return [np.array(variable.numpy()) for variable in variables]


def assign_variables(variables: Sequence[Any], values: Sequence[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
