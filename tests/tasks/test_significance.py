import numpy as np
import pytest
from scipy import stats

from keras_scaled.tasks.significance import PairedDifference, compute_difference_interval


@pytest.mark.parametrize("seed", range(10))
def test_paired_difference_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    first = rng.exponential(size=40)
    second = first + rng.normal(0.1, 0.3, 40)
    difference = PairedDifference.estimate(first, second)
    reference = stats.ttest_rel(first, second)
    assert difference.mean / difference.standard_error == pytest.approx(reference.statistic)
    assert difference.is_significant == (reference.pvalue < 0.05)


def test_one_image_shows_no_difference():
    assert not PairedDifference.estimate([5.0], [0.0]).exceeds_standard_error


def test_equal_hits_on_few_images_leave_a_wide_interval():
    low, high = compute_difference_interval([True] * 20, [True] * 20)
    assert low == pytest.approx(-high)
    assert high > 0.08


@pytest.mark.parametrize("image_count", [20, 60, 400])
def test_difference_interval_covers_the_true_difference(image_count):
    rng = np.random.default_rng(0)
    outcomes = rng.choice([1, -1, 0], (400, image_count), p=[0.066, 0.02, 0.914])
    intervals = (compute_difference_interval(x > 0, x < 0) for x in outcomes)
    assert np.mean([low <= 0.046 <= high for low, high in intervals]) >= 0.93
