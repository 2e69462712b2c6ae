"""Run each trial in its own subprocess.

TensorFlow never frees traced gradients or compiled kernels, about 150 MB per network. So a fork
server imports it once, runs no operation itself, and starts a child for each trial. The server is a
separate program because `multiprocessing` would re-run the caller's script, or fork its initialized
TensorFlow runtime.
"""

import logging
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self

from keras_scaled.errors import InputError, TrainingError
from keras_scaled.experiments.engine.trial_store import Trial, TrialResult, TrialStore
from keras_scaled.messages import package_logger
from keras_scaled.process import suppress_tensorflow_logs, tune_process
from keras_scaled.storage import hash_json

# Python 3.14 no longer forks unless asked, and any other child would import TensorFlow again.
_CONTEXT: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class _ProcessDiedError(Exception):
    """The system killed the trial's process, or the server."""


class SubprocessRunner:
    """A proxy for `TrialRunner`. However this process ends, the server checkpoints and exits."""

    def __init__(self, store: TrialStore) -> None:
        self._store = store
        self._server: subprocess.Popen[bytes] | None = None

    def run(self, trial: Trial) -> None:
        """Run `trial`, retrying once if its process dies, and then recording a failure."""
        for _ in range(2):
            with suppress(_ProcessDiedError):
                return self._call_server("run", trial)
        failure = TrialResult(0, "Its process died twice, perhaps for lack of memory.")
        return self._store.run_once(trial, lambda _: failure)

    def estimate(self, trial: Trial) -> tuple[float, float] | None:
        """Return the startup and training seconds of `trial`, or None if it cannot be timed."""
        with suppress(_ProcessDiedError):
            return self._call_server("estimate", trial)
        return None

    def __enter__(self) -> Self:
        self._ensure_server()  # Start early, so that both processes import TensorFlow in parallel.
        return self

    def __exit__(self, *_: object) -> None:
        if self._server:
            self._server.communicate()
            self._server = None

    def _ensure_server(self) -> "subprocess.Popen[bytes]":
        # In a session of its own, so that Ctrl-C reaches a trial once: through the closed pipe.
        self._server = self._server or subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        return self._server

    def _call_server(self, method: str, trial: Trial) -> Any:
        """Call `TrialRunner.<method>(trial)` in a subprocess, re-raising its exception."""
        server = self._ensure_server()
        assert server.stdin and server.stdout
        try:
            pickle.dump((self._store.directory, self._store.migration, method, trial), server.stdin)
            server.stdin.flush()
            response = pickle.load(server.stdout)
        except (EOFError, BrokenPipeError):
            self.__exit__()
            raise _ProcessDiedError from None
        if isinstance(response, Exception):
            raise response
        return response


def serve() -> None:
    """Run the fork server: handle each request from stdin in a child, and respond on stdout."""
    # Duplicate the descriptors, so that children and prints cannot corrupt the two pipes.
    requests, responses = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    tune_process()
    suppress_tensorflow_logs()
    from keras_scaled.experiments.engine.trial_run import TrialRunner

    queue: SimpleQueue[Any] = SimpleQueue()
    closed = threading.Event()

    def read_requests() -> None:
        with suppress(EOFError):
            while True:
                queue.put(pickle.load(requests))
        closed.set()
        queue.put(None)
        for child in multiprocessing.active_children():
            child.terminate()

    threading.Thread(target=read_requests, daemon=True).start()
    with tempfile.TemporaryDirectory() as temp_dir, suppress(EOFError, BrokenPipeError):
        package_logger.addFilter(partial(_is_first_occurrence, Path(temp_dir)))
        for directory, migration, method, trial in iter(queue.get, None):
            runner = TrialRunner(TrialStore(directory, migration), Path(temp_dir))
            reader, writer = multiprocessing.Pipe(duplex=False)
            child = _CONTEXT.Process(target=_run_request, args=(writer, runner, method, trial))
            child.start()
            writer.close()
            if closed.is_set():
                child.terminate()
            responses.write(reader.recv_bytes())
            child.join()
    os._exit(0)  # the listener may still be reading


def _is_first_occurrence(temp_dir: Path, record: logging.LogRecord) -> bool:
    """Filter log records that an earlier trial has logged, since each may reload the data."""
    marker = temp_dir / f"said-{hash_json(record.getMessage())}"
    was_logged = marker.exists()
    marker.touch()
    return not was_logged


def _run_request(pipe: Connection, runner: object, method: str, trial: Trial) -> None:
    """Call `runner.<method>(trial)`, send its result or exception through `pipe`, and exit."""
    try:
        pipe.send(getattr(runner, method)(trial))
    except (InputError, TrainingError, OSError) as error:
        pipe.send(error)
    except KeyboardInterrupt:
        pass  # It has saved a checkpoint.
    except Exception:
        pipe.send(RuntimeError(f"The trial '{trial.name}' failed:\n{traceback.format_exc()}"))
    finally:
        os._exit(0)  # Skip the teardown of TensorFlow's graphs, which takes seconds.
