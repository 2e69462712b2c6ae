"""Load a builder's `weights`: a timm checkpoint, a Keras file or a run directory."""

import io
import json
import os
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from keras_scaled.architecture.baselines import SMALL_FIRST_LAYER
from keras_scaled.architecture.families import FAMILY_BY_BASELINE
from keras_scaled.architecture.primitives import Conv, walk_ops
from keras_scaled.architecture.spec import Spec
from keras_scaled.errors import InputError
from keras_scaled.formats import MODEL, MODEL_METADATA
from keras_scaled.messages import warn
from keras_scaled.models.attachment import read_stored_metadata
from keras_scaled.models.weights.catalog import is_published, resolve_checkpoint, select_checkpoint
from keras_scaled.models.weights.compatibility import (
    RESIZABLE_NAMES,
    LayerArrays,
    Weights,
    check_compatible,
    check_convention,
    find_pruning_reason,
    get_widths,
    infer_spec,
    is_resizable,
)
from keras_scaled.models.weights.timm import read_timm_checkpoint
from keras_scaled.models.weights.timm_file import is_timm_file, read_timm_file
from keras_scaled.validation import parse_image_size


def is_timm_checkpoint(weights: object) -> bool:
    """Return whether a builder's `weights` names a published checkpoint or a file of timm's."""
    return is_published(weights) or (
        isinstance(weights, str | os.PathLike) and is_timm_file(weights)
    )


def read_weights(weights: object, target: Spec, announce: bool = True) -> Weights:
    """Return the initial weights for `target`, checking compatibility before any download.

    With `announce`, warn if they will be pruned or grown.
    """
    if not isinstance(weights, str | os.PathLike):
        raise InputError(f'weights must be None, "imagenet", "timm/NAME" or a path: {weights!r}.')
    if target.small_images and is_timm_checkpoint(weights):
        raise InputError(
            "small_images=True changes the strides that pretrained weights were trained with. "
            "Leave it out and enlarge the images, or pass weights=None."
        )
    if is_published(weights):
        source = read_timm_checkpoint(select_checkpoint(str(weights), target))
    elif is_timm_file(weights):
        checkpoint, source = read_timm_file(Path(weights).expanduser())
        check_compatible(source.name, source.baseline, source.widths, target)
        check_convention(source.name, checkpoint.convention, target)
    else:
        source = _read_keras_file(Path(weights).expanduser(), target)
    if announce and find_pruning_reason(source.widths, target):
        warn("Starting from %s, pruned to fit. It needs training to be accurate.", source.name)
    elif announce and source.widths != get_widths(target):
        warn(
            "Starting from %s, grown to this network's width and depth. "
            "The new weights have no effect until they are trained.",
            source.name,
        )
    return source


def read_spec(weights: str) -> Spec:
    """Return the network of "timm/NAME" or of a weights file, at an image size that suits it."""
    if is_timm_checkpoint(weights):
        checkpoint = (
            resolve_checkpoint(weights, Spec())
            if is_published(weights)
            else read_timm_file(Path(weights).expanduser())[0]
        )
        side = checkpoint.transfer_resolution
        return replace(checkpoint.spec, input_shape=(side, side, 3))
    source, _ = _read_keras_arrays(path := Path(weights).expanduser())
    family = FAMILY_BY_BASELINE[source.baseline]
    spec = Spec(
        family.name, convention=source.convention, **family.baseline_options[source.baseline]
    )
    if get_widths(spec) != source.widths and is_resizable(source.baseline, source.widths):
        spec = infer_spec(source, spec)
    if get_widths(spec) != source.widths:
        raise InputError(f"Cannot infer the size of {path}: use one of {RESIZABLE_NAMES}.")
    text = read_stored_metadata(path)
    size = MODEL_METADATA.parse(text, path)["image_size"] if text else None
    return replace(spec, input_shape=(*parse_image_size(size), 3)) if size else spec


def _read_keras_arrays(path: Path) -> tuple[Weights, dict[str, int]]:
    """Return the arrays and any strides. No layer is built, so no code that the file names runs."""
    if path.is_dir():
        path /= MODEL
    if not path.is_file():
        raise InputError(
            f'There is no file {path}. weights must be None, "imagenet", "timm/NAME", '
            "a .keras, .weights.h5 or .safetensors file, or the directory of a finished run."
        )
    strides: dict[str, int] = {}
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                strides = _parse_strides(archive.read("config.json"))
                arrays = _read_h5(io.BytesIO(archive.read("model.weights.h5")))
        else:
            arrays = _read_h5(path)
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} cannot be read as a .keras or .weights.h5 file from Keras 3: {error}"
        ) from error
    return Weights(str(path), arrays), strides


def _read_keras_file(path: Path, target: Spec) -> Weights:
    """Return the weights in a Keras file or a run, after checking them against `target`."""
    source, strides = _read_keras_arrays(path)
    check_compatible(source.name, source.baseline, source.widths, target)
    if SMALL_FIRST_LAYER in source.arrays and not target.baseline.small_images:
        raise InputError(f"{path} has other strides than this network: pass small_images=True.")
    for op in walk_ops(target.body_ops):
        if isinstance(op, Conv) and strides.get(op.name, op.stride) != op.stride:
            raise InputError(
                f"{path} has other strides than this network: "
                f"pass small_images={strides[op.name] < op.stride}."
            )
    check_convention(source.name, source.convention, target)
    return source


def _parse_strides(config: bytes) -> dict[str, int]:
    """Return the stride of each layer in a saved `config`, at any depth of nesting."""
    strides = {}

    def record_stride(entry: dict[str, Any]) -> dict[str, Any]:
        if isinstance(entry.get("strides"), list):
            strides[entry["name"]] = entry["strides"][0]
        return entry

    json.loads(config, object_hook=record_stride)
    return strides


def _read_h5(file: Path | io.BytesIO) -> LayerArrays:
    """Return each layer's arrays. Keras 3 stores them in `vars/0`, `vars/1`... with its name."""
    arrays: LayerArrays = {}

    def read_group(path: str, group: h5py.HLObject) -> None:
        if path.endswith("/vars") and path.split("/")[-3:-2] in ([], ["layers"]):
            arrays[group.attrs["name"]] = [np.asarray(group[str(i)]) for i in range(len(group))]

    with h5py.File(file, "r") as store:
        store["layers"].visititems(read_group)
    return arrays
