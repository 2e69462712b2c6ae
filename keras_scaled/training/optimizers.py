"""Optimizers, weight decay and learning rate schedules."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from keras_scaled.architecture.layout import HIDDEN_LAYER
from keras_scaled.compat import NOT_INLINED, get_optimizer_slot
from keras_scaled.errors import InputError
from keras_scaled.models.patching import patch_optimizer
from keras_scaled.recipe.schema import Recipe

# This cap lets a shortened recipe finish its warm-up.
_MAX_WARMUP_FRACTION = 0.3


@dataclass(frozen=True)
class Schedule:
    """A run's length, and its learning rate at each step."""

    recipe: Recipe
    steps_per_epoch: int

    @property
    def steps(self) -> int:
        return self.recipe.steps or (self.recipe.epochs or 0) * self.steps_per_epoch

    @property
    def epochs(self) -> int:
        return math.ceil(self.steps / self.steps_per_epoch)

    def get_learning_rate(self, step: int) -> float:
        """Return the rate at `step`, counted from 0, after linear scaling, warm-up and decay."""
        recipe = self.recipe
        peak = recipe.learning_rate * recipe.batch_size / (recipe.rate_batch or recipe.batch_size)
        warmup = min(recipe.warmup_epochs * self.steps_per_epoch, _MAX_WARMUP_FRACTION * self.steps)
        if step + 1 < warmup:
            return peak * (step + 1) / warmup
        progress = max(0, step - warmup) / (self.steps - warmup)
        match recipe.schedule:
            case "cosine":
                return peak * (1 + math.cos(math.pi * progress)) / 2
            case "linear":
                return peak * (1 - progress)
            case "step":
                decays = sum(step * recipe.cuts_span >= x * self.steps for x in recipe.cuts)
            case "exponential":
                decays = math.floor(round(step / self.steps_per_epoch / recipe.decay_epochs, 9))
        return peak * recipe.decay**decays


def _enable_muon(optimizer: keras.optimizers.AdamW) -> None:
    """Patch `optimizer` to use Muon (Jordan et al.) for convolution kernels, and AdamW otherwise.

    Keras's own Muon does not flatten a kernel into one matrix of filters.
    """
    adamw_update_step = optimizer.update_step

    def update_step(gradient: tf.Tensor, variable: Any, learning_rate: tf.Tensor) -> None:
        # Orthogonalizing MobileNetV3's hidden layer would take as long as the rest of the step.
        if len(variable.shape) != 4 or variable.shape[-1] == 1 or HIDDEN_LAYER in variable.name:
            adamw_update_step(gradient, variable, learning_rate)
            return
        if (momentum := get_optimizer_slot(optimizer, "momentum", variable)) is None:
            raise InputError("This release of Keras cannot run Muon: set optimizer=adamw.")
        velocity = optimizer.beta_1 * momentum + gradient
        optimizer.assign(momentum, velocity)
        filters = tf.reshape(gradient + optimizer.beta_1 * velocity, (-1, variable.shape[-1]))
        # At this scale the update is as large as AdamW's, so both use one learning rate.
        scale = 0.2 * max(filters.shape) ** 0.5
        is_wide = filters.shape[0] < filters.shape[1]
        update = _orthogonalize(tf.transpose(filters) if is_wide else filters)
        update = tf.reshape(tf.transpose(update) if is_wide else update, variable.shape)
        optimizer.assign_sub(variable, update * (scale * learning_rate))

    optimizer.update_step = update_step


# One function for every kernel, which is traced and optimized once.
@tf.function(
    input_signature=[tf.TensorSpec((None, None))],
    autograph=False,
    experimental_attributes=NOT_INLINED,
)
def _orthogonalize(matrix: tf.Tensor) -> tf.Tensor:
    """Return a tall `matrix` with its singular values near 1, by Newton-Schulz iteration.

    Each iteration multiplies by a polynomial of the Gram matrix. These factors commute, so they are
    accumulated at the Gram matrix's size, and the tall matrix is in only two products.
    """
    x = matrix / (tf.norm(matrix) + 1e-7)
    gram = tf.matmul(x, x, transpose_a=True)
    identity = 3.4445 * tf.eye(tf.shape(matrix)[1])
    product = factor = identity - 4.7750 * gram + 2.0315 * gram @ gram
    for _ in range(4):
        gram = factor @ gram @ factor
        factor = identity - 4.7750 * gram + 2.0315 * gram @ gram
        product = product @ factor
    return x @ product


def has_weight_decay(variable: keras.Variable) -> bool:
    return variable.name not in ("gamma", "beta")


def get_l2_factor(recipe: Recipe) -> float:
    """Return the L2 coefficient to add to the gradient. AdamW and Muon decouple weight decay."""
    return recipe.weight_decay if recipe.optimizer in ("sgd", "rmsprop") else 0.0


def build_optimizer(recipe: Recipe, variables: Sequence[keras.Variable]) -> keras.Optimizer:
    """Return the recipe's optimizer, built for `variables`. Call it in the strategy's scope."""
    optimizer_class: type[keras.Optimizer]
    options: dict[str, Any]
    match recipe.optimizer:
        case "sgd":
            optimizer_class = keras.optimizers.SGD
            options = {"momentum": recipe.momentum, "nesterov": recipe.nesterov}
        case "rmsprop":
            optimizer_class = keras.optimizers.RMSprop
            options = {"momentum": recipe.momentum, "rho": 0.9, "epsilon": 1e-3}
        case "adamw" | "muon":
            optimizer_class = keras.optimizers.AdamW
            options = {"beta_1": recipe.momentum, "weight_decay": recipe.weight_decay}
    inner = optimizer = optimizer_class(name=recipe.optimizer, **options)
    patch_optimizer(inner)
    if recipe.optimizer == "muon":
        _enable_muon(inner)
    inner.exclude_from_weight_decay([x for x in variables if not has_weight_decay(x)])
    if recipe.precision == "mixed_float16":
        optimizer = keras.optimizers.LossScaleOptimizer(inner)
    optimizer.build(variables)
    if recipe.optimizer == "rmsprop":
        # As in TensorFlow 1, which EfficientNet used. From zero, the first updates are too large.
        for accumulator in (v for v in inner.variables if v.name.endswith("_velocity")):
            accumulator.assign(tf.ones(accumulator.shape))
    return optimizer
