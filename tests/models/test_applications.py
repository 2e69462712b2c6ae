import math

import keras
import numpy as np
import pytest
from keras import layers

import keras_scaled as ks
from keras_scaled.architecture.families.efficientnet import EFFICIENTNET
from keras_scaled.data.sources.dispatch import SAMPLE_FILE
from keras_scaled.models import applications
from keras_scaled.models.weights.channels import compute_input_weights

WEIGHTED = (layers.Conv2D, layers.DepthwiseConv2D, layers.BatchNormalization, layers.Dense)
SMALL = {"scaling": ks.Scaling(0.3, 0.25), "input_shape": (32, 32, 3), "classes": 4}


@pytest.mark.parametrize(
    ("name", "builder", "size"),
    [
        ("EfficientNetB0", ks.EfficientNetB0, 224),
        ("EfficientNetB2", lambda **options: ks.EfficientNet(phi=2, **options), 260),
        ("EfficientNetB4", ks.EfficientNetB4, 95),
        ("MobileNet", ks.MobileNet, 224),
        ("MobileNetV2", lambda **options: ks.MobileNet(version=2, **options), 224),
    ],
)
def test_outputs_equal_keras_applications(name, builder, size):
    options = {"weights": None, "input_shape": (size, size, 3), "classifier_activation": None}
    stock, model = getattr(keras.applications, name)(**options), builder(**options)
    random = np.random.default_rng(0)
    images = random.uniform(0, 255, (3, size, size, 3)).astype("float32")
    images *= random.uniform(0.3, 1, (3, 1, 1, 3)).astype("float32")
    stock_images = images
    if name.startswith("MobileNet"):
        stock_images = keras.applications.mobilenet.preprocess_input(images.copy())
    else:  # without weights, the reference only divides by 255
        rescaling = compute_input_weights(np.zeros(3), np.full(3, 255.0), EFFICIENTNET)
        model.get_layer("efficientnet_normalization").set_weights(rescaling)
    for layer in stock.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
            layer.gamma.assign(random.uniform(0.3, 0.8, layer.gamma.shape))
            layer.beta.assign(random.normal(0, 0.5, layer.beta.shape))
    stock(stock_images, training=True)  # real statistics, so that the signal reaches the logits
    sources, targets = ([x for x in m.layers if isinstance(x, WEIGHTED)] for m in (stock, model))
    for source, target in zip(sources, targets, strict=True):
        for variable, value in zip(target.weights, source.get_weights(), strict=True):
            variable.assign(value.reshape(variable.shape))

    expected = stock(stock_images).numpy()
    assert expected.std(axis=0).mean() > 0.01
    np.testing.assert_allclose(model.predict(images, verbose=0), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("builder", "arguments", "message"),
    [
        (ks.EfficientNet, {"phi": 1, "scaling": ks.Scaling()}, "phi or scaling"),
        (ks.EfficientNet, {"phi": math.nan}, "phi"),
        (ks.EfficientNet, {"phi": 50}, "phi"),
        (ks.EfficientNet, {"phi": "2"}, "phi"),
        (ks.EfficientNet, {"scaling": (1, 1, 1)}, "scaling"),
        (ks.EfficientNet, {"scaling": ks.compound(50)}, "scaling"),
        (ks.EfficientNet, {"scaling": ks.Scaling(width=100)}, "scaling"),
        (ks.EfficientNet, {"scaling": ks.Scaling(depth=1e308)}, "scaling"),
        (ks.EfficientNet, {"input_shape": (28, 28, 1)}, "input_shape.*small_images"),
        (ks.EfficientNet, {"input_shape": (3, 224, 224)}, "input_shape"),
        (ks.EfficientNet, {"input_shape": (224, 224)}, "input_shape"),
        (ks.EfficientNet, {"classes": 0}, "classes"),
        (ks.EfficientNet, {"classes": 10**9}, "classes"),
        (ks.EfficientNet, {"dropout": 1}, "dropout"),
        (ks.EfficientNet, {"drop_path": math.nan}, "drop_path"),
        (ks.EfficientNet, {"pooling": "mean"}, "pooling"),
        (ks.EfficientNet, {"convention": "caffe"}, "convention"),
        (ks.EfficientNet, {"classifier_activation": "softmx"}, "classifier_activation"),
        (ks.EfficientNetB3, {"phi": 1}, "phi"),
        (ks.ResNet, {"depth": 19}, "depth"),
        (ks.ResNet, {"shortcut": "A"}, "shortcut"),
        (ks.MobileNet, {"version": 4}, "version"),
        (ks.MobileNet, {"version": 2, "variant": "small"}, "requires version=3"),
        (ks.EfficientNetV2, {"variant": "xl"}, "variant"),
        (ks.NiN, {"head": "dense", "input_shape": (None, None, 3)}, "input_shape"),
    ],
)
def test_invalid_arguments_raise_before_build(builder, arguments, message, monkeypatch):
    monkeypatch.setattr(applications, "build_network", None)
    with pytest.raises(ValueError, match=message):
        builder(**arguments)


