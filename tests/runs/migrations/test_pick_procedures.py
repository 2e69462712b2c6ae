"""Directories of `pick`'s earlier procedures."""

from pathlib import Path

import pytest

import keras_scaled as ks
from keras_scaled.experiments.engine.experiment import Experiment

pytestmark = pytest.mark.parametrize("archive", ["pick1.tar.gz", "pick2.tar.gz", "pick3.tar.gz"])


def test_finished_pick_returns_its_stored_result(unpack, archive):
    expected = unpack(archive)
    contents = {path: path.read_bytes() for path in Path("picked").rglob("*.json")}
    assert ks.pick("images.npz", **expected["options"]).result == expected["result"]
    assert {path: path.read_bytes() for path in Path("picked").rglob("*.json")} == contents
    with pytest.raises(ks.InputError, match="macs was"):
        ks.pick("images.npz", **expected["options"] | {"macs": 2e7})


def test_stopped_pick_continues_and_keeps_its_best_run(unpack, archive, monkeypatch):
    expected = unpack(archive)
    Path("picked/result.json").unlink()
    monkeypatch.setattr(Experiment, "run", lambda experiment: experiment.directory)
    for _ in range(2):  # The second call reads the upgraded record.
        assert ks.pick("images.npz", **expected["options"]) == Path("picked")
    accuracy = ks.evaluate("picked/best", "images.npz")["accuracy"]
    assert accuracy == expected["result"]["best"]["val_accuracy"]
