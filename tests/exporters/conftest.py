import io

import keras
import numpy as np
import pytest
from keras import layers
from PIL import Image


@pytest.fixture(scope="session")
def make_images():
    """Return a factory of low-frequency random images, whose means differ as those of photos do."""

    def make(count, shape, seed=0):
        coarse = np.random.default_rng(seed).uniform(0, 255, (count, 2, 2, shape[2]))
        return keras.ops.image.resize(coarse, shape[:2]).numpy().astype("float32")

    return make


@pytest.fixture(scope="session")
def randomize_weights(make_images):
    """Return a function that sets random biases and realistic batch normalization statistics."""

    def randomize(model):
        rng = np.random.default_rng(1)
        for variable in model.weights:
            if variable.name in ("bias", "beta", "gamma"):
                variable.assign(rng.normal(variable.name == "gamma", 0.2, variable.shape))
        for layer in model._flatten_layers():
            if isinstance(layer, layers.BatchNormalization):
                layer.momentum = 0.0
        model(make_images(16, [side or 32 for side in model.input_shape[1:]]), training=True)
        return model

    return randomize


@pytest.fixture(scope="session")
def build_model(randomize_weights):
    def build(shape=(16, 16, 3), classes=3, activation="softmax"):
        keras.utils.set_random_seed(0)
        stack = [
            keras.Input(shape),
            layers.Rescaling(1 / 128, -1),
            layers.Conv2D(8, 3, 2, "same"),
            layers.BatchNormalization(),
            layers.Activation("silu"),
            layers.GlobalAveragePooling2D(),
            layers.Dropout(0.5),
            layers.Dense(classes, activation),
        ]
        return randomize_weights(keras.Sequential(stack))

    return build


@pytest.fixture(scope="session")
def encode():
    def save(image, format, **options):
        file = io.BytesIO()
        image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        image.save(file, format, **options)
        return file.getvalue()

    return save
