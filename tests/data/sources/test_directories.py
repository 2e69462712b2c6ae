import os
import shutil
import unicodedata
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from keras_scaled.data import cache
from keras_scaled.data.config import Augmentation, DataConfig
from keras_scaled.data.decode.pixels import read_image
from keras_scaled.data.evaluation_split import load_split
from keras_scaled.data.loading import load_data
from keras_scaled.data.preprocess import prepare
from keras_scaled.data.sources.dispatch import open_source
from keras_scaled.errors import InputError


def get_classes(data, name):
    return [data.class_names[label] for label in data.splits[name].labels]


@pytest.mark.parametrize(("crop", "on_disk"), [(None, False), (0.8, False), (0.8, True)])
def test_pixels_equal_prepared_file(tmp_path, photos, stacked, monkeypatch, crop, on_disk):
    if on_disk:
        monkeypatch.setattr(cache, "MEMORY_LIMIT", 0)
    root = photos(tmp_path, {"train/a": 7, "train/b": 7, "test/a": 2, "test/b": 3})
    data = load_data(root, (16, 20), 4, crop)
    for name, split in data.splits.items():
        expected = np.stack([prepare(read_image(root / f), (16, 20), crop) for f in split.names])
        np.testing.assert_array_equal(split.images(range(len(split))), expected)
        assert get_classes(data, name) == [file.split("/")[1] for file in split.names]
        images, labels = stacked(getattr(data, name))
        assert images.dtype == np.float32
        actual = [image.astype(np.uint8).tobytes() for image in images]
        assert sorted(zip(actual, labels, strict=True)) == sorted(
            zip(map(bytes, expected), split.labels, strict=True)
        )


def test_random_crops_do_not_affect_split_images(tmp_path, photos):
    root, resized = photos(tmp_path, {"a": 5, "b": 5}), Augmentation(crop="resized")
    train = load_data(root, 16, crop=0.875, augmentation=resized).splits["train"]
    expected = [prepare(read_image(root / name), 16, 0.875) for name in train.names]
    np.testing.assert_array_equal(train.images(range(len(train))), expected)


def test_validation_split_is_stratified_seeded_and_keeps_copies_together(tmp_path, photos):
    root = photos(tmp_path, {"a": 30, "b": 10, "c": 2})
    for index in range(30):
        shutil.copy(root / "a" / f"{index}.png", root / "a" / f"copy of {index}.png")
    data, again, other = (load_data(root, 8, val_fraction=0.2, seed=seed) for seed in (0, 0, 1))
    assert Counter(get_classes(data, "val")) == {"a": 12, "b": 2, "c": 1}
    assert data.test is None
    train, val = ({(root / f).read_bytes() for f in data.splits[s].names} for s in ("train", "val"))
    assert not train & val
    assert len(train | val) == 42
    assert data.splits["val"].names == again.splits["val"].names != other.splits["val"].names
    val_split = load_split(root, data.class_names, DataConfig(8), "val", data.splits["train"].keys)
    assert val_split.names == data.splits["val"].names


def test_split_directories_are_case_insensitive(tmp_path, photos):
    counts = {"Train/a": 2, "Train/b": 2, "Train/c": 2, "VALID/b": 1, "test/c": 2}
    data = load_data(photos(tmp_path, counts), 8)
    assert data.class_names == ["a", "b", "c"]
    assert get_classes(data, "val") == ["b"]
    assert get_classes(data, "test") == ["c", "c"]


def test_class_may_be_named_train(tmp_path, photos):
    data = load_data(photos(tmp_path, {"bus": 2, "train": 2}), 8)
    assert data.class_names == ["bus", "train"]


def test_copy_of_test_image_is_excluded_from_training(tmp_path, photos, caplog):
    root = photos(tmp_path, {"train/a": 3, "train/b": 3, "test/a": 1})
    shutil.copy(root / "train/a/1.png", root / "test/a/leak.png")
    data = load_data(root, 8)
    assert "train/a/1.png" not in data.splits["train"].names + data.splits["val"].names
    assert "train/a/1.png" in caplog.text
    assert len(data.splits["test"]) == 2


def test_special_names_are_kept_and_system_directories_ignored(tmp_path, photos):
    names = ["<b>&amp;", "=SUM(A1)", "crème brûlée", "猫 [1]*"]
    counts = {f"train/{name}": 2 for name in [*names, "__MACOSX", ".ipynb_checkpoints"]}
    root = photos(tmp_path, counts | {unicodedata.normalize("NFD", "test/crème brûlée"): 1})
    (root / "train/=SUM(A1)/0.png").rename(root / "train/=SUM(A1)" / os.fsdecode(b"caf\xe9.png"))
    data = load_data(root, 8)
    assert data.class_names == names
    assert get_classes(data, "test") == ["crème brûlée"]
    assert r"train/=SUM(A1)/caf\xe9.png" in data.splits["train"].names + data.splits["val"].names


