"""Entry points that need TensorFlow, under another Keras backend."""

import keras
import numpy as np
import pytest

import keras_scaled as ks


@pytest.fixture(params=["jax", "torch"])
def other_backend(request, monkeypatch):
    """Patch the backend's reported name, and return the pattern of the expected error."""
    monkeypatch.setattr(keras.backend, "backend", lambda: request.param)
    return f"the backend is '{request.param}'. Set KERAS_BACKEND=tensorflow"


def test_train_is_refused_and_leaves_no_directory(other_backend, tiny_recipe, tmp_path):
    with pytest.raises(ks.InputError, match=other_backend):
        ks.train(tiny_recipe, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "call",
    [
        lambda model, directory: ks.export(model, directory / "export"),
        lambda model, _: ks.activation_maps(model, np.zeros((1, 8, 8, 3))),
        lambda model, _: ks.fast_function(model),  # as evaluate and audit call it
    ],
    ids=["export", "activation_maps", "fast_function"],
)
def test_calls_that_trace_a_graph_are_refused(other_backend, call, tmp_path):
    model = ks.NiN(unit="linear", scaling=ks.Scaling(width=0.04), input_shape=(8, 8, 3))
    with pytest.raises(ks.InputError, match=other_backend):
        call(model, tmp_path)


def test_command_line_selects_tensorflow_backend(python):
    code = """
import os, sys
from keras_scaled.cli.main import main
assert main(["describe", "nin"]) == 0
print("keras" in sys.modules, os.environ["KERAS_BACKEND"])
"""
    assert python(code, KERAS_BACKEND="jax").splitlines()[-1] == "False tensorflow"
