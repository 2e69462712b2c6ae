"""Resolve what a recipe optimizes on its data: plain or balanced accuracy, and minimum recalls."""

from keras_scaled.data.labels import count_per_class
from keras_scaled.data.loading import Data
from keras_scaled.data.records import CachedSplit
from keras_scaled.data.sources.names import match_class_name
from keras_scaled.data.splits.partition import describe_imbalance, report_imbalance
from keras_scaled.errors import InputError
from keras_scaled.messages import format_name_list, warn
from keras_scaled.recipe.schema import Recipe
from keras_scaled.tasks.base import Task
from keras_scaled.tasks.factory import create_task
from keras_scaled.tasks.metrics import MAX_RANKED_CLASSES

BALANCED_OBJECTIVE_RATIO = 3
"""From this ratio of the largest class to the smallest, "auto" means balanced accuracy."""


def create_recipe_task(recipe: Recipe, data: Data) -> Task:
    """Return the task of `data`, with class weights if the recipe aims for balanced accuracy."""
    task = create_task(data)
    return task.balance_classes(data.splits["train"].labels) if _is_balanced(recipe, data) else task


def resolve_min_recall(recipe: Recipe, class_names: list[str]) -> dict[int, float]:
    """Return the recipe's `min_recall` by class index."""
    indices = {name: index for index, name in enumerate(class_names)}
    resolved = {}
    for name, recall in (recipe.min_recall or {}).items():
        if not (match := match_class_name(name, indices)):
            raise InputError(
                f"min_recall names '{name}', but the classes are {format_name_list(class_names)}."
            )
        resolved[indices[match]] = recall
    return resolved


def check_objective(recipe: Recipe, data: Data) -> None:
    """Refuse settings that `data` cannot meet, and say how uneven classes are treated."""
    resolve_min_recall(recipe, data.class_names)
    train = data.splits["train"]
    is_cached = isinstance(train, CachedSplit)
    if recipe.objective == "balanced_accuracy" and (data.multi_label or not is_cached):
        raise InputError(
            'objective = "balanced_accuracy" needs single-label data that is not streamed.'
        )
    if recipe.fold_count and not is_cached:
        raise InputError("Streamed data cannot be divided into folds: leave out folds.")
    is_ranked = data.multi_label or len(data.class_names) <= MAX_RANKED_CLASSES
    if recipe.monitor in ("roc_auc", "average_precision") and not is_ranked:
        raise InputError(f"monitor = {recipe.monitor} takes at most {MAX_RANKED_CLASSES} classes.")
    if recipe.objective == "auto" and _is_balanced(recipe, data):
        warn(
            f"{describe_imbalance(data.class_names, train.labels)} So the model aims for balanced "
            "accuracy, and scores as if all were equally common. For plain accuracy, set "
            "objective=accuracy."
        )
    elif is_cached and not (recipe.balance or _is_balanced(recipe, data)):
        report_imbalance(data.class_names, train.labels)


def _is_balanced(recipe: Recipe, data: Data) -> bool:
    train = data.splits["train"]
    if recipe.objective != "auto":
        return recipe.objective == "balanced_accuracy"
    if not recipe.refit_head or data.multi_label or not isinstance(train, CachedSplit):
        return False
    counts = count_per_class(train.labels, len(data.class_names))
    return bool(counts.max() >= BALANCED_OBJECTIVE_RATIO * counts[counts > 0].min())
