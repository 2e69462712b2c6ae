import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageEnhance, ImageOps

from keras_scaled.data.augment.pipeline import sample_crop_boxes
from keras_scaled.data.augment.randaugment import OPERATIONS, apply_randaugment
from keras_scaled.data.batches import training_batches
from keras_scaled.data.config import Augmentation, DataConfig
from keras_scaled.data.evaluation_split import load_split
from keras_scaled.data.loading import load_data
from keras_scaled.errors import InputError

IMAGE = np.random.default_rng(0).integers(1, 128, (8, 8, 3), np.uint8)
FILL = {"fillcolor": (128,) * 3}


def apply_affine(image, *matrix):
    return image.transform(image.size, Image.AFFINE, matrix, **FILL)


# Pillow's operations, which define RandAugment, on a 64 by 48 image.
PILLOW = {
    "identity": lambda image, m: image,
    "autocontrast": lambda image, m: ImageOps.autocontrast(image),
    "equalize": lambda image, m: ImageOps.equalize(image),
    "solarize": lambda image, m: ImageOps.solarize(image, 256 * (1 - abs(m))),
    "posterize": lambda image, m: ImageOps.posterize(image, 8 - round(4 * abs(m))),
    "color": lambda image, m: ImageEnhance.Color(image).enhance(1 + 0.9 * m),
    "contrast": lambda image, m: ImageEnhance.Contrast(image).enhance(1 + 0.9 * m),
    "brightness": lambda image, m: ImageEnhance.Brightness(image).enhance(1 + 0.9 * m),
    "sharpness": lambda image, m: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * m),
    "rotate": lambda image, m: image.rotate(30 * m, **FILL),
    "shear_x": lambda image, m: apply_affine(image, 1, 0.3 * m, -0.3 * m * 24, 0, 1, 0),
    "shear_y": lambda image, m: apply_affine(image, 1, 0, 0, 0.3 * m, 1, -0.3 * m * 32),
    "translate_x": lambda image, m: apply_affine(image, 1, 0, 0.45 * m * 64, 0, 1, 0),
    "translate_y": lambda image, m: apply_affine(image, 1, 0, 0, 0, 1, 0.45 * m * 48),
}


@pytest.fixture
def sample_augmented(npz, stacked):
    """Return a function that samples 800 augmented copies of IMAGE."""
    split = load_split(npz(x_test=IMAGE[None], y_test=[0]), ["0"], DataConfig(8))

    def sample(**settings):
        augmentation = Augmentation(**settings)
        batches = training_batches(
            split, size=8, batch_size=400, seed=0, start=0, stop=2, augmentation=augmentation
        )
        return stacked(batches)[0].astype(np.uint8)

    return sample


def test_pad_and_flip_produce_exactly_all_shifted_windows(sample_augmented):
    padded = np.pad(IMAGE, [(2, 2), (2, 2), (0, 0)])
    windows = [padded[y : y + 8, x : x + 8] for y in range(5) for x in range(5)]
    expected = {window[:, ::step].tobytes() for window in windows for step in (1, -1)}
    images = sample_augmented(crop="pad", pad=2, flip=True)
    assert set(map(bytes, images)) == expected
    assert (images[:400] != images[400:]).any()


def test_cutout_erases_one_square_with_given_probability(sample_augmented):
    images = sample_augmented(erase=0.25)
    changed = (images != IMAGE).any(axis=3)
    assert (images[changed] == 128).all()
    areas = changed.sum(axis=(1, 2))
    assert areas.max() == 16
    assert (areas > 0).mean() == pytest.approx(0.25, abs=0.05)


@pytest.mark.parametrize("aspect", [1.0, 1.5, 0.6])
def test_resized_crop_area_and_aspect_ratio_match_paper(aspect):
    noise = tf.random.stateless_uniform([4000, 22], [0, 0])
    boxes = sample_crop_boxes(noise, tf.fill([4000], aspect), 0.08).numpy()
    assert boxes.min() >= 0
    assert boxes.max() <= 1
    height, width = (boxes[:, 2:] - boxes[:, :2]).T
    is_cropped = height * width < 1
    assert is_cropped.mean() > 0.99
    ratio = (aspect * width / height)[is_cropped]
    assert [ratio.min(), ratio.max()] == pytest.approx([3 / 4, 4 / 3], abs=0.01)
    assert (height * width).min() == pytest.approx(0.08, abs=0.005)
    assert (boxes[:, :2] + boxes[:, 2:]).mean(axis=0) / 2 == pytest.approx(0.5, abs=0.01)


def test_resized_crop_preserves_aspect_ratio_of_wide_image(tmp_path, stacked):
    y, x = np.mgrid[:100, :200]
    for index in range(4):
        (tmp_path / str(index % 2)).mkdir(exist_ok=True)
        ramps = np.stack([y, x, 0 * x + index], axis=-1).astype(np.uint8)
        Image.fromarray(ramps).save(tmp_path / str(index % 2) / f"{index}.png")
    augmentation = Augmentation(crop="resized", min_area=0.2)
    split = load_data(tmp_path, 32, crop=0.5, augmentation=augmentation).splits["train"]
    batches = training_batches(
        split, size=32, batch_size=200, seed=0, start=0, stop=1, augmentation=augmentation
    )
    images = stacked(batches)[0]
    height, width = np.ptp(images[..., :2], axis=(1, 2)).T
    assert np.mean((width / height > 0.7) & (width / height < 1.4)) > 0.95
    assert np.ptp(images[..., 1]) > 185  # Beyond the evaluation crop, to both edges.


@pytest.mark.parametrize("name", PILLOW)
def test_randaugment_operations_match_pillow(name, picture):
    rng = np.random.default_rng(0)
    images = np.stack([picture, rng.integers(40, 200, picture.shape, np.uint8), picture * 0 + 77])
    levels = [0.9, -0.7, 0.3]
    actual = OPERATIONS[name](tf.constant(images), tf.constant(levels)).numpy()
    for image, level, result in zip(images, levels, actual, strict=True):
        expected = np.asarray(PILLOW[name](Image.fromarray(image), level))
        # Pillow truncates instead of rounding, does not sharpen the border, and breaks ties
        # differently.
        mismatches = np.abs(result.astype(int) - expected)[1:-1, 1:-1] > 1
        assert mismatches.mean() < 0.005


def test_randaugment_applies_sampled_operation_and_sign_per_image(picture):
    order = np.random.default_rng(0).permutation(14)
    images = np.stack([picture + index for index in range(14)])
    choice, sign = np.float32((order + 0.5) / 14), np.float32(np.arange(14) % 2)
    actual = apply_randaugment(tf.constant(images), choice, sign, 9)
    for index, operation in enumerate(order):
        level = tf.constant([0.9 if sign[index] else -0.9])
        expected = list(OPERATIONS.values())[operation](tf.constant(images[index][None]), level)
        np.testing.assert_array_equal(actual[index], expected[0])


@pytest.mark.parametrize(
    "invalid", [{"crop": "centre"}, {"pad": -1}, {"min_area": 0}, {"magnitude": 11}, {"erase": 2}]
)
def test_invalid_augmentation_error_names_field(invalid):
    with pytest.raises(InputError, match=next(iter(invalid))):
        Augmentation(**invalid)
