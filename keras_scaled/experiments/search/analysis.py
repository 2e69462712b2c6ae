"""Summarize a search: the winner, and whether it significantly beats the paper's triple."""

from keras_scaled.architecture.grid import AXES
from keras_scaled.experiments.engine.significance import MeanDifference, PooledStd
from keras_scaled.experiments.search.halving import HalvingSearch, RankedCandidate

_UNDERFIT_MARGIN = 0.03


def format_summary(
    halving: HalvingSearch,
    paper: RankedCandidate,
    ranking: list[RankedCandidate],
    std: PooledStd | None,
) -> tuple[str, bool]:
    """Return the summary, and whether the winner significantly beats the paper's triple."""
    winner = ranking[0]
    alpha, beta, gamma = winner.candidate.triple
    text = f"The best triple is alpha {alpha:g}, beta {beta:g}, gamma {gamma:g}"
    text += ", the paper's own" * (winner is paper)
    text += f", with {winner.accuracy:.1%} validation accuracy."
    other = ranking[min(1, len(ranking) - 1)] if winner is paper else paper
    name = f"({other.candidate.name})" if winner is paper else "the paper's triple"
    if other.failed or other.fraction < 1 or other is winner:
        return text + " The paper's triple failed." * paper.failed, False
    objectives = [
        [halving.grid.compute_objective(accuracy, entry.candidate) for accuracy in entry.accuracies]
        for entry in (winner, other)
    ]
    # The winner is the best of all fully trained candidates, so correct for multiple comparisons.
    test_count = sum(entry.fraction == 1 for entry in ranking) - 1
    difference = MeanDifference.estimate(objectives[0], objectives[1], std, tests=test_count)
    advice = " More seeds, in the same directory, would narrow that." * (
        not difference.is_significant
    )
    summary = f"{text} By the objective, it {difference.describe(name)}.{advice}"
    return summary, difference.is_significant and other is paper


def compare_to_baseline(
    winner: RankedCandidate, baseline: RankedCandidate, std: PooledStd | None
) -> str:
    """Return a sentence that compares the accuracy and MACs of `winner` and `baseline`."""
    gain = MeanDifference.estimate(winner.accuracies, baseline.accuracies, std)
    ratio = winner.candidate.macs / baseline.candidate.macs
    text = (
        f"In accuracy it {gain.describe('the baseline')}, which has {baseline.accuracy:.1%}, at "
        f"{ratio:.2f} times its MACs."
    )
    is_worthwhile = ratio < 1 or (gain.is_significant and gain.value > 0)
    return text if is_worthwhile else f"{text} Scaling up gains nothing that this search can show."


def compare_to_axes(
    halving: HalvingSearch, ranking: list[RankedCandidate], std: PooledStd | None
) -> list[str]:
    """Return a note for each single axis, which compares the best compound triple with it."""
    finished = [entry for entry in ranking if entry.fraction == 1 and not entry.failed]
    axes = [entry for entry in finished if entry.candidate in halving.axes]
    if (best := next((entry for entry in finished if entry not in axes), None)) is None:
        return []

    def describe_axis(entry: RankedCandidate) -> str:
        gain = MeanDifference.estimate(best.accuracies, entry.accuracies, std, tests=len(axes))
        name = f"{AXES[entry.candidate.axis]} alone"
        ratio = entry.candidate.macs / best.candidate.macs
        return (
            f"The compound triple ({best.candidate.name}) {gain.describe(name)}, which has "
            f"{entry.accuracy:.1%} at {ratio:.2f} times its MACs."
        )

    return list(map(describe_axis, axes))


def check_underfit(halving: HalvingSearch, ranking: list[RankedCandidate]) -> list[str]:
    """Return a note on finalists with much lower training accuracy, which may be undertrained."""
    scores = [(x, x.results[0].train_accuracy) for x in ranking if x.fraction == 1]
    threshold = (scores[0][1] or 0) - _UNDERFIT_MARGIN
    names = [halving.get_label(x.candidate) for x, score in scores if score and score < threshold]
    note = "also trailed on the training images, so more epochs could change this."
    return [f"{'; '.join(names)} {note}"] if names else []
