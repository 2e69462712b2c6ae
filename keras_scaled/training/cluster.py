"""Parse TF_CONFIG for multi-worker training, without importing TensorFlow."""

import json
import os
from dataclasses import dataclass

from keras_scaled.errors import InputError
from keras_scaled.recipe.schema import Recipe


@dataclass(frozen=True)
class Cluster:
    worker_count: int = 1
    is_chief: bool = True


SINGLE_WORKER = Cluster()


def read_cluster(recipe: Recipe) -> Cluster:
    """Return the cluster in TF_CONFIG if the recipe's strategy uses it, or else one worker."""
    text = os.environ.get("TF_CONFIG", "").strip()
    cluster = SINGLE_WORKER
    if text and recipe.strategy in ("auto", "multi_worker"):
        try:
            cluster = _parse_config(config) if (config := json.loads(text)) else SINGLE_WORKER
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InputError(
                'TF_CONFIG must be JSON like {"cluster": {"worker": ["host1:2222", "host2:2222"]}, '
                '"task": {"type": "worker", "index": 0}}, with this task in the cluster.'
            ) from None
    if recipe.strategy == "multi_worker" and cluster.worker_count < 2:
        raise InputError(
            'strategy = "multi_worker" needs TF_CONFIG to name two workers or more. '
            "For this machine alone, pass --set=strategy=auto."
        )
    return cluster


def _parse_config(config: dict) -> Cluster:
    jobs, task = config["cluster"], config["task"]
    tasks = [(job, index) for job in ("chief", "worker") for index in range(len(jobs.get(job, ())))]
    return Cluster(len(tasks), is_chief=tasks.index((task["type"], int(task["index"]))) == 0)
