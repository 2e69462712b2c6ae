import random

import numpy as np
import pytest

import keras_scaled as ks
from keras_scaled.architecture.spec import Spec

REGNETX_400MF = [(1, 32, 1, 16), (2, 64, 1, 16), (7, 160, 1, 16), (12, 384, 1, 16)]


def test_regnetx_parameter_count_matches_timm():
    assert Spec("anynet", stages=REGNETX_400MF).cost.params == 5_157_512


def test_default_sample_covers_design_space_within_macs_range():
    sample = ks.sample_anynet(500)
    assert len(set(sample)) == 500
    assert sample[:30] == ks.sample_anynet(30) != ks.sample_anynet(30, seed=1)
    assert all(360e6 <= Spec("anynet", stages=stages).cost.macs <= 400e6 for stages in sample[::5])
    stages = [stage for network in sample for stage in network]
    assert {stage.depth for stage in stages} == set(range(1, 17))
    assert {stage.bottleneck for stage in stages} == {1, 2, 4}
    assert {stage.group_width for stage in stages} == {1, 2, 4, 8, 16, 32}
    assert all(
        stage.width <= 1024 and stage.width % max(8, stage.bottleneck * stage.group_width) == 0
        for stage in stages
    )


@pytest.mark.parametrize("options", [{}, {"small_images": True, "classes": 10}, {"image_size": 45}])
def test_sampler_macs_match_built_model(options):
    limits = {"max_depth": 3, "max_width": 100, "seed": random.randrange(100), **options}
    (stages,) = ks.sample_anynet(1, (0, 1e12), **limits)
    size = options.get("image_size")
    builder_options = {key: value for key, value in options.items() if key != "image_size"}
    macs = ks.cost(ks.AnyNet(stages, input_shape=size and (size, size, 3), **builder_options)).macs
    assert ks.sample_anynet(1, (macs, macs), **limits) == [stages]


def test_sampling_does_not_import_keras(python):
    code = "import sys, keras_scaled as ks; ks.sample_anynet(3); print('keras' in sys.modules)"
    assert python(code).strip() == "False"


@pytest.mark.parametrize("macs", [(1, 2), (1e15, 1e16), (4e8, 3e8), 4e8])
def test_invalid_macs_range_raises(macs):
    with pytest.raises(ks.InputError, match=r"macs|MACs"):
        ks.sample_anynet(1, macs)


@pytest.mark.parametrize(
    "stages", [REGNETX_400MF[:3], [(1, 30, 1, 1)] * 4, [(1, 32, 3, 1)] * 4, [(0, 8, 1, 1)] * 4, 4]
)
def test_invalid_stages_raise(stages):
    with pytest.raises(ks.InputError):
        ks.AnyNet(stages)


def test_accepts_array_macs_and_rejects_fractional_seed():
    assert ks.sample_anynet(1, np.array([360e6, 400e6])) == ks.sample_anynet(1)
    with pytest.raises(ks.InputError, match="whole number"):
        ks.sample_anynet(1, seed=0.5)


def test_sample_respects_max_params():
    limits = {"max_depth": 250, "max_width": 8192, "image_size": 32}
    for stages in ks.sample_anynet(20, (1e10, 2e10), **limits):
        assert Spec("anynet", stages=stages).cost.params <= 2e9
