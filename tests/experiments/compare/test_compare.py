import csv

import numpy as np
import pytest

import keras_scaled as ks
from keras_scaled.experiments.compare.plan import plan_compare
from keras_scaled.experiments.engine.trial_run import TrialRunner
from keras_scaled.experiments.engine.trial_store import TrialResult, TrialStore
from keras_scaled.recipe.files import list_builtin_recipes, read_table
from keras_scaled.runs.splits import load_splits


def test_compare_trains_variants_with_shift_and_maps(tiny_recipe, tmp_path):
    variants = {"=<b>$x^$": {"epochs": 6}, "wild": {"learning_rate": 1e30}}
    output = ks.compare(tiny_recipe, out=tmp_path, variants=variants, seeds=2, shift=8, maps=2)
    converged, diverged = output.result["variants"]
    assert converged["accuracy"]["mean"] > 0.9
    assert len(converged["accuracy"]["seeds"]) == 2
    assert converged["shifted_accuracy"]["seeds"] != converged["accuracy"]["seeds"]
    assert (diverged["failed"], diverged["accuracy"]) == (2, None)
    page = (tmp_path / "report.html").read_text()
    assert "<b>$x" not in page
    assert page.count("data:image/jpeg") == 2
    with (tmp_path / "trials.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["variant"] for row in rows[:2]] == ["'=<b>$x^$"] * 2
    assert "diverged" in rows[-1]["failure"]


@pytest.mark.parametrize(
    "family", [{}, {"family": "resnet"}, {"family": "mobilenet", "version": 2}]
)
def test_each_axis_is_scaled_to_equal_macs(mock_training, stripes, tmp_path, family):
    (tmp_path / "a.toml").write_text("epochs = 1\n[compare]\ncosts = [2, 4, 8]\nseeds = 2")
    executed = mock_training(
        lambda trial: 0.5 + 0.1 * (trial.name[:8] == "compound") + trial.recipe.seed / 1e3
    )
    output = ks.compare(tmp_path / "a.toml", stripes, tmp_path / "out", **family)
    baseline, *scaled = output.result["variants"]
    assert len(executed) == 26
    for ratio, start in ((2, 0), (4, 4), (8, 8)):
        depth, width, resolution, _ = group = scaled[start : start + 4]
        assert depth["macs"] == pytest.approx(ratio * baseline["macs"], rel=0.15)
        assert all(row["macs"] == pytest.approx(depth["macs"], rel=0.06) for row in group)
        assert depth["size"] == width["size"] == 224 < resolution["size"]
        assert resolution["params"] == baseline["params"]
    assert "best is compound x8" in output.answer
    assert "It beats" in output.answer


def test_pairs_are_compared_on_selected_metric(mock_training, stripes, tmp_path):
    mock_training(lambda trial: 0.8 - 0.2 * ("plain-56" in trial.name) + trial.recipe.seed / 100)
    assert ks.compare("compare-depth", stripes, tmp_path).answer == (
        "In training accuracy, plain-20 beats plain-56 (+20.0 ± 2.3 points); "
        "resnet-56 cannot be told from resnet-20 (+0.0 ± 2.3 points)."
    )


@pytest.mark.parametrize(
    "name", [name for name in list_builtin_recipes() if read_table(name, "compare")]
)
def test_shipped_comparisons_have_distinct_variants(name, stripes):
    plan = plan_compare(name, stripes, {"seeds": 1})
    trials = next(plan.generate_stages(None))
    assert len({trial.key for trial in trials}) == len(trials) > 1


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        ({}, "nothing to compare"),
        ({"a": {"widht": 1}}, "variant 'a'"),
        ({"a": {"seed": 1}}, "same"),
    ],
)
def test_compare_rejects_invalid_variants(tiny_recipe, tmp_path, variants, message):
    with pytest.raises(ks.InputError, match=message):
        ks.compare(tiny_recipe, out=tmp_path, variants=variants)


@pytest.mark.parametrize("measure", ["accuracy", "shifted_accuracy"])
def test_winner_is_selected_on_val_and_reported_on_test(tiny_recipe, tmp_path, measure):
    variants = {"honest": {"epochs": 3}, "lucky": {"epochs": 4}}
    settings = {"variants": variants, "seeds": 1, "shift": 1, "measure": measure}
    plan, store = plan_compare(tiny_recipe, None, settings), TrialStore(tmp_path)
    honest, lucky = next(plan.generate_stages(store))
    store.run_once(honest, lambda _: TrialResult(1, None, 0.9, 100, 1, 0.7, 0.7, 0.9))
    store.run_once(lucky, lambda _: TrialResult(1, None, 0.8, 100, 1, 0.95, 0.95, 0.8))
    assert "best is honest, chosen on validation images, with 70.0%" in (
        plan.summarize(store).answer
    )


def test_trial_data_matches_train_data_for_each_variant(tiny_recipe, tmp_path):
    variants = {"small": {"image_size": 8}, "large": {"image_size": 14}}
    settings = {"variants": variants, "seeds": 2, "crop_margin": 8}
    trials = next(plan_compare(tiny_recipe, None, settings).generate_stages(None))
    runner, names = TrialRunner(TrialStore(tmp_path), tmp_path), set()
    for trial in trials[::-1]:
        actual = runner._get_data(trial).splits["val"]
        expected = load_splits(trial.recipe).splits["val"]
        np.testing.assert_array_equal(*(x.images(range(len(x))) for x in (actual, expected)))
        names.add(tuple(actual.names))
    assert len(names) == 1


def test_macro_metric_is_the_measure_and_each_legend_entry_is_drawn(tiny_recipe, tmp_path):
    variants = {"trained": {"epochs": 6}, "untrained": {"learning_rate": 1e-9, "epochs": 1}}
    output = ks.compare(tiny_recipe, out=tmp_path, variants=variants, seeds=1, measure="f1", maps=0)
    trained, untrained = output.result["variants"]
    assert trained["f1"]["mean"] > 0.9 > untrained["f1"]["mean"]
    assert f"{trained['f1']['mean']:.1%} test F1" in output.answer
    plot = (tmp_path / "plots/variants.svg").read_text()
    assert "validation accuracy" in plot
    # Each of the four metrics has an error bar in the legend, and one in the axes.
    assert plot.count('id="LineCollection') == 8
