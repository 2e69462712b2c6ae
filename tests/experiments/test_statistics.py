import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import keras_scaled as ks
from keras_scaled.experiments.engine.significance import compute_pooled_std
from keras_scaled.experiments.study.correlation import correlate


def test_ecdf_matches_paper_example():
    errors = [0.1, 0.1, 0.2, 0.2, 0.2, 0.3, 0.4, 0.4, 0.5, 0.6]
    assert [ks.ecdf(errors, x) for x in (0.15, 0.25, 0.2, 1)] == [0.2, 0.5, 0.2, 1]


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.integers(8, 60))
def test_correlations_match_scipy(seed, count):
    a, b = np.random.default_rng(seed).random((2, count)).round(1)
    assert ks.apr(a, b) == pytest.approx(stats.pearsonr(a, b)[0], abs=1e-12)
    assert correlate(a, b).spearman == pytest.approx(stats.spearmanr(a, b)[0], abs=1e-12)


def test_bootstrap_interval_matches_fisher_interval():
    a, b = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], 300).T
    assert correlate(a, b).interval == pytest.approx(
        stats.pearsonr(a, b).confidence_interval(), abs=0.02
    )


def test_margin_matches_student_t_test():
    a, b = [0.81, 0.83, 0.80], [0.78, 0.79]
    low, high = stats.ttest_ind(a, b).confidence_interval()
    assert compute_pooled_std([a, b]).compute_margin(3, 2) == pytest.approx((high - low) / 2)
    assert compute_pooled_std([[0.5], [0.6]]) is None
    assert compute_pooled_std([[0.5, 0.5]], min_std=0.01).compute_margin(2) > 0


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ([0.1, 0.2], [0.3, 0.5], "too few"),
        ([0.3, 0.1 + 0.2, 0.3], [0.1, 0.2, 0.3], "constant"),
        ([0.1, None, 0.3], [0.1, 0.2, 0.3], "failed runs"),
        ([0.1, 0.2, 0.3], [0.1, 0.2], "both lists"),
    ],
)
def test_apr_rejects_invalid_inputs(a, b, message):
    with pytest.raises(ks.InputError, match=message):
        ks.apr(a, b)


@pytest.mark.parametrize("x", [None, "0.2", [0.1, 0.2], np.nan])
def test_ecdf_rejects_non_scalar_x(x):
    with pytest.raises(ks.InputError, match="one number"):
        ks.ecdf([0.1, 0.2], x)


def test_ecdf_accepts_zero_dimensional_array():
    assert ks.ecdf([0.1, 0.3], np.array(0.2)) == 0.5
