"""Fallbacks for a Keras whose private names have changed, and for a missing CPU backend."""

import re
import shutil
from pathlib import Path

import keras
import numpy as np

import keras_scaled as ks
from keras_scaled import compat

SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[2:]))
import keras, numpy as np, keras_scaled as ks
from keras_scaled import compat

images = np.random.default_rng(0).uniform(0, 255, (4, 16, 16, 3)).astype("float32")
keras.utils.set_random_seed(0)
ks.NiN()
model = ks.ResNet(20, scaling=ks.Scaling(0.3, 0.5), input_shape=(16, 16, 3))
optimizer = keras.optimizers.SGD(0.1, 0.9)
model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(images, np.arange(4), epochs=2, shuffle=False, verbose=0)
np.save(sys.argv[1] + "/scores.npy", model.predict(images, verbose=0))
print(ks.export(model, sys.argv[1]).name, compat.can_replay(model), "predict" in vars(model))
"""


def get_private_names():
    return set(re.findall(r'[."](_[a-z]\w+)', Path(compat.__file__).read_text())) - {"_noinline"}


def test_build_fit_and_export_work_without_private_apis(python, tmp_path):
    """The names are changed throughout a copy of Keras, as a new release might change them."""
    names = re.compile(rf"\b({'|'.join(get_private_names())})\b")
    for file in shutil.copytree(Path(keras.__file__).parent, tmp_path / "keras").rglob("*.py"):
        if names.search(text := file.read_text("utf-8")):
            file.write_text(names.sub(r"\1_renamed", text), "utf-8")
    for name in ("renamed", "stock"):
        (tmp_path / name).mkdir()
    path = f"import sys; sys.path.insert(0, {str(tmp_path)!r})"
    removal = "; import tensorflow.python.util._pywrap_util_port as port; del port.IsMklEnabled"
    assert python(path + removal + SCRIPT, tmp_path / "renamed").split() == ["1", "False", "True"]
    stock = python(SCRIPT, tmp_path / "stock", "keras_scaled.cpu_backend")
    assert stock.split() == ["1", "True", "False"]
    scores = (np.load(tmp_path / name / "scores.npy") for name in ("renamed", "stock"))
    np.testing.assert_allclose(*scores, atol=1e-4)


def test_only_compat_uses_private_apis():
    names = re.compile(rf"\.({'|'.join(get_private_names())})\b|tensorflow\.[\w.]*python|numpy\._")
    files = Path(ks.__file__).parent.rglob("*.py")
    assert {file.name for file in files if names.search(file.read_text("utf-8"))} == {"compat.py"}
