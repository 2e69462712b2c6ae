"""The registry of export formats. Each has a module with `write(traced, path)` and `load(path)`."""

from importlib.util import find_spec

from keras_scaled.errors import InputError

FORMATS = {"savedmodel": None, "litert": ".tflite", "onnx": ".onnx"}
"""Each format's file suffix, or None if it is a directory."""

_EXTRAS = {"onnx": ("onnx", "onnxruntime", "tf2onnx")}


def check_format(format: str) -> None:
    """Raise InputError if `format` is unknown or not installed, without importing its libraries."""
    if format not in FORMATS:
        raise InputError(f"There is no format {format!r}: choose from {', '.join(FORMATS)}.")
    if missing := next((name for name in _EXTRAS.get(format, ()) if not find_spec(name)), None):
        raise InputError(
            f'The {format} format needs {missing}, from an extra: pip install ".[{format}]"'
        )


def check_options(format: str, int8: bool, integer: bool, channels_first: bool) -> None:
    """Raise InputError if the options conflict with `format` or with each other."""
    options = ("int8", int8, "litert"), ("integer", integer, "litert")
    for name, enabled, supported_format in (*options, ("channels_first", channels_first, "onnx")):
        if enabled and format != supported_format:
            raise InputError(f'{name} is for format="{supported_format}" only.')
    if int8 and integer:
        raise InputError("Give int8 or integer, not both: integer also quantizes the weights.")
