"""Every use of the private APIs of Keras and TensorFlow.

A new release may remove any of them, so each function states its fallback for that case.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import keras

from keras_scaled.errors import InputError

NOT_INLINED = {"_noinline": True}
"""Attributes that keep a `tf.function` in one piece. TensorFlow ignores those it does not know."""


def get_graph(model: keras.Operation) -> keras.Function | None:
    """Return the graph of a Functional or built Sequential model, or None for anything else."""
    graph = getattr(model, "_functional", None) if isinstance(model, keras.Sequential) else model
    return graph if isinstance(graph, keras.Function) else None


def can_replay(model: keras.Model) -> bool:
    """Return whether `replay` can read the graph of `model`."""
    return all(hasattr(get_graph(model), name) for name in ("_nodes_by_depth", "_outputs_struct"))


def replay_graph(
    model: keras.Model,
    inputs: Any,
    apply: Callable[..., Any],
    is_start: Callable[..., bool] | None = None,
) -> Any:
    """Run the graph on `inputs`, with `apply(operation, *args, **kwargs)` in place of each call.

    Nested models are entered, so `apply` sees only their layers. Values may be of any type.

    With `is_start`, `inputs` must be tensors. The calls before the last one for which
    `is_start(operation, symbolic_output)` holds then run as one model in inference mode, without
    `apply`. It is ignored for a model that overrides `call`.
    """
    if (graph := get_graph(model)) is None:
        raise InputError(
            f"{getattr(model, 'name', model)!r} is not a Functional model or a Sequential model "
            "that starts with keras.Input, so its graph cannot be read."
        )
    if not can_replay(model):
        raise InputError(f"Keras {keras.__version__} hides a model's graph: upgrade keras_scaled.")
    calls = list_calls(graph)
    if is_start and has_stock_call(graph):
        values = bind_inputs(graph, inputs)
        calls = _run_until_start(graph, calls, values, is_start)
    else:
        is_start = None
        values = dict(zip(map(id, graph.inputs), keras.tree.flatten(inputs), strict=False))

    def enter_or_apply(operation: keras.Operation, *args: Any, **kwargs: Any) -> Any:
        if get_graph(operation) is None:
            return apply(operation, *args, **kwargs)
        return replay_graph(operation, args[0] if args else kwargs["inputs"], apply, is_start)

    run_calls(calls, values, lambda operation: partial(enter_or_apply, operation))
    return collect_outputs(graph, values)


def list_layers(model: keras.Operation) -> list[keras.Layer]:
    """Return every layer inside `model`. The fallback finds only those of nested models."""
    with suppress(AttributeError):
        return model._flatten_layers(include_self=False)
    return [x for layer in getattr(model, "layers", ()) for x in (layer, *list_layers(layer))]


@dataclass(frozen=True, eq=False)
class Call:
    """One use of a layer in a model's graph, between symbolic tensors."""

    operation: Any
    inputs: list[keras.KerasTensor]
    outputs: list[keras.KerasTensor]
    fill_in: Callable[..., Any]  # maps values, keyed by symbolic tensor id, to `args` and `kwargs`
    is_plain: bool  # whether the tensors are its only argument


def has_stock_call(graph: keras.Function) -> bool:
    """Return whether the model's `call` only runs its graph, and this module can reproduce that."""
    is_stock = graph.__class__.call.__module__.startswith("keras.")
    return is_stock and can_replay(graph) and hasattr(graph, "_standardize_inputs")


def bind_inputs(graph: keras.Function, inputs: Any) -> dict[int, Any]:
    """Return `inputs`, converted as the model's `call` does, by the ids of its symbolic inputs."""
    return dict(zip(map(id, graph.inputs), graph._standardize_inputs(inputs), strict=True))


def list_calls(graph: keras.Function) -> list[Call]:
    """Return the graph's layer calls in execution order."""
    calls = []
    input_ids = set(map(id, graph.inputs))
    for depth in sorted(graph._nodes_by_depth, reverse=True):
        for node in graph._nodes_by_depth[depth]:
            if node.input_tensors and not input_ids.issuperset(map(id, node.outputs)):
                args, kwargs = node.arguments.args, node.arguments.kwargs
                is_plain = len(args) == 1 and all(x is None for x in keras.tree.flatten(kwargs))
                tensors = node.input_tensors, node.outputs
                calls.append(Call(node.operation, *tensors, node.arguments.fill_in, is_plain))
    return calls


def bind_training_mode(operation: keras.Operation, training: bool | None) -> Callable[..., Any]:
    """Return `operation` as a model calls it. Older Keras overrides a recorded `training=False`."""
    with suppress(ImportError):
        from keras.src.models.functional import operation_fn

        return operation_fn(operation, training=training)
    return operation


def collect_outputs(graph: keras.Function, values: dict[int, Any]) -> Any:
    """Return the graph's outputs from `values`, in the structure that the model returns."""
    flat_outputs = [values[id(x)] for x in graph.outputs]
    outputs = keras.tree.pack_sequence_as(graph._outputs_struct, flat_outputs)
    return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs


def run_calls(
    calls: Iterable[Call], values: dict[int, Any], wrap: Callable[..., Callable[..., Any]]
) -> None:
    """Run `wrap(operation)` for each call, reading from and adding to `values`."""
    for call in calls:
        args, kwargs = call.fill_in(values)
        outputs = keras.tree.flatten(wrap(call.operation)(*args, **kwargs))
        values.update(zip(map(id, call.outputs), outputs, strict=False))


