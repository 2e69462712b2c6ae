"""Access the final feature maps of a builder's model."""

import keras

from keras_scaled.errors import InputError


def get_final_feature_maps(model: keras.Model) -> keras.KerasTensor:
    """Return the feature maps that are the input of the classification head.

    Their spatial mean is the pooled features. In MobileNetV3 they follow the hidden layer, and are
    1x1.
    """
    layers = {layer.name: layer for layer in model.layers}
    if (head := layers.get("class_maps") or layers.get("avg_pool")) is None:
        raise InputError(f"{model.name!r} is not a classifier from one of keras_scaled's builders.")
    return head.input


def get_spatial_feature_maps(model: keras.Model) -> keras.KerasTensor:
    """Return the last feature maps before any global pooling."""
    pool = next((x for x in model.layers if x.name == "hidden_pool"), None)
    return pool.input if pool else get_final_feature_maps(model)


def add_feature_output(model: keras.Model) -> keras.Model:
    """Return a model on the same layers that outputs the scores and the pooled features."""
    maps = get_final_feature_maps(model)
    pool = next((x for x in model.layers if x.name == "avg_pool"), None)
    pooled = pool.output if pool and pool.input is maps else keras.ops.mean(maps, (1, 2))
    return keras.Model(model.input, [model.output, pooled])
