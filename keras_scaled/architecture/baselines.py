"""The types that describe a network before scaling. `families` holds the papers' values."""

from dataclasses import dataclass, replace
from typing import Literal

from keras_scaled.architecture.blocks import Block

FIRST_LAYER = "pixel_scale"
SMALL_FIRST_LAYER = "pixel_scale_small_images"

Rgb = tuple[float, float, float]
RgbStatistics = tuple[Rgb, Rgb]
"""The mean and the standard deviation that normalize RGB values in 0-1."""

IMAGENET_STATISTICS: RgbStatistics = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
INCEPTION_STATISTICS: RgbStatistics = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))


@dataclass(frozen=True)
class Stem:
    """The first convolution of a network."""

    width: int
    kernel: int
    stride: int
    pool: bool = False  # whether max pooling follows


@dataclass(frozen=True)
class Stage:
    """`depth` repetitions of a block. Only the first applies `stride`."""

    block: Block
    width: int
    depth: int
    stride: int


@dataclass(frozen=True)
class NinStage:
    """A Network in Network unit: one convolution, two 1x1 layers and optional max pooling."""

    kernel: int
    widths: tuple[int, int, int | None]  # None: the head adds the class maps
    stride: int = 1
    pool: bool = True
    dropout: bool = False
    kind: str = "mlpconv"
    batch_norm: bool = False
    depth: int = 2  # the number of 1x1 layers


@dataclass(frozen=True)
class Baseline:
    """A network before scaling: stem, stages and head, with its paper's default settings."""

    name: str
    stem: Stem | None
    stages: tuple[Stage | NinStage, ...]
    activation: str
    top_width: int | None = None  # of the final 1x1 convolution, if there is one
    hidden_width: int | None = None  # of a layer between the global pooling and the classifier
    head: Literal["linear", "maps", "maps_dense"] = "linear"
    resolution: int = 224
    classes: int = 1000
    convention: str = "tf"
    dropout: float | None = 0.0  # None: interpolate the scaling table's rate
    drop_path: float = 0.0
    statistics: RgbStatistics = IMAGENET_STATISTICS
    small_images: bool = False  # whether `adapt_to_small_images` removed its early strides

    @property
    def first_layer(self) -> str:
        """The first layer's name. It encodes `small_images`, since `.weights.h5` has no strides."""
        return SMALL_FIRST_LAYER if self.small_images else FIRST_LAYER

    def get_pixel_statistics(self, channels: int) -> list[list[float]]:
        """Return the per-channel means and standard deviations, in 0-255.

        Grayscale channels, and channels after the third, get the average of the RGB values.
        """
        count = 3 if channels >= 3 else 0
        rows = ((*rgb[:count], *[sum(rgb) / 3] * (channels - count)) for rgb in self.statistics)
        return [[255 * value for value in row] for row in rows]


def adapt_to_small_images(baseline: Baseline) -> Baseline:
    """Return `baseline` for 32 px inputs, without its first 4x downsampling.

    The final feature maps are then 4x4.
    """
    if baseline.resolution == 32:
        return baseline
    stem = baseline.stem
    stages = list(baseline.stages)
    if stem is None or not stem.pool:
        first_strided = next(index for index, stage in enumerate(stages) if stage.stride > 1)
        stage = replace(stages[first_strided], stride=1)
        stages[first_strided] = replace(stage, kernel=5) if isinstance(stage, NinStage) else stage
    if stem is not None:
        stem = Stem(stem.width, kernel=3, stride=1)
    return replace(baseline, stem=stem, stages=tuple(stages), resolution=32, small_images=True)
