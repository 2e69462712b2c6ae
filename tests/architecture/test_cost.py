"""Counts from the papers' reference implementations, against the tables and the built models."""

import math

import keras
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_scaled as ks
from keras_scaled.architecture.families import FAMILIES
from keras_scaled.architecture.spec import Spec

PUBLISHED = [
    ("efficientnet", {}, 0, 5_288_548, 385_814_752),
    ("efficientnet", {}, 1, 7_794_184, 686_802_832),
    ("efficientnet", {}, 2, 9_109_994, 993_561_872),
    ("efficientnet", {}, 3, 12_233_232, 1_827_141_392),
    ("efficientnet", {}, 4, 19_341_616, 4_393_771_024),
    ("efficientnet", {}, 5, 30_389_784, 10_266_384_752),
    ("efficientnet", {}, 6, 43_040_704, 19_067_593_536),
    ("efficientnet", {}, 7, 66_347_960, 37_745_884_192),
    ("mobilenet", {"version": 1}, 0, 4_231_976, 568_740_352),
    ("mobilenet", {"version": 2}, 0, 3_504_872, 300_774_272),
    ("mobilenet", {"version": 3}, 0, 5_483_032, None),
    ("mobilenet", {"version": 3, "variant": "small"}, 0, 2_542_856, None),
    ("efficientnet_v2", {"variant": "b0"}, 0, 7_139_704, None),
    ("efficientnet_v2", {"variant": "s"}, 0, 21_458_488, None),
    ("resnet", {"depth": 18}, 0, 11_689_512, 1_814_073_344),
    ("resnet", {"depth": 34}, 0, 21_797_672, 3_663_761_408),
    ("resnet", {"depth": 50}, 0, 25_557_032, 4_089_184_256),
    ("resnet", {"depth": 101}, 0, 44_549_160, 7_801_405_440),
    ("resnet", {"depth": 152}, 0, 60_192_808, 11_513_626_624),
    ("resnet", {"depth": 200}, 0, 64_673_832, None),
    ("resnet", {"depth": 20, "shortcut": "pad"}, 0, 269_722, 40_551_040),
    ("resnet", {"depth": 32, "shortcut": "pad"}, 0, 464_154, None),
    ("resnet", {"depth": 56, "shortcut": "pad"}, 0, 853_018, None),
    ("resnet", {"depth": 110, "shortcut": "pad"}, 0, 1_727_962, None),
    ("resnet", {"depth": 20}, 0, 272_474, None),
    ("resnet", {"depth": 32}, 0, 466_906, None),
    ("resnet", {"depth": 56}, 0, 855_770, None),
    ("resnet", {"depth": 110}, 0, 1_730_714, None),
    ("nin", {"variant": "cifar"}, 0, 966_986, 222_486_528),
    ("nin", {"variant": "imagenet"}, 0, 7_595_176, None),
]
NETWORKS = st.sampled_from(
    [
        ("efficientnet", {}),
        *(("mobilenet", {"version": version}) for version in (1, 2, 3)),
        ("mobilenet", {"version": 3, "variant": "small"}),
        *(("efficientnet_v2", {"variant": variant}) for variant in ("b0", "s")),
        *(
            ("resnet", {"depth": depth, "shortcut": shortcut})
            for depth in (18, 20, 50)
            for shortcut in ("projection", "pad", "none")
        ),
        *(
            ("nin", {"variant": variant, "unit": unit, "head": head, "batch_norm": head == "gap"})
            for variant in ("cifar", "imagenet")
            for unit, head in (("mlpconv", "gap"), ("linear", "dense"), ("maxout", "gap"))
        ),
    ]
)


@pytest.mark.parametrize(("family", "options", "phi", "params", "macs"), PUBLISHED)
def test_cost_matches_published_counts(family, options, phi, params, macs):
    spec_cost = Spec(family, **options, phi=phi).cost
    assert spec_cost.params == params
    assert macs in (spec_cost.macs, None)
    assert ks.cost(getattr(ks, FAMILIES[family].builder_name)(phi=phi, **options)) == spec_cost


@pytest.mark.parametrize(
    ("name", "spec"),
    [
        *(
            pytest.param(
                f"EfficientNetV2{variant.upper()}",
                Spec("efficientnet_v2", variant=variant),
                marks=[pytest.mark.slow] * (variant != "b3"),
            )
            for variant in ("b0", "b1", "b2", "b3", "s", "m", "l")
        ),
        ("MobileNetV3Large", Spec("mobilenet", version=3)),
        ("MobileNetV3Small", Spec("mobilenet", version=3, variant="small")),
    ],
)
def test_cost_matches_keras_applications(name, spec):
    stock = getattr(keras.applications, name)(weights=None, input_shape=spec.shape)
    assert spec.cost.params == sum(math.prod(w.shape) for w in stock.trainable_weights)
    assert spec.cost == ks.cost(stock)


@pytest.mark.parametrize("phi", [1, 2])
def test_efficientnet_v2_variants_are_rows_of_the_scaling_table(phi):
    scaled = Spec("efficientnet_v2", variant="b0", phi=phi)
    assert scaled.cost == Spec("efficientnet_v2", variant=f"b{phi}").cost


@given(NETWORKS, st.floats(-12, 9), st.floats(0, 1), st.booleans())
def test_cost_is_monotonic_in_phi(network, phi, step, small_images):
    low, high = (
        Spec(network[0], **network[1], phi=p, small_images=small_images).cost
        for p in (phi, phi + step)
    )
    assert low.macs <= high.macs
    assert low.params <= high.params


@settings(max_examples=25)
@given(NETWORKS, st.floats(0.01, 1.3), st.floats(0.01, 1.1), st.floats(0.01, 1.5), st.booleans())
def test_built_model_cost_matches_spec_at_any_scaling(
    network, depth, width, resolution, small_images
):
    family, options = network
    shared_options = {
        "scaling": ks.Scaling(depth, width, resolution),
        "small_images": small_images,
        "classes": 7,
    }
    model = getattr(ks, FAMILIES[family].builder_name)(**options, **shared_options)
    assert model.output_shape == (None, 7)
    assert ks.cost(model) == Spec(family, **options, **shared_options).cost


def test_paper_triple_exceeds_nominal_cost_ratio():
    ratio = Spec(scaling=ks.compound(1)).cost.macs / Spec().cost.macs
    assert ratio == pytest.approx(2.57, abs=0.005)
