"""Prediction inputs: paths, directories, encoded bytes, arrays and Pillow images."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from keras_scaled.data.config import DataConfig
from keras_scaled.data.decode.listing import find_images
from keras_scaled.data.decode.pixels import convert_samples, get_pillow_samples, read_image
from keras_scaled.data.sources.arrays import convert_batch
from keras_scaled.errors import InputError


class ImageInput(NamedTuple):
    """One input image: its file name, if any, and a function that decodes it."""

    file: str | None
    load_pixels: Callable[[], np.ndarray]  # upright uint8, with 1 or 3 channels


def iterate_inputs(images: Any, config: DataConfig) -> Iterator[ImageInput]:
    """Return the images in one input or a sequence of them. An array may also be a batch."""
    if isinstance(images, str | os.PathLike):
        # A dangling symlink is reported when it is read.
        path, files = Path(images), [Path(images)]
        if path.is_dir() or not os.path.lexists(path):
            files = list(find_images([path])) if os.fspath(images) else []
        if not files:
            raise InputError(f"Found no images in '{os.fspath(images)}'.")
        return (ImageInput(str(file), partial(read_image, file, config.levels)) for file in files)
    if hasattr(images, "read") or isinstance(images, bytes | bytearray | memoryview):
        if getattr(images, "closed", False):
            raise InputError("An image's file object is closed. Pass its path, or an open file.")
        content = bytes(images.read() if hasattr(images, "read") else images)
        return iter([ImageInput(None, partial(read_image, content, config.levels))])
    if isinstance(images, Image.Image):
        file = getattr(images, "filename", None) or None
        _load_pillow_image(images, file)
        pixels = partial(convert_samples, file or b"", get_pillow_samples(images), config.levels)
        return iter([ImageInput(file, pixels)])
    if hasattr(images, "__array__") and (array := np.asarray(images)).dtype.kind in "buif":
        try:
            batch = convert_batch("The array", _to_batch(array), config)
            return (ImageInput(None, x.view) for x in batch)
        except InputError as error:  # Only training accepts `pixel_range`.
            raise InputError(re.sub(r",? or set pixel_range.*", ".", str(error))) from None
    if not isinstance(images, Iterable):
        raise InputError(
            f"images must be paths, bytes, arrays or Pillow images, not {type(images).__name__}."
        )
    inputs = (iterate_inputs(image, config) for image in images)
    # A list is expanded eagerly, so that a mistyped path fails before any decoding.
    return chain.from_iterable(list(inputs) if isinstance(images, list | tuple) else inputs)


def _load_pillow_image(image: Image.Image, file: str | None) -> None:
    """Decode a lazily opened image, and raise `InputError` if it is closed or damaged."""
    try:
        image.load()
    except Exception as error:  # Pillow's exception type depends on the format and the version.
        name = f"The Pillow image of {file}" if file else "A Pillow image"
        if isinstance(error, AssertionError | AttributeError) or "closed" in str(error):
            raise InputError(
                f"{name} is closed. Pass its path, or call image.copy() before closing it."
            ) from error
        raise InputError(f"{name} is damaged ({error}). Replace the file.") from error


def _to_batch(array: np.ndarray) -> np.ndarray:
    """Add a batch axis if `array` is a single image."""
    if array.ndim == 3 and array.shape[0] == 3 and array.shape[2] > 4:
        raise InputError(
            f"An array of shape {array.shape} may be one image with its channels first, or three "
            "gray ones. Pass array[None] for the one, or array[..., None] for the three."
        )
    return array[None] if array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4) else array
