"""Structured pruning of trained weights, and layer-wise reconstruction."""

from functools import partial

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_scaled as ks
from keras_scaled.architecture.spec import parse_builder_arguments
from keras_scaled.models.applications import build_from_spec
from keras_scaled.models.feature_maps import get_spatial_feature_maps
from keras_scaled.models.weights.compatibility import Weights, get_widths, infer_spec
from keras_scaled.models.weights.pruning import select_retained_channels
from keras_scaled.models.weights.reconstruction import reconstruct_pruned_weights

SMALL, LARGER = ks.Scaling(depth=0.25, width=0.25), ks.Scaling(depth=0.55, width=0.5)
OPTIONS = {"input_shape": (32, 32, 3), "classes": 4, "classifier_activation": None}
RESNET = partial(ks.ResNet, 20)


@pytest.mark.parametrize(
    "builder",
    [
        ks.EfficientNet,
        partial(ks.MobileNet, 2, include_top=False),
        partial(ks.MobileNet, 3),
        partial(ks.EfficientNetV2, "b0"),
        partial(ks.ResNet, 50),
    ],
)
def test_shrink_inverts_grow(builder, make_trained, tmp_path):
    source = make_trained(builder)
    ks.grow(source, scaling=LARGER).save(tmp_path / "grown.keras")
    restored = builder(scaling=SMALL, weights=tmp_path / "grown.keras", **OPTIONS)
    np.testing.assert_equal(restored.get_weights(), source.get_weights())


@pytest.fixture(scope="module")
def resnet(make_trained):
    return make_trained(RESNET, ks.Scaling(0.5, 0.5))


@settings(max_examples=3)
@given(depth=st.floats(0.5, 1.1), width=st.floats(0.5, 1.5))
def test_shrink_inverts_grow_at_any_size(resnet, depth, width):
    grown = ks.grow(resnet, scaling=ks.Scaling(depth, width))
    restored = ks.shrink(grown, scaling=ks.Scaling(0.5, 0.5))
    np.testing.assert_equal(restored.get_weights(), resnet.get_weights())


def test_pruning_ranks_channels_by_saliency(resnet, pixels):
    """With its channels reversed, a grown network has the inactive ones first."""
    grown = ks.grow(resnet, scaling=ks.Scaling(0.5, 1))
    for layer in grown.layers[3:]:
        axes = {"stem_conv": (-1,), "predictions": (0,)}.get(layer.name, (-1, -2))
        for weight in layer.weights[: 1 if layer.name == "predictions" else None]:
            weight.assign(np.flip(weight.numpy(), axes[: len(weight.shape)]))
    restored = ks.shrink(grown, scaling=ks.Scaling(0.5, 0.5))
    np.testing.assert_allclose(restored(pixels), resnet(pixels), atol=1e-4)


def test_shrink_can_grow_the_other_axis(resnet, pixels):
    shallow = ks.shrink(resnet, scaling=ks.Scaling(0.25, 0.5))
    resized = ks.shrink(resnet, scaling=ks.Scaling(0.25, 1))
    assert resized.count_params() == RESNET(scaling=ks.Scaling(0.25, 1), **OPTIONS).count_params()
    np.testing.assert_allclose(resized(pixels), shallow(pixels), atol=1e-4)
    assert np.abs(shallow(pixels) - resnet(pixels)).max() > 1e-3


def test_shrink_rejects_pure_growth(resnet):
    with pytest.raises(ks.InputError, match="Use grow"):
        ks.shrink(resnet, phi=0)


def test_pruning_restarts_batch_norm_warmup(resnet, pixels):
    model = ks.shrink(resnet, scaling=ks.Scaling(0.25, 0.5))
    feature_model = keras.Model(model.input, model.get_layer("stage3_block1_1_conv").output)
    maps = feature_model(pixels, training=True)
    norm = model.get_layer("stage3_block1_1_bn")
    norm(maps, training=True)
    np.testing.assert_allclose(norm.moving_mean, np.mean(maps, (0, 1, 2)), atol=1e-4)


def test_checkpoint_is_pruned_to_smaller_size(synthetic_checkpoints, caplog):
    original = ks.EfficientNet(weights="imagenet", input_shape=(32, 32, 3))
    pruned = ks.EfficientNet(phi=-2, weights="imagenet", input_shape=(32, 32, 3))
    assert "tf_efficientnet_b0.ns_jft_in1k, pruned" in caplog.text
    for name in ("stem_bn", "stage6_block3_expand_bn", "top_bn"):
        retained, gammas = (model.get_layer(name).gamma.numpy() for model in (pruned, original))
        assert np.isin(retained, gammas).all()
    assert np.isfinite(pruned(np.zeros((1, 32, 32, 3)))).all()


@pytest.mark.parametrize(
    ("builder", "source_size", "target_size"),
    [
        (RESNET, ks.Scaling(0.5, 0.5), ks.Scaling(0.25, 0.5)),
        (partial(ks.MobileNet, 2, small_images=True), ks.Scaling(0.25, 0.2), ks.Scaling(0.34, 0.1)),
        (
            partial(ks.MobileNet, 3, variant="small", small_images=True),
            ks.Scaling(0.5, 0.4),
            ks.Scaling(0.3, 0.25),
        ),
        (
            partial(ks.EfficientNetV2, small_images=True),
            ks.Scaling(0.12, 0.5),
            ks.Scaling(0.05, 0.3),
        ),
    ],
)
def test_reconstruction_reduces_held_out_error(builder, source_size, target_size, make_trained):
    source = make_trained(builder, source_size)
    weights = Weights("source", {layer.name: layer.get_weights() for layer in source.layers})
    spec = parse_builder_arguments(builder, OPTIONS | {"scaling": target_size})[0]
    assert get_widths(infer_spec(weights, spec)) == weights.widths
    images = np.random.default_rng(1).uniform(0, 255, (3, 64, 32, 32, 3)).astype("float32")
    *batches, held_out = images
    reconstructed = reconstruct_pruned_weights(weights, spec, batches)
    pruned, refitted = (build_from_spec(spec, x) for x in (weights, reconstructed))
    last = [name for name in weights.arrays if name.endswith(("top_bn", "_add"))][-1]
    indices = select_retained_channels(weights, spec)[
        "top_bn" if last == "top_bn" else "stage3_block1_2_bn"
    ]

    def get_maps(model):
        return keras.Model(model.input, get_spatial_feature_maps(model))(held_out).numpy()

    expected = get_maps(source)[..., indices]
    errors = [np.mean((get_maps(model) - expected) ** 2) for model in (pruned, refitted)]
    assert errors[1] < 0.9 * errors[0]
