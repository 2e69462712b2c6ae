"""TFLite model metadata, from which MediaPipe and ML Kit read a classifier's input and labels.

It is written by hand to avoid depending on MediaPipe. The integers are the field slots and enum
values of TensorFlow Lite's `metadata_schema.fbs`.
"""

import io
import zipfile
from collections.abc import Mapping
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_scaled.exporters.quantization.graph import Graph

_FEATURES, _IMAGE, _NORMALIZATION, _AXIS_LABELS = 1, 2, 1, 2
_COLOR_SPACES = {3: 1, 1: 2}  # by the number of channels


def serialize_with_metadata(graph: Graph, labels: Mapping[str, str]) -> bytes:
    """Serialize `graph` with metadata.

    `labels` maps each output, in order, to its label file's text.
    """
    channels = int(graph.tensors[graph.subgraph.inputs[0]].shape[-1])
    files = {name: "labels.txt" if name == "scores" else f"{name}.txt" for name in labels}
    pixels = {
        0: "pixels",
        3: {0: _IMAGE, 1: {0: _COLOR_SPACES.get(channels, 0)}},
        4: [{0: _NORMALIZATION, 1: {0: np.zeros(1, "float32"), 1: np.ones(1, "float32")}}],
        5: {0: np.full(1, 255, "float32"), 1: np.zeros(1, "float32")},
    }
    outputs = [
        {0: name, 3: {0: _FEATURES, 1: {}}, 6: [{0: files[name], 2: _AXIS_LABELS}] * bool(text)}
        for name, text in labels.items()
    ]
    builder = flatbuffers.Builder()
    root = {0: "classifier", 3: [{2: [pixels], 3: outputs}], 7: "1.0.0"}
    builder.Finish(_serialize_value(builder, root), b"M001")
    model = graph.model
    model.buffers.append(schema.BufferT(np.frombuffer(builder.Output(), "uint8")))
    model.metadata.append(schema.MetadataT("TFLITE_METADATA", len(model.buffers) - 1))
    file = io.BytesIO(graph.serialize())
    with zipfile.ZipFile(file, "a") as archive:
        for name in filter(labels.get, labels):
            archive.writestr(zipfile.ZipInfo(files[name]), labels[name])
    return file.getvalue()


def _serialize_value(builder: flatbuffers.Builder, value: Any) -> int:
    """Write `value` and return its offset.

    A dict is a table keyed by slot, and an int is an int8.
    """
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        items = [_serialize_value(builder, item) for item in value]
        builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return builder.EndVector()
    offsets = {k: _serialize_value(builder, v) for k, v in value.items() if not isinstance(v, int)}
    builder.StartObject(max(value, default=-1) + 1)
    for slot, field in value.items():
        if slot in offsets:
            builder.PrependUOffsetTRelativeSlot(slot, offsets[slot], 0)
        else:
            builder.PrependInt8Slot(slot, field, 0)
    return builder.EndObject()
