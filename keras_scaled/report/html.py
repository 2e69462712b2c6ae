"""Render Jinja templates with autoescaping, and embed images as data URIs."""

import base64
import io
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from keras_scaled.messages import format_percent
from keras_scaled.report.overlay import convert_to_rgb

_THUMBNAIL_SIZE = (224, 224)


def render_template(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("keras_scaled.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = format_percent
    environment.filters["thousands"] = "{:,}".format
    return environment.get_template(template).render(**values)


def encode_data_uri(content: bytes, format: str) -> str:
    return f"data:image/{format};base64,{base64.b64encode(content).decode()}"


def encode_plot_uri(svg: str) -> str:
    return encode_data_uri(svg.encode(errors="replace"), "svg+xml")


def encode_image_uri(pil_image: Image.Image, format: str) -> str:
    file = io.BytesIO()
    pil_image.save(file, format)
    return encode_data_uri(file.getvalue(), format)


def encode_thumbnail_uri(image: np.ndarray) -> str:
    pil_image = convert_to_rgb(image)
    pil_image.thumbnail(_THUMBNAIL_SIZE)
    # JPEG artifacts would be visible once the page enlarges a tiny image.
    return encode_image_uri(pil_image, "png" if max(pil_image.size) <= 64 else "jpeg")
