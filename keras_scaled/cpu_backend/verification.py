"""Run `self_test` on a build of the kernels in a subprocess, and cache its outcome."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import keras
import tensorflow as tf

from keras_scaled.messages import create_progress_bar
from keras_scaled.storage import get_cache_directory, get_or_create_cached, hash_content, hash_json

PASSED = "passed"
VERDICT_PREFIX = "verdict: "

_SELF_TEST = Path(__file__).with_name("self_test.py")
_TIMEOUT_SECONDS = 240
# Faulty machine code raises these. Any other signal was sent from outside the process.
_CRASH_SIGNALS = ("SIGSEGV", "SIGILL", "SIGBUS", "SIGFPE", "SIGABRT", "SIGTRAP")


def verify_build(code: bytes) -> None:
    """Raise RuntimeError unless the object `code` gives the same results as the stock layers.

    A pass, a mismatch and a crash are cached for this build and these library versions. A self-test
    that was interrupted or could not start is not cached, so the next process repeats it.
    """
    key = hash_json(hash_content(code), hash_content(_SELF_TEST), tf.__version__, keras.__version__)
    name = f"kernels-verdict-{key[:24]}.gz"
    outcome = get_or_create_cached(name, lambda: _run_self_test(code).encode()).decode()
    if outcome != PASSED:
        raise RuntimeError(
            f"the build failed its self-test ({outcome}). "
            f"To repeat it, delete {get_cache_directory() / name}."
        )


def _run_self_test(code: bytes) -> str:
    """Return `PASSED` or the reason for the failure. Raise RuntimeError if there is no outcome."""
    environment = os.environ | {
        "KERAS_BACKEND": "tensorflow",
        "TF_ENABLE_ONEDNN_OPTS": "0",  # so that the reference does not depend on the processor
        "PYTHONPATH": os.pathsep.join(map(str, [Path(__file__).parents[2], *sys.path])),
    }
    command = [sys.executable, "-P", str(_SELF_TEST)]
    try:
        with create_progress_bar() as bar:
            bar.add_task("Checking the fast kernels, once for this machine", total=None)
            process = subprocess.run(
                command, input=code, capture_output=True, env=environment, timeout=_TIMEOUT_SECONDS
            )
    except subprocess.TimeoutExpired:
        reason = f"timeout after {_TIMEOUT_SECONDS} s"
    else:
        for name in _CRASH_SIGNALS:
            if process.returncode == -signal.Signals[name]:
                return f"crashed with {name}"
        _, separator, outcome = process.stdout.decode(errors="replace").rpartition(VERDICT_PREFIX)
        if separator:
            return outcome.partition("\n")[0]
        last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        reason = f"signal {-process.returncode}" if process.returncode < 0 else last_line
    raise RuntimeError(f"the self-test did not finish ({reason}). The next process repeats it.")
