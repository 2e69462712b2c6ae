from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_scaled as ks

SMALL, LARGER = ks.Scaling(depth=0.25, width=0.25), ks.Scaling(depth=0.55, width=0.5)
OPTIONS = {"input_shape": (32, 32, 3), "classes": 4, "classifier_activation": None}


def get_layer_configs(model):
    return [layer.get_config() for layer in model.layers[1:]]


@pytest.fixture(scope="module")
def resnet(make_trained):
    return make_trained(partial(ks.ResNet, 20))


@pytest.mark.parametrize(
    "builder",
    [
        partial(ks.EfficientNet, dropout=0.1, drop_path=0, small_images=True),
        partial(ks.MobileNet, 2, convention="torch"),
        partial(ks.MobileNet, 3, variant="small"),
        partial(ks.EfficientNetV2, drop_path=0, small_images=True),
        partial(ks.ResNet, 18, small_images=True),
        partial(ks.ResNet, 50),
    ],
)
def test_grow_matches_builder_and_preserves_outputs(builder, make_trained, pixels):
    source = make_trained(builder)
    grown = ks.grow(source, scaling=LARGER)
    np.testing.assert_allclose(grown(pixels), source(pixels), atol=1e-4)
    assert get_layer_configs(grown) == get_layer_configs(builder(scaling=LARGER, **OPTIONS))


def test_grow_rescales_drop_path_to_new_depth():
    source = ks.EfficientNet(scaling=ks.Scaling(0.3, 0.1), drop_path=0.45, **OPTIONS)
    grown = ks.grow(source, scaling=ks.Scaling(0.4, 0.1))
    # The last block with a shortcut is the ninth of ten.
    assert grown.get_layer("stage6_block2_drop").rate == pytest.approx(0.45 * 8 / 10)


@settings(max_examples=5, deadline=None, derandomize=True)
@given(depth=st.floats(0.25, 1.1), width=st.floats(0.25, 1.5))
def test_grow_preserves_outputs_at_any_size(resnet, depth, width, pixels):
    grown = ks.grow(resnet, scaling=ks.Scaling(depth, width))
    np.testing.assert_allclose(grown(pixels), resnet(pixels), atol=1e-4)


def test_reloaded_model_grows_twice(resnet, tmp_path, pixels):
    resnet.save(tmp_path / "model.keras")
    grown = ks.grow(keras.saving.load_model(tmp_path / "model.keras"), scaling=LARGER)
    regrown = ks.grow(grown, phi=0, input_shape=(None, None, 3))
    assert regrown.input_shape == (None, None, None, 3)
    np.testing.assert_allclose(regrown(pixels), resnet(pixels), atol=1e-4)


def test_grown_backbone_keeps_features_in_first_channels(make_trained, pixels):
    source = make_trained(partial(ks.ResNet, 20), include_top=False, pooling="max")
    features = ks.grow(source, scaling=LARGER)(pixels).numpy()
    assert features.shape == (8, 32)
    np.testing.assert_allclose(features[:, :16], source(pixels), atol=1e-4)


@pytest.mark.parametrize("builder", [partial(ks.ResNet, 20), ks.EfficientNet])
def test_grown_weights_receive_gradients(builder, make_trained, pixels):
    grown = ks.grow(make_trained(builder, ks.Scaling(0.1, 0.1)), scaling=ks.Scaling(0.34, 0.4))
    kernels = [w for w in grown.trainable_weights if w.name == "kernel"]
    initial_kernels = [w.numpy() for w in kernels]
    # The incoming weights get a gradient only once the outgoing ones are nonzero.
    for step in (0.008, 0.004, 0.002, 0.001):  # These cannot cancel, whatever their signs.
        with tf.GradientTape() as tape:
            logits = grown(pixels, training=True)
            loss = keras.losses.sparse_categorical_crossentropy(np.arange(8) % 4, logits, True)
        weights = grown.trainable_weights
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(step * tf.sign(gradient))
    for weight, old in zip(kernels, initial_kernels, strict=True):
        updated = (weight.numpy() != old).reshape(-1, *old.shape[-2:]).any(axis=0)
        assert updated.all(), weight.path


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ({"scaling": ks.Scaling(depth=2, width=0.1)}, "16 channels, and this size has 8"),
        ({}, "Give phi or scaling"),
        ({"phi": 1, "scaling": LARGER}, "not both"),
    ],
)
def test_grow_rejects_invalid_sizes(resnet, size, message):
    with pytest.raises(ks.InputError, match=message):
        ks.grow(resnet, **size)


def test_grow_rejects_smaller_depth():
    with pytest.raises(ks.InputError, match=r"cannot shrink.*stage1_block2"):
        ks.grow(ks.ResNet(20, scaling=LARGER), scaling=ks.Scaling(depth=0.25))


@pytest.mark.parametrize(
    "builder",
    [ks.NiN, ks.MobileNet, *(partial(ks.ResNet, 20, shortcut=x) for x in ("pad", "none"))],
)
def test_grow_rejects_unsupported_families(builder):
    with pytest.raises(ks.InputError, match=r"only EfficientNet, .* and ResNet"):
        ks.grow(builder(scaling=SMALL), phi=1)


def test_grow_rejects_custom_layers(resnet):
    extended = keras.Model(resnet.input, keras.layers.Softmax(name="custom")(resnet.output))
    with pytest.raises(ks.InputError, match="'custom'"):
        ks.grow(extended, phi=1)
    with pytest.raises(ks.InputError, match=r"get_layer\('resnet20'\)"):
        ks.grow(keras.Sequential([keras.Input((32, 32, 3)), resnet]), phi=1)
    with pytest.raises(ks.InputError, match="not a network from"):
        ks.grow(keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]), phi=1)
