"""MobileNetV1, V2 and V3 (arXiv:1704.04861, arXiv:1801.04381 and arXiv:1905.02244)."""

from collections.abc import Iterator
from dataclasses import replace

from keras_scaled.architecture.baselines import INCEPTION_STATISTICS, Baseline, Stage, Stem
from keras_scaled.architecture.blocks import MBConv, MobileNetV3Block, Separable
from keras_scaled.architecture.families.efficientnet import TIMM_NAMES
from keras_scaled.architecture.families.family import Checkpoints, Family, Resizable, TimmNames
from keras_scaled.errors import InputError
from keras_scaled.validation import check_choice

MOBILENET_V1 = Baseline(
    name="mobilenet1",
    stem=Stem(32, kernel=3, stride=2),
    stages=(
        Stage(Separable(), width=64, depth=1, stride=1),
        Stage(Separable(), width=128, depth=2, stride=2),
        Stage(Separable(), width=256, depth=2, stride=2),
        Stage(Separable(), width=512, depth=6, stride=2),
        Stage(Separable(), width=1024, depth=2, stride=2),
    ),
    activation="relu6",
    dropout=0.001,
    statistics=INCEPTION_STATISTICS,
)

MOBILENET_V2 = replace(
    MOBILENET_V1,
    name="mobilenet2",
    stages=(
        Stage(MBConv(expand=1, squeeze_excite=False), width=16, depth=1, stride=1),
        Stage(MBConv(expand=6, squeeze_excite=False), width=24, depth=2, stride=2),
        Stage(MBConv(expand=6, squeeze_excite=False), width=32, depth=3, stride=2),
        Stage(MBConv(expand=6, squeeze_excite=False), width=64, depth=4, stride=2),
        Stage(MBConv(expand=6, squeeze_excite=False), width=96, depth=3, stride=1),
        Stage(MBConv(expand=6, squeeze_excite=False), width=160, depth=3, stride=2),
        Stage(MBConv(expand=6, squeeze_excite=False), width=320, depth=1, stride=1),
    ),
    top_width=1280,
    dropout=0.2,
)

MOBILENET_V3_LARGE = Baseline(
    name="mobilenet3_large",
    stem=Stem(16, kernel=3, stride=2),
    stages=(
        Stage(MobileNetV3Block((1,), 3, "relu", squeeze_excite=False), 16, depth=1, stride=1),
        Stage(MobileNetV3Block((4, 3), 3, "relu", squeeze_excite=False), 24, depth=2, stride=2),
        Stage(MobileNetV3Block((3,), 5, "relu"), 40, depth=3, stride=2),
        Stage(MobileNetV3Block((6, 2.5, 2.3), 3, squeeze_excite=False), 80, depth=4, stride=2),
        Stage(MobileNetV3Block((6,), 3), 112, depth=2, stride=1),
        Stage(MobileNetV3Block((6,), 5), 160, depth=3, stride=2),
    ),
    top_width=960,
    hidden_width=1280,
    activation="hard_swish",
    convention="torch",
    dropout=0.2,
)

MOBILENET_V3_SMALL = replace(
    MOBILENET_V3_LARGE,
    name="mobilenet3_small",
    stages=(
        Stage(MobileNetV3Block((1,), 3, "relu"), 16, depth=1, stride=2),
        Stage(
            MobileNetV3Block((4.5, 3.67), 3, "relu", squeeze_excite=False), 24, depth=2, stride=2
        ),
        Stage(MobileNetV3Block((4, 6), 5), 40, depth=3, stride=2),
        Stage(MobileNetV3Block((3,), 5), 48, depth=2, stride=1),
        Stage(MobileNetV3Block((6,), 5), 96, depth=3, stride=2),
    ),
    top_width=576,
    hidden_width=1024,
)

_V3_VARIANTS = {"large": MOBILENET_V3_LARGE, "small": MOBILENET_V3_SMALL}


