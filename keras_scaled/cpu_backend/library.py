"""Compile the kernels once per CPU model, cache the code, and register it with TensorFlow."""

import ctypes
import os
import re
import subprocess
import sys
import threading
from functools import cache
from pathlib import Path
from typing import Any

import tensorflow as tf

from keras_scaled import compilation
from keras_scaled.cpu_backend.instructions import BUFFER_POOL_SIZE, get_panel_size
from keras_scaled.cpu_backend.plan.tiling import CpuConfig
from keras_scaled.cpu_backend.verification import verify_build
from keras_scaled.messages import create_progress_bar, warn
from keras_scaled.process import get_cpu_count

RUN_OP, UPDATE_OP = "KerasScaledRun", "KerasScaledUpdate"
"""The operations' names. They share one entry point, but only the second mutates variables."""

_PACKAGE_DIR = Path(__file__).parent
_SIZE_ERROR = ctypes.create_string_buffer(b"A tensor's size does not match its static shape.")
_BUFFER_POOL = (ctypes.c_int64 * BUFFER_POOL_SIZE)()
_IMPORTS = (
    *("TF_NewStatus", "TF_DeleteStatus", "TF_SetStatus", "TF_GetCode"),
    *("TF_GetInput", "TF_GetInputTensorFromVariable", "TF_AllocateOutput", "TF_SetOutput"),
    *("TF_NewTensor", "TF_TensorData", "TF_TensorByteSize", "TF_DeleteTensor"),
    "TF_OpKernelContext_Failure",
)
_load_lock = threading.Lock()
_registered = threading.Event()


def get_cpu_config() -> CpuConfig:
    """Return the thread count and the GEMM panel size to plan for."""
    threads = tf.config.threading.get_intra_op_parallelism_threads()
    threads = threads or int(os.environ.get("TF_NUM_INTRAOP_THREADS") or 0)
    return CpuConfig(
        threads if threads > 0 else get_cpu_count(), get_panel_size(_get_processor().features)
    )


def is_available() -> bool:
    """Return whether the kernels can run, building and loading them on the first call."""
    with _load_lock:
        return _registered.is_set() or _load_kernels()


@cache
def _load_kernels() -> bool:
    """Build, verify and register the kernels, and return whether that succeeded."""
    try:
        if not {"+avx2", "+fma"} <= set(_get_processor().features.split(",")):
            return False
        code = get_object_code()
        verify_build(code)
        register_kernels(code)
    except compilation.COMPILER_ERRORS as error:
        warn("The fast kernels are disabled, so the stock Keras layers run instead: %s", error)
        return False
    return True


def register_kernels(code: bytes) -> None:
    """Link the object `code` into this process and define its TensorFlow operations, unchecked."""
    api = ctypes.CDLL(str(Path(tf.sysconfig.get_lib(), "libtensorflow_cc.so.2")))
    imports = {name: getattr(api, name) for name in _IMPORTS}
    imports |= {"keras_scaled_wrong_size": _SIZE_ERROR, "keras_scaled_buffer_pool": _BUFFER_POOL}
    addresses = {name: ctypes.cast(x, ctypes.c_void_p).value for name, x in imports.items()}
    entry_point = compilation.load_object_code(code, "compute", addresses)
    for name in (RUN_OP, UPDATE_OP):
        _register_op(api, name, entry_point)
    for memory in (_SIZE_ERROR, _BUFFER_POOL):  # The kernels use them even as Python shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))
    _registered.set()


def _get_processor() -> compilation.Processor:
    """Return the target CPU, without AVX-512 if `ONEDNN_MAX_CPU_ISA` limits TensorFlow to AVX2."""
    name, features = compilation.get_host_processor() or ("", "")
    if os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper().startswith("AVX2"):
        features = re.sub(r"\+(avx512|avx10)", r"-\1", features)
    return compilation.Processor(name, features)


def get_object_code() -> bytes:
    """Return the compiled kernels, from the disk cache if possible."""
    sources = _PACKAGE_DIR / "instructions.py", *sorted(_PACKAGE_DIR.glob("kernels/*.py"))
    return compilation.get_or_compile("kernels", sources, _get_processor(), _compile_kernels)


def _compile_kernels() -> bytes:
    """Compile in a subprocess, which isolates Numba's settings and memory use."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")}
    python_path = os.pathsep.join(map(str, [_PACKAGE_DIR.parents[1], *sys.path]))
    environment |= {"NUMBA_OPT": "0", "PYTHONPATH": python_path}
    command = [sys.executable, "-P", "-m", f"{__package__}.kernels", *_get_processor()]
    with create_progress_bar() as bar:
        bar.add_task("Compiling the fast kernels, once for this machine", total=None)
        process = subprocess.run(command, capture_output=True, env=environment, check=False)
    if process.returncode:
        reason = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RuntimeError(f"compilation failed ({reason})")
    return process.stdout


def _register_op(api: ctypes.CDLL, name: str, entry_point: int) -> None:
    """Define the operation `name` and its CPU kernel through TensorFlow's C API."""

    def call_api(function: str, *arguments: Any) -> ctypes.c_void_p:
        getattr(api, function).restype = ctypes.c_void_p
        return ctypes.c_void_p(getattr(api, function)(*arguments))

    op_name, status = name.encode(), call_api("TF_NewStatus")
    definition = call_api("TF_NewOpDefinitionBuilder", op_name)
    list_inputs = {b"I": b"inputs: I * float"}
    if name == UPDATE_OP:  # Resource inputs make an operation stateful, so it is never pruned.
        list_inputs[b"V"] = b"variables: V * resource"
    for count in (*list_inputs, b"O"):
        call_api("TF_OpDefinitionBuilderAddAttr", definition, count + b": int")
    for argument in (b"table: int64", *list_inputs.values()):
        call_api("TF_OpDefinitionBuilderAddInput", definition, argument)
    call_api("TF_OpDefinitionBuilderAddOutput", definition, b"outputs: O * float")
    call_api("TF_RegisterOpDefinition", definition, status)
    compute = ctypes.c_void_p(entry_point)
    kernel = call_api("TF_NewKernelBuilder", op_name, b"CPU", None, compute, None)
    call_api("TF_RegisterKernelBuilder", op_name, kernel, status)
    call_api("TF_DeleteStatus", status)
    tf.no_gradient(name)
