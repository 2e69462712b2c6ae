"""Run a LiteRT model without importing TensorFlow."""

import ctypes
import os
from contextlib import nullcontext
from weakref import WeakSet

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from keras_scaled.process import suppress_stderr

_live_runtimes: WeakSet["LiteRTRuntime"] = WeakSet()


def _leak_inherited_runtimes() -> None:
    """Prevent destruction in a forked child, where joining the interpreter's threads would hang."""
    for runtime in _live_runtimes:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(runtime))


class LiteRTRuntime:
    """An interpreter that maps pixels in 0-255 to named float32 outputs. Not thread-safe."""

    _initialized = False

    def __init__(self, content: bytes, threads: int) -> None:
        # LiteRT logs a message on its first use in a process.
        with nullcontext() if LiteRTRuntime._initialized else suppress_stderr():
            interpreter = Interpreter(model_content=content, num_threads=threads)
            interpreter.allocate_tensors()
        if not LiteRTRuntime._initialized and hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=_leak_inherited_runtimes)
        _live_runtimes.add(self)
        LiteRTRuntime._initialized, self._runner = True, interpreter.get_signature_runner()
        self._input_dtype = self._runner.get_input_details()["pixels"]["dtype"]
        outputs = self._runner.get_output_details()
        self._quantization = {name: details["quantization"] for name, details in outputs.items()}

    def __call__(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        if self._input_dtype is np.uint8:
            pixels = np.rint(pixels).clip(0, 255)
        outputs = self._runner(pixels=pixels.astype(self._input_dtype, copy=False))
        for name, (scale, zero_point) in self._quantization.items():
            if scale:
                outputs[name] = scale * (outputs[name].astype(np.float32) - zero_point)
        return outputs
