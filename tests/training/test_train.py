import csv
import errno
import json
import shutil

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keras_scaled as ks
from keras_scaled.errors import TrainingError
from keras_scaled.runs.checkpoint import read_checkpoint
from keras_scaled.runs.directory import lock_directory
from keras_scaled.tasks.metrics import Evaluation
from keras_scaled.training.optimizers import Schedule
from keras_scaled.training.step import Trainer, read_variables


@pytest.fixture(scope="module")
def run(tiny_recipe, tmp_path_factory):
    return ks.train(tiny_recipe, out=tmp_path_factory.mktemp("runs") / "run", epochs=8)


def test_run_directory_contents(run, stripes):
    names = {path.name for path in run.path.iterdir()} - {".lock", "tensorboard"}
    files = {
        "recipe.toml",
        "model.keras",
        "result.json",
        "history.csv",
        "report.html",
        "data.json",
        "split.npz",
    }
    assert names == files | {"serving", "light.tflite", "light.json"}
    result = json.loads((run.path / "result.json").read_text())
    assert (result["format"], result["replicas"]) == (2, 1)
    assert result["class_names"] == ["across", "down", "<b>check</b>"]
    with (run.path / "history.csv").open() as file:
        assert [row["epoch"] for row in csv.DictReader(file)] == list("12345678")
    data, model = np.load(stripes), ks.load(run)
    assert not model.compiled
    predictions = model.predict(data["x_test"], verbose=0).argmax(1)
    assert result["test_accuracy"] == np.mean(predictions == data["y_test"]) > 0.9


def test_tensorboard_logs(run):
    events = EventAccumulator(str(run.path / "tensorboard"), {"tensors": 0}).Reload()
    assert [event.step for event in events.Tensors("val_accuracy")] == list(range(1, 9))


def test_savedmodel_needs_only_tensorflow(run, stripes, python):
    code = """
import sys
sys.modules["keras_scaled"] = None
import numpy as np, tensorflow as tf
served = tf.saved_model.load(sys.argv[1])
pixels = tf.constant(np.load(sys.argv[2])["x_test"], tf.float32)
print(served.signatures["pixels"](pixels=pixels)["scores"].numpy().tolist())
"""
    served = json.loads(python(code, run.path / "serving" / "1", stripes))
    np.testing.assert_allclose(served, ks.load(run)(np.load(stripes)["x_test"]), atol=1e-4)


def test_finished_run_is_returned_after_a_move(run, tmp_path, monkeypatch):
    shutil.copytree(run.path, tmp_path / "moved")
    monkeypatch.setattr(Trainer, "train_step", None)
    assert ks.train(tmp_path / "moved" / "recipe.toml", out=tmp_path / "moved").result == run.result


def test_different_run_is_never_overwritten(run, tiny_recipe, stripes, tmp_path):
    before = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    with pytest.raises(ValueError, match="epochs was 8 and is now 9"):
        ks.train(tiny_recipe, out=run, epochs=9)
    arrays = dict(np.load(stripes))
    arrays["x_train"][0, 0, 0] += 1
    np.savez(tmp_path / "changed.npz", **arrays)
    with pytest.raises(ValueError, match="data set"):
        ks.train(tiny_recipe, data=tmp_path / "changed.npz", out=run, epochs=8)
    with pytest.raises(ValueError, match="holds other files"):
        ks.train(tiny_recipe, out=tmp_path)
    assert {path: path.read_bytes() for path in before} == before


def test_export_rejects_invalid_destinations(run, tmp_path):
    with pytest.raises(ValueError, match="published version"):
        ks.export(run, run.path / "serving" / "1")
    with pytest.raises(ValueError, match="URL"):
        ks.export(run, tmp_path.as_uri())
    written = ks.export(run.path / "model.keras", tmp_path)
    assert (written / "assets" / "labels.txt").read_text().split() == run.class_names


def test_two_processes_cannot_share_a_directory(tiny_recipe, tmp_path):
    with lock_directory(tmp_path), pytest.raises(ValueError, match="Another process"):
        ks.train(tiny_recipe, out=tmp_path)


def test_later_format_is_rejected(run, tmp_path):
    (tmp_path / "result.json").write_text(json.dumps(run.result | {"format": 3}))
    with pytest.raises(ValueError, match="format 3"):
        ks.load(tmp_path)


def test_early_stopping_restores_the_best_epoch_and_evaluates_test_once(
    tiny_recipe, tmp_path, monkeypatch
):
    losses, calls = iter([3, 1, 2, 2, 1, 9]), []

    def evaluate(trainer, batches, *_, **__):
        count = sum(int(np.sum(index >= 0)) for _, _, index in batches)
        calls.append((count, read_variables(trainer.weights)))
        return Evaluation(
            *np.zeros((3, count), int), np.full(count, next(losses)), np.ones(count, bool)
        )

    monkeypatch.setattr(Trainer, "evaluate", evaluate)
    monkeypatch.chdir(tmp_path)
    run = ks.train(tiny_recipe, epochs=50, patience=2)
    assert (run.epochs, run.best_epoch, run.path.parent.name) == (4, 2, "runs")
    assert [count == 37 for count, _ in calls] == [False] * 5 + [True]
    *body, kernel, bias = calls[1][1]
    np.testing.assert_equal(calls[5][1], [*body, kernel / run.temperature, bias / run.temperature])
    np.testing.assert_array_equal(ks.load(run).get_weights()[-2], calls[5][1][-2])


def test_nan_stops_the_run_and_preserves_the_checkpoint(tiny_recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(Schedule, "get_learning_rate", lambda _, step: 0.05 if step < 7 else np.nan)
    with pytest.raises(TrainingError, match="diverged"):
        ks.train(tiny_recipe, out=tmp_path)
    checkpoint = read_checkpoint(tmp_path)
    assert checkpoint.progress.step == 6
    assert all(np.isfinite(array).all() for array in checkpoint.state)


def test_full_disk_stops_the_run_and_preserves_the_checkpoint(tiny_recipe, tmp_path, monkeypatch):
    save = np.savez

    def fail_on_second_save(path, *arrays, **named):
        save(path, *arrays, **named)
        if (tmp_path / "checkpoint.npz").exists():
            path.write_bytes(path.read_bytes()[:100])
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="No space left"):
        patch.setattr(np, "savez", fail_on_second_save)
        ks.train(tiny_recipe, out=tmp_path)
    assert read_checkpoint(tmp_path).progress.step == 6
    assert ks.train(tiny_recipe, out=tmp_path).epochs == 2


@pytest.mark.parametrize(
    ("strategy", "needs"), [("mirrored", "GPU"), ("tpu", "TPU"), ("multi_worker", "TF_CONFIG")]
)
def test_unavailable_hardware_raises_an_error(tiny_recipe, tmp_path, monkeypatch, strategy, needs):
    monkeypatch.delenv("TPU_NAME", raising=False)
    with pytest.raises(ValueError, match=f"needs.* {needs}"):
        ks.train(tiny_recipe, out=tmp_path / "run", strategy=strategy)
    assert not (tmp_path / "run").exists()
