"""Build, fit and save every family, and load it without importing this package."""

import json
from functools import cache

import numpy as np
import pytest

STAGES = [(1, 80, 1, 1), (1, 160, 2, 2), (1, 240, 1, 8), (1, 480, 1, 4)]
NETWORKS = {
    "efficientnet": ("EfficientNet", {}),
    "mobilenet1": ("MobileNet", {"version": 1}),
    "mobilenet2": ("MobileNet", {"version": 2, "convention": "torch", "small_images": True}),
    "efficientnet_v2": ("EfficientNetV2", {"variant": "b0"}),
    "mobilenet3": ("MobileNet", {"version": 3, "variant": "small"}),
    "resnet50": ("ResNet", {"depth": 50}),
    "resnet20_padded": ("ResNet", {"depth": 20, "shortcut": "pad"}),
    "plain18": ("ResNet", {"depth": 18, "shortcut": "none"}),
    "nin": ("NiN", {}),
    "nin_maxout": ("NiN", {"unit": "maxout", "head": "dense", "batch_norm": True}),
    "nin_imagenet": ("NiN", {"variant": "imagenet", "unit": "linear"}),
    "anynet": ("AnyNet", {"stages": STAGES}),
}
TRAIN_SCRIPT = """
import json, sys
import numpy as np, keras, keras_scaled as ks

directory, networks = sys.argv[1], json.loads(sys.argv[2])
images = np.load(f"{directory}/images.npy")
keras.utils.set_random_seed(0)
for name, (builder, options) in networks.items():
    small = {"scaling": ks.Scaling(0.3, 0.1), "input_shape": (32, 32, 3), "classes": 4}
    model = getattr(ks, builder)(**small, **options)
    before = [w.numpy() for w in model.trainable_weights]
    model.compile(keras.optimizers.SGD(0.01), "sparse_categorical_crossentropy")
    model.fit(images, np.arange(8) % 4, batch_size=4, verbose=0)
    updated = np.mean([(a != w.numpy()).any() for a, w in zip(before, model.trainable_weights)])
    model.save(f"{directory}/{name}.keras")
    scores = model.predict(images, verbose=0)
    np.savez(f"{directory}/{name}.npz", scores=scores, updated=updated, macs=ks.cost(model).macs)
"""
LOAD_SCRIPT = """
import json, sys
sys.modules["keras_scaled"] = None
import numpy as np, keras

directory = sys.argv[1]
for name in json.loads(sys.argv[2]):
    model = keras.saving.load_model(f"{directory}/{name}.keras")
    assert all(getattr(keras.layers, type(x).__name__) is type(x) for x in model.operations)
    assert not any(isinstance(x, keras.layers.Lambda) for x in model.layers)
    np.save(f"{directory}/{name}.npy", model(np.load(f"{directory}/images.npy")))
"""


# The networks of a group share a process. JAX compiles a small program for each weight.
FAST_NETWORKS = ("resnet20_padded", "nin_maxout")
GROUPS = {
    "tensorflow": ("tensorflow", list(NETWORKS)),
    "jax": ("jax", FAST_NETWORKS),
    "jax_slow": ("jax", [name for name in NETWORKS if name not in FAST_NETWORKS]),
}
CASES = [
    pytest.param(group, name, marks=[pytest.mark.slow] * group.endswith("slow"))
    for group, (_, names) in GROUPS.items()
    for name in names
]


@pytest.fixture(scope="module")
def train_group(python, tmp_path_factory):
    @cache
    def train_group(group):
        directory = tmp_path_factory.mktemp(group)
        backend, names = GROUPS[group]
        networks = json.dumps({name: NETWORKS[name] for name in names})
        images = np.random.default_rng(0).uniform(0, 255, (8, 32, 32, 3)).astype("float32")
        np.save(directory / "images.npy", images)
        python(TRAIN_SCRIPT, directory, networks, KERAS_BACKEND=backend)
        python(LOAD_SCRIPT, directory, networks)
        return directory

    return train_group


@pytest.mark.parametrize(("group", "name"), CASES)
def test_trained_model_loads_in_stock_keras(train_group, group, name):
    directory = train_group(group)
    trained = np.load(directory / f"{name}.npz")
    assert trained["updated"] > 0.6
    assert trained["macs"] > 0
    np.testing.assert_allclose(trained["scores"].sum(1), 1, atol=1e-5)
    np.testing.assert_allclose(np.load(directory / f"{name}.npy"), trained["scores"], atol=1e-4)
