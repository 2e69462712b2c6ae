"""The training loop: epochs, validation, checkpoints and early stopping."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_scaled.errors import Diverged, InputError, Interrupted
from keras_scaled.process import is_cpu_only
from keras_scaled.recipe.schema import Recipe
from keras_scaled.runs.checkpoint import (
    Checkpoint,
    TrainingProgress,
    read_checkpoint,
    write_checkpoint,
)
from keras_scaled.tasks.metrics import Evaluation
from keras_scaled.tasks.significance import PairedDifference
from keras_scaled.tasks.summary import MACRO_METRICS, compute_macro_metrics
from keras_scaled.training.head_fitting import (
    FeatureSample,
    collect_sample,
    extract_sample,
    fit_head,
    interpolate_weights,
    replace_head,
    should_refit_head,
)
from keras_scaled.training.input_pipeline import InputPipeline
from keras_scaled.training.monitor import ProgressMonitor
from keras_scaled.training.optimizers import Schedule
from keras_scaled.training.step import (
    BATCH_NORM_STEPS,
    BatchOutputs,
    Trainer,
    assign_variables,
    read_variables,
)

# Reading a result synchronizes an accelerator with the host, so it is done once in this many steps.
_ACCELERATOR_SYNC_STEPS = 20
# Training seldom corrects half of a linear probe's errors, and five corrections could be chance.
MIN_PROBE_ERRORS = 12


class LoopOptions(NamedTuple):
    """Where a run is stored, when this process began it (`time.monotonic`), and what it writes.

    Only the chief worker writes checkpoints. `verbose` enables the `ProgressMonitor`. With
    `is_probe_final`, `probe_first` keeps its probe whatever validation shows.
    """

    directory: Path
    start_time: float
    is_chief: bool = True
    verbose: bool = False
    is_probe_final: bool = False


class TrainingResult(NamedTuple):
    """The result of `train_model`.

    Attributes:
        progress: the history and the best epoch.
        val_accuracy: that of the model's final weights, before any decision rule is fitted.
        start_time: on the monotonic clock, less the time spent before the run was resumed.
        train_sample: the training images' features under the final weights, if they are known.
    """

    progress: TrainingProgress
    val_accuracy: float
    start_time: float
    train_sample: FeatureSample | None = None

    def get_elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time


class _Candidate(NamedTuple):
    """Weights to validate, or None for the current ones, and any training features under them."""

    weights: list[np.ndarray] | None
    train_sample: FeatureSample | None = None


def train_model(
    recipe: Recipe,
    trainer: Trainer,
    pipeline: InputPipeline,
    options: LoopOptions,
    fraction: float = 1,
) -> TrainingResult:
    """Train from the checkpoint in `options.directory`, and restore the best epoch's weights.

    With a `fraction` below 1, stop after that fraction of the steps and validate the current
    weights. A later call resumes, and ends with the same weights as an uninterrupted run.
    """
    schedule = Schedule(recipe, pipeline.steps_per_epoch)
    stop_step = math.ceil(fraction * schedule.steps)
    loop = TrainingLoop(trainer, pipeline, schedule, options)
    loop.run_until(stop_step)
    if fraction < 1:
        batches = pipeline.iterate_training(stop_step, stop_step + BATCH_NORM_STEPS)
        trainer.recompute_batch_norm_statistics(batches)
        return TrainingResult(loop.progress, loop.validate().accuracy, loop.start_time)
    assign_variables(trainer.weights, loop.best_weights)
    val_accuracy = loop.progress.best["val_accuracy"]
    train_sample = loop.train_sample
    if not (train_sample or loop.progress.best_epoch):  # The run was resumed after its probe.
        train_sample = extract_sample(trainer, pipeline, "train")
    return TrainingResult(loop.progress, val_accuracy, loop.start_time, train_sample)


class TrainingLoop:
    """Runs the trainer's steps. Creating it restores the checkpoint or initializes the head."""

    def __init__(
        self, trainer: Trainer, pipeline: InputPipeline, schedule: Schedule, options: LoopOptions
    ) -> None:
        self._trainer = trainer
        self._pipeline = pipeline
        self._schedule = schedule
        self._options = options
        self._recipe = schedule.recipe
        self._monitor = ProgressMonitor(options.directory, schedule, options.verbose)
        checkpoint = read_checkpoint(options.directory)
        self.progress = checkpoint.progress if checkpoint else TrainingProgress()
        self.best_weights = checkpoint.best if checkpoint else []
        self.train_sample: FeatureSample | None = None  # under `best_weights`, if it is known
        self.start_time = options.start_time - self.progress.seconds
        step = self.progress.step
        max_step, negated_min_step = trainer.all_reduce_max([step, -step])
        if max_step != -negated_min_step:
            raise InputError(
                f"The workers see different checkpoints: {options.directory} must be shared."
            )
        # A checkpoint lacks the initial weights, so a warm start's head is fitted on resuming too.
        self._is_warm_start = trainer.model.known_classes.any()
        if self._is_warm_start or not checkpoint:
            self._initialize_head_and_projection()
        is_averaged = self._is_warm_start or (self._recipe.weights and should_refit_head(pipeline))
        # Cross-validation makes no choice on a fold, so that its predictions stay held out.
        is_averaged = is_averaged and not self._recipe.fold_count
        self._initial_weights = read_variables(trainer.weights) if is_averaged else None
        if checkpoint:
            trainer.restore_state(checkpoint.state, step)
            self.train_sample = None
            self._monitor.log_message(f"Resuming at step {step} of {schedule.steps}.")
            self._monitor.write_history(self.progress.rows)
        self._is_probe_final = False
        if self._recipe.probe_first and not checkpoint:
            self._validate_probe()
        self._checkpoint_time = time.monotonic()

    def run_until(self, stop_step: int) -> None:
        """Train until `stop_step` or early stopping, and write a checkpoint there."""
        progress = self.progress
        if self._is_finished(stop_step):
            return
        sync_steps = 1 if is_cpu_only() else _ACCELERATOR_SYNC_STEPS
        batches = self._pipeline.iterate_training(progress.step, stop_step)
        with _defer_signals() as signals, self._monitor.progress_bar:
            while not self._is_finished(stop_step):
                epoch_end = (len(progress.history) + 1) * self._schedule.steps_per_epoch
                epoch_end = min(epoch_end, self._schedule.steps)
                self._run_steps(batches, min(epoch_end, stop_step, progress.step + sync_steps))
                self._synchronize(progress.step == epoch_end, progress.step == stop_step, signals)

    def validate(self, weights: list[np.ndarray] | None = None) -> Evaluation:
        """Evaluate `weights`, or the current weights, on the validation split."""
        evaluation = self._trainer.evaluate(self._pipeline.iterate_split("val"), weights=weights)
        self._check_finite("validation loss", evaluation.losses)
        return evaluation

    def _initialize_head_and_projection(self) -> None:
        """Fit the head and the distillation projection, in one pass over the training split."""
        trainer = self._trainer
        sample_indices = trainer.teacher.sample_indices if trainer.teacher else np.empty(0)
        sample_features = []

        def iterate_outputs() -> Iterator[BatchOutputs]:
            for batch in trainer.run_inference(self._pipeline.iterate_split("train")):
                sample_features.append(batch.features[np.isin(batch.indices, sample_indices)])
                yield batch

        def is_sample_incomplete(_: BatchOutputs) -> bool:
            return sum(map(len, sample_features)) < len(sample_indices)

        has_new_classes = not trainer.model.known_classes.all()
        if self._recipe.probe_first or (self._recipe.fit_head and has_new_classes):
            self.train_sample = sample = collect_sample(trainer, iterate_outputs())
            head = fit_head(trainer, sample, is_fine_tuned=False)
            assign_variables(trainer.model.head_weights, head)
        elif trainer.teacher:
            list(takewhile(is_sample_incomplete, iterate_outputs()))
        if trainer.teacher and trainer.projection:
            targets = trainer.teacher.pool_sample_features()
            trainer.projection.fit(np.concatenate(sample_features), targets)

    def _validate_probe(self) -> None:
        """Record the linear probe as epoch 0, and decide whether validation could show a gain."""
        trainer, progress = self._trainer, self.progress
        kernel, bias = read_variables(trainer.model.head_weights)
        assert self.train_sample
        features, labels = self.train_sample
        train = trainer.task.evaluate_logits(labels, features @ kernel + bias)
        val = self.validate()
        progress.probe = self._create_row(0, train.loss, train.accuracy, val, learning_rate=0.0)
        progress.probe_losses = val.losses.tolist()
        self.best_weights = read_variables(trainer.weights)
        self._monitor.write_history(progress.rows)
        self._monitor.log_epoch(progress.probe, len(val.labels))
        error_count = int(np.sum(~val.is_correct))
        self._is_probe_final = self._options.is_probe_final or error_count < MIN_PROBE_ERRORS
        if self._is_probe_final and not self._options.is_probe_final:
            self._monitor.log_message(
                f"It misses {error_count} of {len(val.labels):,} validation images, too few to "
                "show that fine-tuning helps, so it is kept. Set probe_first=false to fine-tune."
            )

    def _is_finished(self, stop_step: int) -> bool:
        epochs_since_best = len(self.progress.history) - self.progress.best_epoch
        patience = self._recipe.patience
        is_stopped_early = bool(patience and epochs_since_best >= patience)
        return self._is_probe_final or is_stopped_early or self.progress.step >= stop_step

    def _run_steps(self, batches: Iterator[object], stop_step: int) -> None:
        progress = self.progress
        steps = range(progress.step, stop_step)
        get_rate = self._schedule.get_learning_rate
        metrics = [self._trainer.train_step(batches, step, get_rate(step)) for step in steps]
        totals = np.array(metrics, np.float64).sum(0)
        progress.step = stop_step
        self._check_finite("loss", totals)
        progress.epoch_totals = (totals + progress.epoch_totals).tolist()
        self._monitor.log_step(stop_step, totals[0] / len(steps))

    def _synchronize(self, is_epoch_end: bool, is_last_step: bool, signals: list[int]) -> None:
        """End the epoch, save or stop, as needed. These are collective, so the workers agree."""
        is_due = time.monotonic() - self._checkpoint_time >= 60 * self._recipe.checkpoint_minutes
        signum, should_save = self._trainer.all_reduce_max([max(signals, default=0), int(is_due)])
        if not (is_epoch_end or is_last_step or should_save or signum):
            return
        self._trainer.sync_batch_norm_statistics()
        if is_epoch_end:
            self._end_epoch()
        self._save_checkpoint()
        if is_epoch_end:
            self._monitor.write_history(self.progress.rows)
            self._monitor.log_epoch(
                self.progress.history[-1], len(self._pipeline.data.splits["val"])
            )
        if signum:
            raise Interrupted(
                f"Stopped at step {self.progress.step}, with a checkpoint in "
                f"{self._options.directory}. Run the same command to resume.",
                signum,
            )

    def _end_epoch(self) -> None:
        """Validate the candidate weights, add a row to the history, and track the best epoch."""
        progress = self.progress
        candidates = [(self.validate(x.weights), x) for x in self._list_candidates()]
        evaluation, (weights, train_sample) = min(candidates, key=lambda pair: pair[0].loss)
        step_count = progress.step - len(progress.history) * self._schedule.steps_per_epoch
        loss, accuracy = (total / step_count for total in progress.epoch_totals)
        learning_rate = self._schedule.get_learning_rate(progress.step - 1)
        row = self._create_row(len(progress.history) + 1, loss, accuracy, evaluation, learning_rate)
        progress.history.append(row)
        progress.epoch_totals = [0.0, 0.0]
        if self._is_new_best(row, evaluation):
            progress.best_epoch = len(progress.history)
            self.best_weights = weights or read_variables(self._trainer.weights)
            self.train_sample = train_sample

    def _is_new_best(self, row: dict[str, float], val: Evaluation) -> bool:
        """Return whether an epoch beats the best so far. It must clearly beat a linear probe."""
        progress = self.progress
        if progress.probe and not progress.best_epoch:
            gain = PairedDifference.estimate(progress.probe_losses, val.losses)
            return gain.exceeds_standard_error
        return not self.best_weights or self._rank_epoch(row) > self._rank_epoch(progress.best)

    def _create_row(
        self, epoch: int, loss: float, accuracy: float, val: Evaluation, learning_rate: float
    ) -> dict[str, float]:
        macro_metrics = {}
        if (name := self._monitored_metric) in MACRO_METRICS:
            value = compute_macro_metrics(self._trainer.task, val)[name]
            macro_metrics[f"val_{name}"] = value or 0.0
        return {
            "epoch": epoch,
            "loss": loss,
            "accuracy": accuracy,
            "val_loss": val.loss,
            "val_accuracy": val.accuracy,
            **macro_metrics,
            "learning_rate": learning_rate,
            "seconds": round(time.monotonic() - self.start_time, 2),
        }

    def _list_candidates(self) -> list[_Candidate]:
        """Return the weights to validate after an epoch."""
        trainer = self._trainer
        ema_weights = read_variables(trainer.ema_weights) or None
        has_new_head = self._recipe.fit_head and self.progress.step == self._schedule.steps
        if not (self._is_warm_start or has_new_head):
            return [_Candidate(ema_weights)]
        options = [ema_weights or read_variables(trainer.weights)]
        if self._initial_weights:
            # Fine-tuning on a few images adds noise to what the initial weights knew. Their
            # midpoint with the current ones is then better than either end, as in WiSE-FT.
            options.append(interpolate_weights(self._initial_weights, options[0], 0.5))
        if self._is_warm_start:
            return list(map(_Candidate, options))
        # The features have changed faster than gradient descent could adapt the head.
        return [_Candidate(*replace_head(trainer, self._pipeline, x)) for x in options]

    def _rank_epoch(self, row: dict[str, float]) -> tuple[float, float]:
        """Return a sort key for a row of the history, by the recipe's `monitor`. Higher wins."""
        if (name := self._monitored_metric) == "last":
            return row["epoch"], 0
        return 0 if name == "loss" else row.get(f"val_{name}", 0), -row["val_loss"]

    @property
    def _monitored_metric(self) -> str:
        if self._recipe.fold_count:
            return "last"
        is_balanced = self._recipe.monitor == "accuracy" and self._trainer.task.class_weights
        return "balanced_accuracy" if is_balanced else self._recipe.monitor

    def _save_checkpoint(self) -> None:
        state = read_variables(self._trainer.state)
        self._check_finite("weights", *state)
        self.progress.seconds = time.monotonic() - self.start_time
        if self._options.is_chief:
            checkpoint = Checkpoint(self.progress, state, self.best_weights)
            write_checkpoint(self._options.directory, checkpoint)
        self._checkpoint_time = time.monotonic()

    def _check_finite(self, name: str, *arrays: np.ndarray) -> None:
        if not all(np.isfinite(array).all() for array in arrays):
            raise Diverged(
                f"Training diverged at step {self.progress.step}: NaN or infinity in the {name}.",
                f"Any earlier checkpoint in {self._options.directory} is intact. "
                "Start a new run with a lower learning_rate or a longer warm-up.",
            )


@contextmanager
def _defer_signals() -> Iterator[list[int]]:
    """Record SIGINT and SIGTERM so that the step can finish. A second signal is not deferred."""
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {x: signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM) if is_main}

    def restore_handlers() -> None:
        for signum, handler in handlers.items():
            signal.signal(signum, signal.SIG_DFL if handler is None else handler)

    def record_signal(signum: int, _: object) -> None:
        received.append(signum)
        restore_handlers()

    for signum in handlers:
        signal.signal(signum, record_signal)
    try:
        yield received
    finally:
        restore_handlers()
