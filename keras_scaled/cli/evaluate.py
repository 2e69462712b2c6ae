"""keras-scaled evaluate, for one run or for several side by side."""

from typing import Any

from absl.flags import FlagValues

from keras_scaled.cli.command import SKIP_FLAG, Command, check_argument_count
from keras_scaled.cli.output import print_json, print_table
from keras_scaled.messages import format_millions, format_percent
from keras_scaled.runs.run import read_run

_CLASS_METRICS = {
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "roc_auc": "ROC AUC",
    "average_precision": "average precision",
}
_MAX_DISAGREEMENTS = 20
_SIGNIFICANCE_LEVEL = 0.05


def _run_evaluate(values: FlagValues, arguments: list[str]) -> None:
    """Print a run's metrics or a comparison of runs, or their JSON with --json."""
    check_argument_count(arguments, "one or more run directories", 1)
    runs = list(map(read_run, arguments))
    from keras_scaled.runs.evaluate import evaluate

    is_single = len(runs) == 1
    options = values.data, values.split, bool(values.skip_unreadable)
    result = evaluate(runs[0] if is_single else runs, *options)
    if values.json:
        return print_json(result)
    return _print_metrics(result) if is_single else _print_comparison(result)


def _print_metrics(result: dict[str, Any]) -> None:
    """Print the table of classes, and a summary."""
    from keras_scaled.tasks.summary import describe_balance

    is_multi_label = "mean_average_precision" in result
    columns = ["class", *_CLASS_METRICS.values(), "images", *["threshold"] * is_multi_label]
    rows = [
        [name, *(format_percent(metrics[key], "-") for key in _CLASS_METRICS), metrics["support"]]
        + [metrics.get("threshold")] * is_multi_label
        for name, metrics in result["classes"].items()
    ]
    print_table(columns, rows)
    interval = f"(95% interval {_format_interval(result['interval'])})"
    if is_multi_label:
        print(
            f"\nMean average precision {format_percent(result['mean_average_precision'])} on "
            f"{result['images']:,} images, of which {result['accuracy']:.2%} have every label "
            f"right {interval}"
        )
    else:
        print(f"\nAccuracy {result['accuracy']:.2%} on {result['images']:,} images {interval}")
    if balance := describe_balance(result):
        print(balance)
    if "sure_share" in result:
        print(
            f"Sure of {result['sure_share']:.1%}, and right on "
            f"{format_percent(result['sure_accuracy'])} of those. "
            f"Calibration error {result['calibration_error']:.3f}"
        )


def _print_comparison(result: dict[str, Any]) -> None:
    """Print the table of runs, each paired test, and the first images on which the runs differ."""
    runs, disagreements = result["runs"], result["disagreements"]
    columns = "run", "MACs", "params", "accuracy", "95% interval", "balanced accuracy", "F1"
    rows = [
        [x["run"], format_millions(x["macs"]), format_millions(x["params"])]
        + [f"{x['accuracy']:.2%}", _format_interval(x["interval"])]
        + [format_percent(x[key], "-") for key in ("balanced_accuracy", "f1")]
        for x in runs
    ]
    print_table(columns, rows)
    print(f"\nOn the same {result['images']:,} images:")
    for run in runs[1:]:
        low, high = (100 * bound for bound in run["difference_interval"])
        is_significant = run["p_value"] < _SIGNIFICANCE_LEVEL / (len(runs) - 1)  # Bonferroni
        print(
            f"{run['run']} differs from {runs[0]['run']} by {100 * run['difference']:+.1f} points "
            f"of accuracy (95% interval {low:+.1f} to {high:+.1f}), which is "
            f"{'not ' * (not is_significant)}significant (McNemar's p = {run['p_value']:.2g})."
        )
    print(f"They differ on {len(disagreements):,} images.")
    if shown := disagreements[:_MAX_DISAGREEMENTS]:
        print()
        rows = [[x["file"], x["label"], *x["predictions"]] for x in shown]
        print_table(["image", "label", *(x["run"] for x in runs)], rows)
    if len(disagreements) > len(shown):
        print("--json lists all of them.")


def _format_interval(bounds: list[float]) -> str:
    return " to ".join(map(format_percent, bounds))


EVALUATE = Command(
    "Measure a run's accuracy on labeled images, or compare several runs.",
    "RUN [RUN...] [--data=SOURCE] [--split=NAME]",
    _run_evaluate,
    {
        "data": ("string", "Labeled images. By default, the first run's own data."),
        "split": ("string", "train, val, test or all. By default test, or all not trained on."),
        **SKIP_FLAG,
    },
)
