"""A parallel map over a thread pool, with a progress bar."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from keras_scaled.messages import create_progress_bar
from keras_scaled.process import get_cpu_count

MAX_THREADS = 16
_MAX_CHUNK_SIZE = 8


def map_in_threads[Result](
    function: Callable[[Any], Result], items: Sequence[Any], description: str
) -> list[Result]:
    """Apply `function` to each item in a thread pool, and return the results in order."""
    # One spare thread keeps the cores busy while another waits for the disk or the GIL.
    threads = min(MAX_THREADS, get_cpu_count() + 1)
    # Short inputs use smaller chunks, to balance the load across threads.
    size = min(_MAX_CHUNK_SIZE, 1 + len(items) // (32 * threads))
    chunks = [items[start : start + size] for start in range(0, len(items), size)]
    pool = ThreadPoolExecutor(threads)
    try:
        with create_progress_bar() as bar:
            results = pool.map(lambda chunk: [function(item) for item in chunk], chunks)
            tracked = bar.track(results, len(chunks), description=description)
            return [result for chunk in tracked for result in chunk]
    finally:
        pool.shutdown(cancel_futures=True)
