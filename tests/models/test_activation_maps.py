import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_scaled as ks
from keras_scaled.models import activation_maps as module

# A red square at the top left, and a weaker green one at the bottom right.
SQUARES = np.zeros((1, 16, 24, 3), np.uint8)
SQUARES[0, :6, :6, 0], SQUARES[0, 10:, 18:, 1] = 255, 128
RED, GREEN = (SQUARES[..., channel] > 0 for channel in (0, 1))
PHOTOS = np.random.default_rng(0).integers(0, 256, (5, 32, 32, 3), np.uint8)


def make_conv(**options):
    """Return a convolution whose feature maps are the image's channels."""
    identity = keras.initializers.Constant(np.eye(3)[None, None])
    return layers.Conv2D(3, 1, kernel_initializer=identity, **options)


def make_head(activation=None):
    """Return a head with a class per color, so saturated that the softmax's gradient is zero."""
    return layers.Dense(3, activation, kernel_initializer=keras.initializers.Identity(100))


def stack_layers(*model_layers, shape=(16, 24, 3)):
    return keras.Sequential([keras.Input(shape), *model_layers])


def make_pool():
    return layers.GlobalAveragePooling2D()


def build_classifier(*head):
    return stack_layers(make_conv(), make_pool(), *head)


class Subclass(keras.Model):
    def __init__(self):
        super().__init__()
        self.body, self.pool, self.head = make_conv(), make_pool(), make_head("softmax")

    def call(self, x):
        return self.head(self.pool(self.body(x)))


def build_ops_model():
    x = keras.Input((None, None, 3))
    return keras.Model(x, keras.ops.softmax(make_head()(keras.ops.mean(make_conv()(x), (1, 2)))))


MODELS = {
    "softmax in the layer": lambda: build_classifier(make_head("softmax")),
    "softmax layer": lambda: build_classifier(make_head(), layers.Softmax()),
    "log softmax": lambda: build_classifier(make_head(), layers.Activation("log_softmax")),
    "cast at the end": lambda: build_classifier(make_head("softmax"), layers.Activation("linear")),
    "logits": lambda: stack_layers(make_conv(), layers.MaxPooling2D(), make_pool(), make_head()),
    "nested": lambda: stack_layers(
        layers.RandomRotation(0.5),
        stack_layers(stack_layers(make_conv())),
        stack_layers(make_pool(), layers.Dropout(0.99), make_head("softmax")),
    ),
    "convolutional head": lambda: stack_layers(
        make_conv(),
        layers.GlobalAveragePooling2D(keepdims=True),
        make_conv(activation="softmax"),
        layers.Flatten(),
    ),
    "subclass": Subclass,
    "ops and a dynamic size": build_ops_model,
}


@pytest.mark.parametrize("kind", MODELS)
def test_activation_maps_localize_each_class(kind):
    model = MODELS[kind]()
    np.testing.assert_allclose(ks.activation_maps(model, SQUARES), RED)
    maps = ks.activation_maps(model, SQUARES.repeat(3, axis=0), classes=[1, 0, 2])
    np.testing.assert_allclose(maps, np.concatenate([GREEN, RED, np.zeros_like(RED)]))


def test_single_sigmoid_output_has_two_classes():
    kernel = keras.initializers.Constant(np.array([[-100.0], [100], [0]]))
    model = build_classifier(layers.Dense(1, "sigmoid", kernel_initializer=kernel))
    np.testing.assert_allclose(ks.activation_maps(model, SQUARES), RED)
    np.testing.assert_allclose(ks.activation_maps(model, SQUARES, classes=1), GREEN)


@pytest.mark.needs("keras", "3.16", "Without oneDNN, Keras 3.10 runs no such model on a CPU.")
def test_activation_maps_support_channels_first():
    options = {"data_format": "channels_first"}
    pool = layers.GlobalAveragePooling2D(**options)
    model = stack_layers(make_conv(**options), pool, make_head(), shape=(3, 16, 24))
    np.testing.assert_allclose(ks.activation_maps(model, SQUARES.transpose(0, 3, 1, 2)), RED)


def upsample_maps(maps):
    """Apply ReLU, resize to 32 px, and scale each map to a maximum of 1."""
    maps = tf.image.resize(np.maximum(maps, 0)[..., None], (32, 32)).numpy()[..., 0]
    assert maps.max(axis=(1, 2)).all()
    return maps / maps.max(axis=(1, 2), keepdims=True)


