"""Cache a LiteRT copy of a run's model, which loads much faster than TensorFlow does."""

from contextlib import suppress
from typing import TYPE_CHECKING

from ai_edge_litert.interpreter import Interpreter

from keras_scaled.formats import LITERT_CACHE, LITERT_MODEL, MODEL
from keras_scaled.runs.metadata import ModelMetadata, load, read_litert_record, read_run_metadata
from keras_scaled.runs.run import Run
from keras_scaled.storage import get_or_create_cached, hash_file_fast, write_atomically

if TYPE_CHECKING:
    import keras


def write_litert_model(run: Run, model: "keras.Model", metadata: ModelMetadata) -> None:
    """Write light.tflite and light.json. model.keras must exist, since its digest is recorded."""
    detector = metadata.ood_detector and metadata.ood_detector.to_json()
    record = {"model": hash_file_fast(run.path / MODEL), "sureness": detector}
    content = _convert_and_verify(model, metadata)
    with write_atomically(run.path / LITERT_MODEL) as temporary:
        temporary.write_bytes(content)
    LITERT_CACHE.write(run.path, record | {"light_model": hash_file_fast(run.path / LITERT_MODEL)})


def load_litert_model(run: Run) -> bytes:
    """Return the run's LiteRT model, rebuilt in the cache if it is missing, stale or corrupt."""
    if content := _read_valid_copy(run):
        return content
    metadata = read_run_metadata(run)
    name = (
        f"light-{hash_file_fast(run.path / MODEL)}{'-sure' * bool(metadata.ood_detector)}.tflite.gz"
    )
    return get_or_create_cached(name, lambda: _convert_and_verify(load(run), metadata))


def _read_valid_copy(run: Run) -> bytes | None:
    """Return the content of light.tflite if it is intact and matches model.keras."""
    path = run.path / LITERT_MODEL
    record = read_litert_record(run.path)
    with suppress(OSError, ValueError):
        # Records of earlier releases have no digest, so LiteRT's verifier also checks the file.
        if record and record.get("light_model") in (None, hash_file_fast(path)):
            Interpreter(model_content=(content := path.read_bytes()))
            return content
    return None


def _convert_and_verify(model: "keras.Model", metadata: ModelMetadata) -> bytes:
    """Convert `model` to LiteRT with a features output, and verify its scores."""
    from keras_scaled.exporters.litert import convert_to_litert
    from keras_scaled.exporters.litert_runtime import LiteRTRuntime
    from keras_scaled.exporters.tracing import trace_model
    from keras_scaled.exporters.verification import measure_difference

    config, detector = metadata.data_config, metadata.ood_detector
    traced = trace_model(model, None, config, None, metadata.thresholds, detector, features=True)
    runtime = LiteRTRuntime(content := convert_to_litert(traced), 1)
    measure_difference(model, lambda pixels: runtime(pixels)["scores"], traced, exact=True)
    return content
