"""Tuggener et al.'s analysis of many networks' errors on several data sets."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

import numpy as np

from keras_scaled.architecture.anynet import Stages
from keras_scaled.architecture.families.anynet import AnyStage
from keras_scaled.errors import InputError
from keras_scaled.experiments.study.correlation import Correlation, correlate
from keras_scaled.experiments.study.error_table import ErrorRecord
from keras_scaled.messages import find_closest_match

TOP_K = 15


@dataclass(frozen=True)
class DatasetStats:
    """Statistics of one data set.

    `errors` are means over as many seeds as all networks have, excluding failed runs.
    """

    name: str
    classes: int | None
    errors: dict[str, float]
    failed: list[str]  # or missing here but present in another data set
    failed_again: list[str]  # only with a later seed
    seeds: Correlation  # between the first seed and the second
    depth: Correlation  # of error with cumulative depth
    width: Correlation
    best: dict[str, list[float]]  # per-stage means of each stage field over the top networks


@dataclass(frozen=True)
class Analysis:
    """Per-dataset statistics and pairwise correlations. The first data set is the reference."""

    data: list[DatasetStats]
    pairs: dict[tuple[str, str], Correlation]
    stages: dict[str, Stages]

    def get_correlation(self, first: str, second: str) -> Correlation:
        return self.pairs.get((first, second)) or self.pairs[second, first]


def sum_over_stages(stages: Mapping[str, Stages], field: str) -> dict[str, float]:
    """Return each network's sum of `field`, such as "depth", over its stages."""
    return {name: sum(getattr(stage, field) for stage in values) for name, values in stages.items()}


def analyze_errors(records: Sequence[ErrorRecord], reference: str | None) -> Analysis:
    """Compute the statistics of `records`, with the data set `reference` first."""
    groups: dict[str, list[ErrorRecord]] = defaultdict(list)
    for record in records:
        groups[record.dataset].append(record)
    if reference is not None:
        first = {name.casefold(): name for name in groups}.get(reference.casefold())
        if first is None:
            closest = find_closest_match(reference, groups)
            raise InputError(f"There is no data set '{reference}'. The nearest is '{closest}'.")
        groups = {first: groups[first]} | groups
    stages: dict[str, Stages] = {}
    for record in records:
        if record.stages and stages.setdefault(record.network, record.stages) != record.stages:
            raise InputError(f"The network {record.network} is given with two different stages.")
    networks = list(dict.fromkeys(record.network for record in records))
    data = [_summarize_dataset(name, group, networks, stages) for name, group in groups.items()]
    pairs = {(a.name, b.name): _correlate(a.errors, b.errors) for a, b in combinations(data, 2)}
    return Analysis(data, pairs, stages)


def _summarize_dataset(
    name: str, records: list[ErrorRecord], networks: list[str], stages: dict[str, Stages]
) -> DatasetStats:
    """Compute the statistics of the data set `name` from its `records`."""
    runs: dict[str, list[float | None]] = defaultdict(list)
    for record in sorted(records, key=lambda record: record.seed):
        runs[record.network].append(record.error)
    first = {network: values[0] for network, values in runs.items() if values[0] is not None}
    count = min(map(len, runs.values()))
    errors = {net: fmean(x for x in runs[net][:count] if x is not None) for net in first}
    second = {net: x[1] for net, x in runs.items() if len(x) > 1 and x[1] is not None}
    ranked = sorted(errors.keys() & stages.keys(), key=lambda network: (errors[network], network))
    top_means = {}
    if ranked:
        means = np.mean([stages[network] for network in ranked[:TOP_K]], axis=0)
        top_means = dict(zip(AnyStage._fields, means.T.tolist(), strict=True))
    return DatasetStats(
        name=name,
        classes=next((record.classes for record in records if record.classes), None),
        errors=errors,
        failed=[network for network in networks if network not in errors],
        failed_again=[network for network in errors if None in runs[network]],
        seeds=_correlate(first, second),
        depth=_correlate(errors, sum_over_stages(stages, "depth")),
        width=_correlate(errors, sum_over_stages(stages, "width")),
        best=top_means,
    )


def _correlate(first: Mapping[str, float], second: Mapping[str, float]) -> Correlation:
    """Return the correlation over the networks that are in both mappings."""
    networks = [network for network in first if network in second]
    return correlate([first[name] for name in networks], [second[name] for name in networks])
