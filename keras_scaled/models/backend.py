"""The check for code that runs only on Keras's TensorFlow backend."""

import keras

from keras_scaled.errors import InputError


def check_tensorflow_backend() -> None:
    """Raise `InputError` unless Keras runs on TensorFlow, which tracing a model's graph needs."""
    if (backend := keras.backend.backend()) != "tensorflow":
        raise InputError(
            f"This call needs Keras's TensorFlow backend, but the backend is {backend!r}. Set "
            "KERAS_BACKEND=tensorflow before Keras is imported, or use the keras-scaled command."
        )
