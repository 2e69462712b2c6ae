"""EfficientNetV2 (Tan and Le, 2021, arXiv:2104.00298)."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from keras_scaled.architecture.baselines import INCEPTION_STATISTICS, Baseline, Stage, Stem
from keras_scaled.architecture.blocks import FusedMBConv, MBConv
from keras_scaled.architecture.families import efficientnet
from keras_scaled.architecture.families.family import Checkpoints, Family, Resizable
from keras_scaled.validation import check_choice, check_rate

DROP_PATH = 0.2
_IMAGENET21K_CLASSES = 21_843

# The block and the stride of each stage. Only M and L have the seventh.
_STAGES = (
    (FusedMBConv(expand=1), 1),
    (FusedMBConv(expand=4), 2),
    (FusedMBConv(expand=4), 2),
    (MBConv(expand=4), 2),
    (MBConv(expand=6), 1),
    (MBConv(expand=6), 2),
    (MBConv(expand=6), 1),
)


def _create_variant(
    variant: str, widths: Sequence[int], depths: Sequence[int], resolution: int, dropout: float
) -> Baseline:
    """Return a baseline whose `widths` are those of the stem, each stage and the top."""
    stem_width, *stage_widths, top_width = widths
    rows = zip(_STAGES[: len(depths)], stage_widths, depths, strict=True)
    return Baseline(
        name=f"efficientnetv2_{variant}",
        stem=Stem(stem_width, kernel=3, stride=2),
        stages=tuple(Stage(block, width, depth, stride) for (block, stride), width, depth in rows),
        top_width=top_width,
        activation="swish",
        resolution=resolution,
        dropout=dropout,
        statistics=INCEPTION_STATISTICS,
    )


# B1 to B3 are B0 at rows 1 to 3 of the scaling table, but B3 rounds its first stage down.
VARIANTS = {
    variant: _create_variant(variant, *row)
    for variant, row in {
        "b0": ((32, 16, 32, 48, 96, 112, 192, 1280), (1, 2, 2, 3, 5, 8), 224, 0.2),
        "b1": ((32, 16, 32, 48, 96, 112, 192, 1280), (2, 3, 3, 4, 6, 9), 240, 0.2),
        "b2": ((32, 16, 32, 56, 104, 120, 208, 1408), (2, 3, 3, 4, 6, 10), 260, 0.3),
        "b3": ((40, 16, 40, 56, 112, 136, 232, 1536), (2, 3, 3, 5, 7, 12), 300, 0.3),
        "s": ((24, 24, 48, 64, 128, 160, 256, 1280), (2, 4, 4, 6, 9, 15), 384, 0.2),
        "m": ((24, 24, 48, 80, 160, 176, 304, 512, 1280), (3, 5, 5, 7, 14, 18, 5), 480, 0.3),
        "l": ((32, 32, 64, 96, 192, 224, 384, 640, 1280), (4, 7, 7, 10, 19, 25, 7), 480, 0.4),
    }.items()
}


def create_baseline(variant: str = "s", drop_path: float = DROP_PATH) -> Baseline:
    check_choice("variant", variant, VARIANTS)
    return replace(VARIANTS[variant], drop_path=check_rate("drop_path", drop_path))


def _list_checkpoints() -> Iterator[Checkpoints]:
    """Yield the original TensorFlow checkpoints, as ported by timm."""
    yield Checkpoints("tf_efficientnetv2_b0", "in1k", 192, 0.875, default=True)
    yield Checkpoints("tf_efficientnetv2_b1", "in1k", 192, 0.882, default=True)
    yield Checkpoints("tf_efficientnetv2_b2", "in1k", 208, 0.89, default=True)
    b3 = Checkpoints("tf_efficientnetv2_b3", "in1k", 240, 0.904)
    yield b3
    b3 = b3._replace(statistics=INCEPTION_STATISTICS)
    yield b3._replace(tags="in21k", classes=_IMAGENET21K_CLASSES)
    yield b3._replace(tags="in21k_ft_in1k", crop=0.9, default=True)
    for variant, resolution in {"s": 300, "m": 384, "l": 384}.items():
        model = f"tf_efficientnetv2_{variant}"
        in1k = Checkpoints(model, "in1k", resolution, 1.0, INCEPTION_STATISTICS)
        yield in1k
        yield in1k._replace(tags="in21k", classes=_IMAGENET21K_CLASSES)
        yield in1k._replace(tags="in21k_ft_in1k", default=True)


_BASELINES = {baseline.name: {"variant": variant} for variant, baseline in VARIANTS.items()}
_CONVOLUTION_NAMES = {"project_conv": "conv", "project_bn": "bn1"}
_FUSED_NAMES = {
    "expand_conv": "conv_exp",
    "expand_bn": "bn1",
    "project_conv": "conv_pwl",
    "project_bn": "bn2",
}
_TIMM_NAMES = efficientnet.TIMM_NAMES._replace(
    block_layers=(_CONVOLUTION_NAMES, _FUSED_NAMES, *efficientnet.TIMM_NAMES.block_layers)
)

FAMILY = Family(
    name="efficientnet_v2",
    builder_name="EfficientNetV2",
    create_baseline=create_baseline,
    baseline_options=_BASELINES,
    option_help={"variant": "b0 to b3, s, m or l."},
    resizable=Resizable("EfficientNetV2", _BASELINES),
    shares_weights=True,
    timm_models={f"tf_{name}": options for name, options in _BASELINES.items()},
    timm_names=dict.fromkeys(_BASELINES, _TIMM_NAMES),
    checkpoints=tuple(_list_checkpoints()),
    revisions={"timm/tf_efficientnetv2_s.in21k": "91e43067637cfaf6f3d55d927a7d6a96a481ff8c"},
    digests={"c72d0066f2aedcaf": "timm/tf_efficientnetv2_s.in21k"},
)
