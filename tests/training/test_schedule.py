"""The shipped schedules at the papers' milestones."""

import pytest

from keras_scaled.recipe.files import read_recipe
from keras_scaled.training.optimizers import Schedule


def approximate_rates(name, steps_per_epoch, steps, **overrides):
    schedule = Schedule(read_recipe(name, overrides), steps_per_epoch)
    return pytest.approx([schedule.get_learning_rate(step) for step in steps])


def test_resnet_cifar_milestones():
    steps = [0, 31_999, 32_000, 47_999, 48_000, 63_999]
    assert approximate_rates("resnet-cifar10", 351, steps) == [0.1, 0.1, 0.01, 0.01, 0.001, 0.001]
    assert Schedule(read_recipe("resnet-cifar10"), 351).steps == 64_000


def test_resnet_imagenet_milestones():
    steps = [epoch * 5004 + offset for epoch in (30, 60, 80) for offset in (-1, 0)]
    assert approximate_rates("resnet-imagenet", 5004, steps) == [0.1, 0.01, 0.01, 1e-3, 1e-3, 1e-4]


def test_nin_decays_tenfold_twice():
    peak = read_recipe("nin-cifar10").learning_rate
    assert approximate_rates("nin-cifar10", 10, [1599, 1600, 1800]) == [peak, peak / 10, peak / 100]


def test_efficientnet_warmup_and_exponential_decay():
    peak = 0.016 * 2048 / 256
    steps = [624, 3125, 4499, 4500, 350 * 625 - 1]  # epochs 1, 5, either side of 7.2, and 350
    expected = [peak / 5, *(peak * 0.97**cuts for cuts in (2, 2, 3, 145))]
    assert approximate_rates("efficientnet-imagenet", 625, steps) == expected


def test_learning_rate_scales_with_batch_size():
    assert approximate_rates("resnet-imagenet", 100, [0], batch_size=1024) == [0.4]


def test_overridden_cuts_use_the_unit_of_the_run():
    assert approximate_rates("resnet-cifar10", 10, [299, 300], epochs=90, cuts=[30, 60]) == [
        0.1,
        0.01,
    ]


def test_shortened_run_rescales_its_milestones():
    assert approximate_rates("resnet-cifar10", 10, [19, 20, 30], epochs=4) == [0.1, 0.01, 0.001]
    assert approximate_rates("efficientnet-imagenet", 10, [5], epochs=2) == [0.128]


@pytest.mark.parametrize(("schedule", "quarter"), [("cosine", 0.853553391), ("linear", 0.75)])
def test_cosine_and_linear_annealing(schedule, quarter):
    settings = {"schedule": schedule, "epochs": 5, "warmup_epochs": 1, "learning_rate": 1}
    expected = [0.01, 1, quarter, 0.5]
    assert approximate_rates("resnet-cifar10", 100, [0, 100, 200, 300], **settings) == expected


def test_rate_batch_sets_the_reference_batch_size():
    recipe = read_recipe(
        "resnet-cifar10",
        {"learning_rate": 0.1, "batch_size": 64, "rate_batch": 256, "warmup_epochs": 0},
    )
    assert Schedule(recipe, 10).get_learning_rate(0) == pytest.approx(0.025)
