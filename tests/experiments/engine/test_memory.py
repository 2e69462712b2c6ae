"""Out-of-memory handling, both as an exception in a trial and as the death of its process."""

import pytest
import tensorflow as tf

import keras_scaled as ks
from keras_scaled.errors import TrainingError
from keras_scaled.experiments.engine import trial_process
from keras_scaled.experiments.engine.experiment import Experiment
from keras_scaled.experiments.engine.trial_process import SubprocessRunner
from keras_scaled.experiments.engine.trial_run import TrialRunner
from keras_scaled.experiments.engine.trial_store import TrialStore
from keras_scaled.experiments.study.plan import plan_study
from keras_scaled.training.step import Trainer

STUDY_OPTIONS = {"max_depth": 1, "max_width": 16, "macs": (0, 1e9), "networks": 3, "repeats": 0}
OOM = tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor with shape[9]")

# The real server, without TensorFlow. net1's process always dies, and net2's only the first time.
SERVER = """
import os, signal, sys, types
from keras_scaled.experiments.engine import trial_process
from keras_scaled.experiments.engine.trial_store import TrialResult

class Runner:
    def __init__(self, store, cache_dir):
        self.store = store

    def estimate(self, trial):
        os.kill(os.getpid(), signal.SIGKILL)

    def run(self, trial):
        tried = self.store.directory / f"{trial.name}.tried"
        if trial.name.startswith("net1") or (trial.name.startswith("net2") and not tried.exists()):
            tried.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        self.store.run_once(trial, lambda _: TrialResult(1, None, 0.75, 10))

sys.modules["keras_scaled.experiments.engine.trial_run"] = types.SimpleNamespace(TrialRunner=Runner)
trial_process.serve()
"""


def raise_on_call(error):
    def fail(*_):
        raise error

    return fail


@pytest.fixture
def experiment(stripes, tmp_path):
    overrides = STUDY_OPTIONS | {"batch_size": 16}
    return Experiment(plan_study, "study-small", [stripes], tmp_path, overrides)


@pytest.mark.parametrize(
    ("method", "error"), [("train_step", OOM), ("__init__", OOM), ("__init__", MemoryError())]
)
def test_trial_records_out_of_memory_failure(experiment, method, error, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, method, raise_on_call(error))
    store, (trial, *_) = TrialStore(tmp_path), next(experiment.plan.generate_stages(None))
    runner = TrialRunner(store, tmp_path)
    assert runner.estimate(trial) is None
    runner.run(trial)
    assert TrialStore(tmp_path)[trial].failure == "It ran out of memory."
    assert not store.get_checkpoint_dir(trial).exists()


def test_train_distinguishes_out_of_memory_from_full_disk(tiny_recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("keras_scaled.training.strategy.create_strategy", raise_on_call(OOM))
    with pytest.raises(TrainingError, match=r"out of memory.*batch_size"):
        ks.train(tiny_recipe, out=tmp_path)
    disk_full = tf.errors.ResourceExhaustedError(None, None, "events; No space left on device")
    monkeypatch.setattr("keras_scaled.training.strategy.create_strategy", raise_on_call(disk_full))
    with pytest.raises(tf.errors.ResourceExhaustedError, match="No space"):
        ks.train(tiny_recipe, out=tmp_path)


def test_study_survives_killed_trial_processes(experiment, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(trial_process, "_PROGRAM", SERVER)
    output = experiment.run()
    assert "could not be timed" in capsys.readouterr().err
    (data,) = output.result["datasets"]
    assert (data["failed"], data["errors"]) == (["net1"], {"net2": 0.25, "net3": 0.25})
    (note,) = (note for note in output.notes if "died twice" in note)
    assert "died twice" in (tmp_path / note.split()[-1].removesuffix(".")).read_text()


def test_killed_server_is_restarted(experiment, tmp_path, monkeypatch):
    monkeypatch.setattr(trial_process, "_PROGRAM", SERVER)
    store, (*_, trial) = TrialStore(tmp_path), next(experiment.plan.generate_stages(None))
    with SubprocessRunner(store) as runner:
        runner.run(trial)
        store.get_result_path(trial).unlink()
        runner._server.kill()
        runner._server.wait()
        runner.run(trial)
    assert store[trial].val_accuracy == 0.75
