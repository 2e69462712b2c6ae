import keras
import numpy as np
import pytest

import keras_scaled as ks
from keras_scaled.models.feature_maps import add_feature_output, get_spatial_feature_maps

SMALL = {"scaling": ks.Scaling(depth=0.1, width=0.25), "input_shape": (64, 96, 3)}
PIXELS = np.random.default_rng(0).uniform(0, 255, (1, 64, 96, 3)).astype("float32")


@pytest.mark.parametrize(
    ("builder", "options", "strides"),
    [
        (ks.EfficientNet, {}, [2, 4, 8, 16, 32]),
        (ks.ResNet, {"depth": 18}, [2, 4, 8, 16, 32]),
        (ks.ResNet, {"depth": 20}, [1, 2, 4]),
        (ks.MobileNet, {"version": 1}, [2, 4, 8, 16, 32]),
        (ks.MobileNet, {"version": 2}, [2, 4, 8, 16, 32]),
        (ks.MobileNet, {"version": 3}, [2, 4, 8, 16, 32]),
        (ks.EfficientNetV2, {}, [2, 4, 8, 16, 32]),
        (ks.NiN, {}, [1, 2, 4]),
        (ks.AnyNet, {"stages": [(1, 32, 1, 8)] * 4}, [2, 4, 8, 16, 32]),
    ],
)
def test_features_only_returns_last_map_per_stride(builder, options, strides, tmp_path):
    model = builder(**options, **SMALL, include_top=False)
    model.save_weights(file := tmp_path / "a.weights.h5")
    backbone = builder(**options, **SMALL, features_only=True, weights=file)
    assert [x.shape[1:3] for x in backbone.outputs] == [(64 // n, 96 // n) for n in strides]
    np.testing.assert_allclose(backbone(PIXELS)[-1], model(PIXELS), atol=1e-5)


def test_b0_feature_widths_match_timm_except_top():
    widths = [x.shape[-1] for x in ks.EfficientNet(features_only=True).outputs]
    assert widths == [16, 24, 40, 112, 1280]


def test_mobilenet_v3_hidden_layer_belongs_to_the_top(tmp_path):
    model = ks.MobileNet(3, **SMALL, classifier_activation=None)
    model(PIXELS, training=True)
    logits, features = add_feature_output(model)(PIXELS)
    kernel, bias = model.get_layer("predictions").get_weights()
    assert features.shape == (1, 320)
    np.testing.assert_allclose(features.numpy() @ kernel + bias, logits, atol=1e-5)
    model.save_weights(file := tmp_path / "a.weights.h5")
    maps = ks.MobileNet(3, **SMALL, include_top=False, weights=file)(PIXELS)
    assert maps.shape == (1, 2, 3, 240)
    expected = keras.Model(model.input, get_spatial_feature_maps(model))(PIXELS)
    np.testing.assert_allclose(maps, expected, atol=1e-5)


def test_features_only_rejects_classes():
    with pytest.raises(ks.InputError, match="leave classes out"):
        ks.EfficientNet(features_only=True, classes=5)


def test_models_with_shared_input_have_unique_names(tmp_path):
    first = ks.ResNet(20, **SMALL)
    first.save_weights(file := tmp_path / "a.weights.h5")
    pixels, second = keras.Input((64, 96, 3)), ks.ResNet(20, **SMALL, weights=file)
    flat = [ks.ResNet(20, **SMALL, weights=file, input_tensor=pixels).output for _ in range(3)]
    combined = keras.Model(pixels, [first(pixels), second(pixels), *flat])
    assert (first.name, second.name) == ("resnet20", "resnet20_2")
    combined.save(tmp_path / "both.keras")
    for output in keras.saving.load_model(tmp_path / "both.keras")(PIXELS):
        np.testing.assert_allclose(output, first(PIXELS), atol=1e-5)
