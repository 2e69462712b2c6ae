from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_scaled as ks
from keras_scaled.architecture.budget import Budget
from keras_scaled.architecture.spec import Spec


def get_cost(scaling, *family, **options):
    return Spec(*family, scaling=scaling, **options).cost


@pytest.mark.parametrize("macs", [385_814_752, 993_561_872, 37_745_884_192])
def test_published_macs_limit_is_met_exactly(macs):
    assert get_cost(ks.fit_budget(ks.EfficientNet, macs=macs)).macs == macs


@settings(max_examples=15)
@given(st.floats(8, 10), st.sampled_from([None, (1.4, 1.1, 1.1), (1.1, 1.05, 1.3)]))
def test_macs_are_near_limit_and_never_exceed_it(power, triple):
    scaling = ks.fit_budget(ks.MobileNet, macs=10**power, triple=triple, version=2, classes=7)
    assert 0.8 * 10**power < get_cost(scaling, "mobilenet", version=2, classes=7).macs <= 10**power


def test_remaining_budget_goes_to_width_and_resolution():
    scaling = ks.fit_budget(ks.EfficientNet, macs=500e6)
    assert scaling.depth == 1 < min(scaling.width, scaling.resolution)
    assert get_cost(scaling).macs > 490e6


def test_all_limits_are_respected():
    scaling = ks.fit_budget(partial(ks.ResNet, 18), macs=1e12, params=20e6)
    assert 18e6 < get_cost(scaling, "resnet", depth=18).params <= 20e6
    assert scaling.resolution < 1.5


def test_infeasible_budget_reports_minimum_cost():
    min_macs = Spec(phi=-12).cost.macs
    with pytest.raises(ks.InputError, match=f"{min_macs:,}"):
        ks.fit_budget(ks.EfficientNet, macs=min_macs - 1)
    assert get_cost(ks.fit_budget(ks.EfficientNet, macs=min_macs)).macs == min_macs


@pytest.mark.parametrize("limit", [1.2, 2, 7, 60, 900])
@pytest.mark.parametrize("power", [0.6, 1])
def test_latency_search_needs_few_measurements(limit, power):
    def get_latency(scaling):
        calls.append(scaling)
        return 1 + 10 * (get_cost(scaling).macs / 4e8) ** power

    calls, budget = [], Budget(lambda scaling: Spec(scaling=scaling))
    if get_latency(budget.find_largest(Spec(phi=-12).cost.macs)) > limit:
        with pytest.raises(ks.InputError, match="smallest one takes"):
            budget.fit(None, None, limit, get_latency)
    else:
        assert 0.85 * limit < get_latency(budget.fit(None, None, limit, get_latency)) <= limit
    assert len(calls) <= 10


def test_latency_limit_is_met_when_params_bind_first():
    budget = Budget(lambda scaling: Spec(scaling=scaling))
    scaling = budget.fit(None, 2e6, 4.77, lambda scaling: get_cost(scaling).macs / 1e7)
    assert 40e6 < get_cost(scaling).macs <= 47.7e6


def test_triple_scales_from_base_scaling():
    base, triple = ks.Scaling(1, 0.25, 0.5), (1.0, 1.3, 1.1)
    scaling = ks.fit_budget(ks.ResNet, macs=2e8, depth=18, scaling=base, triple=triple)
    assert scaling.depth == 1
    assert 1.7e8 < get_cost(scaling, "resnet", depth=18).macs <= 2e8


def test_latency_is_measured_on_export():
    options = {"unit": "linear", "macs": 2e6, "format": "litert"}
    assert ks.fit_budget(ks.NiN, latency_ms=1e4, **options) == ks.fit_budget(ks.NiN, **options)
    with pytest.raises(ks.InputError, match="smallest one takes"):
        ks.fit_budget(ks.NiN, latency_ms=1e-6, **options)


@pytest.mark.parametrize(
    "arguments", [{}, {"macs": -1}, {"macs": 1e9, "phi": 1}, {"macs": 1e9, "triple": (1, 1, 1)}]
)
def test_fit_budget_rejects_invalid_arguments(arguments):
    with pytest.raises(ks.InputError):
        ks.fit_budget(ks.EfficientNet, **arguments)


def test_misspelled_argument_suggests_closest_match():
    with pytest.raises(TypeError, match=r"'clases' .* nearest is 'classes'"):
        ks.fit_budget(ks.EfficientNet, macs=1e9, clases=3)


def test_foreign_builder_with_same_name_is_rejected():
    import keras

    with pytest.raises(ks.InputError, match="keras_scaled's own builders"):
        ks.fit_budget(keras.applications.MobileNet, macs=1e8)
