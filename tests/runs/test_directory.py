"""A run directory holds exactly one run, even after its files are edited or replaced."""

import os
import pickle
import shutil
from pathlib import Path

import pytest

import keras_scaled as ks
from keras_scaled.recipe.files import read_recipe
from keras_scaled.training import train as train_module

UNUSUAL_NAME = os.fsdecode(b"Flowers [2027] caf\xe9")


@pytest.fixture(scope="module")
def base_run(tiny_recipe, stripes, tmp_path_factory):
    """A run whose directory and data paths contain glob characters and non-UTF-8 bytes."""
    root = tmp_path_factory.mktemp("unusual") / UNUSUAL_NAME
    root.mkdir()
    return ks.train(tiny_recipe, shutil.copy(stripes, root), root / "run")


@pytest.fixture
def run(base_run, tmp_path):
    return shutil.copytree(base_run.path, tmp_path / "run")


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_non_utf8_path_round_trips(base_run):
    data_path = Path(read_recipe(base_run.path / "recipe.toml").data)
    assert data_path == base_run.path.with_name("stripes.npz")
    assert (base_run.path / "serving/1/saved_model.pb").exists()
    assert ks.train(base_run.path / "recipe.toml", out=base_run) == base_run


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize(("old", "new"), [("seed = 0", "seed = 1"), ("epochs = 2", "epochs = 3")])
def test_edited_recipe_is_rejected(run, finished, old, new):
    if not finished:
        (run / "result.json").unlink()
    replace_text(run / "recipe.toml", old, new)
    with pytest.raises(ks.InputError, match=f"{old.replace('=', 'was')} and is now"):
        ks.train(run / "recipe.toml", out=run)


def test_retraining_replaces_export_and_backs_up_edited_recipe(run, base_run):
    (run / "result.json").unlink()
    (run / "serving/1/saved_model.pb").write_text("stale")
    replace_text(run / "recipe.toml", "seed = 0", "seed = 1")
    ks.train(base_run.path / "recipe.toml", out=run)
    assert (run / "serving/1/saved_model.pb").stat().st_size > 1000
    assert [path.name for path in (run / "serving").iterdir()] == ["1"]
    assert [read_recipe(run / f"recipe{suffix}.toml").seed for suffix in ("", "-edited")] == [0, 1]


def test_retraining_preserves_user_files_in_export(run, base_run):
    (run / "result.json").unlink()
    (run / "serving/1/assets.extra/mine.txt").write_text("mine")
    ks.train(base_run.path / "recipe.toml", out=run)
    assert [path.read_text() for path in run.rglob("mine.txt")] == ["mine"]


def test_default_directory_depends_on_weights_content(tiny_recipe, tmp_path, monkeypatch):
    def get_default_directory(weights):
        with pytest.raises(LookupError) as interrupted:
            ks.train(tiny_recipe, weights=tmp_path / weights)
        return interrupted.value.args[0]

    monkeypatch.setattr(train_module, "find_finished_run", lambda directory, *_: {}[directory])
    for name in ("a.keras", "b.keras"):
        (tmp_path / name).write_text("one")
    first = get_default_directory("a.keras")
    (tmp_path / "a.keras").write_text("two")
    assert get_default_directory("a.keras") != first == get_default_directory("b.keras")


@pytest.mark.parametrize("content", ["[1]", '{"format": 1}', "not JSON"])
def test_invalid_marker_file_is_rejected(tiny_recipe, tmp_path, content):
    (tmp_path / "data.json").write_text(content)
    with pytest.raises(ks.InputError, match="holds other files"):
        ks.train(tiny_recipe, out=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == [content]


def test_path_object_is_not_resolved_to_bundled_sample(tiny_recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sample").mkdir()
    for call in (ks.train, ks.search):
        with pytest.raises(ks.InputError, match="no images in"):
            call(tiny_recipe, Path("./sample"))


def test_errors_are_picklable():
    diverged, interrupted = pickle.loads(
        pickle.dumps([ks.Diverged("NaN.", "Slow down."), ks.Interrupted("Stopped.", 15)])
    )
    assert isinstance(diverged, ks.TrainingError)
    assert (str(diverged), diverged.cause) == ("NaN. Slow down.", "NaN.")
    assert (str(interrupted), interrupted.signal) == ("Stopped.", 15)
