"""ResNet (He et al., 2015, arXiv:1512.03385)."""

from collections.abc import Iterator

from keras_scaled.architecture.baselines import INCEPTION_STATISTICS, Baseline, Stage, Stem
from keras_scaled.architecture.blocks import Residual
from keras_scaled.architecture.families.family import Checkpoints, Family, Resizable, TimmNames
from keras_scaled.validation import check_choice

# Blocks per stage. From 50 layers on, the ImageNet networks use bottlenecks.
RESNET_IMAGENET = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}
RESNET_CIFAR = {6 * n + 2: (n, n, n) for n in (3, 5, 7, 9, 18, 200)}


def create_baseline(depth: int = 50, shortcut: str = "projection") -> Baseline:
    """Return the ImageNet or CIFAR baseline that has `depth` layers."""
    check_choice("depth", depth, [*RESNET_IMAGENET, *RESNET_CIFAR])
    check_choice("shortcut", shortcut, ("projection", "pad", "none"))
    is_cifar = depth in RESNET_CIFAR
    stem = Stem(16, kernel=3, stride=1) if is_cifar else Stem(64, kernel=7, stride=2, pool=True)
    block = Residual(bottleneck=not is_cifar and depth >= 50, shortcut=shortcut)
    return Baseline(
        name=f"resnet{int(depth)}",
        stem=stem,
        stages=tuple(
            Stage(block, width=stem.width * 2**index, depth=block_count, stride=2 if index else 1)
            for index, block_count in enumerate((RESNET_IMAGENET | RESNET_CIFAR)[depth])
        ),
        activation="relu",
        resolution=32 if is_cifar else 224,
        classes=10 if is_cifar else 1000,
        convention="torch",
    )


def _list_checkpoints() -> Iterator[Checkpoints]:
    for model in _TIMM_MODELS:
        yield Checkpoints(model, "a1_in1k", 224, 0.95, default=True)
        yield Checkpoints(model, "a2_in1k", 224, 0.95)
        yield Checkpoints(model, "a3_in1k", 160, 0.95)
        yield Checkpoints(model, "gluon_in1k", 224, 0.875)
        yield Checkpoints(model, "tv_in1k", 224, 0.875, licence="bsd-3-clause")
    for model in ("resnet18", "resnet50"):
        tags = "fb_ssl_yfcc100m_ft_in1k fb_swsl_ig1b_ft_in1k"
        yield Checkpoints(model, tags, 224, 0.875, licence="cc-by-nc-4.0")
    for model in ("resnet50", "resnet101", "resnet152"):
        yield Checkpoints(model, "tv2_in1k", 176, 0.875, licence="bsd-3-clause")
    yield Checkpoints("resnet34", "bt_in1k", 224, 0.875)
    yield Checkpoints("resnet34", "ra4_e3600_r224_in1k", 224, 0.9, INCEPTION_STATISTICS)
    yield Checkpoints("resnet50", "a1h_in1k", 176, 0.9)
    yield Checkpoints("resnet50", "am_in1k bt_in1k ra_in1k ram_in1k", 224, 0.875)
    yield Checkpoints("resnet50", "b1k_in1k b2k_in1k c1_in1k c2_in1k d_in1k", 224, 0.95)
    yield Checkpoints("resnet101", "a1h_in1k", 224, 0.95)
    yield Checkpoints("resnet152", "a1h_in1k", 224, 0.95)


_BASELINES = {f"resnet{depth}": {"depth": depth} for depth in RESNET_IMAGENET | RESNET_CIFAR}
_TIMM_MODELS = {f"resnet{depth}": {"depth": depth} for depth in (18, 34, 50, 101, 152)}
_BLOCK_NAMES = {
    **{f"{index}_{kind}": f"{kind}{index}" for index in "123" for kind in ("conv", "bn")},
    "shortcut_conv": "downsample.0",
    "shortcut_bn": "downsample.1",
}
_TIMM_NAMES = TimmNames(
    layers={"stem_conv": "conv1", "stem_bn": "bn1", "predictions": "fc"},
    block_prefix="layer{stage}.{block}",
    first_stage_index=1,
    block_layers=[_BLOCK_NAMES],
)

FAMILY = Family(
    name="resnet",
    builder_name="ResNet",
    create_baseline=create_baseline,
    baseline_options=_BASELINES,
    option_help={
        "depth": "18 to 200, or a CIFAR depth such as 20.",
        "shortcut": "projection, pad or none.",
    },
    resizable=Resizable("ResNet with projection shortcuts", _BASELINES, "_shortcut_conv"),
    shares_weights=True,
    timm_models=_TIMM_MODELS,
    timm_names=dict.fromkeys(_BASELINES, _TIMM_NAMES),
    checkpoints=tuple(_list_checkpoints()),
    revisions={
        "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    },
)
