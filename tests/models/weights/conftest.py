import keras
import numpy as np
import pytest

import keras_scaled as ks

_SMALL = ks.Scaling(depth=0.25, width=0.25)


@pytest.fixture(scope="session")
def pixels():
    return np.random.default_rng(0).uniform(0, 255, (8, 32, 32, 3)).astype("float32")


@pytest.fixture(scope="session")
def make_trained(pixels):
    """Return a factory of models with nontrivial batch norms and input-dependent outputs."""

    def make_model(builder, scaling=_SMALL, **options):
        keras.utils.set_random_seed(0)
        defaults = {"input_shape": (32, 32, 3), "classes": 4, "classifier_activation": None}
        model = builder(scaling=scaling, **defaults | options)
        random = np.random.default_rng(0)
        for layer in model.layers:
            if isinstance(layer, keras.layers.BatchNormalization):
                layer.momentum = 0.01
                layer.gamma.assign(random.uniform(0.3, 0.8, layer.gamma.shape))
                layer.beta.assign(random.normal(0, 0.3, layer.beta.shape))
        model(pixels, training=True)
        assert np.ptp(model(pixels), axis=0).max() > 0.01
        return model

    return make_model
