"""What formats 3 and 5 stored opens, resumes and scores as it did."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import keras_scaled as ks
from keras_scaled.runs.evaluate import load_run_split
from tests.runs.migrations.stored import select_stored_keys

pytestmark = pytest.mark.needs("keras", "3.16", "Keras opens no model that a later release saved.")


@pytest.mark.parametrize(
    ("version", "name"), [(3, "directories"), (5, "directories"), (5, "table")]
)
def test_runs_keep_their_splits_and_scores(unpack, version, name):
    expected = unpack(f"format{version}.tar.gz")
    source, val_names = expected[name]["source"], expected[name]["val"]
    assert ks.load_data(source, 8, val_fraction=0.3).splits["val"].names != val_names
    finished = ks.train("tiny.toml", source, f"finished-{name}")
    actual, stored = ks.evaluate(finished, source), expected[name]["evaluate"]
    assert actual["accuracy"] == stored["accuracy"]
    assert select_stored_keys(actual["classes"], stored["classes"]) == stored["classes"]
    resumed = ks.train("tiny.toml", source, f"stopped-{name}")
    assert load_run_split(resumed, source, None).names == val_names


@pytest.mark.parametrize(("version", "name"), [(3, "directories"), (5, "table")])
def test_stopped_experiment_keeps_its_trials_and_split(unpack, version, name):
    expected = unpack(f"format{version}.tar.gz")
    (done,) = Path("comparison").glob("trials/*.json")
    before = done.read_bytes()
    ks.compare("tiny.toml", expected[name]["source"], "comparison")
    assert (done.read_bytes(), len(list(done.parent.glob("*.json")))) == (before, 2)
    maps = expected["maps"]
    np.testing.assert_array_equal(np.load(maps["file"])["images"], maps["images"])


def test_run_without_a_manifest_recognizes_reencoded_training_images(unpack):
    unpack("format5.tar.gz")
    run = Path("finished-table")
    recipe = (run / "recipe.toml").read_text().splitlines()
    moved = ["data = 'study/labels.csv'" if line.startswith("data =") else line for line in recipe]
    (run / "recipe.toml").write_text("\n".join(moved))
    for name in load_run_split(ks.train("tiny.toml", "study/labels.csv", run), None, "train").names:
        Path("copies/a").mkdir(parents=True, exist_ok=True)
        Image.open(f"study/{name}").resize((64, 64)).save(f"copies/a/{name}", quality=95)
    with pytest.raises(ks.InputError, match="near-duplicates of images that the model was trained"):
        ks.evaluate(run, "copies")