def create_baseline(version: int = 1, variant: str = "large") -> Baseline:
    """Return the baseline of `version`. Only version 3 has more than one `variant`."""
    check_choice("version", version, (1, 2, 3))
    check_choice("variant", variant, _V3_VARIANTS)
    if version == 3:
        return _V3_VARIANTS[variant]
    if variant != "large":
        raise InputError(f"variant={variant!r} requires version=3, but version is {version}.")
    return MOBILENET_V1 if version == 1 else MOBILENET_V2


def _create_v3_timm_names(baseline: Baseline) -> TimmNames:
    """Return timm's names, in which the top convolution is one more stage."""
    top = f"blocks.{len(baseline.stages)}.0"
    layers = {"top_conv": f"{top}.conv", "top_bn": f"{top}.bn1", "hidden_conv": "conv_head"}
    return TIMM_NAMES._replace(layers={**TIMM_NAMES.layers, **layers})


def _list_v3_checkpoints() -> Iterator[Checkpoints]:
    large = "mobilenetv3_large_100"
    unnormalized = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)
    yield Checkpoints(large, "ra_in1k", 224, 0.875, default=True)
    yield Checkpoints(large, "ra4_e3600_r224_in1k", 224, 0.95, INCEPTION_STATISTICS)
    yield Checkpoints(large, "miil_in21k_ft_in1k", 224, 0.875, unnormalized)
    yield Checkpoints(large, "miil_in21k", 224, 0.875, unnormalized, classes=11_221)
    yield Checkpoints("mobilenetv3_small_100", "lamb_in1k", 224, 0.875, default=True)
    for variant in _V3_VARIANTS:
        yield Checkpoints(f"tf_mobilenetv3_{variant}_100", "in1k", 224, 0.875, INCEPTION_STATISTICS)


_V3_BASELINES = {x.name: {"version": 3, "variant": variant} for variant, x in _V3_VARIANTS.items()}
_V3_TIMM_MODELS = {
    f"{prefix}mobilenetv3_{options['variant']}_100": options | {"convention": convention}
    for options in _V3_BASELINES.values()
    for prefix, convention in (("", "torch"), ("tf_", "tf"))
}

FAMILY = Family(
    name="mobilenet",
    builder_name="MobileNet",
    create_baseline=create_baseline,
    baseline_options={"mobilenet1": {"version": 1}, "mobilenet2": {"version": 2}, **_V3_BASELINES},
    option_help={"version": "1, 2 or 3.", "variant": "large or small, for version 3."},
    resizable=Resizable("MobileNetV2, MobileNetV3", ["mobilenet2", *_V3_BASELINES]),
    timm_models={
        **{f"mobilenetv{v}_100": {"version": v, "convention": "torch"} for v in (1, 2)},
        **_V3_TIMM_MODELS,
    },
    timm_names={
        "mobilenet1": TIMM_NAMES,  # timm builds V1, V2 and EfficientNet from one class.
        "mobilenet2": TIMM_NAMES,
        **{x.name: _create_v3_timm_names(x) for x in _V3_VARIANTS.values()},
    },
    checkpoints=(
        Checkpoints(
            "mobilenetv1_100", "ra4_e3600_r224_in1k", 224, 0.875, INCEPTION_STATISTICS, default=True
        ),
        Checkpoints("mobilenetv2_100", "ra_in1k", 224, 0.875, default=True),
        *_list_v3_checkpoints(),
    ),
    revisions={
        "timm/mobilenetv2_100.ra_in1k": "5afa12513b048c79b9147a5d210e9bdc50035481",
        "timm/mobilenetv3_large_100.ra_in1k": "96f46a1c52932f27492dff66c72378eb99b443a7",
        "timm/mobilenetv3_small_100.lamb_in1k": "76b303ec28c466e9df37f4745dfb7aef20ab87ae",
    },
    digests={
        "55ea4fb3a96010b9": "timm/mobilenetv2_100.ra_in1k",
        "f425af34cc1cead2": "timm/mobilenetv3_large_100.ra_in1k",
        "46d2c063b1812588": "timm/mobilenetv3_small_100.lamb_in1k",
    },
)
