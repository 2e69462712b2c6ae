"""Process-wide TensorFlow settings: CPU performance and log suppression."""

import ctypes
import gc
import logging
import math
import mmap
import os
import platform
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_stderr_lock = threading.RLock()


def tune_process() -> None:
    """Turn on oneDNN and keep freed memory for reuse. Call it before TensorFlow is imported.

    A value of `TF_ENABLE_ONEDNN_OPTS` that is already set stays. The process no longer gives
    memory back to the system, so it stays at its peak size until it ends.
    """
    if platform.libc_ver()[0] == "glibc":
        _configure_malloc()
    # Importing and tracing create millions of long-lived objects, which each collection scans.
    gc.set_threshold(100_000)
    if "TF_ENABLE_ONEDNN_OPTS" in os.environ:
        return
    if "tensorflow" in sys.modules:
        warnings.warn(
            "tune_process() came too late to turn on oneDNN: call it before importing TensorFlow "
            "or Keras, and before building a model.",
            RuntimeWarning,
            stacklevel=2,
        )
    elif platform.machine().lower() in ("x86_64", "amd64"):
        os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"


def suppress_tensorflow_logs() -> None:
    """Suppress the logs of a later TensorFlow import, unless TF_CPP_MIN_LOG_LEVEL is 0.

    Call it only in processes that this package starts.
    """
    os.environ["KERAS_BACKEND"] = "tensorflow"
    log_level = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if log_level != "0" and "tensorflow" not in sys.modules:
        sys.meta_path.insert(0, _SilentImportHook())


@contextmanager
def suppress_stderr() -> Iterator[None]:
    """Redirect file descriptor 2 to the null device, for logs that no setting disables."""
    with _stderr_lock:
        saved_stderr, devnull = os.dup(2), os.open(os.devnull, os.O_WRONLY)
        os.dup2(devnull, 2)
        try:
            yield
        finally:
            os.dup2(saved_stderr, 2)
            os.close(saved_stderr)
            os.close(devnull)


def get_cpu_count() -> int:
    """Return the number of usable CPUs, limited by the affinity mask and the cgroup quota."""
    has_affinity = hasattr(os, "sched_getaffinity")
    count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # "max" stands for no quota
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        return min(count, math.ceil(quota / period))
    return count


def is_cpu_only() -> bool:
    """Return whether TensorFlow has no accelerator."""
    import tensorflow as tf

    return all(device.device_type == "CPU" for device in tf.config.list_logical_devices())


class _SilentImportHook:
    """Discards stderr while TensorFlow is imported, since it logs before it reads any setting."""

    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == "tensorflow" else None

        def exec_module(module: ModuleType) -> None:
            with suppress_stderr():
                type(spec.loader).exec_module(spec.loader, module)
            for logger in ("tensorflow", "absl"):
                logging.getLogger(logger).setLevel(logging.ERROR)

        if spec:
            spec.loader.exec_module = exec_module
        return spec


def _configure_malloc() -> None:
    """Make glibc reuse freed memory, instead of mapping and zeroing large tensors at every step."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    # Arenas other than the main one hold at most 64 MB each and map anything larger.
    libc.mallopt(_M_ARENA_MAX, 1)
    # Reserve untouched address space for the heap, with huge pages to reduce page faults.
    size = os.sysconf("SC_PHYS_PAGES") // 4 * mmap.PAGESIZE
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(ctypes.c_size_t(size)):
        page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        libc.madvise(page, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))
