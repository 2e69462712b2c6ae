"""The published ImageNet checkpoints, and the selection of one for a network."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

from keras_scaled.architecture.baselines import Rgb
from keras_scaled.architecture.families import FAMILIES
from keras_scaled.architecture.spec import Spec
from keras_scaled.errors import InputError
from keras_scaled.messages import find_closest_match
from keras_scaled.models.weights.compatibility import (
    check_compatible,
    check_convention,
    find_incompatibility,
    find_pruning_reason,
    get_weight_group,
    get_widths,
)

ALIASES = ("imagenet", "imagenet21k")
"""The values of `weights` that select a checkpoint by the network."""
IMAGENET21K_RESOLUTION = 224
"""The image side of the ImageNet-21k checkpoints for fine-tuning and distillation."""
REVISIONS = {name: sha for family in FAMILIES.values() for name, sha in family.revisions.items()}


@dataclass(frozen=True)
class Pretrained:
    """A repository on huggingface.co, and how its weights were trained and scored.

    Attributes:
        name: what to pass as `weights=`.
        spec: the network.
        resolution, crop: the input's side, and the fraction of the short side in the center crop.
        mean, std: of RGB in 0-1. The model applies them itself.
        default: whether `weights="imagenet"` means this one.
    """

    name: str
    spec: Spec = field(repr=False)
    resolution: int
    crop: float
    mean: Rgb
    std: Rgb
    licence: str
    default: bool

    @property
    def convention(self) -> str:
        return self.spec.baseline.convention

    @property
    def classes(self) -> int:
        return self.spec.baseline.classes

    @property
    def transfer_resolution(self) -> int:
        """The image side at which its features are used for other classes."""
        if self.spec.classes:
            return IMAGENET21K_RESOLUTION
        return compute_test_resolution(self.resolution)


def _list_checkpoints() -> Iterator[Pretrained]:
    """Yield every checkpoint that a registered family declares."""
    for name, family in FAMILIES.items():
        for group in family.checkpoints:
            spec = Spec(name, classes=group.classes, **family.timm_models[group.model])
            settings = group.resolution, group.crop, *group.statistics, group.licence, group.default
            for tag in group.tags.split():
                yield Pretrained(f"timm/{group.model}.{tag}", spec, *settings)


def pretrained_weights() -> dict[str, Pretrained]:
    """Return every known checkpoint, by the name to pass as `weights=`.

    Each has its `resolution`, `crop`, `mean`, `std`, `convention`, `classes` and `licence`.
    """
    return dict(_index_checkpoints())


@cache
def _index_checkpoints() -> dict[str, Pretrained]:
    return {checkpoint.name: checkpoint for checkpoint in _list_checkpoints()}


def compute_test_resolution(resolution: int) -> int:
    """Return the test resolution for features trained at `resolution`, as a multiple of 32.

    Accuracy peaks above the training resolution (Touvron et al., 2019).
    """
    return 32 * round(resolution * 9 / 7 / 32)


def is_published(weights: object) -> bool:
    """Return whether a builder's `weights` names a checkpoint to download, not a path."""
    return isinstance(weights, str) and (weights in ALIASES or weights.startswith("timm/"))


def select_checkpoint(weights: str, target: Spec) -> Pretrained:
    """Return the checkpoint that `weights` names, after checking it against `target`."""
    checkpoint = resolve_checkpoint(weights, target)
    check_compatible(
        checkpoint.name, checkpoint.spec.baseline.name, get_widths(checkpoint.spec), target
    )
    check_convention(checkpoint.name, checkpoint.convention, target)
    return checkpoint


def resolve_checkpoint(weights: str, target: Spec) -> Pretrained:
    """Return the checkpoint "timm/NAME", or the one that an alias selects for `target`."""
    checkpoints = _index_checkpoints()
    if weights == "imagenet":
        return _select_default_checkpoint(target)
    if weights == "imagenet21k":
        return _select_imagenet21k_checkpoint(target)
    if weights not in checkpoints:
        completions = (name for name in checkpoints if name.startswith(weights))
        closest = next(completions, find_closest_match(weights, checkpoints))
        raise InputError(
            f"{weights!r} is not a known checkpoint. The closest is {closest!r}; "
            "pretrained_weights() lists them all."
        )
    return checkpoints[weights]


def _select_imagenet21k_checkpoint(target: Spec) -> Pretrained:
    """Return the ImageNet-21k checkpoint of the baseline of `target`."""
    by_baseline = {x.spec.baseline.name: x for x in _index_checkpoints().values() if x.spec.classes}
    if target.baseline.name not in by_baseline:
        raise InputError(
            f'There are no weights="imagenet21k" for {target.baseline.name}, only for '
            f"{', '.join(by_baseline)}. Use one of those, or other weights."
        )
    return by_baseline[target.baseline.name]


def _select_default_checkpoint(target: Spec) -> Pretrained:
    """Return the largest default checkpoint that can grow into `target`, or else one to prune."""
    network, scaling = target.baseline.name, target.multipliers
    group = get_weight_group(network)
    defaults = (x for x in _index_checkpoints().values() if x.default)
    related = [x for x in defaults if get_weight_group(x.spec.baseline.name) == group]
    if not related:
        raise InputError(
            f'There are no weights="imagenet" for {network}: pass weights=None, or the path of a '
            "trained model."
        )
    reasons = {
        x.name: find_incompatibility(x.spec.baseline.name, get_widths(x.spec), target)
        for x in related
    }
    usable = [x for x in related if not reasons[x.name]]
    for checkpoint in reversed(usable):
        spec, size = checkpoint.spec, checkpoint.spec.multipliers
        # Rounding up gives phi=0.1 the layers of B1, but it is B0 that such a network extends.
        is_larger = spec.phi and (size.depth > scaling.depth or size.width > scaling.width)
        if not is_larger and not find_pruning_reason(get_widths(spec), target):
            return checkpoint
    same_baseline = [x for x in related if x.spec.baseline.name == network]
    if usable:
        return same_baseline[0] if same_baseline else usable[-1]
    closest = (same_baseline or related)[0].name
    raise InputError(
        f"No ImageNet checkpoint can initialize this network. The closest is {closest}, but "
        f"{reasons[closest]}. Pass weights=None to start from random weights."
    )
