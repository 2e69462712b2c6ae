import numpy as np
import pytest

from keras_scaled.tasks.factory import restore_task
from keras_scaled.training.linear_probe import fit_linear_probe, update_classes

SINGLE_LABEL = restore_task(3, None)
MULTI_LABEL = restore_task(3, [0.5] * 3)


def generate_samples(count, separation, seed):
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 3
    return 5 + rng.normal(size=(count, 40)) + separation * np.eye(3, 40)[labels], labels


def test_probe_is_a_multiple_of_the_ridge_solution():
    x, labels = generate_samples(30, 2, seed=0)
    penalty = np.sqrt(x.var(0).sum()) * np.eye(40, 41)
    design = np.vstack([np.column_stack([x, np.ones(30)]), penalty])
    expected = np.linalg.lstsq(design, np.vstack([np.eye(3)[labels], np.zeros((40, 3))]))[0]
    actual = np.vstack(fit_linear_probe(SINGLE_LABEL, x, labels)[:2])
    np.testing.assert_allclose(actual, expected * actual[0, 0] / expected[0, 0], atol=1e-9)


@pytest.mark.parametrize("separation", [0, 1.5, 3])
def test_confidence_matches_accuracy_on_held_out_samples(separation):
    kernel, bias, _ = fit_linear_probe(SINGLE_LABEL, *generate_samples(300, separation, seed=0))
    x, labels = generate_samples(3000, separation, seed=1)
    odds = np.exp(x @ kernel + bias)
    confidence = (odds.max(1) / odds.sum(1)).mean()
    assert confidence == pytest.approx(np.mean(odds.argmax(1) == labels), abs=0.07)


@pytest.mark.parametrize("multi_label", [False, True])
def test_new_class_is_fitted_and_known_columns_are_unchanged(multi_label):
    x, labels = generate_samples(600, 4, seed=0)
    rows = np.eye(3, dtype=np.uint8)[labels] if multi_label else labels
    old_task = restore_task(2, [0.5] * 2 if multi_label else None)
    old_labels = rows[labels < 2][..., :2] if multi_label else labels[labels < 2]
    old_head = fit_linear_probe(old_task, x[labels < 2], old_labels)[:2]
    initial_head = [np.concatenate([part, part.mean(-1, keepdims=True)], -1) for part in old_head]
    task = MULTI_LABEL if multi_label else SINGLE_LABEL
    kernel, bias = update_classes(task, x, rows, initial_head, np.array([False, False, True]))
    np.testing.assert_array_equal(kernel[:, :2], old_head[0])
    x, labels = generate_samples(600, 4, seed=1)
    logits = x @ kernel + bias
    predicted = logits[:, 2] > 0 if multi_label else logits.argmax(1) == 2
    assert np.mean(predicted == (labels == 2)) > 0.96


def test_sigmoids_are_calibrated_for_rare_labels():
    rng = np.random.default_rng(0)
    rows = (rng.random((4000, 3)) < (0.5, 0.2, 0.04)).astype(np.uint8)
    x = rng.normal(size=(4000, 20)) + 2 * rows @ np.eye(3, 20)
    kernel, bias, _ = fit_linear_probe(MULTI_LABEL, x[:1000], rows[:1000])
    scores = 1 / (1 + np.exp(-x[1000:] @ kernel - bias))
    np.testing.assert_allclose(scores.mean(0), rows[:1000].mean(0), rtol=0.15)


def test_group_is_left_out_together():
    x, labels = generate_samples(40, 1, seed=0)
    groups = np.arange(1, 41) // 4
    logits = fit_linear_probe(SINGLE_LABEL, x, labels, groups=groups)[2]
    penalty = np.sqrt(x.var(0).sum()) * np.eye(x.shape[1], x.shape[1] + 1)
    design, targets = np.column_stack([x, np.ones(40)]), np.eye(3)[labels]
    rest = groups != 3
    padded_targets = np.vstack([targets[rest], np.zeros((len(penalty), 3))])
    expected = (
        design[~rest] @ np.linalg.lstsq(np.vstack([design[rest], penalty]), padded_targets)[0]
    )
    np.testing.assert_allclose(
        logits[~rest] / logits[~rest].sum(1, keepdims=True), expected, atol=1e-4
    )
