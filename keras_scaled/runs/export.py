"""`ks.export`, for models, model files and runs."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from types import EllipsisType
from typing import Any

import keras

from keras_scaled.data.batches import create_ordered_batches
from keras_scaled.data.decode.pixel_range import PixelRanges
from keras_scaled.errors import InputError
from keras_scaled.exporters.export import ExportResult, export_model
from keras_scaled.formats import MODEL_METADATA
from keras_scaled.messages import print_status
from keras_scaled.models.attachment import get_attached_metadata
from keras_scaled.models.feature_maps import get_final_feature_maps
from keras_scaled.models.provenance import infer_preprocessing
from keras_scaled.runs.evaluate import load_run_split
from keras_scaled.runs.holdout import find_holdout_head
from keras_scaled.runs.metadata import ModelMetadata, load, parse_data_config
from keras_scaled.runs.run import read_run, resolve_run_directory
from keras_scaled.storage import Location


def export(
    model_or_run: keras.Model | Location,
    path: Location,
    format: str = "savedmodel",
    class_names: Sequence[str] | None = None,
    crop: float | EllipsisType | None = ...,
    *,
    interpolation: str | None = None,
    levels: PixelRanges | None = None,
    image_size: int | tuple[int, int] | None = None,
    thresholds: Sequence[float] | None = None,
    int8: bool = False,
    integer: bool = False,
    channels_first: bool = False,
    validation: Iterable[tuple[Any, Any]] | Location | None = None,
) -> Path:
    """Write a model for serving, check it, and return the path written.

    A run, its model file and a model loaded from either provide their class names, crop and pixel
    ranges. Any other model uses class indices as names, and the preprocessing of the data that
    `fit` last trained it on.

    Args:
        model_or_run: a Functional or Sequential model, a `.keras` file or a run.
        path: a directory, which gets `1/`, then `2/`. The other formats also accept a file name.
        format: "savedmodel", "litert" or "onnx".
        class_names: in the order of the scores.
        crop: the fraction of the image to keep in a center crop, or None for no crop. Omit it
            to keep the one used in training.
        interpolation: "bicubic" (antialiased, as in `load_data`) or "bilinear" (as in Keras's
            loaders). By default, the one that the model was trained with.
        levels: the pixel ranges of the training images, such as `load_data(...).levels`.
        image_size: a side or (height, width), for a model whose input size is dynamic.
        thresholds: the decision threshold of each class, for a multi-label model.
        int8: apply LiteRT weight-only quantization, if it loses at most one point of accuracy.
        integer: apply LiteRT full-integer quantization, with uint8 input, on the same condition.
        channels_first: make ONNX's model take `[batch, channels, height, width]`.
        validation: what `int8` and `integer` are checked on: batches of (images, labels) or, for a
            run, a data source, by default the one that it was trained on.
    """
    options: dict[str, Any]
    options = {"class_names": class_names, "image_size": image_size, "validation": validation}
    overrides: dict[str, Any]
    overrides = ({} if crop is ... else {"crop": crop}) | ({"levels": levels} if levels else {})
    overrides |= {} if interpolation is None else {"interpolation": interpolation}
    options |= {"thresholds": thresholds, "int8": int8, "integer": integer}
    options["channels_first"] = channels_first
    exported = export_and_measure(model_or_run, path, format, **options, **overrides)
    print_status(exported.summary)
    return exported.path


def export_and_measure(source: Any, path: Location, format: str, **options: Any) -> ExportResult:
    """Export `source` and return the measurements. `options` are keyword arguments of `export`."""
    overrides = {
        key: options.pop(key) for key in ("crop", "levels", "interpolation") if key in options
    }
    validation = options.get("validation")
    is_source = isinstance(validation, str | os.PathLike)
    is_quantized = options.get("int8") or options.get("integer")
    if is_source and not is_quantized:
        raise InputError(
            f"Only int8 and integer are checked on data: turn one on, or leave out {validation}."
        )
    if isinstance(source, str | os.PathLike) and resolve_run_directory(source).is_dir():
        if is_quantized and (is_source or validation is None):
            run = read_run(source)
            # After cross-validation, only an earlier classifier keeps any images held out.
            is_all_trained = run.cv_accuracy is not None and not find_holdout_head(run)
            name = "train" if is_all_trained and validation is None else "val"
            split = load_run_split(run, validation, name)
            options["validation"] = create_ordered_batches(split, batch_size=32)
    elif is_source:
        raise InputError("For a model, validation must be batches, such as load_data(...).val.")
    model = load(source) if isinstance(source, str | os.PathLike) else source
    metadata = (
        ModelMetadata.from_json(MODEL_METADATA.parse(text, "the model"))
        if (text := get_attached_metadata(model))
        else None
    )
    if metadata and options.get("class_names") is None:
        options["class_names"] = metadata.class_names or None
    if metadata and options.get("thresholds") is None:
        options["thresholds"] = metadata.thresholds
    # `grow` and `shrink` keep the metadata, but the detector requires the original feature width.
    detector = metadata.ood_detector if metadata else None
    if detector and detector.centroids.shape[1] == get_final_feature_maps(model).shape[-1]:
        options["ood_detector"] = detector
    config = replace(parse_data_config(infer_preprocessing(model)), **overrides)
    return export_model(model, path, format, data_config=config, **options)
