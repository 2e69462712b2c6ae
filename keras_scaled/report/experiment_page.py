"""The sections and figures that experiment_page.html renders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from PIL import Image

from keras_scaled.report.html import encode_image_uri, encode_plot_uri
from keras_scaled.report.tables import Table


class Figure(NamedTuple):
    """A row of images, as data URIs, with a caption and one line of text per image."""

    pictures: Sequence[str]
    caption: str
    lines: Sequence[str]


@dataclass(frozen=True)
class Section:
    """A heading and text, followed by optional plots, images and a table."""

    heading: str
    text: str
    plots: Mapping[str, str] = field(default_factory=dict)  # SVG, by file name
    table: Table | None = None
    pictures: Sequence[Image.Image] = ()
    figures: Sequence[Figure] = ()

    @property
    def images(self) -> list[str]:
        """The data URIs of the plots and images."""
        pictures = (encode_image_uri(picture, "jpeg") for picture in self.pictures)
        return [*map(encode_plot_uri, self.plots.values()), *pictures]
