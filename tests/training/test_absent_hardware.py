"""GPU, TPU and multi-host behavior that can be tested without that hardware."""

import json
import subprocess
import sys
import urllib.error
from pathlib import Path

import pytest
import tensorflow as tf

import keras_scaled as ks
from keras_scaled.recipe.files import read_recipe
from keras_scaled.training import results, strategy
from keras_scaled.training.cluster import SINGLE_WORKER, Cluster


def test_unusable_gpu_is_reported(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(strategy, "_GPU_FILES", [(tmp_path, "nvidia[0-9]*")])
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda *_: [])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert not strategy.diagnose_unusable_gpu()
    (tmp_path / "nvidia0").touch()
    strategy.create_strategy(read_recipe("quickstart"), SINGLE_WORKER)
    assert 'pip install ".[cuda]"' in caplog.text
    with pytest.raises(ks.InputError, match="cannot use"):
        strategy.create_strategy(read_recipe("resnet-imagenet-gpu"), SINGLE_WORKER)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not strategy.diagnose_unusable_gpu()


@pytest.mark.parametrize(
    ("error", "cause"),
    [(urllib.error.URLError("no route"), "no route"), (ImportError(), r'pip install "\.\[tpu\]"')],
)
def test_unresolvable_tpu_raises_input_error(error, cause, monkeypatch):
    def raise_error(_):
        raise error

    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", raise_error)
    with pytest.raises(ks.InputError, match=f"TPU 'mine'.*{cause}"):
        strategy.create_strategy(read_recipe("resnet-imagenet-tpu", {"tpu": "mine"}), SINGLE_WORKER)


def test_only_peer_errors_are_reported_as_worker_loss():
    for message, expected_error in (
        ("Collective ops is aborted by", ks.TrainingError),
        ("x", tf.errors.OpError),
    ):
        with pytest.raises(expected_error), strategy.translate_device_errors(Cluster(2)):
            raise tf.errors.InternalError(None, None, message)


def test_failed_export_or_report_still_finishes_the_run(tiny_recipe, tmp_path, monkeypatch, caplog):
    for name in ("export_model", "write_report", "write_litert_model"):
        monkeypatch.setattr(results, name, lambda *_, **__: 1 / 0)
    run = ks.train(tiny_recipe, out=tmp_path, epochs=1)
    assert "serving/1 could not be written: division by zero" in caplog.text
    assert ks.evaluate(run)["accuracy"] == run.test_accuracy


ON_ANOTHER_DEVICE = """
import json, sys
import tensorflow as tf
cpu, = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
import keras, keras_scaled as ks
from keras_scaled.cli.main import main
from keras_scaled.experiments.audit import features
from keras_scaled.experiments.engine import experiment, trial_run
from keras_scaled.cpu_backend import binding
from keras_scaled.cpu_backend import loops
ks.tune_process = binding.bind_kernels = loops.patch_loops = lambda *_: None

class InProcessRunner(trial_run.TrialRunner):
    def __init__(self, store):
        super().__init__(store, store.directory.parent.parent)
    __enter__, __exit__, estimate = lambda self: self, lambda *_: None, lambda *_: None

experiment.SubprocessRunner = InProcessRunner
shape = {"input_shape": (128, 128, 3), "include_top": False, "pooling": "avg"}
features.build_feature_extractor = lambda _: ks.AnyNet([(1, 16, 1, 4)] * 4, **shape)
with tf.device("CPU:1"):
    assert keras.layers.Dense(1)(tf.ones((1, 1))).device.endswith("CPU:1")
    ks.EfficientNet(scaling=ks.Scaling(0.1, 0.1)).save("start.keras")
    for command in json.loads(sys.argv[1]):
        assert main(command.split()) == 0, command
"""
ANYNET = "--set=family=anynet --set=stages=[[1,16,1,4],[1,8,1,8],[1,8,1,8],[1,8,1,8]]"
ANYNET += " --set=small_images=true --set=scaling.width=1 --set=epochs=1"


@pytest.mark.parametrize(
    "commands",
    [
        pytest.param(
            [
                f"train RECIPE {ANYNET} --out=run",
                "evaluate run",
                "predict run a.png",
                "explain run a.png",
                "export run --out=serving",
                "export run --out=a.onnx --format=onnx",
                "export run --out=a.tflite --format=litert --integer",
                "audit DATA --out=audit",
            ],
            id="runs",
        ),
        pytest.param(
            [
                "describe resnet --depth=20 --latency_ms=5",
                "pick --data=DATA --macs=1M --set=weights=start.keras --set=epochs=1 --out=pick",
                "study study-small --data=DATA --set=networks=1 --set=repeats=0 --set=steps=2",
                "compare compare-depth-long --data=DATA --set=seeds=1 --set=steps=2"
                " --set=scaling.depth=0.1 --set=maps=1 --set=batch_size=16",
                "search search-quick --data=DATA --set=steps=2 --set=step=0.25 --set=seeds=1"
                " --set=batch_size=16",
            ],
            id="experiments",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_commands_with_variables_on_another_device(
    commands, python, tiny_recipe, stripes, scene, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    scene(0).save("a.png")
    text = json.dumps(commands).replace("RECIPE", str(tiny_recipe)).replace("DATA", str(stripes))
    python(ON_ANOTHER_DEVICE, text)
    assert any(tmp_path.glob("**/serving/1/saved_model.pb"))


@pytest.mark.slow
def test_remote_worker_receives_batches_from_a_disk_cache(python, tiny_recipe, free_ports):
    code = """
import subprocess, sys
import tensorflow as tf
from keras_scaled import process
process.is_cpu_only = lambda: False  # as with a TPU
from keras_scaled.data import cache
from keras_scaled.recipe.files import read_recipe
from keras_scaled.runs.splits import load_splits
from keras_scaled.training.train import create_trainer
cluster = {"worker": [f"127.0.0.1:{sys.argv[2]}"]}
program = f"import tensorflow as tf; tf.distribute.Server({cluster}).join()"
with subprocess.Popen([sys.executable, "-c", program]) as worker:
    try:
        options = {"make_master_device_default": False}
        tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(cluster), **options)
        remote = tf.distribute.OneDeviceStrategy("/job:worker/replica:0/task:0/device:CPU:0")
        cache.MEMORY_LIMIT, losses = 0, []
        for strategy in (tf.distribute.get_strategy(), remote):
            recipe = read_recipe(sys.argv[1], {"xla": True})
            trainer, pipeline = create_trainer(recipe, load_splits(recipe), strategy)
            losses.append(float(trainer.train_step(pipeline.iterate_training(0, 1), 0, 0.1)[0]))
            assert len(trainer.evaluate(pipeline.iterate_split("test")).labels) == 37
        print(abs(losses[0] - losses[1]) < 1e-4)
        print("job:worker" in trainer.weights[-1].value.device)
    finally:
        worker.kill()
"""
    assert python(code, tiny_recipe, free_ports(1)[0]).split() == ["True", "True"]


@pytest.mark.slow
def test_check_hardware_passes_for_every_hardware_recipe():
    tool = Path(__file__).parents[2] / "tools/check_hardware"
    output = subprocess.check_output([sys.executable, tool, "--networks"], text=True)
    assert output.count("\nok ") == 6
