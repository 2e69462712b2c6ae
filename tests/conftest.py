import logging
import os
import random
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from importlib.metadata import version

import numpy as np
import pytest
from hypothesis import settings
from packaging.version import Version
from PIL import Image

import keras_scaled as ks

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["KERAS_BACKEND"] = "tensorflow"
# XLA programs run for only a step or two, so optimizing them would dominate the time.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# No test or subprocess can reach the Hugging Face Hub, or see the user's checkpoints and token.
# A test that needs a checkpoint requests the `synthetic_checkpoints` fixture.
EMPTY_HUB_HOME = tempfile.TemporaryDirectory()
os.environ["HF_HOME"] = os.environ["HF_HUB_CACHE"] = EMPTY_HUB_HOME.name
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# The slowest modules run first, so that the workers finish together.
SLOW = ("test_processes", "test_contract", "test_hardware", "test_shipped_recipes", "test_docs")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in SLOW)


def pytest_runtest_setup(item):
    for package, minimum, reason in (mark.args for mark in item.iter_markers("needs")):
        if Version(version(package)) < Version(minimum):
            pytest.skip(reason)


@pytest.fixture(autouse=True)
def seeded():
    """Seed `random`, from which Keras seeds its initializers, to make weights reproducible."""
    random.seed(0)


@pytest.fixture(autouse=True)
def subsets(monkeypatch, tmp_path_factory):
    """Keep subsets of synthetic datasets out of the user's cache."""
    if module := sys.modules.get("keras_scaled.data.sources.subsets"):
        monkeypatch.setattr(module, "get_cache_directory", tmp_path_factory.getbasetemp)


@pytest.fixture(scope="session")
def synthetic_hub_cache(tmp_path_factory):
    from tests import timm_reference

    directory = tmp_path_factory.mktemp("hub")
    timm_reference.write_hub_cache(directory)
    return directory


@pytest.fixture(scope="module")
def synthetic_checkpoints(synthetic_hub_cache):
    """Put seeded random weights for the checkpoints of `timm_reference` in the hub cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(synthetic_hub_cache))
        patch.setenv("HF_HUB_CACHE", str(synthetic_hub_cache))
        yield


@pytest.fixture(scope="session")
def python():
    """Return a function that runs code in a new process and returns its stdout."""

    def run(code, *arguments, **environment):
        command = [sys.executable, "-c", code, *map(str, arguments)]
        proc = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
        assert proc.returncode == 0, proc.stderr[-4000:]
        return proc.stdout

    return run


@pytest.fixture(scope="session")
def free_ports():
    def find_ports(count):
        with ExitStack() as stack:
            free = [
                stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
            ]
            return [server.getsockname()[1] for server in free]

    return find_ports


@pytest.fixture(scope="session")
def same_kernels():
    """The environment in which a subprocess uses the same kernels as this process.

    Commands turn oneDNN on, and without AVX-512 TensorFlow leaves it off here.
    """
    from keras_scaled.compat import is_onednn_enabled

    return os.environ | {"TF_ENABLE_ONEDNN_OPTS": str(int(is_onednn_enabled()))}


@pytest.fixture(scope="session")
def stripes(tmp_path_factory):
    """An .npz of three classes of noisy 16 px images. No batch size divides its split sizes."""
    rng = np.random.default_rng(0)
    y, x = np.mgrid[:16, :16]
    patterns = np.stack([y // 2 % 2, x // 2 % 2, (x // 2 + y // 2) % 2])[..., None]
    arrays = {"class_names": np.array(["across", "down", "<b>check</b>"])}
    for split, count in (("train", 111), ("test", 37)):
        labels = np.arange(count) % 3
        pixels = 100 * patterns[labels] + rng.integers(0, 156, (count, 16, 16, 3))
        arrays |= {f"x_{split}": pixels.astype(np.uint8), f"y_{split}": labels}
    path = tmp_path_factory.mktemp("data") / "stripes.npz"
    np.savez(path, **arrays)
    return path


@pytest.fixture(scope="session")
def scene():
    """Return a function that creates a photo-like image with multi-scale detail from a seed."""

    def create(seed, size=(120, 90)):
        rng = np.random.default_rng(seed)
        layers = (rng.integers(0, 256, (n, n, 3), np.uint8) for n in (3, 6, 12, 24))
        smooth = [Image.fromarray(x).resize(size, Image.BICUBIC) for x in layers]
        return Image.fromarray(np.average(smooth, 0, [4, 3, 2, 1]).astype(np.uint8))

    return create


@pytest.fixture(scope="session")
def tiny_recipe(stripes, tmp_path_factory):
    """A recipe file that trains in a second or two, with six steps per epoch."""
    path = tmp_path_factory.mktemp("recipe") / "tiny.toml"
    path.write_text(
        f"""
        data = '{stripes}'
        image_size = 16
        family = "nin"
        unit = "linear"
        batch_norm = true
        dropout = 0.0
        scaling = {{ width = 0.04 }}
        epochs = 2
        batch_size = 16
        optimizer = "sgd"
        learning_rate = 0.05
        weight_decay = 0.01
        """
    )
    return path


@pytest.fixture
def undisturbed(monkeypatch):
    """Prevent `main` from changing process-wide settings beyond the test."""
    monkeypatch.setattr("keras_scaled.tune_process", lambda: None)
    for name, value in (("handlers", []), ("propagate", True)):
        monkeypatch.setattr(logging.getLogger("keras_scaled"), name, value)


@pytest.fixture(scope="session")
def run(tiny_recipe, tmp_path_factory):
    keys = {"family": "resnet", "depth": 20, "scaling": {"depth": 0.3, "width": 1}, "epochs": 6}
    return ks.train(tiny_recipe, out=tmp_path_factory.mktemp("run"), label_smoothing=0.2, **keys)


@pytest.fixture(scope="session")
def images(stripes):
    return np.load(stripes)["x_test"][:6]


@pytest.fixture(scope="session")
def files(images, tmp_path_factory):
    directory = tmp_path_factory.mktemp("files")
    for index, image in enumerate(images):
        Image.fromarray(image).save(directory / f"={index}.png")
    return sorted(directory.iterdir())
