"""Pillow images and file objects that cannot be read."""

import numpy as np
import pytest
from PIL import Image

from keras_scaled.data.config import DataConfig
from keras_scaled.data.decode.inputs import iterate_inputs
from keras_scaled.errors import InputError


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "gif", "bmp"])
def test_closed_pillow_image_is_refused(tmp_path, picture, suffix):
    Image.fromarray(picture).save(path := tmp_path / f"photo.{suffix}")
    with Image.open(path) as never_loaded, Image.open(path) as loaded, path.open("rb") as file:
        copy = loaded.copy()
    loaded.close()
    (in_memory := Image.fromarray(picture)).close()
    for image in (never_loaded, loaded, in_memory, file):
        with pytest.raises(InputError, match="is closed"):
            iterate_inputs([image], DataConfig())
    (image_input,) = iterate_inputs(copy, DataConfig())
    np.testing.assert_array_equal(image_input.load_pixels(), copy.convert("RGB"))


def test_truncated_pillow_image_is_refused(tmp_path, picture):
    Image.fromarray(picture).save(path := tmp_path / "photo.jpg")
    path.write_bytes(path.read_bytes()[:-100])
    with Image.open(path) as image, pytest.raises(InputError, match=r"photo\.jpg is damaged"):
        iterate_inputs(image, DataConfig())
