"""Ambiguous directory layouts and `.npz` keys."""

import unicodedata

import numpy as np
import pytest

import keras_scaled as ks
from keras_scaled.data.config import DataConfig
from keras_scaled.data.evaluation_split import load_split

X = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), np.uint8)
Y = np.arange(12) % 3


def nest_dirs(outer, inner, count=2):
    return {f"{top}/{name}": count for top in outer.split() for name in inner.split()}


def write_unique_files(root, photos, top_dirs):
    """Write images to each directory, with file names that are unique across directories."""
    for path in list(photos(root, dict.fromkeys(top_dirs, 4)).glob("*/*.png")):
        path.rename(path.with_name(f"{top_dirs.index(path.parent.name)}_{path.name}"))
    return sorted(root.glob("*/*.png"))


def write_source(root, photos, top_dirs, table, header):
    delimiter = next((delimiter for delimiter in ",;\t" if delimiter in header), " ")
    files = write_unique_files(root, photos, top_dirs)
    rows = [f"{file.stem}{delimiter}{i % 2}" for i, file in enumerate(files)]
    (root / table).write_text("\n".join(filter(None, [header, *rows])))
    return root


@pytest.mark.parametrize(
    ("top_dirs", "table", "header"),
    [
        (["train_images", "test_images"], "train.csv", "image_id,label"),
        (["images_part_1", "images_part_2"], "labels.csv", "id,lesion"),
        (["day1", "day2"], "list.txt", ""),
        (["images"], "labels.csv", "id,breed"),
        (["train", "test"], "train.csv", "id;label"),
    ],
)
def test_table_labels_non_class_directories(tmp_path, photos, top_dirs, table, header):
    source = write_source(tmp_path, photos, top_dirs, table, header)
    assert ks.load_data(source, 8).class_names == [*"01"]


@pytest.mark.parametrize(
    ("top_dirs", "table", "header"),
    [
        (["HAM_images_part_1", "HAM_images_part_2"], "damaged.xlsx", ""),
        (["north", "south"], "labels.tsv", "file\tClass Name"),
        (["north", "south"], "list.txt", ""),
    ],
)
def test_possible_label_table_is_reported(tmp_path, photos, top_dirs, table, header):
    with pytest.raises(ks.InputError, match=table):
        ks.load_data(write_source(tmp_path, photos, top_dirs, table, header), 8)


@pytest.mark.parametrize("top_dirs", [["cat", "dog"], ["class_0", "class_1"], ["part_1", "part_2"]])
def test_table_consistent_with_directories_is_accepted(tmp_path, photos, top_dirs):
    files = write_unique_files(tmp_path, photos, top_dirs)
    rows = "".join(f"{path.name},{path.parent.name[-1]},{i}\n" for i, path in enumerate(files))
    (tmp_path / "labels.csv").write_text("file,label,author\n" + rows)
    (tmp_path / "sizes.csv").write_text("file,width,height\n" + rows)
    assert ks.load_data(tmp_path, 8).class_names == top_dirs


@pytest.mark.parametrize(
    ("counts", "cause"),
    [
        ({"train_images": 3, "test_images": 3}, "not named like classes"),
        (nest_dirs("batch1 batch2", "cat dog"), "each hold 'cat', 'dog'"),
        (nest_dirs("batch1 batch2", "kind1 kind2"), "each hold"),
        (nest_dirs("Lernen Prüfen", "Klasse1 Klasse2"), "each hold"),
        (nest_dirs("entrainement essai", "0 1 2"), "each hold"),
        (nest_dirs("trainset testset", "class1 class2") | {"trainset/rare": 2}, "each hold"),
        (nest_dirs("cat dog", "Lernen Prüfen"), "each hold"),
        (nest_dirs("train/day train/night test/day", "cat dog"), "each hold 'cat', 'dog'"),
    ],
)
def test_ambiguous_class_directories_raise(tmp_path, photos, counts, cause):
    with pytest.raises(ks.InputError, match=cause):
        ks.load_data(photos(tmp_path, counts), 8)


