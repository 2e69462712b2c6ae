"""Fast grouped convolutions on a CPU, where Keras would use a slow XLA implementation."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf
from keras import layers

from keras_scaled.cpu_backend import onednn

_SIMD_WIDTH = 16  # channels; oneDNN is slow on narrower groups
_SLICE_WIDTH = 32  # channels per dense convolution, where there is no native grouped one


def convolve_layer(layer: layers.Conv2D, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Replace `Conv2D.convolution_op` with a depthwise, native grouped or sliced convolution."""
    kernel, strides, padding = tf.convert_to_tensor(kernel), layer.strides, layer.padding.upper()
    groups, width = layer.groups, kernel.shape[2]
    if width == 1 and layer.filters == groups and strides[0] == strides[1]:
        kernel = tf.reshape(kernel, (*kernel.shape[:2], groups, 1))
        return tf.nn.depthwise_conv2d(x, kernel, (1, *strides, 1), padding)
    if onednn.has_fast_grouped_conv(x, kernel):
        max_groups = max(1, _SIMD_WIDTH // width) if groups * width > _SLICE_WIDTH else groups
        merged = max(count for count in range(1, max_groups + 1) if groups % count == 0)
        # With a stride, the gradient of groups that stay this narrow can be ten times slower.
        if strides == (1, 1) or merged * width >= _SIMD_WIDTH // 2:
            return tf.nn.conv2d(x, _merge_groups(kernel, groups, merged), strides, padding)
    return _convolve_slices(x, kernel, groups, lambda x, k: onednn.convolve(x, k, strides, padding))


def _merge_groups(kernel: tf.Tensor, groups: int, merged: int) -> tf.Tensor:
    """Return an equivalent block-diagonal kernel that joins every `merged` adjacent groups."""
    if merged == 1:
        return kernel
    width, filters = kernel.shape[2:]
    inputs, outputs = np.arange(merged * width) // width, np.arange(filters) // (filters // groups)
    mask = inputs[:, None] == outputs % merged
    return tf.tile(kernel, (1, 1, merged, 1)) * tf.cast(mask, kernel.dtype)


def _convolve_slices(
    x: tf.Tensor, kernel: tf.Tensor, groups: int, convolve: Callable[..., tf.Tensor]
) -> tf.Tensor:
    """Split the channels into slices of whole groups, and apply the dense `convolve` to each."""
    width, filters = kernel.shape[2], kernel.shape[3] // groups
    max_groups = max(1, _SLICE_WIDTH // width)
    counts = [min(max_groups, groups - start) for start in range(0, groups, max_groups)]
    images = tf.split(x, [count * width for count in counts], 3)
    kernels = tf.split(kernel, [count * filters for count in counts], 3)
    parts = zip(images, kernels, counts, strict=True)
    return tf.concat([convolve(y, _merge_groups(w, n, n)) for y, w, n in parts], 3)
