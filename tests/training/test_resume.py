"""A stopped or killed run ends like an uninterrupted one. KILLS sets the number of kills."""

import os
import random
import signal
import time

import pytest

import keras_scaled as ks
from keras_scaled.runs.checkpoint import read_checkpoint
from keras_scaled.storage import PARTIAL_PREFIX

KILLS = int(os.environ.get("KILLS", 3))
SETTINGS = {
    "epochs": 5 * KILLS,
    "optimizer": "rmsprop",
    "dropout": 0.3,
    "average": 0.9,
    "accumulate": 2,
    "augment.crop": "pad",
    "augment.flip": True,
}


@pytest.fixture(scope="module")
def uninterrupted_run(tiny_recipe, tmp_path_factory):
    return ks.train(tiny_recipe, out=tmp_path_factory.mktemp("uninterrupted_run"), **SETTINGS).path


def read_step(directory):
    checkpoint = read_checkpoint(directory)
    return checkpoint.progress.step if checkpoint else 0


def test_run_resumes_exactly_after_sigkill(
    start_training, wait_until, tiny_recipe, uninterrupted_run, tmp_path, assert_same_run
):
    rng, partial_checkpoint = random.Random(0), tmp_path / f"{PARTIAL_PREFIX}checkpoint.npz"
    for kill in range(KILLS):
        target = read_step(tmp_path) + rng.randint(1, 12)
        process = start_training(tmp_path, SETTINGS | {"checkpoint_minutes": 1e-9})
        if kill == KILLS - 1:  # while the results are written
            wait_until((tmp_path / "model.keras").exists, process)
        else:
            wait_until(lambda target=target: read_step(tmp_path) >= target, process)
            if kill % 2:
                time.sleep(rng.uniform(0, 0.05))
            else:
                wait_until(partial_checkpoint.exists, process)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    ks.train(tiny_recipe, out=tmp_path, **SETTINGS)
    assert_same_run(tmp_path, uninterrupted_run)
    assert [path.name for path in (tmp_path / "serving").iterdir()] == ["1"]


def test_sigterm_and_sigint_write_a_checkpoint(
    start_training, wait_until, tiny_recipe, uninterrupted_run, tmp_path, assert_same_run
):
    for signum in (signal.SIGTERM, signal.SIGINT):
        previous_step, process = read_step(tmp_path), start_training(tmp_path, SETTINGS)
        wait_until(lambda previous_step=previous_step: read_step(tmp_path) > previous_step, process)
        process.send_signal(signum)
        assert (
            f"Stopped at step {read_step(tmp_path) if process.wait() else 0},"
            in process.stderr.read()
        )
        assert process.returncode == 128 + signum
    ks.train(tiny_recipe, out=tmp_path, **SETTINGS)
    assert_same_run(tmp_path, uninterrupted_run)
