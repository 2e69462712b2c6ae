"""Momentum warm-up for newly initialized batch normalization layers.

The moving statistics start at 0 and 1, far from the true values. At a fixed momentum that bias
lasts for dozens of steps, and validation accuracy is at chance. So a new layer uses a momentum of
`t / (t + 4)` at step `t`, until that reaches its configured one. Trained layers are unaffected.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import keras
from keras import layers, ops

from keras_scaled import compat

_STEP_OFFSET = 4
_FINISHED_STEPS = 1 << 24
# The number of training steps of each layer since its initialization.
_step_counts: weakref.WeakKeyDictionary[keras.Layer, keras.Variable] = weakref.WeakKeyDictionary()


def enable_warmup(norm: layers.BatchNormalization) -> None:
    """Give `norm` a step counter, which restarts whenever its statistics are the initial ones."""
    if norm not in _step_counts:
        # A seed is the only state that every backend updates in a step, and that is never saved.
        generator = keras.random.SeedGenerator(_FINISHED_STEPS)
        if compat.track_seed_generator(norm, generator):
            _step_counts[norm] = generator.state


def set_step_count(norm: layers.BatchNormalization, steps: int = _FINISHED_STEPS) -> None:
    """Set the step counter of `norm`. The default ends its warm-up."""
    if norm in _step_counts:
        _step_counts[norm].assign([steps, 0])


def is_initial_variance(variance: Any) -> Any:
    return ops.all(variance == 1)


def compute_schedule(count: Any, variance: Any, momentum: Any) -> tuple[Any, Any]:
    """Return the count after this step, and the step's momentum, which is at most `momentum`."""
    count = count * ops.cast(~is_initial_variance(variance), count.dtype)
    steps = ops.cast(count[0], variance.dtype)
    return count + 1, ops.minimum(momentum, steps / (steps + _STEP_OFFSET))


def advance_momentum(
    norm: layers.BatchNormalization, schedule: Callable[..., Any] = compute_schedule
) -> Any:
    """Count a step and return its momentum. Call it once a step, before the statistics change."""
    if (state := _step_counts.get(norm)) is None:
        return norm.momentum
    count, momentum = schedule(state.value, norm.moving_variance.value, norm.momentum)
    state.assign(count)
    return momentum


class _MomentumProxy:
    """A proxy with this step's momentum. Replicas share the layer, so it cannot be mutated."""

    def __init__(self, norm: layers.BatchNormalization) -> None:
        self._norm = norm
        self.momentum = advance_momentum(norm)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._norm, name)


@functools.wraps(layers.BatchNormalization.call)
def call_with_warmup(
    norm: layers.BatchNormalization, inputs: Any, training: Any = None, mask: Any = None
) -> Any:
    """Run the stock layer's `call` with this step's momentum."""
    is_warming_up = training and norm.trainable and norm in _step_counts
    layer = _MomentumProxy(norm) if is_warming_up else norm
    return layers.BatchNormalization.call(layer, inputs, training, mask)
