"""EfficientNet (Tan and Le, 2019, arXiv:1905.11946)."""

from collections.abc import Iterator
from dataclasses import replace

from keras_scaled.architecture.baselines import INCEPTION_STATISTICS, Baseline, Stage, Stem
from keras_scaled.architecture.blocks import MBConv
from keras_scaled.architecture.families.family import Checkpoints, Family, Resizable, TimmNames
from keras_scaled.architecture.scaling import SCALING_TABLE
from keras_scaled.validation import check_rate

EFFICIENTNET = Baseline(
    name="efficientnet",
    stem=Stem(32, kernel=3, stride=2),
    stages=(
        Stage(MBConv(expand=1, kernel=3), width=16, depth=1, stride=1),
        Stage(MBConv(expand=6, kernel=3), width=24, depth=2, stride=2),
        Stage(MBConv(expand=6, kernel=5), width=40, depth=2, stride=2),
        Stage(MBConv(expand=6, kernel=3), width=80, depth=3, stride=2),
        Stage(MBConv(expand=6, kernel=5), width=112, depth=3, stride=1),
        Stage(MBConv(expand=6, kernel=5), width=192, depth=4, stride=2),
        Stage(MBConv(expand=6, kernel=3), width=320, depth=1, stride=1),
    ),
    top_width=1280,
    activation="swish",
    dropout=None,
    drop_path=0.2,
)


def create_baseline(drop_path: float = EFFICIENTNET.drop_path) -> Baseline:
    return replace(EFFICIENTNET, drop_path=check_rate("drop_path", drop_path))


_SEPARABLE_NAMES = {
    "depthwise_conv": "conv_dw",
    "depthwise_bn": "bn1",
    "se_reduce": "se.conv_reduce",
    "se_expand": "se.conv_expand",
    "project_conv": "conv_pw",
    "project_bn": "bn2",
}
_INVERTED_RESIDUAL_NAMES = _SEPARABLE_NAMES | {
    "expand_conv": "conv_pw",
    "expand_bn": "bn1",
    "depthwise_bn": "bn2",
    "project_conv": "conv_pwl",
    "project_bn": "bn3",
}
TIMM_NAMES = TimmNames(
    layers={
        "stem_conv": "conv_stem",
        "stem_bn": "bn1",
        "top_conv": "conv_head",
        "top_bn": "bn2",
        "predictions": "classifier",
    },
    block_prefix="blocks.{stage}.{block}",
    first_stage_index=0,
    block_layers=(_SEPARABLE_NAMES, _INVERTED_RESIDUAL_NAMES),
)


def _list_tensorflow_checkpoints() -> Iterator[Checkpoints]:
    """Yield the original TensorFlow checkpoints of B0 to B7, as ported by timm."""
    crops = (0.875, 0.882, 0.89, 0.904, 0.922, 0.934, 0.942, 0.949)
    for phi, (row, crop) in enumerate(zip(SCALING_TABLE, crops, strict=True)):
        model = f"tf_efficientnet_b{phi}"
        tags = "aa_in1k" + " in1k" * (phi <= 5) + " ra_in1k" * (phi in (5, 7))
        yield Checkpoints(model, "ns_jft_in1k", row.resolution, crop, default=True)
        yield Checkpoints(model, tags, row.resolution, crop)
        yield Checkpoints(model, "ap_in1k", row.resolution, crop, INCEPTION_STATISTICS)


FAMILY = Family(
    name="efficientnet",
    builder_name="EfficientNet",
    create_baseline=create_baseline,
    baseline_options={"efficientnet": {}},
    resizable=Resizable("EfficientNet", ["efficientnet"]),
    timm_models={
        **{f"tf_efficientnet_b{phi}": {"phi": phi, "convention": "tf"} for phi in range(8)},
        **{f"efficientnet_b{phi}": {"phi": phi, "convention": "torch"} for phi in range(5)},
    },
    timm_names={"efficientnet": TIMM_NAMES},
    checkpoints=(
        *_list_tensorflow_checkpoints(),
        Checkpoints("efficientnet_b0", "ra_in1k", 224, 0.875),
        Checkpoints("efficientnet_b0", "ra4_e3600_r224_in1k", 224, 0.9, INCEPTION_STATISTICS),
        Checkpoints("efficientnet_b1", "ft_in1k", 224, 0.875),
        Checkpoints("efficientnet_b1", "ra4_e3600_r240_in1k", 240, 0.9, INCEPTION_STATISTICS),
        Checkpoints("efficientnet_b2", "ra_in1k", 256, 0.875),
        Checkpoints("efficientnet_b3", "ra2_in1k", 288, 0.875),
        Checkpoints("efficientnet_b4", "ra2_in1k", 320, 0.875),
    ),
    revisions={
        "timm/efficientnet_b0.ra_in1k": "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a",
        "timm/efficientnet_b2.ra_in1k": "3577c4a7d84723645311bb5a9e5086f1b62ec8e2",
        "timm/tf_efficientnet_b0.ns_jft_in1k": "625afb926af7ee851c12bdfef4520d7b2ba679d5",
        "timm/tf_efficientnet_b1.ns_jft_in1k": "b709e4866ccb8a3ce817bbdfef5326d3fb8b6981",
        "timm/tf_efficientnet_b3.ns_jft_in1k": "c535b7f55accd867106cecfa1c96ac984b8348fe",
    },
    digests={
        "ca6fd4de70b47775": "timm/tf_efficientnet_b0.ns_jft_in1k",
        "08bcdfc3ff66cd4d": "timm/tf_efficientnet_b1.ns_jft_in1k",
        "ee493f7a7d0e2611": "timm/tf_efficientnet_b3.ns_jft_in1k",
        "d569899762ea9b13": "timm/efficientnet_b0.ra_in1k",
        "e9adbcce7e5d5055": "timm/efficientnet_b2.ra_in1k",
    },
)
