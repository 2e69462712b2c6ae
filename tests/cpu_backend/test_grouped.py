"""Grouped convolutions against a plain convolution of each group."""

import pytest

CODE = """
import itertools, keras, numpy as np, tensorflow as tf, keras_scaled as ks

random = np.random.default_rng(0)
cases = [(groups, width, width, 3) for groups, width in
         ((8, 1), (3, 2), (23, 2), (12, 4), (7, 8), (6, 8), (3, 16), (2, 48), (5, 3))]
cases += [(11, 4, 4, 3), (4, 1, 2, 3), (6, 8, 4, 5), (4, 2, 2, 1)]
for (groups, width, filters, size), stride in itertools.product(cases, (1, 2)):
    padding = str(random.choice(["same", "valid"]))
    layer = keras.layers.Conv2D(groups * filters, size, stride, padding, groups=groups)
    model = ks.tune(keras.Sequential([keras.Input((7, 8, groups * width)), layer]))
    x = tf.constant(random.normal(size=(3, 7, 8, groups * width)), tf.float32)

    def convolve_each_group(x):
        pairs = zip(tf.split(x, groups, 3), tf.split(layer.kernel.value, groups, 3))
        patches = lambda a: tf.image.extract_patches(
            a, [1, size, size, 1], [1, stride, stride, 1], [1] * 4, padding.upper())
        return tf.concat([patches(a) @ tf.reshape(k, (-1, filters)) for a, k in pairs], 3)

    def run_step(function):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
            loss = tf.reduce_sum(tf.sin(y))
        return [y, *tape.gradient(loss, [x, layer.kernel])]

    expected = run_step(convolve_each_group)
    for run in (run_step, tf.function(run_step, autograph=False)):
        for a, b in zip(run(model), expected):
            np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(b).max())
print("same")
"""


@pytest.mark.parametrize("onednn", ["0", "1"])
def test_grouped_convolution_matches_per_group_reference(python, onednn):
    assert python(CODE, TF_ENABLE_ONEDNN_OPTS=onednn).strip() == "same"
