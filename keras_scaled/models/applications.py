"""The public model builders, one for each family."""

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any

import keras

from keras_scaled.architecture.families import FAMILY_KEYS
from keras_scaled.architecture.families.efficientnet import EFFICIENTNET
from keras_scaled.architecture.families.efficientnet_v2 import DROP_PATH
from keras_scaled.architecture.scaling import SCALING_TABLE
from keras_scaled.architecture.spec import Spec
from keras_scaled.errors import InputError
from keras_scaled.messages import find_closest_match
from keras_scaled.models.builder import build_network, get_layer_prefix
from keras_scaled.models.naming import enable_name_deduplication
from keras_scaled.models.provenance import inherit_preprocessing
from keras_scaled.models.weights.compatibility import Weights
from keras_scaled.models.weights.loading import is_timm_checkpoint, read_weights
from keras_scaled.models.weights.transfer import transfer_weights

_SHARED_KEYS = [key.name for key in fields(Spec) if key.name not in ("family", *FAMILY_KEYS)]
_SIZE_ARGUMENTS = """\
    phi: the size, as a position in the scaling table. 0 to 7 are the rows of B0 to B7, and any
        number from -12 to 12 is valid. By default 0.
    scaling: the size, as a `Scaling` or from `compound`, in place of `phi`.
"""
_ARGUMENTS = """\
    weights: None for random ones, "imagenet", "imagenet21k", "timm/NAME" from
        `pretrained_weights()`, a `.keras`, `.weights.h5` or timm `.safetensors` file, or a run.
        They are grown or pruned to fit.
    classes: the number of classes. By default a timm checkpoint's, or else the paper's: 1000 for
        ImageNet. With `weights` for another count, the head starts at zero.
    input_shape: (height, width, channels). By default the scaled resolution, in RGB. Height and
        width may be None under a pooled head.
    input_tensor: a Keras tensor to build on, in place of a new input.
    include_top: whether to end in the classifier.
    features_only: give a list of the last feature maps at each stride, finest first, and no top.
    pooling: without a top, None for feature maps, or "avg" or "max" for one vector.
    classifier_activation: "softmax" by default, or None for logits.
    dropout: the rate before the classifier, or between NiN's units. By default the paper's.
    small_images: drop the early strides of a 224 px baseline, for inputs of 28 to 64 px.
    convention: "tf" for "same" padding and a batch-norm epsilon of 1e-3, or "torch" for
        symmetric padding and 1e-5. By default "torch" in ResNet, AnyNet and MobileNetV3, else
        "tf".
    name: the model's name.

Returns:
    A Functional `keras.Model` of stock layers. It takes pixels in 0-255 and normalizes them.
"""


def _add_shared_docs[Builder: Callable[..., keras.Model]](builder: Builder) -> Builder:
    """Append the arguments that all builders share to the docstring of `builder`."""
    builder.__doc__ = f"{inspect.getdoc(builder)}\n{_SIZE_ARGUMENTS}{_ARGUMENTS}"
    return builder


@_add_shared_docs
def EfficientNet(
    phi: float | None = None, *, drop_path: float = EFFICIENTNET.drop_path, **options: Any
) -> keras.Model:
    """EfficientNet (Tan and Le, 2019, arXiv:1905.11946). `phi=2` is exactly B2.

    Args:
        drop_path: the stochastic depth rate, which rises linearly over the blocks to this value.
    """
    return _make_model("efficientnet", options, phi=phi, drop_path=drop_path)


@_add_shared_docs
def EfficientNetV2(
    variant: str = "s", *, drop_path: float = DROP_PATH, **options: Any
) -> keras.Model:
    """EfficientNetV2 (Tan and Le, 2021, arXiv:2104.00298).

    Args:
        variant: the baseline that `phi` scales: "b0", "b1", "b2", "b3", "s", "m" or "l".
        drop_path: the stochastic depth rate, which rises linearly over the blocks to this value.
    """
    return _make_model("efficientnet_v2", options, variant=variant, drop_path=drop_path)


@_add_shared_docs
def ResNet(depth: int = 50, *, shortcut: str = "projection", **options: Any) -> keras.Model:
    """ResNet (He et al., 2015, arXiv:1512.03385).

    Args:
        depth: 18, 34, 50, 101, 152 or 200, for 224 px and 1000 classes; or 20, 32, 44, 56, 110 or
            1202, for CIFAR's 32 px and 10 classes.
        shortcut: "projection", "pad" for the paper's option A, or "none" for the plain network.
    """
    return _make_model("resnet", options, depth=depth, shortcut=shortcut)


