"""Distributed training matches a single replica. Workers are real processes on loopback."""

import json
import socket
from contextlib import ExitStack

import pytest

import keras_scaled as ks
from keras_scaled.runs.run import read_run

SETTINGS = {"sync_norm": True, "average": 0.9, "epochs": 3}
TWO_DEVICES = """
import json, sys
import tensorflow as tf
import keras_scaled as ks
cpu, = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
"""


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    teacher = tmp_path_factory.mktemp("teacher") / "teacher.keras"
    ks.NiN(scaling=ks.Scaling(width=0.1), input_shape=(16, 16, 3)).save(teacher)
    return SETTINGS | {"teacher": str(teacher), "teacher_weight": 1}


@pytest.fixture(scope="module")
def single_replica_run(tiny_recipe, settings, tmp_path_factory):
    return ks.train(tiny_recipe, out=tmp_path_factory.mktemp("single"), **settings)


def start_workers(start_training, out, settings):
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]}
    tasks = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
    return [start_training(out, settings, TF_CONFIG=json.dumps(task)) for task in tasks]


def wait_for_workers(workers):
    messages = [worker.communicate(timeout=900)[1] for worker in workers]
    assert [worker.returncode for worker in workers] == [0, 0], messages
    return messages


def test_two_replicas_match_one(
    python, tiny_recipe, settings, single_replica_run, tmp_path, assert_same_run
):
    code = 'ks.train(sys.argv[1], out=sys.argv[2], strategy="mirrored", **json.loads(sys.argv[3]))'
    python(TWO_DEVICES + code, tiny_recipe, tmp_path, json.dumps(settings))
    assert (read_run(tmp_path).replicas, read_run(tmp_path).test_accuracy) == (
        2,
        single_replica_run.test_accuracy,
    )
    assert_same_run(tmp_path, single_replica_run.path)


def test_replicas_use_distinct_dropout_and_skip_overflow_together(python, tiny_recipe, settings):
    code = """
from keras_scaled.training.cluster import SINGLE_WORKER
from keras_scaled.runs.splits import load_splits
from keras_scaled.training.strategy import create_strategy
from keras_scaled.training.train import create_trainer
from keras_scaled.recipe.files import read_recipe
settings = dict(strategy="mirrored", dropout=0.5, accumulate=2, precision="mixed_float16", xla=True)
settings |= {"teacher": sys.argv[2], "augment.randaugment": 1}
recipe = read_recipe(sys.argv[1], settings)
strategy = create_strategy(recipe, SINGLE_WORKER)
trainer, pipeline = create_trainer(recipe, load_splits(recipe), strategy)
batches = pipeline.iterate_training(0, 2)
def count_distinct(variable):
    parts = strategy.experimental_local_results(variable.value)
    return len({part.numpy().tobytes() for part in parts})
for step in range(2):
    trainer.train_step(batches, step, 0.05)
print(count_distinct(trainer._seeds[0]), max(map(count_distinct, trainer.weights)))
trainer.sync_batch_norm_statistics()
print(max(map(count_distinct, trainer.weights)))
print(len(trainer.evaluate(pipeline.iterate_split("test")).labels))

# An overflow on the second replica alone makes both skip the step.
before, scale = trainer.model.network.get_weights(), trainer.optimizer.dynamic_scale.numpy()
def apply_overflow():
    replica_id = tf.distribute.get_replica_context().replica_id_in_sync_group
    value = tf.where(replica_id == 1, float("inf"), 1.0)
    gradients = [tf.fill(w.shape, value) for w in trainer._trainable]
    trainer._apply_gradients(gradients, tf.constant(2))
tf.function(lambda: strategy.run(apply_overflow), autograph=False)()
print(all((a == b).all() for a, b in zip(before, trainer.model.network.get_weights())))
print(max(map(count_distinct, trainer.state)), scale / trainer.optimizer.dynamic_scale.numpy())
"""
    expected = ["2", "2", "1", "37", "True", "1", "2.0"]
    assert python(TWO_DEVICES + code, tiny_recipe, settings["teacher"]).split() == expected


def test_two_workers_match_one(
    start_training, settings, single_replica_run, tmp_path, assert_same_run
):
    chief, other = wait_for_workers(start_workers(start_training, tmp_path, settings))
    assert "MultiWorkerMirroredStrategy on 2 x CPU" in chief
    assert "Epoch" not in other
    assert (read_run(tmp_path).replicas, read_run(tmp_path).test_accuracy) == (
        2,
        single_replica_run.test_accuracy,
    )
    assert_same_run(tmp_path, single_replica_run.path)


@pytest.mark.slow
def test_workers_resume_after_one_is_killed(
    start_training, wait_until, settings, single_replica_run, tmp_path, assert_same_run
):
    settings = settings | {"checkpoint_minutes": 1e-9}
    chief, other = start_workers(start_training, tmp_path, settings)
    wait_until((tmp_path / "history.csv").exists, chief)
    other.kill()
    assert "Traceback" not in chief.communicate(timeout=900)[1]
    assert chief.returncode != 0
    assert (
        "Resuming at step" in wait_for_workers(start_workers(start_training, tmp_path, settings))[0]
    )
    assert_same_run(tmp_path, single_replica_run.path)


@pytest.mark.slow
def test_worker_loss_during_startup_is_reported(start_training, tmp_path, python, free_ports):
    cluster = {"worker": [f"127.0.0.1:{port}" for port in free_ports(2)]}
    tasks = [
        json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}}) for i in (0, 1)
    ]
    chief = start_training(tmp_path, {}, TF_CONFIG=tasks[0])
    code = "import os, tensorflow as tf; tf.distribute.MultiWorkerMirroredStrategy(); os._exit(0)"
    python(code, TF_CONFIG=tasks[1])
    stderr = chief.communicate(timeout=900)[1]
    assert "Lost contact with another worker" in stderr and "Traceback" not in stderr
