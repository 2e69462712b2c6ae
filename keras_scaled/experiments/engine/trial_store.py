"""Trials, their results, and the on-disk store of those results."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import filelock

from keras_scaled.experiments.engine.datasets import DatasetInfo
from keras_scaled.formats import CHECKPOINT, TRIAL
from keras_scaled.recipe.identity import compute_identity
from keras_scaled.recipe.schema import Recipe
from keras_scaled.runs.migrations.experiment import ExperimentMigration
from keras_scaled.storage import PARTIAL_PREFIX, hash_json


@dataclass(frozen=True)
class Trial:
    """One unit of work: train `recipe` on `data` from `start_fraction` to `fraction` of its steps.

    Kind "scores" stores only metrics, and "run" also saves a run directory. The others do not
    train: "probe" fits a linear probe on the initial features, and "timing" measures an export's
    latency.
    """

    name: str
    recipe: Recipe
    data: DatasetInfo
    fraction: float = 1.0
    start_fraction: float = 0.0
    use_test: bool = False  # also evaluate the test split
    shift: int = 0  # also evaluate with the images translated by this many pixels
    map_count: int = 0  # save the activation maps of this many validation images
    kind: Literal["scores", "run", "probe", "timing"] = "scores"
    format: str = "savedmodel"  # of the export that is timed or saved
    time_limit: float = math.inf  # a run's schedule is shortened to meet this limit

    @cached_property
    def run_name(self) -> str:
        """A digest of all that determines the training run, so that equal runs are shared."""
        return self.compute_run_name(ExperimentMigration())

    def compute_run_name(self, migration: ExperimentMigration) -> str:
        """Return the run's digest as the format version of `migration` computes it."""
        options = self.use_test, self.shift, *[self.kind] * (self.kind != "scores")
        fingerprint = migration.get_fingerprint(self.data.fingerprint)
        return hash_json(migration.get_identity(self.recipe), fingerprint, *options)[:20]

    @cached_property
    def key(self) -> str:
        return f"{self.run_name}-{self.fraction:.6g}"


@dataclass(frozen=True)
class TrialResult:
    """Accuracies are fractions. A trial that diverged or ran out of memory has a `failure`."""

    seconds: float
    failure: str | None = None
    val_accuracy: float = 0.0
    val_images: int = 0
    train_accuracy: float | None = None
    test_accuracy: float | None = None
    shifted_accuracy: float | None = None
    val_shifted_accuracy: float | None = None
    train_loss: float | None = None
    val_losses: Sequence[float] = ()  # by image, for the kinds "run" and "probe"
    # Kind "scores" only: the macro averages. Trials from before 0.11 have none.
    val_metrics: Mapping[str, float | None] = field(default_factory=dict)
    test_metrics: Mapping[str, float | None] = field(default_factory=dict)
    # Kind "run" only.
    summaries: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by split
    val_map: float | None = None
    test_map: float | None = None
    unlabeled_images: int = 0
    teacher_accuracy: float | None = None  # of a linear probe on the teacher's features
    teacher_losses: Sequence[float] = ()
    teacher_lead: Sequence[float] = ()  # the 95% interval of its accuracy minus the student's
    shortened: bool = False
    # Kind "probe" only. Its metrics are leave-one-out estimates on the training split.
    loss: float | None = None
    pass_seconds: float = 0.0  # of a forward pass over all training images
    # Kind "timing" only.
    latency_ms: float | None = None

    @property
    def accuracy(self) -> float:
        """The test accuracy if it was evaluated, else the validation accuracy."""
        return self.val_accuracy if self.test_accuracy is None else self.test_accuracy

    def get_metric(self, name: str) -> float | None:
        """Return an attribute, or a macro average on the split that `accuracy` is of."""
        macro_metrics = self.test_metrics or self.val_metrics
        return macro_metrics[name] if name in macro_metrics else getattr(self, name, None)


class TrialStore:
    """A directory with a JSON file per finished trial and a checkpoint per unfinished run."""

    def __init__(self, directory: Path, migration: ExperimentMigration | None = None) -> None:
        self.directory = directory
        self.migration = migration or ExperimentMigration()
        self._run_names: dict[str, str] = {}
        self._cache: dict[str, TrialResult] = {}

    @property
    def is_empty(self) -> bool:
        return not any(self.directory.glob("*.json"))

    def get(self, trial: Trial) -> TrialResult | None:
        """Return the stored result of `trial`, or None if it has not finished."""
        if trial.key not in self._cache and (path := self.get_result_path(trial)).exists():
            self._cache[trial.key] = TrialResult(**TRIAL.read(self.directory, path.name)["result"])
        return self._cache.get(trial.key)

    def __getitem__(self, trial: Trial) -> TrialResult:
        return self.get(trial) or self._cache[trial.key]

    def run_once(self, trial: Trial, train: Callable[[Trial], TrialResult]) -> None:
        """Store `train(trial)` unless `trial` has a result.

        Other workers block on the run's lock, which the OS releases if the process is killed.
        """
        with self._get_lock(trial):
            if self.get(trial) is None:
                self._write_result(trial, train(trial))

    def _write_result(self, trial: Trial, result: TrialResult) -> None:
        """Write `result`, and delete the checkpoint if the run cannot continue."""
        record = {"name": trial.name, "data": trial.data.name, "share": trial.fraction}
        record |= {"recipe": compute_identity(trial.recipe), "result": asdict(result)}
        TRIAL.write(self.directory, record, self.get_result_path(trial).name)
        if trial.fraction == 1 or result.failure:
            _delete_checkpoint(self.get_checkpoint_dir(trial))

    def get_result_path(self, trial: Trial) -> Path:
        key = f"{self._get_run_name(trial)}-{trial.fraction:.6g}"
        return self.directory / TRIAL.file.format(key)

    def get_checkpoint_dir(self, trial: Trial) -> Path:
        return self.directory / self._get_run_name(trial)

    def get_run_dir(self, trial: Trial) -> Path:
        return self.get_checkpoint_dir(trial) / re.sub(r"[^\w.]+", "-", trial.name)

    def get_maps_path(self, trial: Trial) -> Path:
        return self.directory / f"{self._get_run_name(trial)}-maps.npz"

    def is_locked(self, trial: Trial) -> bool:
        """Return whether a process holds the lock of `trial`, and so is running it."""
        with suppress(filelock.Timeout), self._get_lock(trial).acquire(blocking=False):
            return False
        return True

    def delete_checkpoints(self) -> None:
        """Delete the checkpoints that early-stopped candidates have left."""
        for path in self.directory.glob("*/"):
            if re.fullmatch("[0-9a-f]{20}", path.name):
                _delete_checkpoint(path)

    def _get_run_name(self, trial: Trial) -> str:
        if trial.run_name not in self._run_names:
            self._run_names[trial.run_name] = trial.compute_run_name(self.migration)
        return self._run_names[trial.run_name]

    def _get_lock(self, trial: Trial) -> filelock.BaseFileLock:
        return filelock.FileLock(self.directory / f".{self._get_run_name(trial)}.lock")


def _delete_checkpoint(directory: Path) -> None:
    """Delete the checkpoint in `directory`, and `directory` too if it is then empty."""
    with suppress(OSError):
        for name in (CHECKPOINT.file, PARTIAL_PREFIX + CHECKPOINT.file):
            (directory / name).unlink(missing_ok=True)
        directory.rmdir()