@pytest.mark.parametrize(
    "counts",
    [
        nest_dirs("bullet_train car test_tube", "clip1 clip2"),
        {"bullet_train/red": 2, "car/old": 2, "test_tube/full": 2, "test_tube/empty": 2},
        nest_dirs("cat dog", "2025 2026"),
        nest_dirs("cat dog", "images"),
        {"cat_images": 2, "dog_images": 2},
        {"animals/cat": 2, "vehicles/bus": 2, "vehicles/train": 2},
    ],
)
def test_classes_may_have_subdirectories(tmp_path, photos, counts):
    data = ks.load_data(photos(tmp_path, counts), 8)
    assert data.class_names == sorted({directory.split("/")[0] for directory in counts})
    assert data.test is None


@pytest.mark.parametrize("inner", ["train test", "Training test_set", "train_images cat_test"])
def test_splits_may_be_nested_in_classes(tmp_path, photos, inner):
    counts = {k.replace("dog/cat", "dog/dog"): n for k, n in nest_dirs("cat dog", inner, 3).items()}
    data = ks.load_data(photos(tmp_path, counts), 8)
    assert data.class_names == ["cat", "dog"]
    for name, split in data.splits.items():
        assert all(("test" in file) == (name == "test") for file in split.names)
    assert len(data.splits["test"]) == 6


def test_class_spellings_are_merged(tmp_path, photos, npz, caplog):
    decomposed = unicodedata.normalize("NFD", "café")
    counts = {"train/Daisy": 1, "train/daisy": 3, "test/daisy ": 1, "train/a": 2, "train/A": 2}
    data = ks.load_data(photos(tmp_path / "photos", counts | {"train/café": 2}), 8)
    assert data.class_names == ["A", "a", "café", "daisy"]
    assert "as one class, 'daisy'" in caplog.text
    source = npz(x_train=X, y_train=np.array(["café", decomposed, " DAISY"])[Y])
    assert ks.load_data(source, 8).class_names == ["DAISY", "café"]
    class_names = ["daisy", decomposed]
    assert load_split(source, class_names, DataConfig(8)).labels.tolist() == (Y < 2).tolist()


@pytest.mark.parametrize("link", ["test", "train/c", "train/a/clip"])
def test_dangling_symlink_raises(tmp_path, photos, link):
    (photos(tmp_path, nest_dirs("train", "a b")) / link).symlink_to("/unplugged/disk")
    with pytest.raises(ks.InputError, match=f"{link} is a link to /unplugged/disk"):
        ks.load_data(tmp_path, 8)


def test_one_hot_labels_must_have_every_column(npz):
    narrow = {"x_test": X[:4, ::-1], "y_test": np.eye(2)[[0, 1, 0, 1]]}
    for labels in (np.eye(3)[Y], Y):
        with pytest.raises(ks.InputError, match="2 columns, but there are 3"):
            ks.load_data(npz(x_train=X, y_train=labels, **narrow), 8)
    with pytest.raises(ks.InputError, match="2 columns, but the model has 3"):
        load_split(npz(**narrow), ["0", "1", "2"], DataConfig(8))


@pytest.mark.parametrize("keys", ["test_x test_y", "testImages testLabels", "X_test test-targets"])
def test_npz_key_aliases_are_read(npz, keys, caplog):
    test = dict(zip(keys.split(), (X[9:], Y[9:]), strict=True))
    data = ks.load_data(npz(x_train=X[:9], y_train=Y[:9], x_extra=X, **test), 8)
    np.testing.assert_array_equal(data.splits["test"].images(range(3)), X[9:])
    assert "'x_extra'" in caplog.text
    with pytest.raises(ks.InputError, match="both x_val and valid_x"):
        ks.load_data(npz(x_train=X, y_train=Y, x_val=X, valid_x=X), 8)
