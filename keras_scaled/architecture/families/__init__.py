"""The registry of architecture families. Each has a module here that defines `FAMILY`."""

from keras_scaled.architecture.baselines import Baseline
from keras_scaled.architecture.families import (
    anynet,
    efficientnet,
    efficientnet_v2,
    mobilenet,
    nin,
    resnet,
)
from keras_scaled.architecture.families.family import Family
from keras_scaled.errors import InputError
from keras_scaled.validation import check_choice

FAMILIES: dict[str, Family] = {
    module.FAMILY.name: module.FAMILY
    for module in (efficientnet, efficientnet_v2, mobilenet, resnet, nin, anynet)
}
FAMILY_KEYS = tuple({key: None for family in FAMILIES.values() for key in family.option_defaults})
"""The fields of `Spec` that are an option of some family."""

FAMILY_BY_BASELINE = {
    name: family for family in FAMILIES.values() for name in family.baseline_options
}


def create_baseline(family: str, **options: object) -> Baseline:
    """Return the baseline of `family` that `options` select. None selects an option's default."""
    check_choice("family", family, FAMILIES)
    options = {key: value for key, value in options.items() if value is not None}
    supported = FAMILIES[family].option_defaults
    if unsupported := [key for key in options if key not in supported]:
        raise InputError(
            f"{unsupported[0]} is not a setting of {family}, which has {', '.join(supported)}."
        )
    return FAMILIES[family].create_baseline(**options)
