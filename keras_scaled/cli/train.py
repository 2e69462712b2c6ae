"""keras-scaled train."""

from pathlib import Path

from absl.flags import FlagValues

from keras_scaled.cli.command import (
    RECIPE_FLAGS,
    UNLABELED_FLAG,
    Command,
    get_single_source,
    parse_recipe_overrides,
)
from keras_scaled.cli.output import print_json
from keras_scaled.formats import MODEL, REPORT, SERVING
from keras_scaled.messages import format_duration
from keras_scaled.runs.run import Run


def _run_train(values: FlagValues, arguments: list[str]) -> None:
    """Train a recipe and print its results, or with --dry-run print its plan."""
    from keras_scaled.training.train import create_trainer, resolve_recipe, run_recipe

    overrides = parse_recipe_overrides("train", values, arguments)
    recipe = resolve_recipe(arguments[0], get_single_source(values), overrides)
    if values["dry-run"].value:
        from keras_scaled.recipe.files import to_toml
        from keras_scaled.runs.splits import load_splits
        from keras_scaled.training.cluster import read_cluster
        from keras_scaled.training.monitor import estimate_run
        from keras_scaled.training.strategy import create_strategy, translate_device_errors

        with translate_device_errors(cluster := read_cluster(recipe)):
            strategy = create_strategy(recipe, cluster)
            plan = estimate_run(*create_trainer(recipe, load_splits(recipe), strategy))
        if values.json:
            return print_json(plan)
        print(to_toml(recipe))
        print(
            f"{plan['params']:,} params and {plan['macs']:,} MACs at {recipe.get_spec().size_label}"
        )
        print(f"{plan['steps']:,} steps in {plan['epochs']:,} epochs, with {plan['hardware']}")
        estimate = format_duration(plan["estimated_seconds"])
        return print(f"{plan['seconds_per_step']:.3f} s a step: about {estimate}, plus validation")

    run = run_recipe(recipe, Path(arguments[0]).stem, values.out)
    if values.json:
        return print_json(run.result | {"path": str(run.path)})
    _print_accuracies(run)
    cv_map = (run.metrics or {}).get("cv", {}).get("mean_average_precision")
    precisions = {"Cross-validation": cv_map, "Validation": run.val_map, "Test": run.test_map}
    for split, precision in precisions.items():
        if precision is not None:
            print(f"{split + ' mAP':21}{precision:.2%}")
    print(f"Model                {run.path / MODEL}")
    print(f"Report               {run.path / REPORT}")
    return print(f"SavedModel           {run.path / SERVING / '1'}")


def _print_accuracies(run: Run) -> None:
    """Print each accuracy with its interval, which a run from before 0.11 does not have."""
    from keras_scaled.tasks.summary import describe_balance, describe_interval

    rows = (
        ("cv", "Cross-validation", run.cv_accuracy),
        ("val", "Validation accuracy", run.val_accuracy),
        ("test", "Test accuracy", run.test_accuracy),
    )
    for name, title, accuracy in rows:
        if accuracy is None:
            continue
        summary = (run.metrics or {}).get(name)
        details = [describe_interval(accuracy, summary["images"])] if summary else []
        details += [run.describe_best_epoch()] * (name == "val")
        print(f"{title:21}{accuracy:.2%}" + f" ({'; '.join(details)})" * bool(details))
        if summary and (balance := describe_balance(summary)):
            print(f"{'':21}{balance}")


_USAGE = "RECIPE [--data=SOURCE] [--unlabeled=DIR] [--out=RUN] [--set=key=value ...] [--dry-run]"
TRAIN = Command("Train a recipe, or resume it.", _USAGE, _run_train, RECIPE_FLAGS | UNLABELED_FLAG)
