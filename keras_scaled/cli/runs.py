"""Commands that use a finished run. Arguments are validated before TensorFlow is imported."""

import re
from contextlib import nullcontext
from itertools import takewhile
from operator import itemgetter
from pathlib import Path
from typing import Any

from absl.flags import FlagValues

from keras_scaled.cli.command import Command, check_argument_count
from keras_scaled.cli.csv_output import PredictionCsvWriter
from keras_scaled.cli.output import print_json, print_results
from keras_scaled.errors import InputError
from keras_scaled.exporters.registry import FORMATS, check_options
from keras_scaled.formats import RECIPE
from keras_scaled.runs.run import read_run
from keras_scaled.validation import check_choice, check_count


def _run_predict(values: FlagValues, arguments: list[str]) -> None:
    """Print a prediction for each image, and write them to --csv if it is given."""
    check_argument_count(arguments, "a run directory, then images or directories of them", 2)
    from keras_scaled.data.decode.listing import find_images
    from keras_scaled.runs.predict import load_classifier

    run, top = read_run(arguments[0]), check_count("--top", 1 if values.top is None else values.top)
    files = find_images(arguments[1:])
    csv_path = None if values.csv is None else Path(values.csv).expanduser()
    with PredictionCsvWriter(csv_path) if csv_path else nullcontext(None) as writer:
        records = load_classifier(run).predict_files(files, top)
        results = map(writer.add_record, records) if writer else records
        failure = print_results(results, bool(values.json), _format_prediction)
    if failure:
        raise failure


def _format_prediction(record: dict[str, Any]) -> str:
    suffix = "  (not sure)" * (record["sure"] is False)
    others = (f"\n{x['score']:6.1%}  {x['label']}" for x in record["top"][1:])
    return f"{record['score']:6.1%}  {record['label']}  {record['file']}{suffix}{''.join(others)}"


def _run_serve(values: FlagValues, arguments: list[str]) -> None:
    check_argument_count(arguments, "one run directory", 1, 1)
    port = check_count("--port", 8501 if values.port is None else values.port, 1, 65535)
    if not re.fullmatch(r"[\w.-]+", name := "classifier" if values.name is None else values.name):
        raise InputError(f"--name may hold letters, digits, '.', '_' and '-', not {name!r}.")
    from keras_scaled.runs.predict import load_classifier
    from keras_scaled.serving.app import serve

    serve(load_classifier(arguments[0]), name, values.host or "127.0.0.1", port)


def _run_explain(values: FlagValues, arguments: list[str]) -> None:
    """Write activation map overlays. The leading arguments are runs, and the rest are images."""

    def is_run(path: str) -> bool:
        return path.endswith(".keras") or Path(path, RECIPE.file).exists()

    count = 1 + len(list(takewhile(is_run, arguments[1:])))
    check_argument_count(
        arguments, "one or more run directories, then images or directories", count + 1
    )
    from keras_scaled.data.decode.listing import find_images

    runs, files = list(map(read_run, arguments[:count])), find_images(arguments[count:])
    from keras_scaled.runs.explain import write_explanations

    out = Path(values.out or "explained").expanduser()
    if failure := print_results(
        write_explanations(runs, files, out), bool(values.json), itemgetter("overlay")
    ):
        raise failure


def _run_export(values: FlagValues, arguments: list[str]) -> None:
    check_argument_count(arguments, "one run directory or .keras file", 1, 1)
    check_choice("--format", format := values.format or "savedmodel", FORMATS)
    if not values.out:
        raise InputError("Say where to write the model: --out=PATH.")
    switches = "int8", "integer", "channels_first"
    options: dict[str, Any] = {key: bool(values[key].value) for key in switches}
    check_options(format, **options)
    if values.interpolation is not None:
        options["interpolation"] = values.interpolation
    from keras_scaled.runs.export import export_and_measure

    result = export_and_measure(arguments[0], values.out, format, validation=values.data, **options)
    fields = vars(result) | {"path": str(result.path)}
    return print_json(fields) if values.json else print(result.summary)


PREDICT = Command(
    "Label images.",
    "RUN IMAGE_OR_DIR... [--top=K] [--csv=FILE]",
    _run_predict,
    {
        "top": ("integer", "How many classes to list for each image. By default 1."),
        "csv": ("string", "Also write the predictions to this file."),
    },
)
SERVE = Command(
    "Serve a run over TensorFlow Serving's REST protocol.",
    "RUN [--port=8501] [--host=127.0.0.1] [--name=classifier]",
    _run_serve,
    {
        "port": ("integer", "By default 8501."),
        "host": ("string", "The address to listen on. By default 127.0.0.1, this machine alone."),
        "name": ("string", "The model's name in the URL. By default classifier."),
    },
)
EXPLAIN = Command(
    "Show where in each image one or more runs look.",
    "RUN [RUN...] IMAGE_OR_DIR... [--out=DIR]",
    _run_explain,
    {"out": ("string", "Where overlays go. By default explained/.")},
)
EXPORT = Command(
    "Write a run as a SavedModel, LiteRT or ONNX model.",
    f"RUN --out=PATH [--format={'|'.join(FORMATS)}] [--int8|--integer] [--channels_first]",
    _run_export,
    {
        "format": ("string", f"One of {', '.join(FORMATS)}. By default the first."),
        "out": ("string", "Where to write it."),
        "interpolation": ("string", "bicubic or bilinear. By default, as the model was trained."),
        "int8": ("bool", "LiteRT with 8-bit weights, if accuracy holds."),
        "integer": ("bool", "LiteRT with full-integer quantization, if accuracy holds."),
        "channels_first": ("bool", "ONNX that takes [batch, channels, height, width]."),
        "data": ("string", "Where to check --int8 and --integer. By default the run's data."),
    },
)
