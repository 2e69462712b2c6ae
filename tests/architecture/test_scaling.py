import math
from dataclasses import astuple

import pytest

import keras_scaled as ks
from keras_scaled.architecture.scaling import interpolate_dropout, interpolate_scaling


@pytest.mark.parametrize(
    ("phi", "expected"),
    [
        (2, (1.2, 1.1, 260 / 224)),
        (2.5, (math.sqrt(1.2 * 1.4), math.sqrt(1.1 * 1.2), math.sqrt(260 * 300) / 224)),
        (-2, (1 / 1.44, 1 / 1.21, 1 / 1.3225)),
        (8, (3.1 * 1.2, 2.0 * 1.1, 600 / 224 * 1.15)),
    ],
)
def test_phi_interpolates_and_extrapolates_scaling_table(phi, expected):
    assert astuple(interpolate_scaling(phi)) == pytest.approx(expected)


def test_compound_raises_coefficients_to_exponent():
    assert astuple(ks.compound(3, 1.2, 1.1, 1.15)) == pytest.approx((1.728, 1.331, 1.520875))


def test_scaled_depth_and_width_are_rounded():
    assert ks.Scaling(depth=1.1).scale_depth(50) == 55
    assert ks.Scaling(depth=1.01).scale_depth(2) == 3
    assert [ks.Scaling(width=1.1).scale_width(n) for n in (16, 24, 40, 1280)] == [16, 24, 48, 1408]
    assert ks.Scaling(width=1.2).scale_width(16) == 24  # 16 would lose over 10% of 19.2


def test_dropout_interpolates_scaling_table():
    rates = [
        interpolate_dropout(interpolate_scaling(phi))
        for phi in (-3, 0, 1, 1.5, 2, 3, 4, 5, 6, 7, 9)
    ]
    assert rates == [0.2, 0.2, 0.2, 0.25, 0.3, 0.3, 0.4, 0.4, 0.5, 0.5, 0.5]


@pytest.mark.parametrize("value", [0, -1, math.nan, math.inf, "2", None, True])
def test_invalid_multiplier_error_names_axis(value):
    with pytest.raises(ValueError, match="width"):
        ks.Scaling(width=value)
