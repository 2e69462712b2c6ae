"""Render class activation maps of one or more runs over input images."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL.PngImagePlugin import PngInfo

from keras_scaled.data.config import DataConfig
from keras_scaled.data.decode.listing import OVERLAY_MARK
from keras_scaled.data.decode.pixels import read_image
from keras_scaled.data.decode.preparing import prepare_array
from keras_scaled.errors import InputError
from keras_scaled.models.activation_maps import activation_maps
from keras_scaled.report.overlay import overlay, side_by_side
from keras_scaled.runs.metadata import load
from keras_scaled.runs.predict import Classifier, Prediction, load_classifier
from keras_scaled.runs.run import Run, cache_per_run
from keras_scaled.storage import find_unused_path

_PANEL_HEIGHT = 448
_MAX_LABELS = 4  # activation maps per run
_load_network = cache_per_run(load)

Panel = tuple[str, np.ndarray]
"""A caption, and an image with an activation map overlaid."""


def write_explanations(
    runs: Sequence[Run], files: Iterable[Path], output_directory: Path
) -> Iterator[dict[str, Any] | InputError]:
    """Write each image beside every run's activation map, without overwriting existing files."""
    models, png_info = list(map(load_classifier, runs)), PngInfo()
    pixel_ranges = [model.data_config.levels for model in models]
    networks = list(map(_load_network, runs))
    png_info.add_text(*OVERLAY_MARK)
    output_directory.mkdir(parents=True, exist_ok=True)
    # List eagerly, since `output_directory` may be inside an input directory.
    for file in list(files):
        try:
            images = {ranges: read_image(file, ranges) for ranges in pixel_ranges}
        except InputError as error:
            yield error
            continue
        panels, predictions = [], []
        for run, model, network, ranges in zip(runs, models, networks, pixel_ranges, strict=True):
            record, maps = explain_image(model, images[ranges], network)
            panels += [(f"{run.path.absolute().name}: {text}", image) for text, image in maps]
            fields = {key: value for key, value in record.items() if key not in ("file", "top")}
            predictions.append({"run": str(run.path), **fields})
        target = find_unused_path(output_directory, file.stem, ".png")
        side_by_side(images[pixel_ranges[0]], panels).save(target, pnginfo=png_info)
        yield {"file": str(file), "overlay": str(target), "predictions": predictions}


def explain_image(
    model: Classifier, photo: np.ndarray, network: Any = None
) -> tuple[Prediction, list[Panel]]:
    """Return the prediction for `photo`, and an activation map panel for each predicted label."""
    image, names = model.preprocess_image(photo), model.run.class_names
    outputs = model.batcher.submit(image.view).result()
    scores, display = outputs["scores"], _crop_for_display(photo, model.data_config)
    predicted = sorted(model.select_classes(scores), key=lambda index: -scores[index])[:_MAX_LABELS]
    classes = predicted or [int(scores.argmax())]
    maps = activation_maps(network or _load_network(model.run), [image] * len(classes), classes)
    captions = (
        f"{'no label; nearest ' * (not predicted)}{names[index]} {scores[index]:.0%}"
        for index in classes
    )
    panels = [(text, overlay(display, x)) for text, x in zip(captions, maps, strict=True)]
    return model.make_prediction(None, outputs), panels


def _crop_for_display(photo: np.ndarray, config: DataConfig) -> np.ndarray:
    """Return the region of `photo` that the model receives, at its original aspect ratio."""
    height, width = config.size if config.crop else photo.shape[:2]
    scale = min(math.inf if config.crop else 1, _PANEL_HEIGHT / height, 4 * _PANEL_HEIGHT / width)
    size = max(1, round(scale * height)), max(1, round(scale * width))
    return prepare_array(photo, size, config.crop)
