"""Trace a model into the folded graph and metadata from which every format is written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_scaled.compat import get_graph
from keras_scaled.data.config import DataConfig
from keras_scaled.errors import InputError
from keras_scaled.exporters.folding import fold_model
from keras_scaled.models.backend import check_tensorflow_backend
from keras_scaled.models.feature_maps import add_feature_output
from keras_scaled.tasks.factory import restore_task
from keras_scaled.tasks.ood import OodDetector
from keras_scaled.validation import parse_image_size

_BYTE_LIMIT = 2_000_000_000  # All three formats keep constants in one message of under 2 GiB.
_SURE_SLOPE = 200.0

Scorer = Callable[[np.ndarray], np.ndarray]
"""A function from pixels to scores, backed by an export loaded in its runtime."""


@dataclass(frozen=True)
class TracedModel:
    """A model's inference graph, with its preprocessing and the meaning of its outputs."""

    outputs: Any  # a concrete tf.function, from `pixels` to "scores", and any "sure" and "features"
    shape: tuple[int, int, int]  # of one preprocessed image
    data_config: DataConfig
    class_names: tuple[str, ...]  # empty when the output is not a vector of classes
    output_op_type: str  # the type of the last operation, such as "Softmax"
    thresholds: tuple[float, ...]  # per class; empty unless the model is multi-label

    def compute_scores(self, pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"scores": self.outputs(pixels)["scores"]}

    def compute_outputs(self, pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        """Return `outputs(pixels)`, with `sure` converted to Boolean."""
        outputs = self.outputs(pixels)
        return outputs | ({"sure": outputs["sure"][:, 0] > 0.5} if "sure" in outputs else {})

    def predict_labels(self, scores: tf.Tensor) -> tf.Tensor:
        """Return indices into `class_names`, or a multi-hot mask if there are `thresholds`."""
        if self.thresholds:
            return restore_task(len(self.thresholds), self.thresholds).predict_labels(scores)
        if scores.shape[-1] == 1 and len(self.class_names) == 2:
            return tf.cast(scores[:, 0] > 0.5 * (self.output_op_type == "Sigmoid"), tf.int64)
        return tf.argmax(scores, -1)

    @property
    def metadata(self) -> dict[str, Any]:
        """The metadata that a client needs to preprocess images and interpret the scores."""
        optional = {
            "levels": self.data_config.levels.non_default_fields,
            "thresholds": self.thresholds,
        }
        resizing = {"crop": self.data_config.crop, "interpolation": self.data_config.interpolation}
        return resizing | {key: value for key, value in optional.items() if value}

    def format_labels(self) -> str:
        """Return the content of labels.txt: one class name per line."""
        return "".join(" ".join(name.splitlines()) + "\n" for name in self.class_names)


def trace_model(
    model: keras.Model,
    class_names: Sequence[str] | None,
    config: DataConfig,
    image_size: int | tuple[int, int] | None = None,
    thresholds: Sequence[float] | None = None,
    ood_detector: OodDetector | None = None,
    features: bool = False,
    logits: bool = False,
) -> TracedModel:
    """Trace `model` for inference, at its input size or at `image_size` if that is dynamic.

    `ood_detector` and `features` add outputs, and require a model from one of the builders.
    `logits` omits the final activation.
    """
    check_tensorflow_backend()
    shape = _resolve_input_shape(model, image_size)
    if 4 * model.count_params() > _BYTE_LIMIT:
        raise InputError("The weights take more than 2 GB, the limit of an export. Scale it down.")

    network = add_feature_output(model) if ood_detector or features else model

    @tf.function(autograph=False)
    def forward(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        scores, *pooled = (tf.cast(x, tf.float32) for x in fold_model(network, pixels))
        if logits and scores.op.type in ("Softmax", "Sigmoid"):
            scores = scores.op.inputs[0]
        outputs = {"scores": scores} | ({"features": pooled[0]} if features else {})
        if ood_detector:  # A float, since some clients do not support Boolean outputs.
            task = restore_task(scores.shape[-1], thresholds)
            margins = ood_detector.compute_margins(task, scores, pooled[0])
            outputs["sure"] = tf.sigmoid(_SURE_SLOPE * margins)
        return outputs

    function = forward.get_concrete_function(tf.TensorSpec((None, *shape), name="pixels"))
    output = function.outputs[sorted(function.structured_outputs).index("scores")]
    while output.op.type == "Identity":
        output = output.op.inputs[0]
    is_sigmoid = output.op.type == "Sigmoid"
    names = _resolve_class_names(class_names, tuple(output.shape[1:]), is_sigmoid)
    limits = tuple(map(float, () if thresholds is None else thresholds))
    if limits and (len(limits),) != tuple(output.shape[1:]):
        raise InputError(f"There are {len(limits)} thresholds, for scores of shape {output.shape}.")
    config = replace(config, image_size=shape[:2])
    return TracedModel(function, shape, config, names, output.op.type, limits)


def _resolve_input_shape(
    model: keras.Model, image_size: int | tuple[int, int] | None
) -> tuple[int, int, int]:
    """Return the static (height, width, channels) to export, checking that `model` is supported."""
    graph = get_graph(model)
    if graph is None:
        raise InputError(
            f"Cannot export a {type(model).__name__}: give a Functional model, or a Sequential "
            "model that starts with keras.Input."
        )
    if len(graph.inputs) != 1 or len(graph.outputs) != 1 or len(graph.inputs[0].shape) != 4:
        raise InputError(
            "An export takes one batch of images and gives one output. "
            "Pick them with keras.Model(model.inputs[0], model.outputs[0])."
        )
    _, *size, channels = graph.inputs[0].shape
    height, width = size if image_size is None else parse_image_size(image_size)
    if height is None or width is None:
        raise InputError("The model takes any size: give image_size, the size it was trained at.")
    if size[0] not in (None, height) or size[1] not in (None, width):
        raise InputError(f"image_size={image_size} does not fit the model's input, {tuple(size)}.")
    return height, width, channels


def _resolve_class_names(
    class_names: Sequence[str] | None, shape: tuple[int, ...], is_sigmoid: bool
) -> tuple[str, ...]:
    """Check `class_names` against the output `shape`. The default names are the class indices."""
    if class_names is None:
        count = 2 * is_sigmoid if shape == (1,) else shape[0] if len(shape) == 1 else 0
        return tuple(map(str, range(count)))
    if isinstance(class_names, str):
        raise InputError("class_names must be a list of names, not one string.")
    names = tuple(map(str, class_names))
    if shape != (len(names),) and (shape, len(names)) != ((1,), 2):
        scores = f"{shape[0]} scores" if len(shape) == 1 else f"features of shape {shape}"
        raise InputError(f"There are {len(names)} class_names, but the model gives {scores}.")
    return names
