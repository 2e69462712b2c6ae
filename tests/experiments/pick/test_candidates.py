import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_scaled as ks
from keras_scaled.experiments.pick.candidates import (
    generate_candidates,
    list_published_candidates,
    prune_to_smallest,
)
from keras_scaled.recipe.files import read_recipe

BASES = list_published_candidates(5)
MIN_COST = prune_to_smallest(BASES[0]).spec.cost


@settings(max_examples=8)
@given(macs=st.floats(0, 9), params=st.floats(0, 7))
def test_candidate_recipes_are_within_limits(macs, params):
    macs, params = MIN_COST.macs * math.exp(macs), MIN_COST.params * math.exp(params)
    candidates = generate_candidates(BASES, macs, params)
    costs = [read_recipe("finetune", x.overrides).get_spec(5).cost for x in candidates]
    assert costs == [x.spec.cost for x in candidates]
    assert max(cost.macs for cost in costs) <= macs
    assert max(cost.params for cost in costs) <= params


def test_small_budget_covers_all_axes_and_both_mobilenets():
    candidates = generate_candidates(BASES, 40e6)
    assert all(x.spec.cost.macs > 15e6 for x in candidates)
    assert any(x.width < 1 for x in candidates)
    assert any(x.depth < 1 for x in candidates)
    assert {x.spec.baseline.name for x in candidates} == {"mobilenet3_large", "mobilenet3_small"}


def test_medium_budget_draws_on_every_family():
    candidates = generate_candidates(BASES, 1e9)
    families = {x.spec.family for x in candidates}
    assert families == {"mobilenet", "efficientnet", "efficientnet_v2", "resnet"}
    assert not any(x.is_teacher for x in candidates)


@pytest.mark.parametrize(
    ("macs", "params", "expected_depth"), [(1e9, 30e6, 1), (1e9, 15e6, 0.5), (400e6, 30e6, 0.5)]
)
def test_teacher_is_pruned_only_if_it_does_not_fit(macs, params, expected_depth):
    candidates = generate_candidates(BASES, macs, params)
    assert [x.depth for x in candidates if x.spec.family == "efficientnet_v2"] == [expected_depth]


@pytest.mark.parametrize("limit", ["macs", "params"])
def test_infeasible_budget_reports_minimum_cost(limit, stripes, tmp_path):
    min_cost = getattr(prune_to_smallest(list_published_candidates(3)[0]).spec.cost, limit)
    with pytest.raises(ks.InputError, match=f"the smallest one has {min_cost:,}"):
        ks.pick(stripes, out=tmp_path / "out", **{limit: min_cost - 1})
    assert not (tmp_path / "out").exists()
