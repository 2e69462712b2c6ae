"""Convolutions that work around bugs in TensorFlow's oneDNN integration."""

import os
from functools import cache

import numpy as np
import tensorflow as tf
from keras import layers

from keras_scaled.compat import is_onednn_enabled


@cache
def _lacks_avx512() -> bool:
    """Return whether this is an x86 CPU on which oneDNN cannot use AVX-512."""
    capped = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper().startswith("AVX2")
    simd = np.show_config("dicts")["SIMD Extensions"]
    features = {*simd.get("baseline", ()), *simd.get("found", ())}
    return bool(features & {"SSE2", "X86_V2"}) and (capped or not features & {"AVX512F", "X86_V4"})


def _may_use_fallback(x: tf.Tensor) -> bool:
    """Return whether oneDNN may use its reference convolution, which is 100 times slower.

    For a batch of one and a non-constant kernel, TensorFlow forces a memory layout that only the
    AVX-512 implementation accepts.
    """
    return _lacks_avx512() and x.shape[0] in (1, None)


def has_fast_grouped_conv(x: tf.Tensor, kernel: tf.Tensor) -> bool:
    """Return whether oneDNN's native grouped convolution is correct and fast for these inputs."""
    is_supported = x.dtype == tf.float32 and kernel.shape[:2] != (1, 1)
    return is_supported and bool(is_onednn_enabled()) and not _may_use_fallback(x)


def convolve_layer(layer: layers.Conv2D, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    return convolve(x, tf.convert_to_tensor(kernel), layer.strides, layer.padding.upper())


def convolve(x: tf.Tensor, kernel: tf.Tensor, strides: tuple[int, int], padding: str) -> tf.Tensor:
    """Compute `tf.nn.conv2d`, avoiding oneDNN's buffer overrun and its slow fallback."""
    if kernel.shape[:2] == (1, 1) and strides != (1, 1) and x.shape[-1] % 16:
        # If the channels do not fill a SIMD vector, the strided gradient can overrun its buffer.
        x, strides = x[:, :: strides[0], :: strides[1]], (1, 1)
    if is_onednn_enabled() and _may_use_fallback(x):
        # A 3-D convolution selects its own memory layout.
        x, kernel = tf.expand_dims(x, 1), tf.expand_dims(kernel, 0)
        return tf.squeeze(tf.nn.conv3d(x, kernel, (1, 1, *strides, 1), padding), 1)
    return tf.nn.conv2d(x, kernel, strides, padding)
