"""What format 2 stored opens, resumes and scores as it did. make_format2.py wrote the archive."""

import json
from pathlib import Path

import pytest
from PIL import Image

import keras_scaled as ks
from keras_scaled.data.config import DataConfig
from keras_scaled.data.loading import read_data
from keras_scaled.runs.evaluate import evaluate_split, load_run_split
from keras_scaled.runs.metadata import read_run_metadata
from tests.runs.migrations.stored import select_stored_keys

WRITER = pytest.mark.needs("keras", "3.16", "Keras opens no model that a later release saved.")


@pytest.fixture(autouse=True)
def expected(unpack):
    return unpack("format2.tar.gz")


@WRITER
def test_finished_run_keeps_its_directory_and_scores(expected):
    run = ks.train("tiny.toml", "photos")
    val = load_run_split(run, "photos", None)
    assert (str(run.path), val.names) == (expected["run"], expected["val"])
    result = evaluate_split(run, val)
    assert select_stored_keys(result, expected["evaluate"]) == expected["evaluate"]


@WRITER
def test_stopped_run_keeps_its_split(expected):
    assert ks.load_data("photos", 8, val_fraction=0.4).splits["val"].names != expected["val"]
    before = json.loads(Path("stopped/data.json").read_text())
    resumed = ks.train("tiny.toml", "photos", "stopped")
    assert json.loads(Path("stopped/data.json").read_text()) == before
    assert load_run_split(resumed, "photos", None).names == expected["val"]


def test_warm_start_does_not_validate_on_copies_of_training_images(expected):
    for path in Path("photos").glob("*/*"):
        Image.open(path).save(path, "BMP")
    reading = DataConfig(8, val_fraction=0.4, seed=1)
    data = read_data("photos", reading, read_run_metadata(expected["run"]).trained_keys)
    assert data.splits["val"].names == expected["val"]
