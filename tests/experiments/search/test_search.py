"""Tests of the search's logic on mocked objectives."""

import csv
import json
import random

import numpy as np
import pytest

import keras_scaled as ks
from keras_scaled.errors import TrainingError
from keras_scaled.recipe.files import read_recipe

PAPER = (1.2, 1.1, 1.15)


@pytest.fixture
def b0(stripes, tmp_path):
    path = tmp_path / "b0.toml"
    path.write_text(f"data = '{stripes}'\nepochs = 16")
    return path


def get_triple(trial):
    return trial.recipe.alpha, trial.recipe.beta, trial.recipe.gamma


def create_objective(optimum, noise=0.0):
    def get_accuracy(trial):
        distance = sum((a - b) ** 2 for a, b in zip(get_triple(trial), optimum, strict=True)) ** 0.5
        jitter = random.Random(trial.key).gauss(0, noise)
        return max(0, (0.9 - distance / 2) * trial.fraction**0.1 + jitter)

    return get_accuracy


def read_trial_rows(directory):
    with (directory / "trials.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_search_finds_optimum_with_under_half_the_training(mock_training, b0, tmp_path):
    all_trials = mock_training(create_objective(PAPER))
    ks.search(b0, out=tmp_path / "all", exhaustive=True)
    assert {trial.fraction for trial in all_trials} == {1}
    grid = sorted({get_triple(trial) for trial in all_trials} - {(1, 1, 1), PAPER})
    for index, optimum in enumerate(grid[::7]):
        executed = mock_training(create_objective(optimum, noise=0.001))
        output = ks.search(b0, out=tmp_path / str(index))
        assert tuple(output.result["winner"].values()) == optimum
        assert output.result["beats_paper"]
        assert (
            sum(trial.fraction - trial.start_fraction for trial in executed) < len(all_trials) / 2
        )
        assert not any(trial.use_test for trial in executed)


def test_slowly_converging_network_can_win(mock_training, b0, tmp_path):
    def favor_depth_late(trial):
        alpha = trial.recipe.alpha
        return (0.6 + 0.1 * alpha) * trial.fraction ** (0.2 * alpha**2)

    executed = mock_training(favor_depth_late)
    output = ks.search(b0, out=tmp_path / "out")
    assert output.result["winner"]["alpha"] > 1.3
    first_rung = [trial for trial in executed if trial.fraction == executed[0].fraction]
    assert max(first_rung, key=favor_depth_late).recipe.alpha < 1.2


def test_summary_reports_when_scaling_gains_nothing(mock_training, b0, tmp_path):
    mock_training(lambda trial: random.Random(trial.key).gauss(0.8, 0.005))
    assert "Scaling up gains nothing" in ks.search(b0, out=tmp_path / "flat").answer
    mock_training(lambda trial: 0.6 if get_triple(trial) == (1, 1, 1) else 0.8)
    answer = ks.search(b0, out=tmp_path / "steep").answer
    assert "beats the baseline" in answer
    assert "gains nothing" not in answer


def test_default_search_scales_down_pretrained_weights(mock_training, stripes, tmp_path):
    executed = mock_training(create_objective(PAPER))
    output = ks.search(data=stripes, out=tmp_path / "out")
    assert {(x.recipe.weights, x.recipe.teacher) for x in executed} == {
        ("imagenet21k", "imagenet21k")
    }
    baseline, *smaller = (row["macs"] for row in output.result["family"])
    assert smaller == sorted(smaller, reverse=True)
    winner = read_recipe(output.path / "winner.toml").get_spec(3).cost.macs
    assert 0.18 * baseline < winner == smaller[2] < 0.22 * baseline


def test_trials_are_distinct_networks_of_equal_cost(mock_training, b0, tmp_path):
    executed = mock_training(create_objective(PAPER))
    output = ks.search(b0, out=tmp_path / "out")
    costs = {get_triple(trial): trial.recipe.get_spec(3).cost for trial in executed}
    assert len(set(costs.values())) == len(costs) > 12
    target = costs[PAPER].macs
    assert target == output.result["target_macs"]
    assert target / costs.pop((1, 1, 1)).macs == pytest.approx(2.57, abs=0.01)
    assert all(abs(cost.macs / target - 1) <= 0.05 for cost in costs.values())
    for row in read_trial_rows(output.path):
        expected = float(row["val_accuracy"]) * (int(row["macs"]) / target) ** -0.07
        assert float(row["objective"]) == pytest.approx(expected)
    assert "paper's own" in output.answer
    assert "about 16 px" in output.notes[0]


def test_noise_rarely_beats_paper_triple(mock_training, b0, tmp_path):
    def get_accuracy(trial):
        macs = trial.recipe.get_spec(3).cost.macs
        return random.Random(trial.key).gauss(0.8, 0.01) * macs**0.07 / 1e9**0.07

    false_positives = 0
    for seed in range(0, 24, 2):
        mock_training(get_accuracy)
        false_positives += ks.search(b0, out=tmp_path / str(seed), seed=seed, step=0.1).result[
            "beats_paper"
        ]
    assert false_positives <= 2


def test_winner_recipe_scales_to_any_exponent(mock_training, b0, tmp_path):
    mock_training(create_objective((1.6, 1, 1.1)))
    output = ks.search(b0, out=tmp_path / "out", image_size=100, scaling=ks.Scaling(width=0.5))
    alpha, beta, gamma = output.result["winner"].values()
    recipe = read_recipe(output.path / "winner.toml", {"exponent": 3})
    assert recipe.get_spec().size == round(100 * gamma**3)
    scaling = recipe.get_spec().multipliers
    assert (scaling.depth, scaling.width) == pytest.approx((alpha**3, 0.5 * beta**3))
    assert output.result["family"][3]["macs"] == recipe.get_spec(3).cost.macs
    page = (output.path / "report.html").read_text()
    assert page.count("data:image/svg+xml") == 2


def test_diverged_trials_are_recorded_and_search_continues(mock_training, b0, tmp_path):
    mock_training(lambda trial: None if trial.recipe.alpha != 1.2 else 0.5)
    output = ks.search(b0, out=tmp_path / "out")
    assert output.result["winner"]["alpha"] == 1.2
    assert sum(bool(row["failure"]) for row in read_trial_rows(output.path)) > 3
    mock_training(lambda trial: None)
    with pytest.raises(TrainingError, match="learning_rate"):
        ks.search(b0, out=tmp_path / "none")


def test_resumed_search_repeats_no_trial(mock_training, b0, tmp_path):
    get_accuracy = create_objective((1.6, 1, 1.1), 0.02)
    all_trials = mock_training(get_accuracy)
    expected = ks.search(b0, out=tmp_path / "whole").result
    stops = {3, 20, 24, len(all_trials) - 1}

    def fail_at_stops(trial):
        if len(executed) in stops:
            stops.remove(len(executed))
            raise OSError("No space left on device")
        return get_accuracy(trial)

    executed = mock_training(fail_at_stops)
    for _ in range(4):
        with pytest.raises(OSError, match="No space"):
            ks.search(b0, out=tmp_path / "out")
    assert ks.search(b0, out=tmp_path / "out").result == expected
    assert [trial.key for trial in executed] == [trial.key for trial in all_trials]
    ks.search(b0, out=tmp_path / "out", seeds=3)
    assert len(executed) == len(all_trials) + 3


def test_directory_rejects_different_search(mock_training, b0, tmp_path):
    mock_training(create_objective(PAPER))
    out = ks.search(b0, out=tmp_path / "out").path
    winner = (out / "winner.toml").read_text()
    changes = [({"epochs": 3}, "epochs was 16"), ({"data": "sample"}, "images or labels")]
    for change, message in changes:
        with pytest.raises(ks.InputError, match=message):
            ks.search(b0, out=out, **change)
    with pytest.raises(ks.InputError, match="other files"):
        ks.search(b0, out=tmp_path)
    assert (out / "winner.toml").read_text() == winner
    marker = out / "experiment.json"
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"format": 99}))
    with pytest.raises(ks.InputError, match="format 99"):
        ks.search(b0, out=out)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rungs": [0.5, 0.2]}, "must rise"),
        ({"search": 1}, "Unknown recipe key"),
        ({"search.finalist": 2}, "'finalists'"),
        ({"search.epochs": 2}, "above"),
        ({"seeds": 0}, "seeds"),
        ({"alpha": 2}, "leave them out"),
        ({"exponent": 0}, "every triple is the baseline"),
        ({"strategy": "multi_worker"}, "workers"),
    ],
)
def test_search_rejects_invalid_settings(b0, tmp_path, settings, message):
    with pytest.raises(ks.InputError, match=message):
        ks.search(b0, out=tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("overrides", "is_paper_clamped"),
    [
        ({"image_size": 48}, False),
        ({"image_size": [48, 96]}, False),
        ({"image_size": 32}, True),
        ({"image_size": 64, "exponent": -6}, True),
    ],
)
def test_triples_below_minimum_image_size_are_excluded(
    mock_training, stripes, tmp_path, overrides, is_paper_clamped
):
    executed = mock_training(create_objective(PAPER))
    output = ks.search(data=stripes, out=tmp_path / "out", **overrides)
    baseline_side = np.min(overrides["image_size"])
    others = [trial for trial in executed if get_triple(trial) not in (PAPER, (1, 1, 1))]
    assert others
    for trial in others:
        expected_side = round(baseline_side * trial.recipe.gamma**trial.recipe.exponent)
        assert min(trial.recipe.get_spec(3).sides) == expected_side >= 32
    assert any("held at 32 px" in note for note in output.notes) == is_paper_clamped
    assert min(read_recipe(output.path / "winner.toml").get_spec(3).sides) >= 32


@pytest.mark.parametrize("exponent", [1, -1])
def test_single_axes_are_trained_in_full_at_the_target_cost(mock_training, b0, tmp_path, exponent):
    executed = mock_training(lambda trial: 0.9 if get_triple(trial)[:2] == (1, 1) else 0.8)
    output = ks.search(b0, out=tmp_path / "out", axes=True, exponent=exponent, step=0.2)
    axes = [row for row in output.result["ranking"] if row["name"].endswith("alone")]
    assert [sum(value != 1 for value in row["triple"]) for row in axes] == [1, 1, 1]
    assert all((row["share"], row["seeds"]) == (1, 2) for row in axes)
    target_macs = output.result["target_macs"]
    assert [row["macs"] for row in axes] == pytest.approx([target_macs] * 3, rel=0.15)
    assert (output.result["winner"]["alpha"], output.result["winner"]["beta"]) == (1, 1)
    assert sum(note.startswith("The compound triple") for note in output.notes) == 3
    assert len({trial.key for trial in executed}) == len(executed)
