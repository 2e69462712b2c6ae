"""Equivalent recipes have the same run identity."""

import pytest

import keras_scaled as ks
from keras_scaled.recipe.identity import compute_identity
from keras_scaled.recipe.overrides import merge_layers


def get_identity(settings):
    return compute_identity(merge_layers([{"epochs": 9}, settings]))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"phi": 0}),
        ({}, {"scaling": ks.Scaling(), "image_size": 224, "dropout": 0.2, "drop_path": 0.2}),
        ({}, {"convention": "tf", "exponent": 0, "split_seed": 0, "rate_batch": 128}),
        ({}, {"nesterov": True, "decay": 0.5, "augment.pad": 1, "augment.magnitude": 3}),
        ({}, {"data": "elsewhere", "xla": True, "checkpoint_minutes": 1}),
        ({"phi": 2}, {"scaling": ks.Scaling(1.2, 1.1, 260 / 224)}),
        ({"exponent": 1}, {"scaling": ks.compound(1)}),
        ({"family": "resnet"}, {"family": "resnet", "depth": 50, "shortcut": "projection"}),
        ({"crop": 0.875}, {"crop_margin": 32}),
    ],
)
def test_equivalent_settings_have_same_identity(first, second):
    assert get_identity(first) == get_identity(second)


def test_distinct_settings_have_distinct_identities():
    changes = [{}, {"phi": 1}, {"scaling.width": 2}, {"scaling.resolution": 2}, {"image_size": 64}]
    changes += [{"dropout": 0}, {"drop_path": 0}, {"convention": "torch"}, {"small_images": True}]
    changes += [{"family": "resnet"}, {"family": "resnet", "depth": 18}, {"crop_margin": 8}]
    changes += [{"seed": 1}, {"split_seed": 1}, {"seed": 1, "split_seed": 0}, {"rate_batch": 64}]
    changes += [{"optimizer": "sgd"}, {"optimizer": "sgd", "nesterov": True}, {"monitor": "loss"}]
    changes += [{"augment.crop": "pad"}, {"augment.crop": "pad", "augment.pad": 1}]
    assert len({str(sorted(get_identity(change).items())) for change in changes}) == len(changes)


def test_identity_omits_default_values():
    size = {"scaling.depth": 1, "scaling.width": 1, "image_size": 224}
    network = {**size, "dropout": 0.2, "convention": "tf"}
    assert get_identity({"augment.flip": True}) == {"epochs": 9, "augment.flip": True, **network}
