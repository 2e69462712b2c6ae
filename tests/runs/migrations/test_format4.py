"""What format 4 stored opens, resumes and scores as it did. make_format4.py wrote the archive."""

import json
from pathlib import Path

import pytest

import keras_scaled as ks
from keras_scaled.runs.evaluate import evaluate_split, load_run_split
from tests.runs.migrations.stored import select_stored_keys

pytestmark = pytest.mark.needs("keras", "3.16", "Keras opens no model that a later release saved.")


@pytest.fixture
def expected(unpack):
    return unpack("format4.tar.gz")


def test_finished_run_keeps_its_directory_and_scores(expected):
    run = ks.train("tiny.toml", "photos")
    val = load_run_split(run, "photos", None)
    assert (str(run.path), val.names) == (expected["run"], expected["val"])
    result = evaluate_split(run, val)
    assert select_stored_keys(result, expected["evaluate"]) == expected["evaluate"]


def test_stopped_run_keeps_a_split_that_separates_copies(expected):
    assert ks.load_data("photos", 8, val_fraction=0.4).splits["val"].names != expected["val"]
    before = json.loads(Path("stopped/data.json").read_text())
    resumed = ks.train("tiny.toml", "photos", "stopped")
    assert json.loads(Path("stopped/data.json").read_text()) == before
    assert load_run_split(resumed, "photos", None).names == expected["val"]
