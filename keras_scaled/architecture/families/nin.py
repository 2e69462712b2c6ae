"""Network in Network (Lin et al., 2013, arXiv:1312.4400)."""

from dataclasses import replace

from keras_scaled.architecture.baselines import Baseline, NinStage
from keras_scaled.architecture.families.family import Family
from keras_scaled.validation import check_choice

NIN = {
    "cifar": Baseline(
        name="nin_cifar",
        stem=None,
        stages=(
            NinStage(kernel=5, widths=(192, 160, 96), dropout=True),
            NinStage(kernel=5, widths=(192, 192, 192), dropout=True),
            NinStage(kernel=3, widths=(192, 192, None), pool=False),
        ),
        activation="relu",
        dropout=0.5,
        resolution=32,
        classes=10,
    ),
    "imagenet": Baseline(
        name="nin_imagenet",
        stem=None,
        stages=(
            NinStage(kernel=11, widths=(96, 96, 96), stride=4),
            NinStage(kernel=5, widths=(256, 256, 256)),
            NinStage(kernel=3, widths=(384, 384, 384), dropout=True),
            NinStage(kernel=3, widths=(1024, 1024, None), pool=False),
        ),
        activation="relu",
        dropout=0.5,
    ),
}


def create_baseline(
    variant: str = "cifar", head: str = "gap", unit: str = "mlpconv", batch_norm: bool = False
) -> Baseline:
    """Return the `variant` baseline, with the head and the unit of one of the paper's ablations."""
    check_choice("variant", variant, NIN)
    check_choice("head", head, ("gap", "dense"))
    check_choice("unit", unit, ("mlpconv", "linear", "maxout"))
    check_choice("batch_norm", batch_norm, (False, True))
    units = [stage for stage in NIN[variant].stages if isinstance(stage, NinStage)]
    return replace(
        NIN[variant],
        stages=tuple(replace(stage, kind=unit, batch_norm=batch_norm) for stage in units),
        head="maps" if head == "gap" else "maps_dense",
    )


FAMILY = Family(
    name="nin",
    builder_name="NiN",
    create_baseline=create_baseline,
    baseline_options={baseline.name: {"variant": variant} for variant, baseline in NIN.items()},
    option_help={
        "variant": "cifar or imagenet.",
        "head": "gap or dense.",
        "unit": "mlpconv, linear or maxout.",
        "batch_norm": "add batch norm.",
    },
)