def test_builders_accept_keras_applications_arguments():
    small = {"scaling": ks.Scaling(0.3, 0.25), "include_top": False}
    assert ks.EfficientNet(**small).output_shape == (None, 7, 7, 320)
    assert ks.EfficientNet(**small, small_images=True).output_shape == (None, 4, 4, 320)
    assert ks.NiN(include_top=False).output_shape == (None, 8, 8, 192)
    dynamic = ks.ResNet(18, **small, pooling="max", input_shape=(None, None, 1), name="mine")
    assert (dynamic.name, dynamic(np.zeros((2, 40, 70, 1))).shape) == ("mine", (2, 128))
    source = keras.Input((20, 20, 3))
    connected = ks.MobileNet(**small, input_tensor=layers.UpSampling2D()(source))
    assert (connected.input_shape, connected.output_shape) == ((None, 20, 20, 3), (None, 2, 2, 256))


def test_drop_path_is_per_sample_and_increases_with_depth():
    dropouts = [x for x in ks.EfficientNetB0().layers if x.name.endswith("_drop")]
    repeats = [2, 4, 6, 7, 9, 10, 12, 13, 14]  # of 16 blocks, those with a shortcut
    assert [x.rate for x in dropouts] == pytest.approx([0.2 * i / 16 for i in repeats])
    outputs = dropouts[-1](np.ones((200, 2, 2, 3), "float32"), training=True)
    outputs = outputs.numpy().reshape(200, -1)
    assert (outputs == outputs[:, :1]).all()
    assert 0 < (outputs[:, 0] == 0).mean() < 0.5


def test_pad_shortcut_subsamples_and_zero_pads():
    model = ks.ResNet(20, shortcut="pad")
    x = np.random.default_rng(0).normal(size=(2, 7, 7, 16)).astype("float32")
    y = x
    for name in ("subsample", "pad"):
        y = model.get_layer(f"stage2_block1_shortcut_{name}")(y)
    np.testing.assert_array_equal(y, np.pad(x[:, ::2, ::2], [(0, 0)] * 3 + [(8, 8)]))


def test_set_weights_copies_input_statistics():
    first, second = ks.NiN(**SMALL), ks.NiN(**SMALL)
    images = np.random.default_rng(0).uniform(0, 40, (4, 32, 32, 3)).astype("float32")
    first.get_layer("nin_cifar_normalization").adapt(images)
    second.set_weights(first.get_weights())
    np.testing.assert_allclose(second(images), first(images), atol=1e-6)


def test_stock_clone_has_equal_outputs():
    model = ks.NiN(**SMALL, classifier_activation=None)
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    images = np.random.default_rng(0).uniform(0, 255, (4, 32, 32, 3)).astype("float32")
    np.testing.assert_allclose(clone(images), model.predict(images, verbose=0), atol=1e-5)


def test_short_fit_has_val_accuracy_above_chance():
    with np.load(SAMPLE_FILE) as sample:
        images, labels = sample["x_train"].reshape(-1, 28, 28, 1), sample["y_train"]
    order = np.random.default_rng(0).permutation(len(labels))
    keras.utils.set_random_seed(0)
    model = ks.EfficientNet(
        scaling=ks.Scaling(0.25, 0.3), small_images=True, input_shape=(28, 28, 1), classes=10
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    train, val = ((images[rows], labels[rows]) for rows in (order[:500], order[-500:]))
    history = model.fit(*train, batch_size=25, epochs=3, validation_data=val, verbose=0).history
    assert history["val_accuracy"][0] > 0.25
    assert history["val_accuracy"][-1] > 0.4
