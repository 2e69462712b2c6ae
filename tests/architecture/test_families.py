"""The contract that every registered family must meet."""

from dataclasses import fields

import pytest

import keras_scaled as ks
from keras_scaled.architecture.families import FAMILIES, FAMILY_BY_BASELINE
from keras_scaled.architecture.primitives import BatchNorm, Conv, Dense, walk_ops
from keras_scaled.architecture.spec import Spec, parse_builder_arguments
from keras_scaled.models.weights.timm import _get_timm_module

REQUIRED_OPTIONS = {"anynet": {"stages": ((1, 8, 1, 1),) * 4}}


@pytest.fixture(params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


def test_options_are_spec_fields(family):
    spec_keys = {field.name for field in fields(Spec)}
    assert family.option_help.keys() <= family.option_defaults.keys() <= spec_keys


def test_public_builder_selects_family(family):
    builder = getattr(ks, family.builder_name)
    spec, _ = parse_builder_arguments(builder, REQUIRED_OPTIONS.get(family.name, {}))
    assert spec.family == family.name
    assert spec.baseline.name in family.baseline_options


def test_baseline_options_select_named_baseline(family):
    for name, options in family.baseline_options.items():
        assert (
            family.create_baseline(**options, **REQUIRED_OPTIONS.get(family.name, {})).name == name
        )
        assert FAMILY_BY_BASELINE[name] is family


def test_referenced_checkpoints_are_declared(family):
    declared = {name for name, x in ks.pretrained_weights().items() if x.spec.family == family.name}
    assert {*family.revisions, *family.digests.values()} <= declared


def test_each_layer_maps_to_distinct_timm_module(family):
    for options in family.timm_models.values():
        spec = Spec(family.name, **options)
        names = family.timm_names[spec.baseline.name]
        ops = walk_ops(spec.ops)
        layers = [op.name for op in ops if isinstance(op, Conv | Dense | BatchNorm)]
        modules = {_get_timm_module(layer, names, layers) for layer in layers}
        assert len(modules) == len(layers)
