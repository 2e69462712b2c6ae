"""Schedule `pick`'s trials: rank candidates by linear probe, then train the most promising."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from keras_scaled.errors import TrainingError
from keras_scaled.experiments.engine.datasets import DatasetInfo
from keras_scaled.experiments.engine.trial_store import Trial, TrialStore
from keras_scaled.experiments.pick.analysis import CandidateResult
from keras_scaled.experiments.pick.candidates import (
    Candidate,
    generate_candidates,
    prune_to_smallest,
)
from keras_scaled.experiments.pick.latency import LatencyBenchmark, Stages
from keras_scaled.recipe.schema import Recipe
from keras_scaled.recipe.tables import PickSettings

INITIAL_MACS = 130e6
# Training rarely recovers a probe loss that exceeds the best by more than this fraction.
LOSS_TOLERANCE = 0.1
MAX_RUNS = 2
# Validation chooses between the recipe's `teacher_weight` and this fraction of it.
WEAK_TEACHER_FRACTION = 1 / 32
# Layer-wise reconstruction lowers a pruned network's probe loss, so the probe overrates it.
PRUNING_PENALTY = 0.05
# Where the subject is in the middle of every photo, a center crop spends more pixels on it.
CROPS = (0.85, 0.7)
# The whole image is safer, so a crop must lower the probe's loss by this fraction.
MIN_CROP_GAIN = 0.03
# Of --minutes: the time for imports and the report, and the fraction for ranking.
_OVERHEAD_SECONDS, _RANKING_FRACTION = 15, 0.2
# The teacher's MACs per image, and the fraction of a run's time that a forward pass may take.
_TEACHER_MACS, _MAX_PASS_FRACTION = 2850e6, 0.3


@dataclass
class CandidateScheduler:
    """Generates `pick`'s stages, and fills `entries` as their results reach `store`.

    It makes no choice for `fixed_keys`, the recipe keys that the user has set.
    """

    settings: PickSettings
    data: DatasetInfo
    bases: Sequence[Candidate]
    create_recipe: Callable[[Candidate], Recipe]
    store: TrialStore
    fixed_keys: Collection[str]
    entries: list[CandidateResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _trials: dict[str, Trial] = field(default_factory=dict)

    def generate_stages(self) -> Stages[None]:
        """Yield each stage's trials, omitting those that an earlier stage has run."""
        for stage in self._plan_stages():
            if new_trials := {trial.key: trial for trial in stage if trial.key not in self._trials}:
                self._trials |= new_trials
                yield list(new_trials.values())

    def _plan_stages(self) -> Stages[None]:
        """Rank the candidates within the limits, and train the finalists while time remains."""
        settings, benchmark = self.settings, None
        macs = max_macs = settings.macs or math.inf
        if settings.latency_ms:
            benchmark = LatencyBenchmark(settings.latency_ms, self.store, self._create_timing_trial)
            macs = yield from self._find_max_macs(benchmark, max_macs)
        for finalist in (yield from self._find_finalists(macs)):
            if not self._should_train():
                break
            entry = yield from self._select_crop(finalist)
            if benchmark:
                fitted = yield from benchmark.fit_resolution(entry.candidate, max_macs)
                if fitted is None or any(x.candidate == fitted[0] for x in self._trained):
                    continue
                if fitted[0] != entry.candidate:  # The probe's figures are of another resolution.
                    self.entries.append(entry := CandidateResult(fitted[0]))
                entry.latency_ms = fitted[1]
            yield from self._select_teacher_weight(entry)

    def _find_finalists(self, macs: float) -> Stages[list[CandidateResult]]:
        """Return the entries to train, in order. The teacher needs no ranking, given the time."""
        candidates = self._generate_candidates(macs)
        teachers = [CandidateResult(x) for x in candidates if x.is_teacher]
        if teachers and not self.settings.minutes:
            self.entries += teachers
            return teachers
        ranked = yield from self._rank_candidates(candidates)
        max_seconds = _MAX_PASS_FRACTION * self.seconds_left
        affordable = [x for x in ranked if self._estimate_pass_seconds(x) <= max_seconds]
        return _select_finalists(affordable or [min(ranked, key=self._estimate_pass_seconds)])

    def _select_crop(self, uncropped: CandidateResult) -> Stages[CandidateResult]:
        """Return the entry with the tightest of `CROPS` whose probe beats the whole image's.

        It need not beat a looser crop, since training on random crops makes a network prefer larger
        objects than its probe does (Touvron et al., https://arxiv.org/abs/1906.06423).
        """
        selected, candidate = uncropped, uncropped.candidate
        has_random_crops = self.create_recipe(candidate).augment.crop == "resized"
        is_fixed = {"crop", "crop_margin"} & {*self.fixed_keys}
        if is_fixed or not (has_random_crops and uncropped.probe):
            return selected
        max_loss = (1 - MIN_CROP_GAIN) * sum(uncropped.probe.val_losses)
        for crop in CROPS:
            if not self._has_time_to_rank:
                break
            yield [trial := self._create_probe_trial(cropped := replace(candidate, crop=crop))]
            self.entries.append(entry := CandidateResult(cropped, probe := self.store[trial]))
            if probe.failure or sum(probe.val_losses) >= max_loss:
                break
            selected = entry
        return selected

    def _estimate_pass_seconds(self, entry: CandidateResult) -> float:
        """Return the time of a forward pass over the training images, or 0 if none was probed."""
        related = (
            x for x in [entry, *self.entries] if x.candidate.weights == entry.candidate.weights
        )
        return next((x.probe.pass_seconds * entry.macs / x.macs for x in related if x.probe), 0)

    def _select_teacher_weight(self, entry: CandidateResult) -> Stages[None]:
        """Train `entry` at one teacher weight, and at another if it clearly trails or leads.

        On a few labeled images, matching another network's features costs accuracy. So the full
        weight comes first only with unlabeled images, or for a student with its teacher's weights.
        """
        strong = self.create_recipe(entry.candidate)
        if not strong.teacher or "teacher_weight" in self.fixed_keys:
            yield from self._train(entry, strong)
            return
        weak_weight = WEAK_TEACHER_FRACTION * strong.teacher_weight
        weak = strong.model_copy(update={"teacher_weight": weak_weight})
        is_related = strong.resolve_teacher() == strong.weights
        prefers_strong = is_related or strong.unlabeled or self.data.unlabeled_rows
        yield from self._train(entry, strong if prefers_strong else weak)
        min_lead, max_lead = (entry.trained and entry.trained.teacher_lead) or (0, 0)
        if (max_lead < 0 if prefers_strong else min_lead > 0) and self._should_train():
            self.entries.append(second := replace(entry))
            yield from self._train(second, weak if prefers_strong else strong)

    def _find_max_macs(self, benchmark: LatencyBenchmark, max_macs: float) -> Stages[float]:
        """Return the approximate number of MACs that the latency limit allows."""
        smallest = prune_to_smallest(self.bases[0])
        yield from benchmark.check_feasible(smallest)

        def select_candidate(macs: float) -> Candidate:
            budget = max(min(macs, max_macs), smallest.spec.cost.macs)
            candidates = self._generate_candidates(budget)
            # Beyond the first network's highest resolution, only others can use the budget.
            if candidates[0].size < candidates[0].sizes[-1]:
                return candidates[0]
            return max(candidates, key=lambda x: x.spec.cost.macs)

        fitted = yield from benchmark.find_largest(select_candidate, INITIAL_MACS)
        return (fitted[0] if fitted else smallest).spec.cost.macs

    def _generate_candidates(self, macs: float) -> list[Candidate]:
        return generate_candidates(self.bases, macs, self.settings.params or math.inf)

    def _rank_candidates(self, candidates: list[Candidate]) -> Stages[list[CandidateResult]]:
        """Probe the `candidates`, and return them by adjusted loss, best first."""
        probes = list(map(self._create_probe_trial, candidates))
        entries: list[CandidateResult] = []
        # With a time limit, probe one candidate per stage, so that ranking can stop early.
        for group in [[x] for x in probes] if self.settings.minutes else [probes]:
            if entries and not self._has_time_to_rank:
                self.notes.append(f"Time allowed ranking {len(entries)} of {len(probes)} networks.")
                break
            yield group
            entries += [CandidateResult(candidates[probes.index(x)], self.store[x]) for x in group]
        self.entries += entries
        succeeded = [entry for entry in entries if entry.probe and not entry.probe.failure]
        if not succeeded:
            raise TrainingError(f"No network could be ranked. {self.store[probes[0]].failure}")
        return sorted(succeeded, key=_get_adjusted_loss)

    def _train(self, entry: CandidateResult, recipe: Recipe) -> Stages[None]:
        """Train `entry` in the remaining time, without the teacher or linear probe if too slow."""
        candidate, seconds = entry.candidate, max(self.seconds_left, 1)
        pass_seconds = self._estimate_pass_seconds(entry)
        teacher_seconds = pass_seconds * _TEACHER_MACS / candidate.spec.cost.macs
        if recipe.teacher and teacher_seconds > _MAX_PASS_FRACTION * seconds:
            recipe = recipe.model_copy(update={"teacher": None})
            self.notes.append(f"There was no time for a teacher of {candidate.name}.")
        if pass_seconds > _MAX_PASS_FRACTION * seconds:  # With so much data, skip the linear probe.
            changes = dict.fromkeys(("fit_head", "probe_first", "refit_head"), False)
            recipe = recipe.model_copy(update=changes)
        if recipe.unlabeled and not recipe.teacher:
            recipe = recipe.model_copy(update={"unlabeled": None})
            self.notes.append(f"{candidate.name} has no teacher, so it used no unlabeled images.")
        trial = Trial(candidate.name, recipe, self.data, use_test=True, kind="run")
        trial = replace(trial, format=self.settings.format, time_limit=seconds)
        yield [trial]
        entry.recipe = recipe
        entry.result = self.store[trial]
        entry.directory = self.store.get_run_dir(trial)

    def _create_probe_trial(self, candidate: Candidate) -> Trial:
        return Trial(candidate.name, self.create_recipe(candidate), self.data, kind="probe")

    def _create_timing_trial(self, candidate: Candidate) -> Trial:
        recipe, format = self.create_recipe(candidate), self.settings.format
        return Trial(candidate.name, recipe, self.data, kind="timing", format=format)

    @property
    def _trained(self) -> list[CandidateResult]:
        return [entry for entry in self.entries if entry.trained]

    @property
    def _time_limit(self) -> float:
        return 60 * (self.settings.minutes or math.inf)

    @property
    def _has_time_to_rank(self) -> bool:
        return self.seconds_left >= (1 - _RANKING_FRACTION) * self._time_limit

    @property
    def seconds_left(self) -> float:
        """The time left by stored durations, not the clock, so that resuming is deterministic."""
        results = filter(None, map(self.store.get, self._trials.values()))
        return self._time_limit - _OVERHEAD_SECONDS - sum(result.seconds for result in results)

    def _should_train(self) -> bool:
        """Return whether no network is trained yet, or runs and time are left for another."""
        if len(self._trained) >= MAX_RUNS:
            return False
        last = self._trained[-1].trained if self._trained else None
        if last is None or self.seconds_left >= 0.7 * last.seconds:
            return True
        self.notes.append("Time ran out before every finalist was trained.")
        return False


def _select_finalists(ranked: list[CandidateResult]) -> list[CandidateResult]:
    """Return the entries to train, in order. A pruned leader must beat the best unpruned one.

    An unpruned network with more parameters gains more from training, so it replaces a leader whose
    probe is only a little better.
    """
    best = ranked[0]
    unpruned = [entry for entry in ranked if not entry.candidate.is_pruned]
    if best.candidate.is_pruned:
        return [best, *unpruned[:1]]
    max_loss = (1 + LOSS_TOLERANCE) * _get_adjusted_loss(best)
    larger = (x for x in unpruned if x.params > best.params and _get_adjusted_loss(x) <= max_loss)
    return [next(larger, best)]


def _get_adjusted_loss(entry: CandidateResult) -> float:
    """Return the linear probe's loss, with a penalty if the candidate is pruned."""
    loss = (entry.probe and entry.probe.loss) or 0
    return loss * (1 + PRUNING_PENALTY * entry.candidate.is_pruned)
