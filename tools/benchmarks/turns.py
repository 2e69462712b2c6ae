"""Run benchmarks in interleaved rounds, each in its own process, and print speedups.

A suite is a module with `add_arguments(parser)` and `run_suite(arguments)`. A benchmark's function
takes JSON values and returns a dict of numbers; it imports its framework itself.
"""

import json
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

TOOLS = Path(__file__).resolve().parents[1]
OURS, KERAS, TIMM = "keras_scaled", "keras.applications", "timm"
_RESULT_PREFIX = "RESULT "
_CHILD_SCRIPT = f"""
import importlib, json, os, resource, sys
module, name, arguments, tuned = json.loads(sys.argv[1])
if tuned:
    import keras_scaled
    keras_scaled.tune_process()
if tuned == "memory":
    del os.environ["TF_ENABLE_ONEDNN_OPTS"]
result = getattr(importlib.import_module(module), name)(**arguments)
usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
result["peak_gib"] = max(usage.ru_maxrss for usage in usages) / 2**20
print("\\n{_RESULT_PREFIX}" + json.dumps(result), flush=True)
"""


@dataclass(frozen=True)
class Benchmark:
    """A function to time in a subprocess, with its arguments, interpreter and environment."""

    label: str
    function: Callable[..., dict[str, float]]
    arguments: dict[str, Any] = field(default_factory=dict)
    tuned: bool | str = False  # after tune_process(); with "memory", oneDNN stays as it was
    python: str = sys.executable
    environment: dict[str, str] = field(default_factory=dict)

    def measure(self, **extra: Any) -> dict[str, float]:
        """Run once. Add the process's `peak_gib`, and its `wall_seconds` from start to exit."""
        function = self.function
        call = [function.__module__, function.__name__, self.arguments | extra, self.tuned]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [TOOLS, TOOLS.parent]))}
        start = time.perf_counter()
        process = subprocess.run(
            [self.python, "-c", _CHILD_SCRIPT, json.dumps(call)],
            capture_output=True,
            text=True,
            env=environment | self.environment,
        )
        seconds = time.perf_counter() - start
        if process.returncode:
            raise SystemExit(f"{self.label} failed:\n{process.stderr[-3000:]}")
        result = json.loads(process.stdout.rpartition(_RESULT_PREFIX)[2].splitlines()[0])
        return result | {"wall_seconds": seconds}


@dataclass(frozen=True)
class Job:
    """Rows of the table. Each benchmark returns the seconds for every row."""

    name: str
    rows: dict[str, float | None]  # with the MACs of the work, where they are known
    benchmarks: Sequence[Benchmark]
    setup: Callable[[], dict[str, Any]] = dict  # writes files, and returns extra arguments

    @classmethod
    def from_peers(
        cls, name, rows, arguments, package, keras, timm, peer_python, tuned=True, **settings
    ) -> Self:
        """Return a job for three timing functions. The first two get the argument `use_package`.

        The peers are `tuned` for memory only: without AVX-512, oneDNN stalls Keras on one image.
        All three get the `settings` in their environment.
        """
        peer_tuning = tuned and "memory"
        create = partial(Benchmark, environment=settings)
        benchmarks = [
            create(OURS, package, arguments | {"use_package": True}, tuned),
            keras and create(KERAS, keras, arguments | {"use_package": False}, peer_tuning),
            create(TIMM, timm, arguments, peer_tuning, peer_python),
        ]
        return cls(name, rows, list(filter(None, benchmarks)))

    def with_setup(self, setup: Callable[[], dict[str, Any]]) -> Self:
        return replace(self, setup=setup)


Results = dict[str, list[dict[str, float]]]


def run_interleaved(
    benchmarks: Sequence[Benchmark], rounds: int, seeded: bool = False, **extra: Any
) -> Results:
    """Return each benchmark's result in each round. With `seeded`, pass `seed=round_index`."""
    results: Results = {benchmark.label: [] for benchmark in benchmarks}
    for index in range(rounds):
        for benchmark in benchmarks:
            result = benchmark.measure(**extra, **({"seed": index} if seeded else {}))
            results[benchmark.label].append(result)
            print(f"round {index + 1}: {benchmark.label}: {result}", file=sys.stderr, flush=True)
    return results


def print_table(title: str, results: Results, key: str, subjects: Sequence[str]) -> None:
    """Print a Markdown table of the time under `key`, and the speedup of each of `subjects`."""
    headings = " | ".join(f"{label} is faster by" for label in subjects)
    print(f"\n| {title} | {key} | {headings} |")
    print("| --- " * (2 + len(subjects)) + "|")
    for label, rounds in results.items():
        cells = [f"{statistics.median(result[key] for result in rounds):.4g}"]
        cells += ["" if x == label else format_speedup(results, label, x, key) for x in subjects]
        print(f"| {label} | " + " | ".join(cells) + " |")


def format_speedup(results: Results, peer: str, subject: str, key: str) -> str:
    """Format the median and range of the per-round time ratio of `peer` to `subject`."""
    ratios = [a[key] / b[key] for a, b in zip(results[peer], results[subject], strict=True)]
    digits = 2 if max(ratios) < 10 else 1
    median, low, high = (f"{f(ratios):.{digits}f}" for f in (statistics.median, min, max))
    return f"{median}x ({low} to {high})" if len(ratios) > 1 else f"{median}x"


def time_median(call: Callable[[], object], repeats: int, warmup: int = 3) -> float:
    """Return the median seconds of `repeats` calls, after `warmup` untimed ones."""
    times = []
    for _ in range(warmup + repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warmup:])


def describe_machine() -> str:
    processor = re.search("model name.*: (.*)", Path("/proc/cpuinfo").read_text())
    name = processor[1] if processor else platform.machine()
    return f"{name}, {os.cpu_count()} cores, Python {platform.python_version()}"
