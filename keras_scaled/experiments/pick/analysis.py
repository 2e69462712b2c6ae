"""Select `pick`'s best trained network, using only the validation split."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from keras_scaled.experiments.engine.trial_store import TrialResult
from keras_scaled.experiments.pick.candidates import Candidate
from keras_scaled.recipe.schema import Recipe
from keras_scaled.tasks.significance import PairedDifference


@dataclass
class CandidateResult:
    """A candidate with the results of its linear probe, its timing and its training, if any."""

    candidate: Candidate
    probe: TrialResult | None = None
    latency_ms: float | None = None
    recipe: Recipe | None = None
    result: TrialResult | None = None
    directory: Path = Path()

    @property
    def trained(self) -> TrialResult | None:
        """The training result, or None if training failed or has not run."""
        return None if self.result is None or self.result.failure else self.result

    @property
    def losses(self) -> np.ndarray:
        """The loss on each validation image."""
        return np.array(self.result.val_losses if self.result else ())

    @property
    def macs(self) -> int:
        return self.candidate.spec.cost.macs

    @property
    def params(self) -> int:
        return self.candidate.spec.cost.params

    @property
    def trails_teacher(self) -> bool:
        """Whether its teacher's linear probe is more accurate, or has a clearly lower loss."""
        if not (result := self.trained) or result.teacher_accuracy is None:
            return False
        gap = PairedDifference.estimate(self.losses, result.teacher_losses)
        return result.teacher_accuracy > result.val_accuracy or (
            gap.mean > 0 and gap.is_significant
        )


def select_best(entries: Sequence[CandidateResult]) -> CandidateResult | None:
    """Return the trained entry with the lowest validation loss, a finer metric than accuracy."""
    return min((x for x in entries if x.trained), key=lambda x: x.losses.mean(), default=None)
