"""The center crop's arithmetic, shared by the NumPy and the TensorFlow preprocessing."""

from typing import Any

import numpy as np


def compute_aspect_ratios(size: tuple[int, int]) -> np.ndarray:
    """Return height over width, and width over height."""
    return np.array([size[0] / size[1], size[1] / size[0]], np.float32)


def crop_center(image: Any, image_size: Any, box_size: Any) -> Any:
    """Return the central box of an array or a tensor. Both sizes start with height and width."""
    top, left = (image_size[0] - box_size[0]) // 2, (image_size[1] - box_size[1]) // 2
    return image[..., top : top + box_size[0], left : left + box_size[1], :]