def _run_until_start(
    graph: keras.Function, calls: list[Call], values: dict[int, Any], is_start: Callable[..., bool]
) -> list[Call]:
    """Add to `values` what the calls from the last start on need, and return those calls."""
    start = max((i for i, call in enumerate(calls) if _contains_start(is_start, call)), default=0)
    needed = {id(x) for x in (*graph.outputs, *(x for call in calls[start:] for x in call.inputs))}
    if boundary := [x for call in calls[:start] for x in call.outputs if id(x) in needed]:
        inputs = [values[id(x)] for x in graph.inputs]
        outputs = keras.Model(graph.inputs, boundary)(inputs, training=False)
        values.update(zip(map(id, boundary), keras.tree.flatten(outputs), strict=True))
    return calls[start:]


def _contains_start(is_start: Callable[..., bool], call: Call) -> bool:
    """Return whether `is_start` holds for `call`, or for a call nested in it."""
    if (graph := get_graph(call.operation)) is None or not has_stock_call(graph):
        return len(call.outputs) == 1 and is_start(call.operation, call.outputs[0])
    return any(_contains_start(is_start, inner) for inner in list_calls(graph))


def find_connected_operations(tensors: Iterable[keras.KerasTensor]) -> list[keras.Operation]:
    """Return the operations that are connected to `tensors`. The fallback is a subset."""
    operations: dict[int, Any] = {}
    with suppress(AttributeError):
        pending = [tensor._keras_history.operation for tensor in tensors]
        while pending:
            if id(operation := pending.pop()) not in operations:
                operations[id(operation)] = operation
                pending += [node.operation for node in operation._outbound_nodes]
                for node in operation._inbound_nodes:
                    pending += [x._keras_history.operation for x in node.input_tensors]
    return list(operations.values())


def has_mask(tensor: Any) -> bool:
    return getattr(tensor, "_keras_mask", None) is not None


def hook_outermost_call(layer: keras.Layer, notify: Callable[[keras.Layer], None]) -> None:
    """Call `notify` with the outermost model whenever one that contains `layer` is called.

    The fallback never calls it.
    """
    with suppress(AttributeError, ImportError):
        from keras.src.backend.common.global_state import get_global_attribute

        clear = type(layer)._clear_losses  # Keras calls this on all layers inside that model.

        def clear_losses(layer: keras.Layer) -> None:
            if outermost := getattr(get_global_attribute("current_call_ctx"), "entry_layer", None):
                notify(outermost)
            clear(layer)

        layer._clear_losses = MethodType(clear_losses, layer)


def wrap_update_step(
    optimizer: keras.Optimizer, wrap: Callable[[Callable[[], None]], None]
) -> None:
    """Pass `wrap` the function that applies `update_step` to all weights. The fallback does not."""
    with suppress(AttributeError):
        update_step = optimizer._distributed_tf_update_step
        optimizer._distributed_tf_update_step = lambda *args: wrap(partial(update_step, *args))


def is_keras_step(graph: Any) -> bool:
    """Return whether `graph` is a step of `fit`, `evaluate` or `predict`. The fallback is False."""
    return getattr(graph, "name", "").startswith("one_step_on_data")


def is_for_xla(graph: Any) -> bool:
    """Return whether `graph` is compiled by XLA. The fallback is True."""
    with suppress(AttributeError, ImportError):
        from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

        return GraphOrParentsInXlaContext(graph)
    return True


def has_tangents(tensors: list[Any]) -> bool:
    """Return whether forward-mode autodiff tracks any of `tensors`. The fallback is True."""
    with suppress(AttributeError, ImportError):
        from tensorflow.python.eager.forwardprop_util import pack_tangents

        return bool(pack_tangents(tensors)[1])
    return True


def is_recorded(tensor: Any) -> bool:
    """Return whether a gradient tape records `tensor`. The fallback is True."""
    with suppress(AttributeError, ImportError):
        from tensorflow.python.eager.record import should_record_backprop

        return should_record_backprop([tensor])
    return True


def track_seed_generator(layer: keras.Layer, generator: keras.random.SeedGenerator) -> bool:
    """Add `generator` to the state of `layer`, and return whether a step can update it.

    In the fallback, only the TensorFlow backend can.
    """
    with suppress(AttributeError):
        layer._seed_generators.append(generator)
        return True
    return keras.backend.backend() == "tensorflow"


def get_logits(scores: Any) -> Any:
    """Return the logits behind softmax or sigmoid `scores`. The fallback is `scores`."""
    return getattr(scores, "_keras_logits", scores)


def get_compiled_metrics(model: keras.Model) -> Any:
    """Return the metrics that were passed to `compile`. The fallback is None."""
    return getattr(model, "_compile_metrics", None)


def get_optimizer_slot(optimizer: keras.Optimizer, kind: str, weight: Any) -> keras.Variable | None:
    """Return the optimizer's "momentum" or "velocity" for `weight`. The fallback is None."""
    with suppress(AttributeError):
        sgd = isinstance(optimizer, keras.optimizers.SGD)  # whose list is public
        name = "_velocities" if kind == "velocity" else "momentums" if sgd else "_momentums"
        return getattr(optimizer, name)[optimizer._get_variable_index(weight)]
    return None


def is_onednn_enabled() -> bool | None:
    """Return whether TensorFlow uses oneDNN. The fallback is None."""
    with suppress(ImportError):
        from tensorflow.python.util._pywrap_util_port import IsMklEnabled

        return IsMklEnabled()
    return None
