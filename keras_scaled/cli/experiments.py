"""keras-scaled audit, pick, search, compare and study."""

from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from absl.flags import FlagValues

import keras_scaled
from keras_scaled.cli.command import (
    RECIPE_FLAGS,
    UNLABELED_FLAG,
    Command,
    check_argument_count,
    get_single_source,
    parse_overrides,
    parse_recipe_overrides,
)
from keras_scaled.cli.output import print_json, print_table
from keras_scaled.errors import InputError
from keras_scaled.formats import REPORT
from keras_scaled.messages import format_duration

if TYPE_CHECKING:
    from keras_scaled.experiments.engine.result import ExperimentResult


def _run_experiment(kind: str, values: FlagValues, arguments: list[str]) -> None:
    """Run the experiment `kind`, or with --dry-run print its plan and estimated duration."""
    from keras_scaled.experiments.engine.experiment import Experiment

    settings = parse_recipe_overrides(kind, values, arguments)
    planner = getattr(import_module(f"keras_scaled.experiments.{kind}.plan"), f"plan_{kind}")
    data = values.data if kind == "study" else get_single_source(values)
    experiment = Experiment(planner, arguments[0], data, values.out, settings)
    if not values["dry-run"].value:
        return _print_result(experiment.run(), values)
    plan = experiment.estimate()
    if values.json:
        return print_json(plan)
    progress = f", of which {plan['done']} are done" * bool(plan["done"])
    total = f"{plan['trials']} trials{progress}: about {format_duration(plan['estimated_seconds'])}"
    return print(*plan["plan"], total, sep="\n")


def _run_pick(values: FlagValues, arguments: list[str]) -> None:
    if arguments:
        raise InputError(f"pick takes no recipe. Give the data as a flag: --data={arguments[-1]}")
    flags = ("macs", "params", "latency_ms", "minutes", "out")
    options: dict[str, Any] = {key: values[key].value for key in flags}
    options["format"] = values.format or "savedmodel"
    settings = parse_overrides(values)
    if reserved := settings.keys() & {"data", *options}:
        raise InputError(f"{min(reserved)} is a flag of its own: pass --{min(reserved)}=VALUE.")
    _print_result(keras_scaled.pick(get_single_source(values) or "", **options, **settings), values)


def _run_audit(values: FlagValues, arguments: list[str]) -> None:
    check_argument_count(
        arguments := [*arguments, *(values.data or ())], "one source, such as a directory", 1, 1
    )
    _print_result(keras_scaled.audit(arguments[0], values.out or None), values)


def _run_search(values: FlagValues, arguments: list[str]) -> None:
    _run_experiment("search", values, arguments or ["search-photos"] * bool(values.data))


def _run_study(values: FlagValues, arguments: list[str]) -> None:
    """Analyze the --results file if there is one, and otherwise train the study's recipe."""
    if values.results == "":
        raise InputError("--results is empty: name a CSV file of errors.")
    if values.results is not None:
        if arguments or any(values[flag].value for flag in RECIPE_FLAGS.keys() - {"out"}):
            raise InputError("--results trains nothing: it takes only --reference and --out.")
        result = keras_scaled.analyse(values.results, values.out or None, values.reference)
        return _print_result(result, values)
    if arguments and arguments[0].lower().endswith(".csv"):
        raise InputError(f"Give a file of errors as a flag: study --results={arguments[0]}")
    if values.reference is not None:
        raise InputError("--reference is for --results. Here the first --data is the reference.")
    return _run_experiment("study", values, arguments)


def _print_result(result: "ExperimentResult", values: FlagValues) -> None:
    """Print an experiment's tables, summary and output paths, or its JSON with --json."""
    if values.json:
        return print_json(result.result | {"path": str(result.path)})
    for table in result.tables:
        print_table(*table)
        print()
    files = (result.path / name for name in (*result.directories, *result.files, REPORT))
    return print(result.answer, *result.notes, "", *files, sep="\n")


_USAGE = "[--out=DIR] [--set=key=value ...] [--dry-run]"
AUDIT = Command(
    "Find wrong labels, duplicates, leaks, outliers and unreadable files.",
    "SOURCE [--out=DIR]",
    _run_audit,
    {"data": ("multi_string", "Another way to give the source."), "out": RECIPE_FLAGS["out"]},
)
PICK = Command(
    "Train the best model within a budget.",
    "--data=SOURCE [--unlabeled=DIR] [--macs=|--params=|--latency_ms=] [--format=] [--minutes=] "
    "[--out=DIR]",
    _run_pick,
    {
        "macs": ("string", "The most multiply-adds for one image, such as 130M."),
        "params": ("string", "The most trainable weights, such as 2M."),
        "latency_ms": ("float", "The longest time for one image, on this machine."),
        "format": ("string", "The export to time and write: savedmodel (default), litert or onnx."),
        "minutes": ("float", "How long it may take."),
        **{name: flag for name, flag in RECIPE_FLAGS.items() if name != "dry-run"},
        **UNLABELED_FLAG,
    },
)
SEARCH = Command(
    "Find alpha, beta and gamma on your data.",
    f"[RECIPE] [--data=SOURCE] [--exhaustive] {_USAGE}",
    _run_search,
    {**RECIPE_FLAGS, "exhaustive": ("bool", "Train every candidate in full.")},
)
COMPARE = Command(
    "Train named variants over seeds, and tabulate them.",
    f"RECIPE [--data=SOURCE] {_USAGE}",
    partial(_run_experiment, "compare"),
    RECIPE_FLAGS,
)
STUDY = Command(
    "Test whether a ranking of architectures carries over between data sets.",
    f"RECIPE --data=REFERENCE --data=SOURCE ... {_USAGE}\n"
    "   or: keras-scaled study --results=ERRORS.csv [--reference=NAME] [--out=DIR]",
    _run_study,
    {
        **RECIPE_FLAGS,
        "results": ("string", "Analyze this CSV file of errors, with no training."),
        "reference": ("string", "Its reference data set. By default the first."),
    },
)
