"""A run's split manifest keeps its training images out of every later score."""

import shutil

import numpy as np
import pytest
from PIL import ImageOps

import keras_scaled as ks
from keras_scaled.recipe.files import read_recipe
from keras_scaled.runs.evaluate import load_run_split
from keras_scaled.runs.manifest import read_manifest
from keras_scaled.runs.splits import load_splits

COUNT = 32


@pytest.fixture(scope="module")
def write_source(tmp_path_factory, scene):
    """Write a table of the scenes with these seeds, with two images per patient."""

    def write(seeds, heading="patient_id", transform=lambda image: image):
        root = tmp_path_factory.mktemp("source")
        rows = [f"file,label,{heading}"]
        for seed in seeds:
            transform(scene(seed)).save(root / f"{seed}.jpg")
            rows.append(f"{seed}.jpg,{'ab'[seed % 2]},MRN-{seed % 100 // 2}")
        (root / "labels.csv").write_text("\n".join(rows))
        return root / "labels.csv"

    return write


@pytest.fixture(scope="module")
def trained_run(tiny_recipe, write_source, tmp_path_factory):
    """The run, and the seeds of its validation images. Its source is deleted."""
    source, settings = write_source(range(COUNT)), {"epochs": 1, "val_fraction": 0.25}
    run = ks.train(tiny_recipe, source, tmp_path_factory.mktemp("run"), **settings)
    val_seeds = get_seeds(load_run_split(run, None, "val"))
    shutil.rmtree(source.parent)
    return run, val_seeds


def get_seeds(split):
    return {int(name.removesuffix(".jpg")) % 100 for name in split.names}


def downscale(image):
    return image.resize((80, 60))


@pytest.fixture(params=["resized", "mirrored", "same patients", "same subjects"])
def related_source(request, write_source):
    """Each image is related to that of the run with the same seed, modulo 100."""
    if request.param.startswith("same"):
        return write_source(range(100, 100 + COUNT), request.param[5:-1])
    transform = downscale if request.param == "resized" else ImageOps.mirror
    return write_source(range(COUNT), "notes", transform)


def test_manifest_has_each_split_and_no_group_names(trained_run):
    run, val_seeds = trained_run
    manifest = read_manifest(run.path)
    assert [len(indices) for indices in manifest.get_split_indices().values()] == [
        24,
        len(val_seeds),
    ]
    assert len(np.unique(manifest.groups["patient"])) == COUNT // 2
    assert not any(b"mrn-" in x.tobytes().lower() for x in manifest.to_arrays().values())


def test_evaluate_excludes_images_related_to_training(trained_run, related_source):
    run, val_seeds = trained_run
    assert get_seeds(load_run_split(run, related_source, None)) == val_seeds


def test_warm_start_validation_excludes_related_images(trained_run, related_source, tiny_recipe):
    run, val_seeds = trained_run
    settings = {"data": related_source, "weights": run, "seed": 3, "val_fraction": 0.5}
    data = load_splits(read_recipe(tiny_recipe, settings))
    assert get_seeds(data.splits["val"]) <= val_seeds
    assert data.manifest.is_trained.sum() == len(data.splits["train"]) + 24


def test_evaluate_recognizes_patients_in_directory_names(trained_run, scene, tmp_path):
    run, val_seeds = trained_run
    for seed in range(COUNT):
        (directory := tmp_path / "ab"[seed % 2] / f"MRN-{seed // 2}").mkdir(parents=True)
        scene(seed + 100).save(directory / f"{seed}.jpg")
    names = load_run_split(run, tmp_path, None).names
    assert {int(name.split("/")[2].removesuffix(".jpg")) for name in names} == val_seeds


def test_evaluate_errors_suggest_workarounds(trained_run, write_source):
    run, val_seeds = trained_run
    seeds = sorted(set(range(COUNT)) - val_seeds)
    copies, patients = write_source(seeds, "notes", downscale), write_source(np.add(seeds, 100))
    with pytest.raises(ks.InputError, match=r'near-duplicates.*split "all"'):
        ks.evaluate(run, copies)
    with pytest.raises(ks.InputError, match=r"in a group with.*:group=none"):
        ks.evaluate(run, patients)
    assert ks.evaluate(run, copies, "all")["images"] == len(seeds)
    assert ks.evaluate(run, f"{patients}:group=none")["images"] == len(seeds)


def test_resumed_run_takes_its_split_from_the_manifest(
    tiny_recipe, write_source, tmp_path, monkeypatch
):
    source = write_source(range(COUNT))
    with monkeypatch.context() as patch:
        patch.setattr("keras_scaled.training.results.write_run", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            ks.train(tiny_recipe, source, tmp_path, epochs=1)
    before = read_manifest(tmp_path).splits
    monkeypatch.setattr(
        "keras_scaled.data.source.assign_splits",
        lambda *_: pytest.fail("The split was recomputed."),
    )
    ks.train(tiny_recipe, source, tmp_path, epochs=1)
    np.testing.assert_array_equal(read_manifest(tmp_path).splits, before)

    run = ks.train(tiny_recipe, source, tmp_path, epochs=1)
    val_names = load_run_split(run, None, None).names
    (tmp_path / "split.npz").write_bytes((tmp_path / "split.npz").read_bytes()[:999])
    with pytest.raises(ks.InputError, match=r"split\.npz is damaged\. Delete it"):
        ks.evaluate(run)
    (tmp_path / "split.npz").unlink()
    assert load_run_split(run, None, None).names == val_names
