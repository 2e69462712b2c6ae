"""AnyNetX (Radosavovic et al., 2020, arXiv:2003.13678). `sample_anynet` samples its stages."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from keras_scaled.architecture.baselines import Baseline, Stage, Stem
from keras_scaled.architecture.blocks import Grouped
from keras_scaled.architecture.families.family import Family
from keras_scaled.errors import InputError
from keras_scaled.validation import check_choice, check_count


class AnyStage(NamedTuple):
    """One of AnyNetX's four stages. Its 3x3 convolutions have `width / bottleneck` channels."""

    depth: int
    width: int
    bottleneck: int
    group_width: int


def create_baseline(stages: Sequence[Any] = ()) -> Baseline:
    """Return the baseline with these four `stages`, each a sequence or a mapping of `AnyStage`."""
    try:
        rows = [AnyStage(**row) if isinstance(row, Mapping) else AnyStage(*row) for row in stages]
    except TypeError:
        rows = []
    if len(rows) != 4:
        raise InputError(
            "AnyNet needs stages: four of (depth, width, bottleneck, group_width), such as one "
            f"result of sample_anynet. It got {stages!r}."
        )
    rows = [AnyStage(*map(check_count, AnyStage._fields, row)) for row in rows]
    for row in rows:
        check_choice("bottleneck", row.bottleneck, (1, 2, 4))
        if row.width % 8:
            raise InputError(f"A stage's width must be a multiple of 8, not {row.width}.")
    return Baseline(
        name="anynet",
        stem=Stem(32, kernel=3, stride=2),
        stages=tuple(
            Stage(Grouped(row.bottleneck, row.group_width), row.width, row.depth, stride=2)
            for row in rows
        ),
        activation="relu",
        convention="torch",
    )


FAMILY = Family(
    name="anynet",
    builder_name="AnyNet",
    create_baseline=create_baseline,
    baseline_options={"anynet": {}},
    option_help={"stages": "four of DEPTH,WIDTH,BOTTLENECK,GROUP_WIDTH, with /."},
)
