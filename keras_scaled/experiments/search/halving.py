"""Successive halving over a grid of scaling coefficients, then more seeds for the finalists."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product

from keras_scaled.architecture.grid import AXES, Candidate, Grid, name_coefficients
from keras_scaled.experiments.engine.datasets import DatasetInfo
from keras_scaled.experiments.engine.trial_store import Trial, TrialResult, TrialStore
from keras_scaled.recipe.schema import Recipe
from keras_scaled.recipe.tables import SearchSettings


def apply_triple(recipe: Recipe, candidate: Candidate, exponent: float | None = None) -> Recipe:
    """Return `recipe` with the coefficients of `candidate`, by default at the search's exponent."""
    coefficients = name_coefficients(candidate.triple)
    exponent = (recipe.exponent or 1) if exponent is None else exponent
    return recipe.model_copy(update={"exponent": float(exponent), **coefficients})


@dataclass
class RankedCandidate:
    """A candidate, the fraction of the steps it reached, and its results there, one per seed."""

    candidate: Candidate
    fraction: float = 0.0
    results: list[TrialResult] = field(default_factory=list)
    seconds: float = 0.0  # of the first seed's earlier rungs

    @property
    def accuracies(self) -> list[float]:
        return [result.val_accuracy for result in self.results if not result.failure]

    @property
    def accuracy(self) -> float:
        return statistics.fmean(self.accuracies or [0])

    @property
    def failed(self) -> bool:
        return any(result.failure for result in self.results)


@dataclass(frozen=True)
class HalvingSearch:
    """Schedules a search's trials by successive halving. `axes` are always trained in full."""

    recipe: Recipe
    settings: SearchSettings
    data: DatasetInfo
    grid: Grid
    axes: Sequence[Candidate] = ()

    @property
    def rungs(self) -> list[tuple[float, int]]:
        """Each rung's fraction of the steps and candidate count, without the paper's triple."""
        total, rungs = len(self.grid.candidates) - 1, self.settings.rungs
        if self.settings.exhaustive or not rungs or total <= self.settings.finalists:
            return [(1.0, total)]
        # Each rung gets about the same amount of training.
        axis_count = 0 if self.axes else len({x.axis for x in self.grid.candidates[1:]})
        min_count = max(self.finalist_count, axis_count)
        counts = (max(min_count, round(total * rungs[0] / rung)) for rung in (*rungs, 1))
        return list(zip((*rungs, 1.0), counts, strict=True))

    @property
    def finalist_count(self) -> int:
        return min(self.settings.finalists, len(self.grid.candidates) - 1)

    def compute_objective(self, entry: RankedCandidate) -> float:
        return self.grid.compute_objective(entry.accuracy, entry.candidate)

    def rank_entries(self, entries: list[RankedCandidate]) -> list[RankedCandidate]:
        """Sort best first: by the rung reached, then by the seed count, then by the objective."""
        return sorted(
            entries,
            key=lambda s: (s.failed, -s.fraction, -len(s.results), -self.compute_objective(s)),
        )

    def select_survivors(self, entries: list[RankedCandidate], count: int) -> list[RankedCandidate]:
        """Return the `count` entries to promote to the next rung, best first.

        Without `axes`, the best entry of each scaling axis is promoted, since deeper or more
        heavily pruned networks converge more slowly and so trail in early rungs.
        """
        ranked = [entry for entry in self.rank_entries(entries) if not entry.failed]
        axis_best = {entry.candidate.axis: entry for entry in reversed(ranked) if not self.axes}
        promoted = sorted(ranked, key=lambda entry: entry not in axis_best.values())[:count]
        return [entry for entry in ranked if entry in promoted]

    def generate_stages(
        self, store: TrialStore, entries: list[RankedCandidate]
    ) -> Iterator[list[Trial]]:
        """Yield each stage's trials, and fill `entries`: the baseline, the paper's, the others."""
        entries += map(RankedCandidate, (self.grid.baseline, *self.grid.candidates))
        baseline, paper, *others = entries
        entries += (axes := [RankedCandidate(x) for x in self.axes])
        for fraction, count in self.rungs:
            others = self.select_survivors(others, count)
            group = [*others, *axes, paper, baseline] if fraction == 1 else others
            trials = [self._create_trial(x.candidate, 0, fraction, x.fraction) for x in group]
            yield trials
            for entry, trial in zip(group, trials, strict=True):
                entry.seconds += sum(result.seconds for result in entry.results)
                entry.fraction, entry.results = fraction, [store[trial]]
        top_entries = self.rank_entries(others)[: self.finalist_count]
        finalists = [x for x in [*top_entries, *axes, paper, baseline] if not x.failed]
        pairs = product(range(1, self.settings.seeds), finalists)
        repeats = [(x, self._create_trial(x.candidate, seed, 1, 0)) for seed, x in pairs]
        yield [trial for _, trial in repeats]
        for entry, trial in repeats:
            entry.results.append(store[trial])

    def _create_trial(self, candidate: Candidate, seed: int, end: float, start: float) -> Trial:
        recipe = apply_triple(self.recipe, candidate).offset_seed(seed)
        name = self.get_label(candidate) + f", seed {recipe.seed}" * bool(seed)
        return Trial(name, recipe, self.data, end, start)

    def get_label(self, candidate: Candidate) -> str:
        """Return the display name of `candidate`."""
        if candidate == self.grid.baseline:
            return "baseline"
        if candidate in self.axes:
            return f"({candidate.name}), {AXES[candidate.axis]} alone"
        return f"({candidate.name})" + ", the paper's" * (candidate == self.grid.paper)
