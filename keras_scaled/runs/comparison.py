"""Evaluate several runs on the same images, and test their differences."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from keras_scaled.errors import InputError
from keras_scaled.formats import RECIPE
from keras_scaled.messages import format_name_list, warn
from keras_scaled.models.cost import cost
from keras_scaled.recipe.files import read_recipe
from keras_scaled.runs.evaluate import load_run_split, predict_split
from keras_scaled.runs.metadata import load
from keras_scaled.runs.run import read_run
from keras_scaled.storage import Location
from keras_scaled.tasks.factory import restore_task
from keras_scaled.tasks.metrics import concatenate_evaluations
from keras_scaled.tasks.significance import compute_difference_interval, compute_mcnemar_p_value
from keras_scaled.tasks.summary import summarize_evaluation


def compare_runs(
    locations: Sequence[Location], data: Location | None, split: str | None, skip_unreadable: bool
) -> dict[str, Any]:
    """Return each run's metrics on the images that all have held out, and where they disagree.

    Every run but the first has a paired test against the first. `data` defaults to the first's.
    """
    runs = list(map(read_run, locations))
    if not runs:
        raise InputError("Give at least one run to evaluate.")
    source = data or read_recipe(runs[0].path / RECIPE.file).data
    splits = [load_run_split(run, source, split, skip_unreadable) for run in runs]
    names = reduce(np.intersect1d, [np.array(list(x.names)) for x in splits])
    if not len(names):
        raise InputError(
            f"No image of {source} is held out from all of "
            f"{format_name_list(str(run.path) for run in runs)}. Pass --data with new images."
        )
    if dropped_count := max(map(len, splits)) - len(names):
        warn(f"Left out {dropped_count:,} images that another of these runs has not held out.")
    summaries, hits, answers = [], [], []
    for run, run_split in zip(runs, splits, strict=True):
        rows = np.intersect1d(list(run_split.names), names, return_indices=True)[1]
        evaluation = concatenate_evaluations([predict_split(run, run_split)], rows)
        task = restore_task(len(run.class_names), run.thresholds)
        model_cost = cost(load(run))
        summary = {"run": str(run.path), "macs": model_cost.macs, "params": model_cost.params}
        summaries.append(summary | summarize_evaluation(task, evaluation, run.class_names))
        hits.append(evaluation.is_correct)
        answers.append(run.name_labels(evaluation.predictions))
    for summary, run_hits in zip(summaries[1:], hits[1:], strict=True):
        summary["difference"] = float(run_hits.mean() - hits[0].mean())
        summary["difference_interval"] = list(compute_difference_interval(run_hits, hits[0]))
        summary["p_value"] = compute_mcnemar_p_value(run_hits, hits[0])
    columns = zip(names.tolist(), run.name_labels(evaluation.labels), *answers, strict=True)
    disagreements = [
        {"file": name, "label": label, "predictions": predictions}
        for name, label, *predictions in columns
        if len(set(predictions)) > 1
    ]
    return {"images": len(names), "runs": summaries, "disagreements": disagreements}