def test_exclusions_and_imbalance_are_logged(tmp_path, photos, caplog):
    root = photos(tmp_path, {"a": 9, "b": 3, "unfilled": 0, ".": 1})
    (root / "a" / "clip.mov").write_text("film")
    shutil.copy(root / "a/1.png", root / "b/1.png")
    assert load_data(root, 8).class_names == ["a", "b"]
    assert "different classes: 'a/1.png', 'b/1.png'" in caplog.text
    for text in ("'unfilled'", "'0.png'", "'a/clip.mov'", "uneven: 'a' has 8"):
        assert text in caplog.text


@pytest.mark.parametrize(
    ("counts", "cause"),
    [
        ({}, "no images"),
        ({"a": 0, "b": 0}, "no images"),
        ({"cats": 3}, "only one class, 'cats'"),
        ({"a": 3, "rare": 1}, "only one distinct image of class 'rare'"),
        ({".": 3}, "not in class directories"),
        ({"train": 3, "test": 3}, "not in class directories"),
        ({"test/a": 2, "test/b": 2}, "no training images"),
        ({"train/a": 2, "train/b": 2, "test/B": 1}, "class 'B'.*spelling"),
        ({"train/a": 2, "train/b": 2, "eval/a": 1}, "split or a class"),
        ({"train/a": 2, "val/a": 2, "valid/a": 1}, "two directories for one split"),
    ],
)
def test_invalid_layout_reports_cause(tmp_path, photos, counts, cause):
    with pytest.raises(InputError, match=cause):
        load_data(photos(tmp_path, counts), 8)


@pytest.mark.parametrize("bad", [["a/cut.jpg", "b/cut.jpg"], ["a/cut.jpg", "b/empty.jpg"]])
def test_every_unreadable_file_is_listed_or_skipped(tmp_path, photos, picture, caplog, bad):
    root = photos(tmp_path, {"a": 10, "b": 10})
    for cut_bytes, name in enumerate(bad, 50):
        Image.fromarray(picture).save(root / name)
        (root / name).write_bytes((root / name).read_bytes()[: -cut_bytes * ("cut" in name)])
    with pytest.raises(InputError, match=f"(?s)2 unreadable.*{bad[0]}.*{bad[1]}"):
        load_data(root, 8)
    data = load_data(root, 8, val_fraction=0.3, skip_unreadable=True)
    assert all(name in caplog.text for name in bad)
    assert sum(map(len, data.splits.values())) == 20
    train = data.splits["train"]
    expected = [prepare(read_image(root / name), 8) for name in train.names]
    np.testing.assert_array_equal(train.images(range(len(train))), expected)


def test_cache_larger_than_disk_raises(tmp_path, photos, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match=r"1\.9 GB.*TMPDIR"):
        load_data(photos(tmp_path, {"a": 5, "b": 5}), 8000)


def test_fingerprint_depends_only_on_content_and_labels(tmp_path, photos):
    root = photos(tmp_path / "here", {"a": 3, "b": 3})
    moved = shutil.copytree(root, tmp_path / "there")
    (moved / "a" / ".DS_Store").write_text("junk")
    first = open_source(root).fingerprint
    assert first == load_data(moved, 8).fingerprint == load_data(root, 12, seed=1).fingerprint
    (root / "a/0.png").rename(root / "b/9.png")
    photos(moved, {"a": 1})
    assert len({first, open_source(root).fingerprint, open_source(moved).fingerprint}) == 3


def test_load_split_labels_by_name_and_decodes_only_its_split(tmp_path, photos):
    root = photos(tmp_path, {"train/new": 2, "test/dog": 2})
    (root / "train/new/empty.jpg").touch()
    class_names = ["cat", "dog"]
    assert load_split(root, class_names, DataConfig(8)).labels.tolist() == [1, 1]
    assert load_split(root / "test", class_names, DataConfig(8)).names == ["dog/0.png", "dog/1.png"]
    with pytest.raises(InputError, match="not trained on class 'new'"):
        load_split(root, class_names, DataConfig(8), split="all")
    with pytest.raises(InputError, match="no split 'test'"):
        load_split(root / "test", class_names, DataConfig(8), split="test")


@pytest.mark.parametrize(
    "bad",
    [
        *[{"image_size": value} for value in (0, 2.5, (8, 8, 3), 10**6)],
        *[{"batch_size": 0}, {"crop": 2}, {"val_fraction": 1}, {"seed": -1}],
    ],
)
def test_invalid_arguments_raise_before_reading_files(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        load_data("absent", **bad)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("TrainData", "TestData"),
        ("seg_train/seg_train", "seg_test/seg_test"),
    ],
)
def test_split_directories_may_have_longer_names(tmp_path, photos, train, test):
    root = photos(tmp_path, {f"{top}/{name}": 3 for top in (train, test) for name in ("a", "b")})
    data = load_data(root, 8)
    assert (data.class_names, len(data.splits["test"])) == (["a", "b"], 6)


def test_class_names_may_contain_split_words(tmp_path, photos):
    root = photos(tmp_path, {"test_tube": 3, "train_station": 3})
    assert load_data(root, 8).class_names == ["test_tube", "train_station"]
