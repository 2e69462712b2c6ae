"""Overlay activation maps on images."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from keras_scaled.report.captions import FONT_SIZE, layout_caption

# Lightness increases monotonically, so the order survives color blindness and grayscale print.
_COLORMAP = np.array([(0, 0, 40), (90, 15, 110), (205, 55, 70), (250, 150, 10), (255, 250, 130)])
_OPACITY = 0.55
_HEIGHTS = (224, 448)
_GAP = 8


def convert_to_rgb(image: np.ndarray) -> Image.Image:
    """Convert a uint8 array to RGB, from its first three channels or else its first channel."""
    pixels = np.atleast_3d(image)
    channels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    return Image.fromarray(channels).convert("RGB")


def overlay(image: np.ndarray, activation_map: np.ndarray) -> np.ndarray:
    """Blend a uint8 `image` with a heatmap of `activation_map` (0 to 1), resized to cover it."""
    photo = convert_to_rgb(image)
    indices = np.round(255 * np.nan_to_num(activation_map).clip(0, 1)).astype(np.uint8)
    colors = Image.fromarray(indices).resize(photo.size, Image.Resampling.BILINEAR)
    stops = np.linspace(0, 255, len(_COLORMAP))
    palette = np.stack([np.interp(range(256), stops, channel) for channel in _COLORMAP.T], axis=1)
    colors.putpalette(palette.astype(np.uint8).tobytes())
    # Blend over grayscale, so that the image's colors are not mistaken for the heatmap's.
    return np.array(Image.blend(photo.convert("L").convert("RGB"), colors.convert("RGB"), _OPACITY))


def side_by_side(image: np.ndarray, panels: Sequence[tuple[str, np.ndarray]]) -> Image.Image:
    """Draw `image` and each (caption, overlay) panel in one row, at the same height."""
    height = int(np.clip(len(image), *_HEIGHTS))
    columns = []
    for caption, pixels in (("", image), *panels):
        picture = convert_to_rgb(pixels)
        width = np.clip(round(picture.width * height / picture.height), 1, 4 * height)
        span = max(int(width), _HEIGHTS[0])
        columns.append((picture.resize((int(width), height)), span, *layout_caption(caption, span)))
    line_height = round(1.4 * FONT_SIZE)
    text_height = line_height * max(len(lines) for *_, lines in columns)
    size = (sum(span + _GAP for _, span, *_ in columns) + _GAP, height + text_height + 3 * _GAP)
    canvas = Image.new("RGB", size, "white")
    draw, left = ImageDraw.Draw(canvas), _GAP
    for picture, span, font, lines in columns:
        canvas.paste(picture, (left, _GAP))
        for row, line in enumerate(lines):
            draw.text((left, height + 2 * _GAP + row * line_height), line, "black", font)
        left += span + _GAP
    return canvas
