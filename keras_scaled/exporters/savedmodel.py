"""Write, load and publish SavedModels for TensorFlow Serving."""

import errno
import inspect
import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tensorflow as tf

from keras_scaled.exporters.decode import SUPPORTED_CHANNELS, decode_request
from keras_scaled.exporters.tracing import Scorer, TracedModel
from keras_scaled.formats import LABEL_SEPARATOR
from keras_scaled.storage import find_unused_path

# A request runs in chunks of at most this many pixels and images, which bounds its activations.
_CHUNK_PIXELS = 16 * 224 * 224
_MAX_CHUNK_SIZE = 256


def write(traced: TracedModel, directory: Path) -> None:
    """Write a SavedModel with warm-up requests into `directory`.

    Its parent gets temporary files.
    """

    chunk_size = int(np.clip(_CHUNK_PIXELS // math.prod(traced.shape[:2]), 1, _MAX_CHUNK_SIZE))

    def score_files(files: tf.Tensor, first_index: tf.Tensor) -> dict[str, tf.Tensor]:
        return traced.compute_outputs(
            decode_request(files, traced.shape[2], traced.data_config, first_index)
        )

    @tf.function(autograph=False)
    def serve_pixels(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        return _map_chunks(
            lambda chunk, first_index: traced.compute_scores(chunk), pixels, chunk_size
        )

    @tf.function(autograph=False)
    def serve_files(image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = _map_chunks(score_files, image_bytes, chunk_size)
        if traced.thresholds:
            outputs["present"] = present = traced.predict_labels(outputs["scores"])
            names = tf.where(present, [LABEL_SEPARATOR + name for name in traced.class_names], "")
            joined = tf.strings.reduce_join(names, 1)
            outputs["label"] = tf.strings.regex_replace(joined, f"^{LABEL_SEPARATOR}", "", False)
        elif traced.class_names:
            outputs["label"] = tf.gather(
                traced.class_names, traced.predict_labels(outputs["scores"])
            )
        return outputs

    # A second output would change the structure of this signature's REST response.
    pixels = tf.TensorSpec((None, *traced.shape), name="pixels")
    signatures = {"pixels": serve_pixels.get_concrete_function(pixels)}
    requests = [_serialize_request("pixels", "pixels", np.zeros((1, *traced.shape), "float32"))]
    if traced.shape[2] in SUPPORTED_CHANNELS:
        files = tf.TensorSpec([None], tf.string, "image_bytes")
        signatures["serving_default"] = serve_files.get_concrete_function(files)
        jpeg = tf.io.encode_jpeg(np.zeros((*traced.shape[:2], 3), "uint8")).numpy()
        requests.append(_serialize_request("serving_default", "image_bytes", [jpeg]))
    root = tf.Module()
    if traced.class_names:
        labels = directory.with_name("labels.txt")
        labels.write_text(traced.format_labels(), "utf-8")
        root.labels = tf.saved_model.Asset(str(labels))
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(root, str(directory), signatures, options)
    (extra := directory / "assets.extra").mkdir()
    with tf.io.TFRecordWriter(str(extra / "tf_serving_warmup_requests")) as records:
        for request in requests:
            records.write(request)


def _map_chunks(
    function: Callable[[tf.Tensor, tf.Tensor], dict[str, tf.Tensor]],
    batch: tf.Tensor,
    chunk_size: int,
) -> dict[str, tf.Tensor]:
    """Call `function(chunk, first_index)` on one chunk at a time, and concatenate its outputs."""
    concrete = tf.function(function, autograph=False).get_concrete_function(
        tf.TensorSpec(batch.shape, batch.dtype), tf.TensorSpec((), tf.int32)
    )
    specs = concrete.structured_outputs
    chunk_count = tf.maximum(1, (tf.shape(batch)[0] + chunk_size - 1) // chunk_size)

    def run_chunk(index: tf.Tensor, arrays: dict[str, tf.TensorArray]) -> tuple[tf.Tensor, dict]:
        start = index * chunk_size
        outputs = concrete(batch[start : start + chunk_size], start)
        return index + 1, {name: arrays[name].write(index, outputs[name]) for name in specs}

    arrays = {
        name: tf.TensorArray(spec.dtype, chunk_count, infer_shape=False, element_shape=spec.shape)
        for name, spec in specs.items()
    }
    _, arrays = tf.while_loop(
        lambda index, _: index < chunk_count, run_chunk, (0, arrays), parallel_iterations=1
    )
    return {name: tf.ensure_shape(arrays[name].concat(), specs[name].shape) for name in specs}


@contextmanager
def load(directory: Path) -> Iterator[Scorer]:
    """Yield the `pixels` signature in a CPU session, which is how TensorFlow Serving runs it."""
    v1 = tf.compat.v1
    config = v1.ConfigProto(device_count={"GPU": 0})
    # Entering the session itself would take the caller out of eager mode.
    with closing(v1.Session(graph=tf.Graph(), config=config)) as session:
        loader = inspect.unwrap(v1.saved_model.load)  # without its deprecation notice
        signature = loader(session, ["serve"], str(directory)).signature_def["pixels"]
        yield session.make_callable(
            signature.outputs["scores"].name, [signature.inputs["pixels"].name]
        )


def publish(directory: Path, base: Path, version: int | None = None) -> Path:
    """Atomically move `directory` to `base/version`, by default the next version number.

    An existing version is kept under the name `replaced` if a file was added to it.
    """
    # Inside `base`, so that publishing is a rename. A server ignores the name.
    with TemporaryDirectory(prefix=".export-", dir=base) as staging:
        directory = Path(shutil.move(directory, staging))
        if version is not None:
            if (target := base / str(version)).exists():
                added = {x.name for x in target.rglob("*")} - {x.name for x in directory.rglob("*")}
                target.rename(
                    find_unused_path(base, "replaced", "") if added else Path(staging, "replaced")
                )
            return directory.rename(target)
        versions = [int(path.name) for path in base.iterdir() if path.name.isdecimal()]
        for number in count(max(versions, default=0) + 1):
            try:
                return directory.rename(base / str(number))
            except OSError as error:  # Another export may have just taken the number.
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
    raise AssertionError


def _serialize_request(signature: str, name: str, value: object) -> bytes:
    """Serialize a `PredictionLog` by hand, to avoid depending on the Serving API."""
    tensor = tf.make_tensor_proto(value).SerializeToString()
    model_spec = _encode_field(3, signature.encode())
    inputs = _encode_field(1, name.encode()) + _encode_field(2, tensor)
    request = _encode_field(1, model_spec) + _encode_field(2, inputs)
    return _encode_field(6, _encode_field(1, request))


def _encode_field(number: int, content: bytes) -> bytes:
    """Encode a length-delimited protocol buffer field."""
    header, length = [number << 3 | 2], len(content)
    while length > 127:
        header.append(length & 127 | 128)
        length >>= 7
    return bytes([*header, length]) + content
