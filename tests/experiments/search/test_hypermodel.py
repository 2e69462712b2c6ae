import keras_tuner
import numpy as np
import pytest

import keras_scaled as ks


def test_choices_are_distinct_networks_near_paper_cost():
    hypermodel = ks.CompoundHyperModel(ks.EfficientNet)
    hp = keras_tuner.HyperParameters()
    assert ks.cost(hypermodel.build(hp)).macs == pytest.approx(2.57 * 385_814_752, rel=0.002)
    assert hp.values == {"triple": "1.2, 1.1, 1.15"}
    assert len(hp.space[0].values) == len({(c.macs, c.params) for c in hypermodel.grid.candidates})


@pytest.mark.parametrize("batched", [False, True])
def test_hypermodel_runs_with_random_search(stripes, tmp_path, batched):
    options = {"unit": "linear", "scaling": ks.Scaling(width=0.04), "input_shape": (16, 16, 3)}
    hypermodel = ks.CompoundHyperModel(ks.NiN, classes=3, **options)
    objective = keras_tuner.Objective("val_objective", "max")
    tuner = keras_tuner.RandomSearch(hypermodel, objective, 2, seed=1, directory=tmp_path)
    arrays, data = np.load(stripes), ks.load_data(stripes, 16)
    if batched:
        tuner.search(data.train, validation_data=data.val, verbose=0)
    else:
        val_data = arrays["x_test"], arrays["y_test"]
        tuner.search(arrays["x_train"], arrays["y_train"], validation_data=val_data, verbose=0)
    trials = tuner.oracle.get_best_trials(2)
    assert [trial.status for trial in trials] == ["COMPLETED"] * 2
    best = hypermodel.candidate(trials[0].hyperparameters)
    accuracy = trials[0].metrics.get_best_value("val_accuracy")
    assert trials[0].score == pytest.approx(
        accuracy * (best.macs / hypermodel.grid.paper.macs) ** -0.07
    )
    assert tuner.get_best_models()[0].input_shape[1] == round(16 * best.triple[2])


@pytest.mark.parametrize("step", [0, -0.1, 1e-9, float("nan")])
def test_invalid_step_raises(step):
    with pytest.raises(ks.InputError, match="step must be"):
        ks.CompoundHyperModel(step=step)
