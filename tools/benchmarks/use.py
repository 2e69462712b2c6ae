"""Inference with a trained run: cold-start latency, `serve`, and the full-integer export."""

import argparse
import base64
import http.client
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import keras_scaled as ks
from keras_scaled.data.decode.listing import find_images
from keras_scaled.exporters.litert_runtime import LiteRTRuntime
from keras_scaled.process import get_cpu_count
from keras_scaled.runs.predict import load_classifier

COMMAND = [sys.executable, "-m", "keras_scaled"]
CLIENTS = 8
TIMM_SCRIPT = """
import sys, timm, torch
model, side = timm.create_model("efficientnet_b0", num_classes=5).eval(), int(sys.argv[2])
pixels = torch.zeros(1, 3, side, side)
torch.onnx.export(model, pixels, sys.argv[1], input_names=["x"], dynamo=False)
"""


def run_rounds(benchmarks: dict[str, Callable[[], float]], rounds: int, unit: str) -> None:
    """Run each of `benchmarks` once per round, and print its median and range."""
    results = {name: [] for name in benchmarks}
    for _ in range(rounds):
        for name, measure in benchmarks.items():
            results[name].append(measure())
    for name, values in results.items():
        limits = f"{min(values):.3g} to {max(values):.3g}"
        print(f"{name}: {statistics.median(values):.3g} {unit} ({limits})")


@contextmanager
def run_server(run: Path) -> Iterator[tuple[int, int]]:
    """Run `serve` in a subprocess, and yield its port and process ID."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [*COMMAND, "serve", run, f"--port={port}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as server:
        server.stderr.readline()
        try:
            yield port, server.pid
        finally:
            server.terminate()


def send_requests(port: int, bodies: list[str]) -> list[dict]:
    """Post `bodies` from concurrent clients, and return the responses in order."""

    def run_client(first: int) -> list[dict]:
        connection, responses = http.client.HTTPConnection("127.0.0.1", port), []
        for body in bodies[first::CLIENTS]:
            connection.request("POST", "/v1/models/classifier:predict", body)
            responses.append(json.load(connection.getresponse()))
        return responses

    with ThreadPoolExecutor(CLIENTS) as clients:
        by_client = list(clients.map(run_client, range(CLIENTS)))
    return [by_client[i % CLIENTS][i // CLIENTS] for i in range(len(bodies))]


def encode_request(content: bytes) -> str:
    return json.dumps({"instances": [{"b64": base64.b64encode(content).decode()}]})


def benchmark_server(run: Path, files: list[Path], rounds: int) -> None:
    """Compare `serve` with LiteRT alone, on preprocessed pixels and in two threading modes."""
    model = load_classifier(run)
    bodies = [encode_request(file.read_bytes()) for file in files]
    pixels = [model.preprocess_image(ks.read_image(file))[None].astype("float32") for file in files]
    content = (run / "light.tflite").read_bytes()

    def make_timer(call: Callable[[], object]) -> Callable[[], float]:
        call()
        return lambda: len(files) / timeit.timeit(call, number=1)

    def make_litert_timer(runtimes: list[LiteRTRuntime]) -> Callable[[], float]:
        def run_shard(index: int) -> None:
            for image in pixels[index :: len(runtimes)]:
                runtimes[index](image)

        return make_timer(lambda: list(ThreadPoolExecutor().map(run_shard, range(len(runtimes)))))

    with run_server(run) as (port, _):
        benchmarks = {
            f"serve, {CLIENTS} clients": make_timer(lambda: send_requests(port, bodies)),
            "LiteRT, one runtime on all cores": make_litert_timer(
                [LiteRTRuntime(content, get_cpu_count())]
            ),
            "LiteRT, a runtime on each core": make_litert_timer(
                [LiteRTRuntime(content, 1) for _ in range(get_cpu_count())]
            ),
        }
        run_rounds(benchmarks, rounds, "images/s")


def run_soak_test(run: Path, files: list[Path], count: int) -> None:
    """Send `count` requests, and print errors and memory use. Every tenth request is invalid."""
    predictions = ks.predict(run, files)
    valid = [encode_request(file.read_bytes()) for file in files]
    invalid = [encode_request(files[0].read_bytes()[:900]), encode_request(b"text"), valid[0][:-9]]
    errors = 0
    with run_server(run) as (port, pid):
        for start in range(0, count, step := count // 5):
            numbers = range(start, start + step)
            bodies = [valid[n % len(valid)] if n % 10 else invalid[n % 3] for n in numbers]
            for n, response in zip(numbers, send_requests(port, bodies), strict=True):
                (actual,) = response.get("predictions", [{}])
                expected = predictions[n % len(valid)]
                is_close = abs(max(actual.get("scores", [9])) - expected["score"]) < 1e-4
                is_match = is_close and actual["label"] == expected["label"]
                errors += not (is_match if n % 10 else "error" in response)
            pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
            megabytes = pages * os.sysconf("SC_PAGESIZE") / 1e6
            print(f"{start + step:,} requests: {errors} wrong, {megabytes:.0f} MB")


def benchmark_integer(run: Path, file: Path, options: argparse.Namespace) -> None:
    """Compare the latency of the full-integer export with float32 LiteRT and with timm."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    side, settings = load_classifier(run).data_config.size[0], onnxruntime.SessionOptions()
    settings.intra_op_num_threads, pixels = (
        get_cpu_count(),
        np.full((1, side, side, 3), 128, "uint8"),
    )
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/timm.onnx"
        command = [options.peer_python, "-W", "ignore", "-c", TIMM_SCRIPT, path, str(side)]
        subprocess.run(command, check=True)
        session = onnxruntime.InferenceSession(path, settings)
    inputs = {"x": pixels.transpose(0, 3, 1, 2).astype("float32")}
    int8, float32 = (
        LiteRTRuntime(x.read_bytes(), get_cpu_count()) for x in (file, run / "light.tflite")
    )

    def make_timer(call: Callable[[], object]) -> Callable[[], float]:
        return lambda: 1000 * statistics.median(timeit.repeat(call, number=1, repeat=60))

    benchmarks = {
        "LiteRT, integer": lambda: int8(pixels),
        "LiteRT, float32": lambda: float32(pixels),
        "timm in ONNX Runtime": lambda: session.run(None, inputs),
    }
    run_rounds({name: make_timer(call) for name, call in benchmarks.items()}, options.rounds, "ms")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, help="a run of finetune-b0")
    parser.add_argument("--data", type=Path, required=True, help="a directory of photos")
    parser.add_argument("--integer", type=Path, help="the run's integer export")
    parser.add_argument("--soak", type=int, help="only send this many requests, and check them")


def run_suite(options: argparse.Namespace) -> None:
    files = list(find_images([options.data]))[:200]
    if options.soak:
        return run_soak_test(options.run, files, options.soak)

    def time_cold_start() -> float:
        start = time.perf_counter()
        command = [*COMMAND, "predict", options.run, files[0]]
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - start

    run_rounds({"predict, one photo, start to exit": time_cold_start}, 2 * options.rounds + 1, "s")
    benchmark_server(options.run, files, options.rounds)
    return options.integer and benchmark_integer(options.run, options.integer, options)
