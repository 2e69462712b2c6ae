"""Dynamic batching of inference requests from concurrent callers, across all cores."""

import math
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from keras_scaled.exporters.litert_runtime import LiteRTRuntime
from keras_scaled.process import get_cpu_count

_MAX_WORKERS = 8  # Each holds a copy of the weights, and may hold one full-size photo.
# On a CPU, batching helps only while the batch fits in the cache.
_BATCH_PIXELS, _MAX_BATCH_SIZE = 160 * 160, 32

Outputs = dict[str, np.ndarray]
"""The network's outputs for one image, by name."""


class DynamicBatcher:
    """A thread pool whose workers preprocess and score the queued images in batches.

    The cores are divided among the workers. If only one worker is busy, it uses all of them.
    """

    def __init__(self, content: bytes, size: tuple[int, int]) -> None:
        self._content, self._cores = content, get_cpu_count()
        self.worker_count = min(self._cores, _MAX_WORKERS)
        self.batch_size = max(1, min(_MAX_BATCH_SIZE, _BATCH_PIXELS // math.prod(size)))
        self._queue = deque[tuple[Callable[[], np.ndarray], Future[Outputs]]]()
        self._idle_runtimes: dict[int, list[LiteRTRuntime]] = {}  # by thread count
        self._lock, self._busy_count = threading.Lock(), 0
        self._pool = ThreadPoolExecutor(self.worker_count)

    def submit(self, load_image: Callable[[], np.ndarray]) -> Future[Outputs]:
        """Queue an image. An exception in `load_image` fails only the returned future."""
        self._queue.append((load_image, future := Future[Outputs]()))
        self._pool.submit(self._process_batch)
        return future

    def _process_batch(self) -> None:
        """Dequeue one batch, score it, and resolve its futures."""
        with self._lock:
            count = min(self.batch_size, math.ceil(len(self._queue) / self.worker_count))
            requests = [self._queue.popleft() for _ in range(count)]
            self._busy_count += 1
        images = {}
        for load_image, future in requests:
            if future.set_running_or_notify_cancel():
                try:
                    images[future] = load_image()
                except Exception as error:
                    future.set_exception(error)
        try:
            outputs = self._run_inference(np.stack(list(images.values()))) if images else {}
        except Exception as error:
            for future in images:
                future.set_exception(error)
            images = {}
        with self._lock:
            self._busy_count -= 1
        for index, future in enumerate(images):
            future.set_result({name: rows[index] for name, rows in outputs.items()})

    def _run_inference(self, batch: np.ndarray) -> Outputs:
        """Run `batch` on a pooled runtime whose thread count suits the current load."""
        with self._lock:
            is_only_worker = self._busy_count == 1 and not self._queue
            threads = self._cores // (1 if is_only_worker else self.worker_count)
            idle = self._idle_runtimes.setdefault(threads, [])
            runtime = idle.pop() if idle else None
        runtime = runtime or LiteRTRuntime(self._content, threads)
        outputs = runtime(batch)
        idle.append(runtime)
        return outputs
