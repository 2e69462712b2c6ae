"""End-to-end searches in subprocesses. The environment variable KILLS sets the kill count."""

import json
import os
import random
import socket
import subprocess
import sys
import time

import pytest

import keras_scaled as ks

SETTINGS = ["--set=step=0.1", "--set=rungs=0.3", "--set=learning_rate=0.002"]


@pytest.fixture(scope="module")
def start_search(tiny_recipe, same_kernels):
    processes = []

    def start_search(out, **environment):
        command = [sys.executable, "-m", "keras_scaled", "search", tiny_recipe, f"--out={out}"]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        environment = same_kernels | environment
        processes.append(
            subprocess.Popen([*command, *SETTINGS, "--json"], env=environment, **options)
        )
        return processes[-1]

    yield start_search
    for process in processes:
        process.kill()
        process.communicate()


def wait_for_output(process):
    output, stderr = process.communicate(timeout=300)
    assert process.returncode == 0, stderr
    return json.loads(output), stderr


def read_results(out):
    return {path.name: path.read_text() for path in out.glob("trials/[!.]*.json")}


def wait_for_result(out, count, process):
    while len(read_results(out)) < count:
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)


@pytest.fixture(scope="module")
def reference(start_search, tmp_path_factory):
    out = tmp_path_factory.mktemp("search") / "out"
    result, stderr = wait_for_output(start_search(out))
    assert stderr.index("Plan:") < stderr.index("take about") < stderr.index("[1/")
    assert not list(out.glob("trials/*/"))
    return out, result


def test_resumed_trial_matches_uninterrupted_train(reference, tmp_path):
    out, result = reference
    finalist = next(
        row for row in result["ranking"] if row["seeds"] == 2 and "paper" not in row["name"]
    )
    coefficients = dict(zip(("alpha", "beta", "gamma"), finalist["triple"], strict=True))
    run = ks.train(out / "winner.toml", out=tmp_path / "run", **coefficients)
    records = [json.loads(text) for text in read_results(out).values()]
    paused, completed = sorted(
        (r for r in records if r["name"] == finalist["name"]), key=lambda r: r["share"]
    )
    assert paused["share"] == 0.3
    assert completed["result"]["val_accuracy"] == run.val_accuracy
    last = (run.path / "history.csv").read_text().splitlines()[-1].split(",")
    assert completed["result"]["train_accuracy"] == pytest.approx(float(last[2]))
    assert completed["result"]["test_accuracy"] is None
    assert run.image_size == finalist["size"]


@pytest.mark.slow
def test_search_resumes_after_kills(start_search, reference, tmp_path):
    out, rng, finished = tmp_path / "out", random.Random(0), {}
    kills, total = int(os.environ.get("KILLS", 2)), len(read_results(reference[0]))
    for count in sorted(rng.sample(range(1, total - 1), kills)):
        process = start_search(out)
        wait_for_result(out, max(count, len(finished) + 1), process)
        time.sleep(rng.uniform(0, 1))
        process.kill()
        process.communicate()  # also waits for the trial's process, which may still finish
        assert finished.items() <= read_results(out).items()
        finished = read_results(out)
    result, stderr = wait_for_output(start_search(out))
    assert finished.items() <= read_results(out).items()
    assert stderr.count("validation accuracy") == total - len(finished)
    assert result["ranking"] == reference[1]["ranking"]


def test_distributed_search_survives_killed_worker(start_search, reference, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    out = tmp_path / "out"

    def start_worker(name):
        address = {"KERASTUNER_ORACLE_IP": "127.0.0.1", "KERASTUNER_ORACLE_PORT": str(port)}
        return start_search(out, KERASTUNER_TUNER_ID=name, no_proxy="127.0.0.1", **address)

    chief, victim = start_worker("chief"), start_worker("doomed")
    wait_for_result(out, 1, victim)
    time.sleep(0.2)
    victim.kill()
    for worker in [start_worker("first"), start_worker("second")]:
        wait_for_output(worker)
    assert wait_for_output(chief)[0]["ranking"] == reference[1]["ranking"]
    assert read_results(out).keys() == read_results(reference[0]).keys()
    assert (out / "report.html").exists()
