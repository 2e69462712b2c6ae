"""Upgrade the metadata in `data.json` and inside `model.keras`."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from keras_scaled.data.decode.pixel_range import WHITE, PixelRanges

FORMAT1_LEVELS = PixelRanges(
    (0, 255), (0, 65535), (0, 1), WHITE, stated=True, literal=True, per_file=True
)
"""Format 1 stored no pixel range. Wide integers filled 16 bits, and each float file had its own."""


def upgrade_metadata(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metadata with the preprocessing that earlier formats implied."""
    pixel_ranges = stored.get("levels")
    if pixel_ranges is None:
        pixel_ranges = asdict(FORMAT1_LEVELS)
    elif pixel_ranges:  # It is empty where the model was fitted on data of an unknown range.
        pixel_ranges = {"literal": True} | pixel_ranges
    return {"interpolation": "bicubic", **stored, "levels": pixel_ranges}
