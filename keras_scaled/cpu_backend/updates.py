"""Fuse Keras's Adam and SGD updates into one operation for all weights, instead of thirty each."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import optimizers

from keras_scaled import compat
from keras_scaled.cpu_backend import library
from keras_scaled.cpu_backend.binding import should_use_kernels
from keras_scaled.cpu_backend.instructions import Instruction, Opcode, WeightUpdate
from keras_scaled.cpu_backend.operation import add_to_graph
from keras_scaled.cpu_backend.plan import program
from keras_scaled.cpu_backend.plan.tiling import count_tasks


def _get_adam_constants(optimizer: optimizers.Adam) -> list[Any]:
    """Return the bias-corrected learning rate and the coefficients of the Adam kernel."""
    step = tf.cast(optimizer.iterations + 1, tf.float32)
    beta_1, beta_2 = optimizer.beta_1, optimizer.beta_2
    rate = tf.cast(optimizer.learning_rate, tf.float32)
    rate = rate * tf.sqrt(1 - beta_2**step) / (1 - beta_1**step)
    return [rate, 1 - beta_1, 1 - beta_2, optimizer.epsilon]


def _get_sgd_constants(optimizer: optimizers.SGD) -> list[Any]:
    """Return the learning rate and the coefficients of the SGD kernel."""
    coefficients = (optimizer.momentum, 1) if optimizer.nesterov else (1, 0)
    return [optimizer.learning_rate, optimizer.momentum, *coefficients]


def fuse_updates(optimizer: keras.Optimizer) -> None:
    """Patch this instance of `optimizer`, if it is a stock Adam, AdamW or SGD with momentum."""
    optimizer_type = type(optimizer)
    get_constants: Callable[[Any], list[Any]]
    if "update_step" in vars(optimizer):
        return
    if optimizer_type in (optimizers.Adam, optimizers.AdamW) and not optimizer.amsgrad:
        get_constants, slot_names = _get_adam_constants, ["momentum", "velocity"]
    elif optimizer_type is optimizers.SGD and optimizer.momentum:
        get_constants, slot_names = _get_sgd_constants, ["momentum"]
    else:
        return
    pending: list[dict[str, list[Any]]] = []

    def update_step(gradient: Any, variable: Any, learning_rate: Any) -> None:
        dense = pending and isinstance(gradient, tf.Tensor) and gradient.dtype == tf.float32
        slots: list[Any] = [
            compat.get_optimizer_slot(optimizer, name, variable) for name in slot_names if dense
        ]
        if not dense or any(slot is None for slot in slots):
            optimizer_type.update_step(optimizer, gradient, variable, learning_rate)
            return
        handles = [variable.handle, *(slot.value.handle for slot in slots)]
        pending[0][variable.device].append((gradient, tuple(variable.shape), handles))

    @tf.autograph.experimental.do_not_convert
    def run_fused(update_all: Callable[[], None]) -> None:
        if not (should_use_kernels() and getattr(optimizer, "momentum", True)):
            return update_all()
        pending.append(defaultdict(list))
        try:
            update_all()
        finally:
            devices = pending.pop()
        for device, updates in devices.items():
            with tf.device(device):
                values = [tf.cast(x, tf.float32) for x in get_constants(optimizer)]
                _add_update_op(tf.stack(values), updates)
        return None

    compat.wrap_update_step(optimizer, run_fused)
    optimizer.update_step = update_step


def _add_update_op(constants: tf.Tensor, updates: list[Any]) -> None:
    """Add one operation for all `updates`, each a gradient, its shape and the variables' handles.

    The handles are those of the weight and of its slots.
    """
    gradients, shapes, handles = zip(*updates, strict=True)
    cpu, stride, ops = library.get_cpu_config(), len(handles[0]), []
    for index, shape in enumerate(shapes):
        first, size = 1 + len(shapes) + stride * index, tf.TensorShape(shape).num_elements()
        weight, *slots = map(program.get_address, range(first, first + stride))
        update = WeightUpdate(weight, program.get_address(1 + index), *slots)
        update = update._replace(hyperparameters=program.get_address(0), size=size)
        ops.append(Instruction(Opcode.UPDATE, 1, count_tasks(2 * size, cpu), update=update))
    variables = [shape for shape in shapes for _ in range(stride)]
    table = program.encode_table(ops, [(4,), *shapes], variables, [], cpu.threads)
    all_handles = [handle for group in handles for handle in group]
    add_to_graph(library.UPDATE_OP, tf.constant(table), [constants, *gradients], all_handles, 0)
