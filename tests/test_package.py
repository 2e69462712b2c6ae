import inspect
import re
import subprocess
import sys

import pytest

import keras_scaled as ks
from keras_scaled import process


def test_every_public_name_loads():
    assert all(callable(getattr(ks, name)) for name in ks.__all__)
    assert {"EfficientNetB7", "train", "InputError"} < set(ks.__all__) <= set(dir(ks))


@pytest.mark.parametrize("name", sorted(set(ks.__all__) - {"InputError", "TrainingError"}))
def test_docstring_documents_every_argument(name):
    arguments = set(inspect.signature(getattr(ks, name)).parameters)
    if name.endswith(("Net", "NetV2", "NiN")) or "NetB" in name:
        arguments ^= {"options", "weights", "classes", "input_shape", "pooling", "small_images"}
    documented = re.findall(r"(?m)^    \**([\w, ]+):", inspect.getdoc(getattr(ks, name)))
    assert arguments <= set(", ".join(documented).split(", "))


def test_tensorflow_import_logs_are_suppressed(monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    code = """
import sys
from keras_scaled.process import suppress_tensorflow_logs
suppress_tensorflow_logs()
print("tensorflow" in sys.modules, file=sys.stderr)
import keras
print(int(keras.ops.sum(keras.ops.ones(3))), file=sys.stderr)
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).stderr == b"False\n3\n"


@pytest.mark.parametrize(("quota", "cores"), [("max", 64), ("150000", 2), ("9900000", 64)])
def test_cgroup_quota_limits_cpu_count(quota, cores, tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    monkeypatch.setattr(process, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert process.get_cpu_count() == cores


def test_import_has_no_side_effects(python):
    code = """
import os, sys
before = dict(os.environ)
import keras_scaled as ks
ks.compound(2), ks.pretrained_weights()
print(dict(os.environ) == before, {"tensorflow", "keras"} & set(sys.modules))
"""
    assert python(code).strip() == "True set()"


def test_tune_process_warns_only_after_tensorflow_import(python):
    code = """
import os, sys, types, warnings
import keras_scaled as ks
for late in (False, True):
    os.environ.pop("TF_ENABLE_ONEDNN_OPTS", None)
    if late:
        sys.modules["tensorflow"] = types.ModuleType("tensorflow")
    with warnings.catch_warnings(record=True) as caught:
        ks.tune_process()
    print(len(caught))
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
ks.tune_process()
print(os.environ["TF_ENABLE_ONEDNN_OPTS"])
"""
    assert python(code).split() == ["0", "1", "0"]
