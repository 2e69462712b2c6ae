"""Rank a comparison's variants, and test whether their differences are significant."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras_scaled.architecture.spec import Spec
from keras_scaled.experiments.engine.significance import MeanDifference, compute_pooled_std
from keras_scaled.experiments.engine.trial_store import Trial, TrialResult, TrialStore
from keras_scaled.recipe.tables import CompareSettings

METRICS = ("accuracy", "train_accuracy", "shifted_accuracy")
MACRO_TITLES = {
    "balanced_accuracy": "balanced accuracy",
    "f1": "F1",
    "roc_auc": "ROC AUC",
    "average_precision": "average precision",
}

Row = dict[str, Any]


@dataclass(frozen=True)
class Variant:
    name: str
    network: Spec
    trials: list[Trial]  # one for each seed
    axis: str | None = None  # along which the baseline was scaled
    cost_ratio: float | None = None  # the target cost, as a multiple of the baseline's


def rank_variants(
    settings: CompareSettings, variants: Sequence[Variant], store: TrialStore
) -> list[str]:
    """Return the variants' names, best first. The test split is never used for selection."""

    def get_score(result: TrialResult) -> float:
        metrics = {
            "train_accuracy": result.train_accuracy,
            "shifted_accuracy": result.val_shifted_accuracy,
            **result.val_metrics,
        }
        return result.val_accuracy if (value := metrics.get(settings.measure)) is None else value

    # Scaled variants are ranked only at the highest cost, where their costs are equal.
    scores = {
        variant.name: [get_score(store[x]) for x in variant.trials if not store[x].failure]
        for variant in variants
        if variant.cost_ratio in (None, max(settings.costs, default=None))
    }
    return sorted(filter(scores.get, scores), key=lambda name: -statistics.fmean(scores[name]))


def format_summary(
    settings: CompareSettings, ranking: list[str], rows: list[Row], split: str, min_std: float
) -> str:
    """Return the summary: a comparison of each of `settings.pairs`, or of the top two variants."""
    title = get_titles(split)[settings.measure]
    scores = {row["name"]: row[settings.measure]["seeds"] for row in rows if row[settings.measure]}
    if settings.pairs:

        def compare_pair(a: str, b: str) -> str:
            if a not in scores or b not in scores:
                return f"{a} cannot be set against {b}, as one of them failed"
            noise = compute_pooled_std([scores[a], scores[b]], min_std)
            return f"{a} {MeanDifference.estimate(scores[a], scores[b], noise).describe(b)}"

        return f"In {title}, {'; '.join(compare_pair(a, b) for a, b in settings.pairs)}."
    if not ranking:
        return "Every run failed."
    best, *rest = ranking
    is_held_out = split == "test" and settings.measure != "train_accuracy"
    text = f"{'At the largest cost, the' if settings.costs else 'The'} best is {best}"
    text += ", chosen on validation images" * is_held_out
    text += f", with {statistics.fmean(scores[best]):.1%} {title}."
    if not rest:
        return text
    noise = compute_pooled_std([scores[name] for name in ranking], min_std)
    # Correct for multiple comparisons only if the reported metric also selected the winner.
    tests = 1 if is_held_out else len(rest)
    difference = MeanDifference.estimate(scores[best], scores[rest[0]], noise, tests)
    return f"{text} It {difference.describe(rest[0])}."


def get_titles(split: str) -> dict[str, str]:
    """Return the display name of each metric, where `split` is the evaluated split."""
    kinds = (split, "training", "shifted")
    titles = {metric: f"{kind} accuracy" for metric, kind in zip(METRICS, kinds, strict=True)}
    return titles | {metric: f"{split} {title}" for metric, title in MACRO_TITLES.items()}
