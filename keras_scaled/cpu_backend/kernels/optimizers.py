"""The updates of Keras's Adam and SGD, in one pass over each weight."""

from keras_scaled.cpu_backend.instructions import LANES
from keras_scaled.cpu_backend.kernels.intrinsics import (
    Record,
    as_floats,
    kernel,
    load_lanes,
    splat,
    sqrt,
    store_lanes,
)
from keras_scaled.cpu_backend.kernels.tiles import count_planes, split_range


@kernel
def update_weight(op: Record, block: int) -> None:
    """Apply Adam if `op` has a velocity, and otherwise SGD with momentum.

    For Adam, `c1`, `c2` and `c3` are 1 - beta_1, 1 - beta_2 and epsilon. For SGD they are the
    momentum, and the coefficients of the momentum term and the gradient term in the update.
    """
    operands, hyperparameters = op.update, as_floats(op.update.hyperparameters)
    learning_rate, c1 = splat(hyperparameters[0]), splat(hyperparameters[1])
    c2, c3 = splat(hyperparameters[2]), splat(hyperparameters[3])
    weights = as_floats(operands.weight)
    gradients = as_floats(operands.gradient)
    size = operands.size
    momenta = as_floats(operands.momentum)
    velocities = as_floats(operands.velocity)
    is_adam = operands.velocity != 0
    start, stop = split_range(count_planes(size), block, op.blocks)
    for offset in range(start * LANES, stop * LANES, LANES):
        lanes = min(size - offset, LANES)
        gradient = load_lanes(gradients + offset, 0, lanes)
        momentum = load_lanes(momenta + offset, 0, lanes)
        if is_adam:
            velocity = load_lanes(velocities + offset, 0, lanes)
            momentum += (gradient - momentum) * c1
            velocity += (gradient * gradient - velocity) * c2
            store_lanes(velocities + offset, 0, lanes, velocity)
            delta = splat(0) - momentum * learning_rate / (sqrt(velocity) + c3)
        else:
            momentum = momentum * c1 - gradient * learning_rate
            delta = momentum * c2 - gradient * learning_rate * c3
        store_lanes(momenta + offset, 0, lanes, momentum)
        store_lanes(weights + offset, 0, lanes, load_lanes(weights + offset, 0, lanes) + delta)
