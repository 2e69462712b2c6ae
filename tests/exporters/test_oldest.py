from pathlib import Path
from subprocess import check_output

import numpy as np
import pytest

import keras_scaled as ks

OLDEST = Path(__file__).parents[2] / ".venv/oldest/bin/python"
SCRIPT = """
import sys
import tensorflow as tf
served = tf.saved_model.load(sys.argv[1])
print(*served.signatures["serving_default"](tf.io.read_file(sys.argv[2])[None])["scores"].numpy()[0])
"""


@pytest.mark.slow
@pytest.mark.skipif(not OLDEST.exists(), reason="make test-oldest sets it up.")
def test_oldest_tensorflow_serves_export(tiny_recipe, scene, tmp_path):
    keys = {"family": "efficientnet", "small_images": True, "scaling": {"depth": 0.1, "width": 0.1}}
    run = ks.train(tiny_recipe, out=tmp_path / "run", **keys)
    scene(0).save(photo := tmp_path / "photo.jpg")
    scores = check_output([OLDEST, "-c", SCRIPT, run.path / "serving/1", photo]).split()
    expected = [x["score"] for x in ks.predict(run, photo, top=3)[0]["top"]]
    np.testing.assert_allclose(sorted(map(float, scores))[::-1], expected, atol=1e-4)
