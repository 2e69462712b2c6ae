from functools import partial

import keras
import pytest
from keras import layers

import keras_scaled as ks


def test_cost_counts_keras_application():
    cost = ks.cost(keras.applications.MobileNetV2(weights=None))
    assert (cost.macs, cost.params) == (300_774_272, 3_504_872)


def test_cost_uses_actual_input_size_of_nested_models():
    backbone = ks.ResNet(20, shortcut="pad", include_top=False, input_shape=(None, None, 3))
    head = keras.Sequential([layers.GlobalAveragePooling2D(), layers.Dense(10)])
    cost = ks.cost(keras.Sequential([keras.Input((32, 32, 3)), backbone, head]))
    assert (cost.macs, cost.params) == (40_551_040, 269_722)
    assert ks.cost(backbone, (32, 32, 3)).macs == 40_551_040 - 640
    with pytest.raises(ValueError, match="input_shape"):
        ks.cost(backbone)


@pytest.mark.parametrize(
    ("layer", "macs"),
    [
        (lambda: layers.Conv2D(6, 3, groups=2), 6 * 6 * 9 * 2 * 6),
        (lambda: layers.Conv2D(6, 3, data_format="channels_first"), 6 * 2 * 9 * 8 * 6),
        (lambda: layers.DepthwiseConv2D(3, depth_multiplier=2), 6 * 6 * 9 * 8),
        (lambda: layers.SeparableConv2D(5, 3), 6 * 6 * (9 * 4 + 4 * 5)),
        (lambda: layers.Conv2DTranspose(5, 3, strides=2), 8 * 8 * 9 * 4 * 5),
        (lambda: layers.Dense(5), 8 * 8 * 4 * 5),
        (lambda: layers.LayerNormalization(), 0),
    ],
)
def test_cost_counts_macs_per_layer_type(layer, macs):
    assert ks.cost(keras.Sequential([keras.Input((8, 8, 4)), layer()])).macs == macs


def test_shared_layer_counts_macs_twice_and_params_once():
    x, dense = keras.Input((4,)), layers.Dense(4)
    assert ks.cost(keras.Model(x, dense(dense(x) * 2))) == ks.Cost(32, 20, 8)


@pytest.mark.parametrize("layer", [partial(layers.LSTM, 3), partial(layers.Lambda, lambda x: x)])
def test_cost_names_unsupported_layer(layer):
    with pytest.raises(ValueError, match="'custom'"):
        ks.cost(keras.Sequential([keras.Input((5, 4)), layer(name="custom")]))
