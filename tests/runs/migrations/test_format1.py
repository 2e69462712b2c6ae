"""What format 1 stored opens, resumes and scores as it did. make_format1.py wrote the archive."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import keras_scaled as ks
from keras_scaled.data.preprocess import prepare
from keras_scaled.runs.evaluate import evaluate_split, load_run_split
from keras_scaled.runs.run import read_run
from tests.runs.migrations.stored import select_stored_keys

WRITER = pytest.mark.needs("keras", "3.16", "Keras opens no model that a later release saved.")


@pytest.fixture(autouse=True)
def expected(unpack):
    return unpack("format1.tar.gz")


def find_finished_run():
    (directory,) = (path for path in Path("runs").iterdir() if "compare" not in path.name)
    return directory


@WRITER
def test_finished_run_keeps_its_directory_and_scores(expected):
    run = ks.train("tiny.toml", "photos")
    assert run.path == find_finished_run()
    result = evaluate_split(run, load_run_split(run, "photos", None))
    assert select_stored_keys(result, expected["evaluate"]) == expected["evaluate"]
    files = [Path(row["file"]) for row in expected["predict"]]
    for actual, row in zip(ks.predict(run, files), expected["predict"], strict=True):
        assert {key: actual[key] for key in row} == pytest.approx(row, abs=1e-5)
        assert actual["sure"] is None


@WRITER
def test_stopped_run_keeps_its_checkpoint_and_split(capsys):
    resumed = ks.train("tiny.toml", "photos", "stopped")
    assert "Resuming at step 5 of" in capsys.readouterr().err
    assert (
        load_run_split(resumed, "photos", None).names
        == load_run_split(read_run(find_finished_run()), "photos", None).names
    )


def test_edited_recipe_is_refused():
    for directory, old, new in (
        (find_finished_run(), "epochs = 12", "epochs = 2"),
        ("stopped", "d = 0", "d = 1"),
    ):
        recipe = Path(directory, "recipe.toml")
        recipe.write_text(recipe.read_text().replace(old, new))
        with pytest.raises(ks.InputError, match="different run"):
            ks.train(recipe, "photos", directory)


def test_warm_start_does_not_validate_on_training_images():
    shutil.copytree(find_finished_run(), "first")
    # Format 1 trained on frames of every clip, so no clip is left to validate on.
    with pytest.raises(ks.InputError, match=r"none is left to validate on.*:group=none"):
        ks.train("tiny.toml", "photos", "second", weights="first", seed=1, epochs=1)
    run = ks.train("tiny.toml", "photos:group=none", "second", weights="first", seed=1, epochs=1)
    old = ks.train("tiny.toml", "photos")
    scored, untrained = (
        set(load_run_split(x, source, None).names) for x, source in ((run, None), (old, "photos"))
    )
    assert scored <= untrained


def test_stopped_comparison_keeps_its_trials(expected):
    (done,) = Path("runs").glob("*/trials/*.json")
    before = done.read_bytes()
    comparison = ks.compare("tiny.toml", "photos")
    assert (comparison.path, done.read_bytes()) == (done.parents[1], before)
    assert len(list(comparison.path.glob("trials/*.json"))) == 2
    assert comparison.result["variants"][0].items() >= expected["compare"][0].items()


def test_comparison_of_sizes_keeps_its_finished_trial_and_split(expected):
    (finished_trial,) = Path("sizes").glob("trials/*.json")
    before = finished_trial.read_bytes()
    ks.compare("sizes.toml", "photos", "sizes")
    assert finished_trial.read_bytes() == before
    # The stored run has the same split. A trial keeps its first and last validation image.
    images = load_run_split(read_run(find_finished_run()), "photos", None).images([0, -1])
    actual = np.load(expected["pixels"]["file"])["images"]
    np.testing.assert_allclose(actual, prepare(images, 4, crop=4 / 6), atol=1)
