"""The record in which a family's module declares everything that is specific to it."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from keras_scaled.architecture.baselines import IMAGENET_STATISTICS, Baseline, RgbStatistics

Options = Mapping[str, Any]
"""Keyword arguments of `Spec`."""


class Checkpoints(NamedTuple):
    """The checkpoints `timm/MODEL.TAG` of one timm model that share their preprocessing.

    Attributes:
        model: timm's name of the architecture, and a key of `Family.timm_models`.
        tags: timm's pretraining tags, separated by spaces.
        resolution: the side of the training images.
        crop: timm's `crop_pct`, the fraction of the short side in the center crop.
        default: whether `weights="imagenet"` selects them for this architecture.
        classes: the class count of an ImageNet-21k checkpoint, which `weights="imagenet21k"`
            selects. None for ImageNet-1k.
    """

    model: str
    tags: str
    resolution: int
    crop: float
    statistics: RgbStatistics = IMAGENET_STATISTICS
    licence: str = "apache-2.0"
    default: bool = False
    classes: int | None = None


class TimmNames(NamedTuple):
    """The timm module that holds each layer's weights.

    Attributes:
        layers: the modules of the layers outside the blocks.
        block_prefix: the format of a block's module name, from its `stage` and `block` indices.
        first_stage_index: timm's index of the first stage. Blocks always count from 0.
        block_layers: for each kind of block, the submodules of its layers. A block uses the first
            mapping that contains all of its layers with weights.
    """

    layers: Mapping[str, str]
    block_prefix: str
    first_stage_index: int
    block_layers: Sequence[Mapping[str, str]]


class Resizable(NamedTuple):
    """The networks whose weights can be grown and pruned.

    Attributes:
        description: what error messages call them.
        baselines: the names of their baselines.
        required_layer_suffix: the end of a layer name that the network must have.
    """

    description: str
    baselines: Collection[str]
    required_layer_suffix: str = ""


@dataclass(frozen=True, kw_only=True)
class Family:
    """One architecture family. Only the first four attributes are required.

    Attributes:
        name: the value of the recipe key `family`.
        builder_name: the name of its public function in `models.applications`.
        create_baseline: its parameters are the family's options. Each has a default, and is a
            field of `Spec`.
        baseline_options: each `Baseline.name`, with the options that select it. A saved model is
            recognized by that name.
        option_help: the help text of each option that is a flag of `describe`.
        resizable: the networks that support growth and pruning.
        shares_weights: whether one baseline's weights can initialize another baseline.
        timm_models: the `Spec` arguments of each timm architecture.
        timm_names: for each `Baseline.name`, the mapping from layer names to timm's module names.
        checkpoints: the published weights. The defaults are in order of increasing size.
        revisions: the pinned commit of each tested checkpoint. The others follow `main`.
        digests: checkpoints by the first 16 digits of their file's SHA-256. Every download is
            named model.safetensors, so its name does not identify it.
    """

    name: str
    builder_name: str
    create_baseline: Callable[..., Baseline]
    baseline_options: Mapping[str, Options]
    option_help: Mapping[str, str] = field(default_factory=dict)
    resizable: Resizable | None = None
    shares_weights: bool = False
    timm_models: Mapping[str, Options] = field(default_factory=dict)
    timm_names: Mapping[str, TimmNames] = field(default_factory=dict)
    checkpoints: Sequence[Checkpoints] = ()
    revisions: Mapping[str, str] = field(default_factory=dict)
    digests: Mapping[str, str] = field(default_factory=dict)

    @property
    def option_defaults(self) -> dict[str, Any]:
        parameters = inspect.signature(self.create_baseline).parameters
        return {name: parameter.default for name, parameter in parameters.items()}
