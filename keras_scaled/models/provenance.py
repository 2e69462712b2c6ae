"""Record how a model's training images were preprocessed, so that an export can repeat it.

`load_data` describes its preprocessing in the `dataset_name` option of its datasets, which
`tf.data` propagates through every transformation. `fit` copies that description into the model's
attachment. Any other dataset is taken to come from Keras's loaders, which resize bilinearly.
"""

import inspect
import json
import re
import traceback
from collections.abc import Mapping
from functools import cache, wraps
from pathlib import Path
from types import MethodType
from typing import Any

import keras

from keras_scaled.compat import list_layers
from keras_scaled.formats import MODEL_METADATA
from keras_scaled.models import attachment
from keras_scaled.storage import Location

Preprocessing = dict[str, Any]
"""The `interpolation`, `crop` and `levels` entries of a model's metadata, as JSON values."""

_DATASET_PREFIX = "keras_scaled:"
_NAME_SUFFIX = re.compile("_(bicubic|bilinear)$")
_EMPTY_METADATA: dict[str, Any] = {"class_names": [], "image_size": None, "trained": ""}
_DEFAULTS: Preprocessing = {"interpolation": "bicubic", "crop": None, "levels": {}}
_KERAS_LOADER = _DEFAULTS | {"interpolation": "bilinear"}


def encode_dataset_name(preprocessing: Preprocessing) -> str:
    """Return the `dataset_name` option that describes `preprocessing`."""
    return _DATASET_PREFIX + json.dumps(_DEFAULTS | preprocessing)


def track_model(model: keras.Model) -> None:
    """Make this instance's `fit` and `load_weights` record the preprocessing."""
    if isinstance(model, keras.Sequential | keras.Function):
        model.fit = MethodType(_fit, model)
        model.load_weights = MethodType(_load_weights, model)


@cache
def track_all_models() -> None:
    """Make `fit` record the preprocessing in models that this package did not build or load.

    Wrapping `fit` itself would be too late: `model.fit(data.train)` looks the method up before it
    creates the dataset. So this wraps `make_train_function`, which every `fit` calls. The wrapper
    has no effect on a model unless it came from this package or is fitted on its datasets.
    """
    stock_method = keras.Model.make_train_function

    @wraps(stock_method)
    def make_train_function(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        dataset = _find_fit_dataset(model)
        may_be_outdated = _read_record(model) or _get_default_interpolation(model) == "bicubic"
        if may_be_outdated or _get_dataset_name(dataset).startswith(_DATASET_PREFIX):
            _record_training_data(model, dataset)
        return stock_method(model, *args, **kwargs)

    keras.Model.make_train_function = make_train_function


def _find_fit_dataset(model: keras.Model) -> Any:
    """Return the argument `x` of the `model.fit` call in progress, or None outside of one."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "fit" and frame.f_locals.get("self") is model:
            return frame.f_locals.get("x")
    return None


def infer_preprocessing(model: keras.Model) -> Preprocessing:
    """Return the preprocessing that `model` was trained with, or else the most likely one."""
    is_fitted = getattr(model, "history", None)
    if is_fitted and not attachment.get_attached_metadata(model) and not _is_tracked(model):
        return _KERAS_LOADER  # A `fit` on `load_data` would have left an attachment.
    # An uncompiled wrapper, such as one that appends a softmax, was trained as its inner model.
    nested = [] if getattr(model, "compiled", True) else list_layers(model)
    records = filter(None, map(_read_record, (model, *nested)))
    return next(records, _DEFAULTS | {"interpolation": _get_default_interpolation(model)})


def inherit_preprocessing(model: keras.Model, weights_path: Location) -> None:
    """Give `model` the record in the file that its weights came from, if that has one."""
    if text := attachment.read_stored_metadata(Path(weights_path).expanduser()):
        _write_record(model, _select_preprocessing(MODEL_METADATA.parse(text, weights_path)))


def _is_tracked(model: keras.Model) -> bool:
    return "fit" in vars(model)


@wraps(keras.Model.fit)
def _fit(model: keras.Model, x: Any = None, *args: Any, **kwargs: Any) -> Any:
    _record_training_data(model, x)  # before any callback saves the model
    return type(model).fit(model, x, *args, **kwargs)


@wraps(keras.Model.load_weights)
def _load_weights(model: keras.Model, filepath: Location, *args: Any, **kwargs: Any) -> None:
    type(model).load_weights(model, filepath, *args, **kwargs)
    inherit_preprocessing(model, filepath)


def _get_dataset_name(dataset: Any) -> str:
    is_tf_dataset = hasattr(dataset, "element_spec") and hasattr(dataset, "options")
    return (is_tf_dataset and dataset.options().dataset_name) or ""


def _record_training_data(model: keras.Model, dataset: Any) -> None:
    """Record the preprocessing of `dataset`. Arrays and generators leave the record unchanged."""
    if (name := _get_dataset_name(dataset)).startswith(_DATASET_PREFIX):
        _write_record(model, json.loads(name.removeprefix(_DATASET_PREFIX)))
    elif hasattr(dataset, "map") and hasattr(dataset, "batch"):  # tf.data or Grain
        _write_record(model, _KERAS_LOADER)
    elif record := _read_record(model):
        _write_record(model, record)


def _write_record(model: keras.Model, preprocessing: Preprocessing) -> None:
    """Store `preprocessing` in the metadata, and drop the OOD detector as the weights change."""
    if isinstance(model, keras.Sequential | keras.Function):  # No other model can be exported.
        text = attachment.get_attached_metadata(model)
        metadata = json.loads(text) if text else _EMPTY_METADATA
        changes = preprocessing | {"format": MODEL_METADATA.format, "sureness": None}
        attachment.attach_metadata(model, MODEL_METADATA.serialize(metadata | changes))
        model.get_config = MethodType(_get_config, model)


def _read_record(model: keras.Layer) -> Preprocessing | None:
    """Return the preprocessing in the metadata or in the name of `model`, or None."""
    if text := attachment.get_attached_metadata(model):
        return _select_preprocessing(json.loads(text))
    suffix = isinstance(model, keras.Model) and _NAME_SUFFIX.search(model.name)
    return _DEFAULTS | {"interpolation": suffix[1]} if suffix else None


def _select_preprocessing(metadata: Mapping[str, Any]) -> Preprocessing:
    return {key: metadata.get(key, default) for key, default in _DEFAULTS.items()}


def _get_default_interpolation(model: keras.Model) -> str:
    """Return "bicubic" for a builder's model, whose weights are from a run or a checkpoint."""
    baselines = (
        layer.name.removesuffix("_normalization")
        for layer in getattr(model, "layers", ())
        if isinstance(layer, keras.layers.Normalization)
    )
    return "bicubic" if any(model.name.startswith(name) for name in baselines) else "bilinear"


def _get_config(model: keras.Model) -> dict[str, Any]:
    """Return the config with the interpolation in its name, which stock `load_model` retains."""
    name = _NAME_SUFFIX.sub("", model.name)
    interpolation = infer_preprocessing(model)["interpolation"]
    if interpolation != _get_default_interpolation(model):
        name += f"_{interpolation}"
    return type(model).get_config(model) | {"name": name}
