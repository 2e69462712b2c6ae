"""Size `pick`'s candidates by the measured latency of their exports."""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace

from keras_scaled.architecture.budget import LatencySearch
from keras_scaled.errors import InputError, TrainingError
from keras_scaled.experiments.engine.trial_store import Trial, TrialStore
from keras_scaled.experiments.pick.candidates import Candidate, prune_to_smallest

type Stages[Outcome] = Generator[Sequence[Trial], None, Outcome]

# Latency varies between measurements, so a network may use only this fraction of the limit.
HEADROOM = 0.8


@dataclass(frozen=True)
class LatencyBenchmark:
    """Measures candidates against `limit`, in milliseconds. `create_trial` times one."""

    limit: float
    store: TrialStore
    create_trial: Callable[[Candidate], Trial]

    def measure(self, candidate: Candidate) -> Stages[float]:
        """Yield the timing trial of `candidate`, then return its latency in milliseconds."""
        yield [trial := self.create_trial(candidate)]
        if (result := self.store[trial]).latency_ms is None:
            raise TrainingError(f"Cannot time {candidate.name}. {result.failure}")
        return result.latency_ms

    def check_feasible(self, base: Candidate) -> Stages[None]:
        """Raise `InputError` if even the smallest pruning of `base` exceeds the limit."""
        if (latency := (yield from self.measure(prune_to_smallest(base)))) > HEADROOM * self.limit:
            raise InputError(
                f"No network fits latency_ms={self.limit:g}: the smallest one takes {latency:.3g} "
                f"ms here, so the limit must be at least {latency / HEADROOM:.3g}."
            )

    def find_largest(
        self, select: Callable[[float], Candidate], first_macs: float
    ) -> Stages[tuple[Candidate, float] | None]:
        """Return the largest candidate measured within the limit, and its latency, or None.

        `select` returns a candidate of about the given MACs.
        """
        # Candidates are coarsely spaced, so stop early, and always interpolate within a bracket.
        search = LatencySearch[Candidate](
            HEADROOM * self.limit,
            first_macs,
            min_utilization=0.8,
            target_utilization=0.93,
            exponent=1.3,
            upper_weight=0.8,
            bracket_margin=math.inf,
            soft_max_count=4,
        )
        measured = set[Candidate]()
        while not search.is_done and (candidate := select(search.next_macs)) not in measured:
            measured.add(candidate)
            search.record(candidate, candidate.spec.cost.macs, (yield from self.measure(candidate)))
        return search.best

    def fit_resolution(
        self, candidate: Candidate, max_macs: float
    ) -> Stages[tuple[Candidate, float] | None]:
        """Return `find_largest` among the resolutions of `candidate` within `max_macs`."""

        def select(macs: float) -> Candidate:
            resized = candidate.maximize_resolution(min(macs, max_macs))
            return resized or replace(candidate, size=candidate.sizes[0])

        return self.find_largest(select, candidate.spec.cost.macs)