def test_grad_cam_equals_cam_with_pooled_head(monkeypatch):
    monkeypatch.setattr(module, "_BATCH_PIXELS", 2 * 32 * 32)
    keras.utils.set_random_seed(0)
    model = ks.EfficientNet(scaling=ks.Scaling(0.1, 0.1), small_images=True, classes=7)
    feature_model = keras.Model(model.input, [model.get_layer("top_act").output, model.output])
    features, probabilities = feature_model(PHOTOS)
    kernel = model.get_layer("predictions").kernel
    for classes in (np.argmax(probabilities, axis=1), np.arange(5)):
        expected = np.einsum("nhwc,cn->nhw", features, kernel.numpy()[:, classes])
        maps = ks.activation_maps(model, PHOTOS, classes)
        np.testing.assert_allclose(maps, upsample_maps(expected), atol=1e-4)
        # The cached trace must read the current weights.
        kernel.assign(kernel.numpy()[::-1])


def test_mobilenet_v3_maps_are_those_before_its_hidden_layer(monkeypatch):
    monkeypatch.setattr(module, "_OUTLIER_RATIO", 1e9)  # The reference does not clip outliers.
    keras.utils.set_random_seed(0)
    model = ks.MobileNet(3, scaling=ks.Scaling(0.1, 0.1), small_images=True, classes=7)
    model(PHOTOS, training=True)
    hidden = model.get_layer("hidden_conv")
    features = keras.Model(model.input, model.get_layer("top_act").output)(PHOTOS)
    pooled = tf.reduce_mean(features, (1, 2), keepdims=True)
    with tf.GradientTape() as tape:
        tape.watch(pooled)
        logits = hidden(pooled) @ model.get_layer("predictions").kernel[:, 2:3]
    expected = np.sum(features * tape.gradient(logits, pooled), -1)
    maps = ks.activation_maps(model, PHOTOS, classes=2)
    np.testing.assert_allclose(maps, upsample_maps(expected), atol=1e-4)


def test_outlier_feature_norms_are_clipped():
    """The image is blue, with a red square and two pixels with outlier norms."""
    image = np.zeros((1, 16, 24, 3))
    image[..., 2], image[0, 8:12, 8:12], image[0, 0, [0, 5]] = 20, (25, 0, 0), 255
    model = build_classifier(layers.Dense(2, kernel_initializer="identity"))
    (heatmap,) = ks.activation_maps(model, image, classes=0)
    assert (heatmap[8:12, 8:12] == 1).all()
    assert (heatmap[0, 0], heatmap[0, 5]) == (0, pytest.approx(1.5 * 20 / 3**0.5 / 25))


def test_nin_maps_equal_class_maps():
    keras.utils.set_random_seed(0)
    model = ks.NiN(scaling=ks.Scaling(width=0.1))
    photos = np.float32(PHOTOS)
    photos[0, :4, :4] *= 100  # Not even an outlier is clipped.
    class_maps = keras.Model(model.input, model.get_layer("class_maps").output)(photos).numpy()
    maps = ks.activation_maps(model, photos, classes=3)
    np.testing.assert_allclose(maps, upsample_maps(class_maps[..., 3]), atol=1e-5)


@pytest.mark.parametrize("kind", ["logits", "subclass"])
def test_trace_cache_does_not_retain_model(kind):
    model = MODELS[kind]()
    ks.activation_maps(model, SQUARES)
    reference = weakref.ref(module.get_graph(model) or model)
    del model
    gc.collect()
    assert reference() is None


def test_subclass_graph_survives_garbage_collection():
    model = Subclass()
    ks.activation_maps(model, SQUARES[:0])  # builds the graph without tracing it
    gc.collect()
    np.testing.assert_allclose(ks.activation_maps(model, SQUARES), RED)


def test_empty_batch_returns_no_maps():
    assert ks.activation_maps(MODELS["logits"](), SQUARES[:0], classes=[]).shape == (0, 16, 24)


@pytest.mark.parametrize(
    ("model", "images", "classes", "message"),
    [
        (MODELS["logits"], SQUARES[0], None, r"image\[None\]"),
        (MODELS["logits"], PHOTOS, None, r"takes \(16, 24, 3\)"),
        (MODELS["logits"], SQUARES, 3, "from 0 to 2"),
        (MODELS["logits"], SQUARES, -1, "one class index"),
        (MODELS["logits"], SQUARES, [0, 1], "one per image"),
        (MODELS["logits"], SQUARES, ["rose"], "one class index"),
        (lambda: stack_layers(make_conv()), SQUARES, None, "include_top"),
        (lambda: stack_layers(make_pool(), make_head()), SQUARES, None, "no 2D convolution"),
    ],
)
def test_invalid_arguments_raise_input_error(model, images, classes, message):
    with pytest.raises(ks.InputError, match=message):
        ks.activation_maps(model(), images, classes)
