import csv
import subprocess
import sys
import time

import numpy as np
import pytest

import keras_scaled as ks


@pytest.fixture
def start_training(tiny_recipe, same_kernels):
    """Start `keras-scaled train` on the tiny recipe. Remaining processes are killed at teardown."""
    processes = []

    def start_training(out, settings, **environment):
        flags = [f"--set={key}={value}" for key, value in settings.items()]
        command = [
            sys.executable,
            "-m",
            "keras_scaled",
            "train",
            tiny_recipe,
            f"--out={out}",
            *flags,
        ]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen(command, env=same_kernels | environment, **options))
        return processes[-1]

    yield start_training
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture(scope="session")
def wait_until():
    def poll(condition, process):
        while not condition():
            assert process.poll() is None, process.communicate()
            time.sleep(0.0005)

    return poll


@pytest.fixture(scope="session")
def assert_same_run():
    def read_history(directory):
        with (directory / "history.csv").open() as file:
            return [
                [float(v) for k, v in row.items() if k != "seconds"] for row in csv.DictReader(file)
            ]

    def assert_equal_runs(actual, expected):
        np.testing.assert_allclose(read_history(actual), read_history(expected), atol=1e-4)
        for a, b in zip(
            ks.load(actual).get_weights(), ks.load(expected).get_weights(), strict=True
        ):
            np.testing.assert_allclose(a, b, atol=1e-4, rtol=1e-4)

    return assert_equal_runs
