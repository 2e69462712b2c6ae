"""Crop and resize one array as `preprocess.prepare` does, without TensorFlow where possible."""

import numpy as np

from keras_scaled.data.decode import resizing
from keras_scaled.data.decode.center_crop import compute_aspect_ratios, crop_center


def prepare_array(
    image: np.ndarray, size: tuple[int, int], crop: float | None, interpolation: str = "bicubic"
) -> np.ndarray:
    """Return the pixels of `preprocess.prepare` for a uint8 `[H, W, C]` array.

    Bicubic resizing uses a faster compiled kernel, where one is available.
    """
    if crop is None and image.shape[:2] == size:
        return image
    if interpolation != "bicubic" or not resizing.is_available():
        from keras_scaled.data.preprocess import trace_prepare

        return trace_prepare(size, crop, image.shape[2], interpolation)(image).numpy()
    if crop is not None:
        sides = np.array(image.shape[:2], np.float32)
        box = np.float32(crop) * np.minimum(sides, sides[::-1] * compute_aspect_ratios(size))
        image = crop_center(image, image.shape, np.maximum(1, box.round().astype(int)))
    return resizing.resize_bicubic(image, size)
