"""TensorFlow Serving's REST request and response formats, for a run's two signatures."""

import base64
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from keras_scaled.data.decode.opening import UnreadableImageError
from keras_scaled.data.decode.pixels import read_image
from keras_scaled.errors import InputError
from keras_scaled.runs.dynamic_batcher import Outputs
from keras_scaled.runs.predict import Classifier

VERSION = "1"
MAX_IMAGES = 4096
STATUS = {
    "model_version_status": [
        {
            "version": VERSION,
            "state": "AVAILABLE",
            "status": {"error_code": "OK", "error_message": ""},
        }
    ]
}
_DEFAULT = "serving_default"
_INPUTS = {_DEFAULT: "image_bytes", "pixels": "pixels"}


@dataclass(frozen=True)
class PredictRequest:
    """A parsed predict request. Each of `images` returns one preprocessed image when called."""

    signature: str
    is_row_format: bool
    images: list[Callable[[], np.ndarray]]


def parse_request(body: bytes, model: Classifier) -> PredictRequest:
    """Parse a predict request in row ("instances") or columnar ("inputs") format."""
    try:
        content = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"JSON Parse error: {error}") from None
    if not isinstance(content, dict):
        raise InputError("The JSON value is not an object.")
    if (in_rows := "instances" in content) == ("inputs" in content):
        raise InputError("Not formatted correctly expecting only 'inputs' or 'instances' keys")
    if not isinstance(signature := content.get("signature_name", ""), str):
        raise InputError("'signature_name' key must be a string value.")
    if (signature := signature or _DEFAULT) not in _INPUTS:
        raise InputError(f'Serving signature name: "{signature[:80]}" not found in signature def')
    name, values = _INPUTS[signature], content["instances" if in_rows else "inputs"]
    if not in_rows:
        values = _unwrap_input(values, name)
    if not isinstance(values, list) or not values:
        raise InputError(f"Expecting a list with at least one value for '{name}'.")
    if len(values) > MAX_IMAGES:
        raise InputError(f"The request holds {len(values):,} images; the limit is {MAX_IMAGES:,}.")
    if in_rows:
        if len(set(map(_is_named, values))) > 1:
            raise InputError(f"Expecting either all instances or none to name the input '{name}'.")
        values = [_unwrap_input(value, name) for value in values]
    load = _decode_file if signature == _DEFAULT else _parse_pixels
    return PredictRequest(signature, in_rows, [partial(load, model, *x) for x in enumerate(values)])


def build_response(
    request: PredictRequest, outputs: list[Outputs], model: Classifier
) -> dict[str, Any]:
    """Return the response body in the request's format. A single output is not keyed by name."""
    columns: dict[str, Any] = {"scores": [output["scores"].tolist() for output in outputs]}
    if request.signature != _DEFAULT:
        return {"predictions" if request.is_row_format else "outputs": columns["scores"]}
    records = [model.make_prediction(None, output) for output in outputs]
    columns["label"] = [record["label"] for record in records]
    if "sure" in outputs[0]:
        columns["sure"] = [record["sure"] for record in records]
    if model.run.thresholds:
        names = model.run.class_names
        columns["present"] = [[x in record["labels"] for x in names] for record in records]
    if not request.is_row_format:
        return {"outputs": columns}
    rows = zip(*columns.values(), strict=True)
    return {"predictions": [dict(zip(columns, row, strict=True)) for row in rows]}


def build_metadata(name: str, model: Classifier, has_sure: bool) -> dict[str, Any]:
    """Return the response to a model metadata request: the signature definitions."""
    class_count = len(model.run.class_names)
    scores: dict[str, Any] = {"scores": ("FLOAT", class_count)}
    outputs = scores | {"label": ("STRING",)} | ({"sure": ("BOOL",)} if has_sure else {})
    if model.run.thresholds:
        outputs["present"] = ("BOOL", class_count)
    inputs = {_DEFAULT: ("STRING",), "pixels": ("FLOAT", *model.data_config.size, 3)}

    def describe_tensors(signature: str, specs: dict[str, Any]) -> dict[str, Any]:
        return {
            key: {
                "dtype": f"DT_{dtype}",
                "tensor_shape": {
                    "dim": [{"size": str(size), "name": ""} for size in (-1, *shape)],
                    "unknown_rank": False,
                },
                "name": f"{signature}_{key}:0",
            }
            for key, (dtype, *shape) in specs.items()
        }

    signatures = {
        signature: {
            "inputs": describe_tensors(signature, {key: inputs[signature]}),
            "outputs": describe_tensors(signature, outputs if signature == _DEFAULT else scores),
            "method_name": "tensorflow/serving/predict",
        }
        for signature, key in _INPUTS.items()
    }
    return {
        "model_spec": {"name": name, "signature_name": "", "version": VERSION},
        "metadata": {"signature_def": {"signature_def": signatures}},
    }


def _is_named(value: Any) -> bool:
    """Return whether `value` maps input names to values, rather than being a base64 value."""
    return isinstance(value, dict) and value.keys() != {"b64"}


def _unwrap_input(value: Any, name: str) -> Any:
    """Return the value of input `name`, which the client may pass with or without its name."""
    if not _is_named(value):
        return value
    if value.keys() != {name}:
        raise InputError(f"Expecting only the named input '{name}'.")
    return value[name]


def _decode_file(model: Classifier, index: int, value: Any) -> np.ndarray:
    """Decode and preprocess one base64-encoded image file."""
    try:
        content = base64.b64decode("".join(value["b64"].split()), validate=True)
    except (TypeError, KeyError, ValueError, AttributeError):
        raise InputError(f'Image {index} must be {{"b64": "..."}}, in standard base64.') from None
    try:
        return model.preprocess_image(read_image(content, model.data_config.levels))
    except UnreadableImageError as error:
        raise InputError(f"Image {index} cannot be read: {error.reason}.") from None


def _parse_pixels(model: Classifier, index: int, value: Any) -> np.ndarray:
    """Convert a nested list to a float32 image, checking its shape and values."""
    shape = (*model.data_config.size, 3)
    with suppress(ValueError, OverflowError):  # a ragged list, or an integer beyond float64
        # With an inferred dtype, one string would widen every element to that string's length.
        elements = np.array(value, dtype=object)
        if elements.shape == shape and set(map(type, elements.flat)) <= {int, float}:
            pixels = elements.astype(np.float64)
            if (abs(pixels) < 1e9).all():
                return pixels.astype(np.float32)
    raise InputError(f"Image {index} must be finite numbers of shape {list(shape)}.")
