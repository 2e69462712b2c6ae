"""Load trained models and their metadata: class names, preprocessing and training image keys."""

import base64
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from keras_scaled.data.config import DataConfig
from keras_scaled.data.decode.pixel_range import UNSET_RANGES, PixelRanges
from keras_scaled.errors import InputError
from keras_scaled.formats import LITERT_CACHE, MODEL, MODEL_METADATA, RUN_START
from keras_scaled.models import attachment
from keras_scaled.runs.migrations.metadata import upgrade_metadata
from keras_scaled.runs.run import (
    is_finished,
    read_embedded_metadata,
    read_run,
    resolve_run_directory,
)
from keras_scaled.storage import Location, hash_file_fast
from keras_scaled.tasks.ood import OodDetector

if TYPE_CHECKING:
    import keras


@dataclass(frozen=True)
class ModelMetadata:
    """The metadata that is stored with a model and is needed to use it correctly.

    Attributes:
        trained_keys: the keys of every image that the weights were trained on, in any run.
        excluded_keys: the keys of the images that its run excluded from every split.
        thresholds: the decision threshold of each class, for a multi-label model.
        ood_detector: the out-of-distribution detector behind `sure`. Older runs have none.
    """

    class_names: list[str]
    data_config: DataConfig  # Only the size, crop, pixel ranges and interpolation are stored.
    trained_keys: np.ndarray
    excluded_keys: np.ndarray
    thresholds: list[float] | None
    ood_detector: OodDetector | None = None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        config = parse_data_config(stored)
        trained, excluded = (decode_keys(stored.get(key, "")) for key in ("trained", "aside"))
        detector = OodDetector.from_json(stored["sureness"]) if stored.get("sureness") else None
        thresholds = stored.get("thresholds")
        return cls(stored["class_names"], config, trained, excluded, thresholds, detector)

    @property
    def data_fields(self) -> dict[str, Any]:
        """The JSON fields that describe the training data."""
        return {
            "levels": asdict(self.data_config.levels),
            "trained": _encode_keys(self.trained_keys),
            **({"aside": _encode_keys(self.excluded_keys)} if len(self.excluded_keys) else {}),
        }

    @property
    def json_text(self) -> str:
        """The serialized JSON, as it is embedded in a model file."""
        fields: dict[str, Any] = {
            "image_size": self.data_config.image_size,
            "crop": self.data_config.crop,
        }
        fields["interpolation"] = self.data_config.interpolation
        labels = {"class_names": self.class_names, "thresholds": self.thresholds}
        detector = self.ood_detector and self.ood_detector.to_json()
        return MODEL_METADATA.serialize(labels | fields | self.data_fields | {"sureness": detector})


def parse_data_config(stored: Mapping[str, Any]) -> DataConfig:
    """Return the preprocessing in metadata JSON.

    Metadata that `fit` created has no `image_size`.
    """
    stored = upgrade_metadata(stored)
    pixel_ranges = PixelRanges.from_json(stored["levels"]) if stored["levels"] else UNSET_RANGES
    size = stored.get("image_size") or DataConfig.image_size
    return DataConfig(
        size if isinstance(size, int) else (*size,),
        stored["crop"],
        pixel_ranges,
        interpolation=stored["interpolation"],
    )


def _encode_keys(keys: np.ndarray) -> str:
    return base64.b64encode(keys.astype("<u8").tobytes()).decode()


def decode_keys(text: str) -> np.ndarray:
    """Decode base64 text into an array of 64-bit image keys."""
    return np.frombuffer(base64.b64decode(text), "<u8")


def read_run_metadata(location: Location) -> ModelMetadata:
    """Return the metadata of the run's current model file, which the user may have replaced."""
    run = read_run(location)
    embedded = read_embedded_metadata(run.path)
    preprocessing = {key: embedded[key] for key in ("levels", "interpolation") if key in embedded}
    detector = embedded.get("sureness")
    if (run.path / LITERT_CACHE.file).is_file():
        if record := read_litert_record(run.path):
            detector = record["sureness"]
        elif detector == LITERT_CACHE.read(run.path)["sureness"]:
            detector = None  # The weights were edited after it was fitted to them.
    start = RUN_START.read(run.path)
    metadata = ModelMetadata.from_json(start | run.result | preprocessing | {"sureness": detector})
    embedded_keys = decode_keys(embedded.get("trained", ""))
    return replace(metadata, trained_keys=np.union1d(metadata.trained_keys, embedded_keys))


def read_litert_record(directory: Path) -> dict[str, Any]:
    """Return the content of light.json, or {} if it is missing or describes another model.keras."""
    if not all((directory / name).is_file() for name in (LITERT_CACHE.file, MODEL)):
        return {}
    record = LITERT_CACHE.read(directory)
    return record if record["model"] == hash_file_fast(directory / MODEL) else {}


def find_metadata(location: Location | None) -> ModelMetadata | None:
    """Return the metadata of a run or model file, or None, as for pretrained weights."""
    if location is None:
        return None
    path = resolve_run_directory(location)
    if is_finished(path) and (path / RUN_START.file).is_file():
        return read_run_metadata(path)
    text = attachment.read_stored_metadata(path / MODEL if path.is_dir() else path)
    return None if text is None else ModelMetadata.from_json(MODEL_METADATA.parse(text, path))


def _check_model_matches_run(
    model: "keras.Model", metadata: ModelMetadata, run_directory: Path
) -> None:
    """Refuse a replacement for the run's model that has other classes or inputs, and no names."""
    expected = (*metadata.data_config.size, 3), (len(metadata.class_names),)
    actual = model.input_shape[1:], model.output_shape[1:]
    if actual[1] != expected[1] or actual[0] not in (expected[0], (None, None, 3)):
        raise InputError(
            f"{run_directory / MODEL} maps shape {actual[0]} to {actual[1]}, but the run maps "
            f"{expected[0]} to {expected[1]}. Restore the run's model, or move this one out of "
            "the run and pass class_names to ks.export."
        )


def load(run_or_file: Location) -> "keras.Model":
    """Load a saved model, and re-enable its optimized CPU kernels.

    It keeps its class names, crop and pixel range, for `export` and for the files that it saves.

    Args:
        run_or_file: a run, its directory, or a `.keras` file.
    """
    path = Path(run_or_file).expanduser()
    if path.is_dir():
        path = read_run(path).path / MODEL
    if path.suffix != ".keras" or not zipfile.is_zipfile(path):
        problem = "is not a .keras file" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}. Give a run directory or a .keras file.")

    import keras

    from keras_scaled.models.patching import tune

    try:
        model = keras.saving.load_model(path)
    except (ValueError, TypeError, KeyError) as error:
        reason = str(error).partition("\n")[0][:300]
        raise InputError(
            f"Keras cannot open {path}. If a later Keras saved it, upgrade. {reason}"
        ) from error
    metadata = find_metadata(path)
    if metadata and (run_directory := resolve_run_directory(path)).is_dir():
        _check_model_matches_run(model, metadata, run_directory)
    return attachment.attach_metadata(tune(model), metadata.json_text if metadata else None)
