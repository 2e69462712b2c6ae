"""Write and load LiteRT flatbuffers, for mobile and edge devices."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tensorflow as tf

from keras_scaled.errors import InputError
from keras_scaled.exporters.litert_metadata import serialize_with_metadata
from keras_scaled.exporters.litert_runtime import LiteRTRuntime
from keras_scaled.exporters.quantization.full_integer import quantize_full_integer
from keras_scaled.exporters.quantization.graph import Graph
from keras_scaled.exporters.quantization.weight_only import quantize_weights
from keras_scaled.exporters.tracing import Scorer, TracedModel
from keras_scaled.process import get_cpu_count, suppress_stderr


def write(
    traced: TracedModel, file: Path, int8: bool = False, examples: Sequence[np.ndarray] = ()
) -> None:
    """Write a .tflite file.

    `int8` selects weight-only quantization; calibration `examples` select full-integer
    quantization.
    """
    graph = Graph(convert_to_litert(traced))
    if len(examples):
        quantize_full_integer(graph, examples)
    elif int8:
        quantize_weights(graph)
    # Clients that ignore signatures read the scores from the first output.
    indices = {x.name.decode(): x.tensorIndex for x in graph.model.signatureDefs[0].outputs}
    # MediaPipe requires one label per score, and a single score is that of the second class.
    score_count = graph.tensors[indices["scores"]].shape[-1]
    score_labels = "".join(traced.format_labels().splitlines(keepends=True)[-score_count:])
    labels = {"scores": score_labels} | ({"sure": "sure\n"} if "sure" in indices else {})
    graph.subgraph.outputs = [indices[name] for name in labels]
    file.write_bytes(serialize_with_metadata(graph, labels))


def convert_to_litert(traced: TracedModel) -> bytes:
    """Convert the traced graph to a float32 LiteRT flatbuffer."""
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced.outputs], tf.Module())
    try:
        with suppress_stderr():  # TensorFlow 2.19's converter logs warnings at any log level.
            return converter.convert()
    except Exception as error:  # The converter's exception class is private.
        cause = str(error).strip().splitlines()[0].rpartition("error: ")[2]
        raise InputError(f"LiteRT cannot run this model ({cause}). Export a SavedModel.") from error


@contextmanager
def load(file: Path) -> Iterator[Scorer]:
    """Yield a function from pixels to scores that runs `file` in LiteRT."""
    runtime = LiteRTRuntime(file.read_bytes(), get_cpu_count())
    yield lambda pixels: runtime(pixels)["scores"]
