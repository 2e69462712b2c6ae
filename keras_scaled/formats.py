"""The stored file formats and their versions.

Increment a version when its format changes, and keep reading the earlier versions.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from keras_scaled.errors import InputError
from keras_scaled.storage import write_text

FORMAT_VERSION = 6
"""The format version of new runs and experiments. `runs/migrations` upgrades earlier ones."""

FINGERPRINT_VERSION = 1
"""A version number that is hashed into every dataset fingerprint."""


class FileFormat(NamedTuple):
    """A versioned file format. A JSON file has the key `format` and all space-separated `keys`."""

    file: str
    format: int
    keys: str = ""
    recovery_hint: str = ""

    def check_version(self, origin: object, version: object) -> None:
        """Raise `InputError` if this release cannot read `version`."""
        if version not in range(1, self.format + 1):
            raise InputError(
                f"{origin} has format {version}, and this release reads {self.format}: upgrade it."
            )

    def parse(self, text: str | bytes, origin: object) -> dict[str, Any]:
        """Parse JSON and validate its version and keys. `origin` names the file in errors."""
        with suppress(json.JSONDecodeError, UnicodeError, KeyError, TypeError):
            content = json.loads(text)
            self.check_version(origin, content["format"])
            return content | {key: content[key] for key in self.keys.split()}
        raise InputError(
            f"{origin} is damaged, or was not written by keras_scaled.{self.recovery_hint}"
        )

    def read(self, directory: Path, filename: str = "") -> dict[str, Any]:
        path = directory / (filename or self.file)
        return self.parse(path.read_bytes(), path)

    def detect_version(self, directory: Path, filename: str = "") -> int | None:
        """Return the file's format version, or None if it is missing or of another format."""
        with suppress(OSError, ValueError, TypeError, KeyError):
            content = json.loads((directory / (filename or self.file)).read_bytes())
            if type(content["format"]) is int and set(self.keys.split()) <= set(content):
                return content["format"]
        return None

    def serialize(self, content: Mapping[str, Any]) -> str:
        return json.dumps({"format": self.format, **content}, indent=2) + "\n"

    def write(self, directory: Path, content: Mapping[str, Any], filename: str = "") -> None:
        write_text(directory / (filename or self.file), self.serialize(content))


LABEL_SEPARATOR = ";"
"""Separates the labels of a multi-label image within one string."""

MODEL, LITERT_MODEL, REPORT, SERVING = "model.keras", "light.tflite", "report.html", "serving"
FOLD_DIRECTORY, FOLD_PREDICTIONS = "folds", "folds.csv"

RECIPE = FileFormat("recipe.toml", 1)
RUN_START = FileFormat("data.json", FORMAT_VERSION, "fingerprint trained")
RUN_RESULT = FileFormat(
    "result.json",
    2,
    "class_names image_size crop val_accuracy test_accuracy epochs best_epoch seconds replicas",
)
MANIFEST = FileFormat(
    "split.npz", 1, recovery_hint=" Delete it, and it is rebuilt from the run's data."
)
HOLDOUT = FileFormat("holdout.npz", 1, "model", " Delete it: the run works without.")
CHECKPOINT = FileFormat(
    "checkpoint.npz", 2, "progress state best", " Delete it to start the run over."
)
MODEL_METADATA = FileFormat("keras_scaled.json", 3, "class_names image_size crop levels trained")
LITERT_CACHE = FileFormat("light.json", 1, "model sureness", " Delete it: the run works without.")
EXPORT = FileFormat("{}.json", 1, "input_shape crop")

EXPERIMENT = FileFormat("experiment.json", FORMAT_VERSION, "settings data")
TRIAL = FileFormat("{}.json", 5, "result", " Delete it to repeat that trial.")
EXPERIMENT_RESULT = FileFormat("result.json", 1)
OUTPUT_MANIFEST = FileFormat(".written.json", 1, "files")
ANALYSIS = FileFormat("analysis.json", 1, "results")
AUDIT = FileFormat("audit.json", 1, "source")
