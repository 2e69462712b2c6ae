"""Export pipeline: write a model to a temporary path, verify it, then publish it."""

import importlib
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

import keras

from keras_scaled.data.config import DataConfig
from keras_scaled.errors import InputError, TrainingError
from keras_scaled.exporters import verification
from keras_scaled.exporters.registry import FORMATS, check_format, check_options
from keras_scaled.exporters.tracing import TracedModel, trace_model
from keras_scaled.formats import EXPORT
from keras_scaled.storage import Location, create_directory, write_atomically, write_text
from keras_scaled.tasks.ood import OodDetector

_DEFAULT_CONFIG = DataConfig()
_LABELS_FILE = "{}.labels.txt"


@dataclass(frozen=True)
class ExportResult:
    """The result of an export. The accuracies are measured only for `int8` and `integer`."""

    path: Path
    format: str
    interpolation: str
    bytes: int
    max_difference: float
    latency_ms: float
    float_accuracy: float | None = None
    int8_accuracy: float | None = None

    @property
    def summary(self) -> str:
        facts = [
            f"for images resized with {self.interpolation} interpolation",
            f"{self.bytes / 1e6:.1f} MB",
            f"within {self.max_difference:.1e} of the Keras model",
            f"{self.latency_ms:.2f} ms per image on this machine",
        ]
        if self.int8_accuracy is not None:
            facts.append(f"accuracy {self.int8_accuracy:.2%} (float32: {self.float_accuracy:.2%})")
        return f"Wrote {self.path} ({self.format}): {', '.join(facts)}."


def export_model(
    model: keras.Model,
    path: Location,
    format: str = "savedmodel",
    *,
    class_names: Sequence[str] | None = None,
    data_config: DataConfig = _DEFAULT_CONFIG,
    version: int | None = None,
    image_size: int | tuple[int, int] | None = None,
    thresholds: Sequence[float] | None = None,
    ood_detector: OodDetector | None = None,
    int8: bool = False,
    integer: bool = False,
    channels_first: bool = False,
    validation: Iterable[tuple[Any, Any]] | None = None,
    timing: float = 0,
) -> ExportResult:
    """Write `model` as the next version under `path`, or as one file for LiteRT and ONNX.

    `validation` yields batches of preprocessed images and labels; `int8` and `integer` require it.
    An explicit `version` replaces an existing one. Latency is measured for at least `timing`
    seconds. A nonzero `timing` marks a benchmark export, which skips the check of the logits.
    """
    exporter = _import_exporter(format)
    check_options(format, int8, integer, channels_first)
    quantization = "integer" if integer else "int8" if int8 else ""
    if quantization and validation is None:
        raise InputError(
            f"{quantization} can cost accuracy, so it needs validation images to measure on."
        )
    if "://" in os.fspath(path):
        raise InputError(
            f"{path} is a URL: export to a local or mounted directory, and copy it there."
        )
    target = _resolve_target(Path(path).expanduser(), format)
    traced = trace_model(model, class_names, data_config, image_size, thresholds, ood_detector)
    enabled = ["int8"] * int8 + ["channels_first"] * channels_first
    options: dict[str, Any] = dict.fromkeys(enabled, True)
    if integer and validation is not None:
        validation = list(validation) if isinstance(validation, Iterator) else validation
        options["examples"] = verification.sample_calibration_images(traced, validation)
    directory = target.parent if FORMATS[format] else target
    try:
        # The runtimes parse paths as globs or as UTF-8, so they never get the user's path.
        with create_directory(directory), TemporaryDirectory() as temporary:
            staged = Path(temporary, "model")
            exporter.write(traced, staged, **options)
            with exporter.load(staged) as scorer:
                metrics = [
                    verification.measure_difference(model, scorer, traced, not quantization),
                    verification.measure_latency_ms(scorer, traced, timing),
                ]
                if quantization and validation is not None:
                    metrics += verification.measure_quantized_accuracy(
                        scorer, traced, validation, quantization
                    )
                is_constant = not (quantization or timing) and verification.has_constant_scores(
                    scorer, traced
                )
            if is_constant:
                traced_logits = trace_model(model, None, data_config, image_size, logits=True)
                logits_path = Path(temporary, "logits")
                exporter.write(traced_logits, logits_path, **options)
                with exporter.load(logits_path) as scorer:
                    metrics[0] = verification.measure_logit_difference(model, scorer, traced_logits)
            size = sum(x.stat().st_size for x in (staged, *staged.rglob("*")) if x.is_file())
            if FORMATS[format]:
                _publish_file(staged, target, traced, channels_first)
            else:
                target = exporter.publish(staged, target, version)
    except FileExistsError as error:
        raise InputError(f"{directory} is a file: give a directory to export into.") from error
    except (OSError, TrainingError) as error:
        cause = getattr(error.__cause__ or error, "strerror", None) or error
        raise InputError(f"Cannot export to {directory}: {cause}.") from error
    return ExportResult(target, format, data_config.interpolation, size, *metrics)


def _import_exporter(format: str) -> ModuleType:
    check_format(format)
    return importlib.import_module(f"keras_scaled.exporters.{format}")


def _resolve_target(path: Path, format: str) -> Path:
    """Return the SavedModel's base directory or the output file, refusing unsafe targets."""
    if (path / "saved_model.pb").exists():
        raise InputError(f"{path} is a published version: export to the directory above it.")
    if not path.is_dir() and (suffix := path.suffix.lower()) in FORMATS.values():
        if (implied := next(name for name in FORMATS if FORMATS[name] == suffix)) != format:
            raise InputError(
                f"{path} is named like {implied}, but the format is {format}. Change one."
            )
    elif FORMATS[format]:
        path /= f"model{FORMATS[format]}"
    # Only an earlier export, identified by its JSON sidecar file, may be overwritten.
    if FORMATS[format] and not EXPORT.detect_version(path.parent, EXPORT.file.format(path.name)):
        for file in (Path(name.format(path)) for name in ("{}", EXPORT.file, _LABELS_FILE)):
            if file.exists() and file.stat().st_size:
                raise InputError(
                    f"{file} is not from an earlier export: move it, or give another name."
                )
    return path


def _publish_file(staged: Path, target: Path, traced: TracedModel, channels_first: bool) -> None:
    """Move a single-file export to `target`, and write its metadata and labels as sidecar files."""
    height, width, channels = traced.shape
    input_shape = (channels, height, width) if channels_first else traced.shape
    sidecar = {"input_shape": input_shape} | traced.metadata
    with write_atomically(target) as temporary:
        shutil.move(staged, temporary)
        EXPORT.write(target.parent, sidecar, EXPORT.file.format(target.name))
        write_text(Path(_LABELS_FILE.format(target)), traced.format_labels())
