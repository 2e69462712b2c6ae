"""An experiment's plan, and the queue of its pending trials."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from keras_scaled.experiments.engine.datasets import DatasetInfo
from keras_scaled.experiments.engine.result import ExperimentResult
from keras_scaled.experiments.engine.trial_store import Trial, TrialStore
from keras_scaled.recipe.schema import Recipe
from keras_scaled.recipe.tables import ExperimentSettings


@dataclass(frozen=True)
class Plan:
    """An experiment's trials, in stages, and the function that summarizes their results.

    `stages` yields lists of trials, and is advanced once the store has the previous list's results.
    It depends only on the stored results, so resuming needs no other state.
    """

    recipe: Recipe
    settings: ExperimentSettings
    data: Sequence[DatasetInfo]
    generate_stages: Callable[[TrialStore], Iterator[Sequence[Trial]]]
    summarize: Callable[[TrialStore], ExperimentResult]
    outline: list[str]
    trial_count: int | None = None  # None if the count depends on the results
    total_cost: float = 0  # of all training, in units of `get_cost`
    get_cost: Callable[[Trial], float] = lambda trial: 1.0  # relative, of a full run
    publish: Callable[[TrialStore, Path], None] = lambda store, directory: None  # after each trial


class TrialQueue:
    """Tracks which trials of a plan are finished, and advances it stage by stage."""

    def __init__(self, plan: Plan, store: TrialStore) -> None:
        self._stages, self._store = plan.generate_stages(store), store
        self._pending: dict[str, Trial] = {}
        self.finished: list[Trial] = []

    def get_pending(self) -> dict[str, Trial]:
        """Return the trials that can start now, by key. Empty once the plan is complete."""
        while True:
            for trial in [trial for trial in self._pending.values() if self._store.get(trial)]:
                self.finished.append(self._pending.pop(trial.key))
            if self._pending or (stage := next(self._stages, None)) is None:
                return self._pending
            self._pending = {trial.key: trial for trial in stage}
