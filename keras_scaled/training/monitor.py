"""Report a run's progress (terminal, history.csv, TensorBoard), and estimate its duration."""

import os
import statistics
import time
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tensorflow as tf

from keras_scaled.messages import create_progress_bar, print_status
from keras_scaled.report.tables import format_csv
from keras_scaled.storage import write_text
from keras_scaled.tasks.summary import describe_interval
from keras_scaled.training.input_pipeline import InputPipeline
from keras_scaled.training.optimizers import Schedule
from keras_scaled.training.step import Trainer, assign_variables, read_variables
from keras_scaled.training.strategy import describe_strategy

_WARMUP_STEPS, _TIMED_STEPS = 2, 3


class ProgressMonitor:
    """Prints and writes nothing unless it is `enabled`."""

    def __init__(self, directory: Path, schedule: Schedule, enabled: bool) -> None:
        self._directory = directory
        self._schedule = schedule
        self._enabled = enabled
        self.progress_bar = create_progress_bar(enabled)
        self._bar_id = self.progress_bar.add_task("Training", total=schedule.steps)
        self._writer = None
        if enabled and find_spec("tensorboard"):
            self._writer = tf.summary.create_file_writer(os.fsencode(directory / "tensorboard"))

    def log_message(self, message: str) -> None:
        if self._enabled:
            print_status(message)

    def log_step(self, step: int, loss: float) -> None:
        description = f"Training, loss {loss:.3f}"
        self.progress_bar.update(self._bar_id, completed=step, description=description)

    def log_epoch(self, row: Mapping[str, float], val_count: int) -> None:
        """Print a row of the history, and write it to TensorBoard."""
        name = f"Epoch {row['epoch']}/{self._schedule.epochs}" if row["epoch"] else "Linear probe"
        self.log_message(
            f"{name}: loss {row['loss']:.3f}, "
            f"accuracy {row['accuracy']:.1%}, validation loss {row['val_loss']:.3f}, "
            f"validation accuracy {row['val_accuracy']:.1%} "
            f"({describe_interval(row['val_accuracy'], val_count)}), {row['seconds']:.0f} s"
        )
        if self._writer is not None:
            with self._writer.as_default():
                for name in row.keys() - {"epoch"}:
                    tf.summary.scalar(name, row[name], step=int(row["epoch"]))
            self._writer.flush()

    def write_history(self, rows: Sequence[Mapping[str, float]]) -> None:
        if self._enabled and rows:
            write_text(self._directory / "history.csv", format_csv(rows))


def estimate_run(trainer: Trainer, pipeline: InputPipeline) -> dict[str, Any]:
    """Return the plan that `--dry-run` prints. `estimated_seconds` excludes validation."""
    first_seconds, step_seconds = time_steps(trainer, pipeline)
    schedule = Schedule(trainer.recipe, pipeline.steps_per_epoch)
    spec = trainer.recipe.get_spec(trainer.task.class_count)
    return {
        "recipe": trainer.recipe.to_dict(),
        "macs": spec.cost.macs,
        "params": spec.cost.params,
        "resolution": spec.image_size,
        "hardware": describe_strategy(trainer.strategy),
        "epochs": schedule.epochs,
        "steps": schedule.steps,
        "seconds_per_step": step_seconds,
        "estimated_seconds": first_seconds + step_seconds * schedule.steps,
    }


def time_steps(trainer: Trainer, pipeline: InputPipeline) -> tuple[float, float]:
    """Return the seconds of the first step, which traces, and of a later one. Undo the updates."""
    state = read_variables(trainer.state)
    learning_rate = Schedule(trainer.recipe, pipeline.steps_per_epoch).get_learning_rate(0)
    batches = pipeline.iterate_training(0, _WARMUP_STEPS + _TIMED_STEPS)
    seconds = []
    for step in range(_WARMUP_STEPS + _TIMED_STEPS):
        start_time = time.perf_counter()
        trainer.train_step(batches, step, learning_rate).numpy()
        seconds.append(time.perf_counter() - start_time)
    assign_variables(trainer.state, state)
    return seconds[0], statistics.median(seconds[_WARMUP_STEPS:])
