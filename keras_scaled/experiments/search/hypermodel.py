"""The compound-scaling search space, for any of Keras Tuner's own tuners."""

from collections.abc import Callable
from typing import Any

import keras
import keras_tuner
import numpy as np
import tensorflow as tf

from keras_scaled.architecture.grid import Candidate, search_grid
from keras_scaled.architecture.scaling import Scaling
from keras_scaled.architecture.spec import parse_builder_arguments
from keras_scaled.data.preprocess import prepare
from keras_scaled.models.applications import EfficientNet, build_from_spec


class CompoundHyperModel(keras_tuner.HyperModel):
    """`builder(**options)`, scaled by one choice of alpha, beta and gamma.

    The one hyperparameter, "triple", offers only different networks of about equal real cost.
    `fit` resizes the images for each, and logs the paper's objective as "val_objective".

    Args:
        builder: a family's builder, such as `EfficientNet` or `ResNet`.
        step: the spacing of the grid of alpha, beta and gamma.
        optimizer, loss: as in `model.compile`.
        **options: the builder's arguments, which give the baseline.
    """

    def __init__(
        self,
        builder: Callable[..., keras.Model] = EfficientNet,
        *,
        step: float = 0.05,
        optimizer: Any = "adam",
        loss: Any = "sparse_categorical_crossentropy",
        **options: Any,
    ) -> None:
        super().__init__()
        self._spec, self._build_options = parse_builder_arguments(builder, options)
        self._optimizer, self._loss = optimizer, loss
        self.grid = search_grid(self._spec, step)
        self._candidates = {candidate.name: candidate for candidate in self.grid.candidates}

    def candidate(self, hp: keras_tuner.HyperParameters) -> Candidate:
        """Return the candidate (`triple`, `macs`, `params`, input `size`) that `hp` selects."""
        return self._candidates[hp.Choice("triple", list(self._candidates))]

    def build(self, hp: keras_tuner.HyperParameters) -> keras.Model:
        """Build and compile the network that `hp` selects."""
        spec = self._spec.scale_by(Scaling(*self.candidate(hp).triple))
        model = build_from_spec(spec, **self._build_options)
        # An optimizer keeps the variables of its first model, so each trial gets a copy.
        optimizer = keras.optimizers.get(self._optimizer)
        optimizer = optimizer.from_config(optimizer.get_config())
        model.compile(optimizer, self._loss, metrics=["accuracy"])
        return model

    def fit(
        self, hp: keras_tuner.HyperParameters, model: keras.Model, x: Any, *args: Any, **kwargs: Any
    ) -> keras.callbacks.History:
        """Call `model.fit` on images resized for `model`, and log "val_objective"."""
        candidate, size = self.candidate(hp), model.input_shape[1:3]

        def log_objective(epoch: int, logs: dict[str, float]) -> None:
            if "val_accuracy" in logs:
                logs["val_objective"] = self.grid.compute_objective(logs["val_accuracy"], candidate)

        size = tuple(side or candidate.size for side in size)
        validation = kwargs.get("validation_data")
        if isinstance(validation, tuple | list):
            kwargs["validation_data"] = (_resize_images(validation[0], size), *validation[1:])
        elif validation is not None:
            kwargs["validation_data"] = _resize_images(validation, size)
        callback = keras.callbacks.LambdaCallback(on_epoch_end=log_objective)
        kwargs["callbacks"] = [callback, *(kwargs.get("callbacks") or ())]
        return model.fit(_resize_images(x, size), *args, **kwargs)


def _resize_images(images: Any, size: Any) -> Any:
    """Resize an array of images, or the images in a batched `tf.data.Dataset`, to `size`."""
    if isinstance(images, tf.data.Dataset):
        return images.map(
            lambda x, *rest: (tf.cast(prepare(x, size), tf.float32), *rest), tf.data.AUTOTUNE
        )
    if getattr(images, "ndim", None) != 4:
        raise keras_tuner.errors.FatalValueError(
            "Give images as an array with 4 axes, or as batches in a tf.data.Dataset."
        )
    chunks = (images[start : start + 256] for start in range(0, len(images), 256))
    return np.concatenate([prepare(chunk, size) for chunk in chunks])
