"""The public API, compared with keras.applications and timm in one Markdown table."""

import re
import statistics
import tempfile
import timeit
from pathlib import Path

from benchmarks import commands, loading, models, serving
from benchmarks.turns import KERAS, OURS, TIMM, Benchmark, format_speedup, run_interleaved

COLUMNS = ("Work", "against tuned timm", "against tuned Keras", OURS, TIMM, KERAS)
COLUMNS += ("peak GiB", "of matmul peak")


def add_arguments(parser):
    parser.add_argument("--photos", type=Path, required=True, help="64+ .jpg files, by class")
    parser.add_argument("--only", default="", help="a regular expression for the rows' names")


def run_suite(arguments):
    peak = Benchmark("peak", measure_matmul, tuned=True).measure()["macs_per_second"]
    print(f"Matrix multiplication peaks at {2 * peak / 1e9:.0f} GFLOP/s.\n")
    print(_format_row(COLUMNS), _format_row(["---"] * len(COLUMNS)), sep="\n")
    with tempfile.TemporaryDirectory() as arguments.scratch:
        for module in (models, serving, loading, commands):
            for job in module.list_jobs(arguments):
                if any(re.search(arguments.only, f"{job.name}: {row}") for row in job.rows):
                    results = run_interleaved(job.benchmarks, arguments.rounds, **job.setup())
                    for index, row in enumerate(job.rows):
                        cells = _format_cells(job, row, results, peak, index == 0)
                        print(_format_row(cells), flush=True)


def measure_matmul():
    """Return the best matrix multiplication throughput of NumPy and TensorFlow."""
    import numpy as np
    import tensorflow as tf

    array = np.ones((2048, 2048), "float32")
    timers = [timeit.Timer(lambda x=x: x @ x) for x in (array, tf.constant(array))]
    return {"macs_per_second": 2048**3 / min(min(timer.repeat(100, 1)) for timer in timers)}


def _format_cells(job, row, results, peak, with_memory):
    """Return the cells of `row`. Peak memory is per process, so only a job's first row has it."""

    def get_median(label, key):
        return statistics.median(result[key] for result in results[label])

    def map_labels(cell, labels):
        return [cell(label) if label in results else "" for label in labels]

    memory = map_labels(lambda label: f"{get_median(label, 'peak_gib'):.1f}", (OURS, TIMM, KERAS))
    return [
        f"{job.name}: {row}",
        *map_labels(lambda label: format_speedup(results, label, OURS, row), (TIMM, KERAS)),
        *map_labels(lambda label: _format_duration(get_median(label, row)), (OURS, TIMM, KERAS)),
        " / ".join(cell or "-" for cell in memory).rstrip(" /-") if with_memory else "",
        f"{job.rows[row] / get_median(OURS, row) / peak:.0%}" if job.rows[row] else "",
    ]


def _format_duration(seconds):
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def _format_row(cells):
    return f"| {' | '.join(cells)} |"
