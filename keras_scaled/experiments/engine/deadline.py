"""Shorten a run's schedule to meet a deadline, based on its measured step time."""

import math
import time
from pathlib import Path

from keras_scaled.formats import CHECKPOINT, RECIPE
from keras_scaled.recipe.files import read_recipe
from keras_scaled.recipe.schema import Recipe
from keras_scaled.training.input_pipeline import InputPipeline
from keras_scaled.training.monitor import time_steps
from keras_scaled.training.optimizers import Schedule
from keras_scaled.training.step import Trainer

# Evaluating a batch takes about this fraction of a training step's time.
_EVAL_RATIO = 0.35
# Tracing the evaluation graphs and saving the run take about this multiple of the first step.
_FINISH_RATIO = 5.0
_SAFETY_FACTOR = 1.1


def shorten_recipe(
    trainer: Trainer, pipeline: InputPipeline, directory: Path, deadline: float
) -> Recipe:
    """Return the trainer's recipe, with fewer steps if it would miss the monotonic `deadline`."""
    recipe = trainer.recipe
    steps = planned_steps = Schedule(recipe, pipeline.steps_per_epoch).steps
    if (directory / CHECKPOINT.file).exists():  # A resumed run keeps its length.
        steps = read_recipe(directory / RECIPE.file).steps or planned_steps
    elif deadline < math.inf:
        steps = _count_affordable_steps(trainer, pipeline, deadline)
    changes = {"steps": steps, "epochs": None}
    return recipe.model_copy(update=changes) if steps < planned_steps else recipe


def _count_affordable_steps(trainer: Trainer, pipeline: InputPipeline, deadline: float) -> int:
    """Return how many training steps, with their validation, fit before `deadline`."""
    first_seconds, step_seconds = time_steps(trainer, pipeline)
    batches = {name: len(x) / trainer.recipe.batch_size for name, x in pipeline.data.splits.items()}
    extra_batches = batches.get("test", 0) + 2 * batches["train"] * trainer.recipe.fit_head
    overhead = _FINISH_RATIO * min(first_seconds, 10) + _EVAL_RATIO * step_seconds * extra_batches
    step_cost = step_seconds * (1 + _EVAL_RATIO * batches["val"] / batches["train"])
    remaining = deadline - time.monotonic() - overhead
    return max(1, math.floor(remaining / (_SAFETY_FACTOR * step_cost)))
