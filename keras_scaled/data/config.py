"""Data loading and preprocessing settings. This module does not import TensorFlow."""

import math
from dataclasses import dataclass
from typing import Literal

from keras_scaled.data.decode.pixel_range import UNSET_RANGES, PixelRanges, Range
from keras_scaled.errors import InputError
from keras_scaled.storage import Location
from keras_scaled.validation import (
    check_choice,
    check_count,
    check_fraction,
    check_number,
    parse_image_size,
)

WHOLE_IMAGE: float | None = None
"""The default `crop`: the whole image is resized without cropping."""

INTERPOLATIONS = ("bicubic", "bilinear")
"""Bicubic with antialiasing, as in `load_data`; bilinear without, as in Keras's loaders."""

MAX_IMAGE_SIZE = 8192
MAX_OVERSAMPLING = 1.5
"""Images for random resized crops are cached up to this factor larger, to keep crops sharp."""


@dataclass(frozen=True)
class Augmentation:
    """Random changes to training images, applied in the order of the fields.

    Args:
        crop: "none"; "pad", a random shift with zero padding (ResNet on CIFAR-10); or "resized",
            a random crop with an aspect ratio of 3/4 to 4/3 (ResNet on ImageNet).
        pad: the longest shift, in pixels.
        min_area: the smallest crop, as a fraction of the image area.
        flip: flip horizontally with probability 0.5.
        randaugment: how many RandAugment operations each image gets.
        magnitude: their strength, out of 10.
        erase: the probability of covering a random square with gray (Cutout).
    """

    crop: Literal["none", "pad", "resized"] = "none"
    pad: int = 4
    min_area: float = 0.08
    flip: bool = False
    randaugment: int = 0
    magnitude: float = 9
    erase: float = 0

    def __post_init__(self) -> None:
        check_choice("Augmentation crop", self.crop, ("none", "pad", "resized"))
        check_count("Augmentation pad", self.pad, 0)
        check_fraction("Augmentation min_area", self.min_area)
        check_count("Augmentation randaugment", self.randaugment, 0)
        check_number("Augmentation magnitude", self.magnitude, 0, 10)
        check_number("Augmentation erase", self.erase, 0, 1)


NO_AUGMENTATION = Augmentation()


@dataclass(frozen=True)
class DataConfig:
    """Settings for loading, splitting and preprocessing. `load_data` documents most fields.

    Training, `evaluate`, `predict` and the exported graph share one instance, so they preprocess
    identically.

    Attributes:
        levels: the pixel ranges that are already fixed, for example by a trained run.
        interpolation: how a trained model's inputs are resized. Datasets are always bicubic.
    """

    image_size: int | tuple[int, int] = 224
    crop: float | None = WHOLE_IMAGE
    levels: PixelRanges = UNSET_RANGES
    val_fraction: float = 0.1
    seed: int = 0
    augmentation: Augmentation = NO_AUGMENTATION
    balance: bool = False
    skip_unreadable: bool = False
    data_dir: Location | None = None
    pixel_range: Range | None = None
    near_duplicates: bool = True
    interpolation: str = "bicubic"

    def __post_init__(self) -> None:
        for side in self.size:
            check_count("image_size", side, 1, MAX_IMAGE_SIZE)
        check_count("seed", self.seed, 0, 2**32 - 1)
        check_crop(self.crop)
        check_choice("interpolation", self.interpolation, INTERPOLATIONS)
        if check_fraction("val_fraction", self.val_fraction) == 1:
            raise InputError("val_fraction must be below 1, to leave images to train on.")
        match pixel_range := self.pixel_range:
            case None:
                return
            case (int() | float() as black, int() | float() as white):
                if 0 < white - black < math.inf:
                    return
        expected = "the values of black and white, such as (0, 4095)"
        raise InputError(f"pixel_range must be {expected}, not {pixel_range!r}.")

    @property
    def size(self) -> tuple[int, int]:
        return parse_image_size(self.image_size)

    @property
    def crop_source_size(self) -> tuple[int, int] | None:
        """The size of the uncropped copies from which random resized crops are taken, or None."""
        scale = min(MAX_OVERSAMPLING, self.augmentation.min_area**-0.5)
        height, width = (round(side * scale) for side in self.size)
        return (height, width) if self.augmentation.crop == "resized" else None


def check_crop(crop: float | None) -> None:
    if crop is not None:
        check_fraction("crop, a share of the short side or None for the whole image,", crop)
