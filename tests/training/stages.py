"""The first stages of a run, for tests that drive the trainer directly."""

import time

from keras_scaled.recipe.files import read_recipe
from keras_scaled.runs.splits import load_splits
from keras_scaled.training.cluster import SINGLE_WORKER
from keras_scaled.training.loop import LoopOptions, TrainingLoop, train_model
from keras_scaled.training.optimizers import Schedule
from keras_scaled.training.step import read_variables
from keras_scaled.training.strategy import create_strategy
from keras_scaled.training.train import create_trainer


def build_trainer(location, **overrides):
    """Return the trainer and the input pipeline of a recipe."""
    recipe = read_recipe(location, overrides)
    return create_trainer(recipe, load_splits(recipe), create_strategy(recipe, SINGLE_WORKER))


def create_loop(trainer, pipeline, directory):
    """Return a loop that has initialized the head and the projection, and has run no step."""
    schedule = Schedule(trainer.recipe, pipeline.steps_per_epoch)
    return TrainingLoop(trainer, pipeline, schedule, LoopOptions(directory, time.monotonic()))


def run_training(trainer, pipeline, directory, fraction=1):
    options = LoopOptions(directory, time.monotonic())
    return train_model(trainer.recipe, trainer, pipeline, options, fraction)


def run_steps(trainer, pipeline, step_count, learning_rate=0.05):
    """Return the weights after `step_count` steps at a constant learning rate."""
    batches = pipeline.iterate_training(0, step_count)
    for step in range(step_count):
        trainer.train_step(batches, step, learning_rate)
    return read_variables(trainer.weights)
