import numpy as np
import pytest
from scipy.special import softmax

from keras_scaled.tasks.calibration import fit_temperature
from keras_scaled.tasks.factory import restore_task
from keras_scaled.tasks.metrics import compute_calibration_error
from keras_scaled.tasks.ood import OodDetector

TASK = restore_task(5, None)


def sample_logits(count, seed=0):
    """Return logits, and labels that are sampled from their softmax."""
    rng = np.random.default_rng(seed)
    logits = 3 * rng.normal(size=(count, 5))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)


@pytest.mark.parametrize("expected", [0.5, 1, 2.5])
def test_large_sample_recovers_the_temperature(expected):
    logits, labels = sample_logits(20_000)
    assert fit_temperature(TASK, expected * logits, labels, 0) == pytest.approx(expected, rel=0.05)


def test_prior_bounds_the_temperature_of_a_small_sample_without_errors():
    logits, _ = sample_logits(30)
    assert 0.7 < fit_temperature(TASK, logits, logits.argmax(1), 0) < 1


def test_calibration_error_sums_the_gap_in_each_bin():
    scores, outcomes = np.array([0.9, 0.9, 0.3, 1.0]), np.array([True, False, True, True])
    assert compute_calibration_error(scores, outcomes) == pytest.approx((0.8 + 0.7) / 4)
    logits, labels = sample_logits(20_000)
    assert compute_calibration_error(softmax(logits, 1).max(1), logits.argmax(1) == labels) < 0.01


def test_sure_requires_a_confident_score_and_an_in_distribution_image():
    rng = np.random.default_rng(0)
    features = (np.eye(30)[np.arange(900) % 3] + 0.05 * rng.normal(size=(900, 30))).astype("f")
    detector = OodDetector.from_json(
        OodDetector.fit(features[:300], features[300:400], 8).to_json()
    )
    confident = np.full((500, 1), 0.9, "f")
    assert detector.is_sure(TASK, confident, features[400:]).mean() > 0.94
    assert not detector.is_sure(TASK, confident / 2, features[400:]).any()
    assert not detector.is_sure(TASK, confident, np.roll(features[400:], 5, 1)).any()
    multi_label_scores = np.array([[0.9, 0.1], [0.9, 0.32]], "f")
    assert detector.is_sure(
        restore_task(2, [0.5, 0.3]), multi_label_scores, detector.centroids[:2]
    ).tolist() == [True, False]
