"""Experiments write only to their own directories, and overwrite only their own files."""

import json
import os
import shutil

import numpy as np
import pytest

import keras_scaled as ks

SEARCH_OPTIONS = {"step": 0.1, "seeds": 1}
STUDY_OPTIONS = {"max_depth": 1, "max_width": 16, "macs": (0, 1e9), "networks": 2, "repeats": 0}


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("content", ["{}", '{"format": 1, "name": "mine"}', "[]", "<xml>"])
def test_foreign_marker_file_is_rejected(tiny_recipe, tmp_path, content):
    out = tmp_path / "out"
    out.mkdir()
    for name in ("experiment.json", "analysis.json", "report.html"):
        (out / name).write_text(content)
    before = read_files(out)
    (tmp_path / "errors.csv").write_text("network,a,b\nx,10,20\ny,11,22\n")
    with pytest.raises(ks.InputError, match="holds other files"):
        ks.search(tiny_recipe, out=out, **SEARCH_OPTIONS)
    with pytest.raises(ks.InputError, match="holds other files"):
        ks.analyse(tmp_path / "errors.csv", out)
    assert read_files(out) == before


@pytest.mark.parametrize("has_manifest", [True, False])
def test_repeated_search_preserves_user_files(mock_training, tiny_recipe, tmp_path, has_manifest):
    mock_training(lambda trial: 0.5 + trial.recipe.alpha / 10)
    ks.search(tiny_recipe, out=tmp_path, **SEARCH_OPTIONS)
    if not has_manifest:  # as in format 1
        (tmp_path / ".written.json").unlink()
    names = ("winner.toml", "trials/notes/a.txt", "plots/mine.svg")
    user_files = [tmp_path / name for name in names]
    for path in user_files:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
        os.utime(path, (2**31, 2**31))
    table = (tmp_path / "trials.csv").read_text()
    for seeds in (1, 2):
        ks.search(tiny_recipe, out=tmp_path, **SEARCH_OPTIONS | {"seeds": seeds})
        assert [path.read_text() for path in user_files] == ["mine"] * 3
    assert (tmp_path / "trials.csv").read_text() != table
    assert [x.name for x in tmp_path.rglob("*-new*")] == ["winner-new.toml"] * (not has_manifest)


def test_trial_reruns_when_weights_file_changes(mock_training, tiny_recipe, tmp_path):
    executed, weights_path = mock_training(lambda trial: 0.5), tmp_path / "start.keras"
    for content, count in (("one", 1), ("one", 1), ("two", 2)):
        weights_path.write_text(content)
        variants = {"warm": {"weights": str(weights_path)}}
        ks.compare(tiny_recipe, out=tmp_path / "out", variants=variants, seeds=1)
        assert len(executed) == count


def test_study_uses_new_directory_when_dataset_changes(
    mock_training, stripes, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    mock_training(lambda trial: 0.5)
    arrays, directories = dict(np.load(shutil.copy(stripes, "second.npz"))), []
    for change in (1, 0, 1):
        arrays["x_train"][0, 0, 0] += np.uint8(change)
        np.savez("second.npz", **arrays)
        directories.append(ks.study("study-small", [stripes, "second.npz"], **STUDY_OPTIONS).path)
    assert directories[0] == directories[1] != directories[2]
    assert all(json.loads((path / "result.json").read_text())["datasets"] for path in directories)
