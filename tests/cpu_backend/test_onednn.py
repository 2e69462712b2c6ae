import os
import subprocess
import sys

SCRIPT = """
import numpy as np
from keras_scaled.models.applications import ResNet

model = ResNet(20, phi=-6, input_shape=(8, 8, 3), classifier_activation=None)
images = np.random.default_rng(0).uniform(0, 255, (2, 8, 8, 3))
for output in (model(images[:1]), model.predict(images[:1], verbose=0)):
    np.testing.assert_allclose(output, model(images)[:1], atol=1e-3)
"""


def test_single_image_avoids_reference_convolution_on_avx2():
    variables = {"TF_ENABLE_ONEDNN_OPTS": "1", "ONEDNN_MAX_CPU_ISA": "AVX2", "ONEDNN_VERBOSE": "1"}
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, env=os.environ | variables
    )
    assert process.returncode == 0, process.stderr
    assert ",convolution," in process.stdout
    assert ",convolution,ref:" not in process.stdout


def test_narrow_projection_shortcut_does_not_corrupt_memory(python):
    code = """
import numpy as np, keras_scaled as ks
model = ks.ResNet(20, scaling=ks.Scaling(0.3, 0.5))
model.compile("sgd", "sparse_categorical_crossentropy")
images = np.random.default_rng(0).uniform(0, 255, (90, 32, 32, 3))
model.fit(images, np.arange(90) % 10, batch_size=3, verbose=0)
shortcut, x = model.get_layer("stage2_block1_shortcut_conv"), images[:2, :5, :6, :1] * np.ones(8)
print(np.allclose(shortcut(x), x[:, ::2, ::2] @ shortcut.kernel.numpy()[0, 0], atol=1e-2))
"""
    assert python(code, TF_ENABLE_ONEDNN_OPTS="1").strip() == "True"