@_add_shared_docs
def NiN(
    variant: str = "cifar",
    *,
    head: str = "gap",
    unit: str = "mlpconv",
    batch_norm: bool = False,
    **options: Any,
) -> keras.Model:
    """Network in Network (Lin et al., 2013, arXiv:1312.4400).

    Args:
        variant: "cifar", for 32 px and 10 classes, or "imagenet", for 224 px and 1000.
        head: "gap" averages each class's map, and "dense" reads the flattened maps.
        unit: "mlpconv", "linear" for one convolution, or "maxout" for the larger of two.
        batch_norm: whether batch normalization follows each convolution.
    """
    return _make_model("nin", options, variant=variant, head=head, unit=unit, batch_norm=batch_norm)


@_add_shared_docs
def MobileNet(version: int = 1, *, variant: str = "large", **options: Any) -> keras.Model:
    """MobileNetV1, V2 or V3 (arXiv:1704.04861, arXiv:1801.04381 and arXiv:1905.02244).

    Args:
        version: 1, 2 or 3.
        variant: "large" or "small", for version 3.
    """
    return _make_model("mobilenet", options, version=version, variant=variant)


@_add_shared_docs
def AnyNet(stages: Sequence[Sequence[int]], **options: Any) -> keras.Model:
    """AnyNetX (Radosavovic et al., 2020, arXiv:2003.13678).

    Args:
        stages: four of (depth, width, bottleneck, group_width), as `sample_anynet` gives them.
    """
    return _make_model("anynet", options, stages=stages)


def build_from_spec(
    spec: Spec, weights: Any = None, input_tensor: Any = None, name: str | None = None
) -> keras.Model:
    """Return the model of `spec`, initialized from `weights` if given."""
    try:
        keras.activations.get(activation := spec.classifier_activation)
    except ValueError:
        raise InputError(f"classifier_activation {activation!r} is not one of Keras's.") from None
    source = weights if isinstance(weights, Weights | None) else read_weights(weights, spec)
    if source and spec.has_classifier and spec.classes is None and is_timm_checkpoint(weights):
        spec = replace(spec, classes=source.arrays["predictions"][0].shape[-1])
    model = build_network(
        spec, input_tensor, name, prefix := get_layer_prefix(spec, input_tensor, name)
    )
    if source:
        transfer_weights(source, spec, model, prefix)
    if isinstance(weights, str | os.PathLike):
        inherit_preprocessing(model, weights)
    return model


def _make_model(family: str, options: dict[str, Any], **family_options: Any) -> keras.Model:
    """Validate a builder's shared `options`, and return its model."""
    model_options = {key: options.pop(key, None) for key in ("weights", "input_tensor", "name")}
    if key := min(options.keys() - _SHARED_KEYS, default=None):
        keys = [*_SHARED_KEYS, *model_options]
        closest = "scaling" if key == "alpha" else find_closest_match(key, keys)
        raise TypeError(f"This builder has no argument {key!r}. The nearest is {closest!r}.")
    if (tensor := model_options["input_tensor"]) is not None:
        if not keras.backend.is_keras_tensor(tensor):
            raise InputError("input_tensor must come from keras.Input or a layer called on it.")
        shape = tuple(tensor.shape[1:])
        input_shape = options.get("input_shape")
        if input_shape is not None and tuple(input_shape) != shape:
            raise InputError(f"input_shape is {input_shape}, but input_tensor holds {shape}.")
        options["input_shape"] = shape
    model = build_from_spec(Spec(family, **family_options, **options), **model_options)
    enable_name_deduplication(model)
    return model


def _create_preset(row: int) -> Callable[..., keras.Model]:
    """Return the builder `EfficientNetB{row}`."""

    def builder(**options: Any) -> keras.Model:
        if "phi" in options or "scaling" in options:
            raise InputError(f"B{row} has one size: pass phi or scaling to EfficientNet instead.")
        return EfficientNet(row, **{"name": f"efficientnetb{row}", **options})

    builder.__name__ = builder.__qualname__ = f"EfficientNetB{row}"
    arguments = (EfficientNet.__doc__ or "").partition("\n")[2].replace(_SIZE_ARGUMENTS, "")
    resolution = SCALING_TABLE[row].resolution
    builder.__doc__ = f"`EfficientNet(phi={row})`, which takes {resolution} px.\n{arguments}"
    return builder


EfficientNetB0, EfficientNetB1, EfficientNetB2, EfficientNetB3 = map(_create_preset, range(4))
EfficientNetB4, EfficientNetB5, EfficientNetB6, EfficientNetB7 = map(_create_preset, range(4, 8))
