"""Batch normalization momentum warm-up, compared with a NumPy reference."""

import keras
import numpy as np
import pytest

import keras_scaled as ks

SMALL = {"scaling": ks.Scaling(0.3, 0.1), "input_shape": (8, 8, 3), "unit": "linear"}
BATCHES = np.random.default_rng(0).uniform(0, 1, (40, 4, 8, 8, 3)).astype("float32")
BATCHES *= np.linspace(50, 255, 40, dtype="float32")[:, None, None, None, None]


def get_first_norm(model):
    return model.get_layer("stage1_layer1_bn")


def assert_momenta(model, momenta, traced=True):
    """Assert that the first batch norm's moving statistics are updated with `momenta`."""
    norm = get_first_norm(model)
    inputs = keras.Model(model.input, norm.input)(BATCHES.reshape(-1, 8, 8, 3)).numpy()
    step = ks.fast_function(model.__call__, autograph=False) if traced else model
    expected = np.array(norm.get_weights()[2:])
    for batch, x, momentum in zip(BATCHES, np.split(inputs, 40), momenta, strict=False):
        step(batch, training=True)
        moments = np.array([x.mean((0, 1, 2)), x.var((0, 1, 2))])
        expected = momentum * expected + (1 - momentum) * moments
        np.testing.assert_allclose(norm.get_weights()[2:], expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(("traced", "steps"), [(True, 40), (False, 3)])
def test_new_batch_norm_warms_up_momentum(traced, steps):
    momenta = [min(0.9, t / (t + 4)) for t in range(steps)]
    assert_momenta(ks.NiN(batch_norm=True, **SMALL), momenta, traced)


def test_trained_batch_norm_keeps_configured_momentum(tmp_path):
    model = ks.NiN(batch_norm=True, **SMALL)
    model.save(tmp_path / "new.keras")
    assert_momenta(ks.load(tmp_path / "new.keras"), [0, 0.2])
    model(BATCHES[-1], training=True)
    model.save(tmp_path / "trained.keras")
    assert get_first_norm(keras.saving.load_model(tmp_path / "trained.keras")).momentum == 0.9
    assert_momenta(ks.load(tmp_path / "trained.keras"), [0.9] * 2)
    assert_momenta(ks.NiN(batch_norm=True, weights=tmp_path / "trained.keras", **SMALL), [0.9] * 2)
