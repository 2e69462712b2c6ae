import gzip
import shutil
import struct

import numpy as np
import pytest

from keras_scaled.data.config import DataConfig
from keras_scaled.data.evaluation_split import load_split
from keras_scaled.data.loading import load_data
from keras_scaled.data.preprocess import prepare
from keras_scaled.data.sources.dispatch import SAMPLE_FILE
from keras_scaled.errors import InputError

X = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), np.uint8)
X[0] = X[0] % 2  # So dark that its range alone would be inferred as 0-1.
Y = np.arange(12) % 3


def load_all(source, class_names=("0", "1", "2"), size=8, crop=None):
    split = load_split(source, class_names, DataConfig(size, crop), split="all")
    return split.images(range(len(split))), split.labels


def test_sample_is_small_licensed_and_balanced():
    assert SAMPLE_FILE.stat().st_size < 4_000_000
    assert "Zalando" in (SAMPLE_FILE.parent / "LICENSE").read_text()
    data = load_data("sample", 28)
    assert data.class_names[9] == "Ankle boot"
    for name, count in {"train": 540, "val": 60, "test": 100}.items():
        assert np.bincount(data.splits[name].labels).tolist() == [count] * 10
    assert data.splits["test"].names[12] == "test[12]"


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        (X, Y[:, None]),
        (X / 255, Y.astype(float)),
        ((X / 255).astype(np.float16), np.eye(3)[Y]),
        (X.astype(np.float32), Y.astype(str)),
        (X.astype(np.int64), Y.astype(bytes)),
        (X.astype(np.uint16) * 257, Y.astype(np.uint8)),
        (X.transpose(0, 3, 1, 2), Y),
        (np.concatenate([X, np.full_like(X[..., :1], 255)], axis=3), Y),
    ],
)
def test_npz_layouts_and_ranges_give_same_data(npz, images, labels):
    actual = load_all(npz(x_train=images, y_train=labels))
    np.testing.assert_array_equal(actual[0], X)
    np.testing.assert_array_equal(actual[1], Y)


@pytest.mark.parametrize(("size", "crop"), [(5, None), (21, None), (8, 0.7), (4, 0.9)])
def test_gray_arrays_match_rgb_pixels(npz, size, crop):
    images, _ = load_all(npz(x_train=X[..., 0], y_train=Y), size=size, crop=crop)
    np.testing.assert_array_equal(images, [prepare(x[..., [0, 0, 0]], size, crop) for x in X])


def test_unnamed_classes_sort_numerically(npz):
    source = npz(x_train=X, y_train=np.array([1, 2, 10])[Y])
    assert load_data(source, 8).class_names == ["1", "2", "10"]
    assert load_all(source, ["10", "2", "1"])[1].tolist() == (2 - Y).tolist()


def test_integer_labels_index_class_names(npz):
    assert load_all(npz(x_test=X, y_test=Y), ["c", "b", "a"])[1].tolist() == Y.tolist()


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"images": X, "labels": Y}, "keys images, labels.*x_train and y_train"),
        ({"x_train": X}, "both x_train and y_train"),
        ({"x_train": X, "y_train": Y[1:]}, "one label"),
        ({"x_train": X[:0], "y_train": Y[:0]}, "no images"),
        ({"x_train": X.reshape(12, -1), "y_train": Y}, r"\[N, H, W\]"),
        ({"x_train": X / 127.5 - 1, "y_train": Y}, "not normalised"),
        ({"x_train": X * np.nan, "y_train": Y}, "nan"),
        ({"x_train": X, "y_train": Y / 2}, "whole numbers"),
        ({"x_train": X, "y_train": Y - 1}, "negative"),
        ({"x_train": X, "y_train": Y, "class_names": ["a", "b"]}, "label 2"),
        ({"x_train": X, "y_train": Y, "class_names": ["a", "b", "a"]}, "repeats"),
        ({"x_train": X, "y_train": Y, "x_test": X[:, :6], "y_test": Y}, "differ in shape"),
        ({"x_train": X, "y_train": Y, "x_test": X, "y_test": Y}, "also in the test split"),
    ],
)
def test_invalid_npz_reports_cause(npz, arrays, cause):
    with pytest.raises(InputError, match=cause):
        load_data(npz(**arrays), 8)


def test_npz_is_never_unpickled(npz, tmp_path):
    class CreatesFile:
        def __reduce__(self):
            return open, (str(tmp_path / "mark"), "w")

    with pytest.raises(InputError, match="Python objects"):
        load_data(npz(x_train=X, y_train=Y, class_names=np.array([CreatesFile()])), 8)
    assert not (tmp_path / "mark").exists()


def test_truncated_or_missing_file_raises(npz):
    path = npz(x_train=X, y_train=Y)
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(InputError, match=r"data\.npz is not a complete"):
        load_data(path)
    with pytest.raises(InputError, match="no file or directory 'absent'"):
        load_data("absent")


MULTI_HOT = np.uint8([[1, 0, 0], [0, 1, 1], [0, 0, 0], [1, 1, 0]] * 3)


@pytest.mark.parametrize("dtype", [np.uint8, bool, np.float32])
@pytest.mark.parametrize("names", [{}, {"class_names": ["c", "a", "b"]}])
def test_binary_rows_are_multi_label(npz, dtype, names):
    one_hot = np.eye(3, dtype=dtype)
    source = npz(
        x_train=X[:9], y_train=MULTI_HOT[:9].astype(dtype), x_test=X[9:], y_test=one_hot, **names
    )
    data = load_data(source, 8)
    assert data.multi_label
    assert data.class_names == names.get("class_names", ["0", "1", "2"])
    split = load_split(source, data.class_names, DataConfig(8), "all", multi_label=True)
    np.testing.assert_array_equal(split.labels, [*MULTI_HOT[:9], *one_hot])


def test_one_hot_rows_are_single_label(npz):
    assert not load_data(npz(x_train=X, y_train=np.eye(3)[Y]), 8).multi_label


@pytest.mark.parametrize(
    "others",
    [
        {"class_names": ["a", "b"]},
        {"x_test": X, "y_test": Y},
        {"x_test": X, "y_test": MULTI_HOT[:, :2]},
    ],
)
def test_multi_label_columns_must_agree(npz, others):
    with pytest.raises(InputError, match="one column of 0 and 1 for each class"):
        load_data(npz(x_train=X, y_train=MULTI_HOT, **others), 8)


@pytest.mark.parametrize(
    "targets", [np.linspace(-1, 1, 12), np.arange(12)[:, None] * 7.0, np.arange(20, 32)]
)
def test_continuous_labels_are_refused_until_binned(npz, targets):
    with pytest.raises(InputError, match=r"regression is not supported\. Bin them"):
        load_data(npz(x_train=X, y_train=targets), 8)
    bins = np.digitize(targets, [np.median(targets)])
    assert load_data(npz(x_train=X, y_train=bins), 8).class_names == ["0", "1"]


@pytest.mark.parametrize(
    ("archive_format", "name"),
    [("zip", "ZIP"), ("tar", "tar"), ("gztar", "gzip"), ("bztar", "bzip2"), ("xztar", "xz")],
)
def test_archives_are_refused_until_extracted(npz, tmp_path, archive_format, name):
    npz(x_train=X, y_train=Y)
    archive = shutil.make_archive(tmp_path / "archive", archive_format, tmp_path, "data.npz")
    with pytest.raises(InputError, match=rf"is an archive \({name}\)\. Extract it"):
        load_data(archive)
    shutil.unpack_archive(archive, tmp_path / "extracted")
    assert len(load_data(tmp_path / "extracted/data.npz", 8).class_names) == 3


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("photos.7z", b"7z\xbc\xaf\x27\x1c\0\4", r"archive \(7z\)"),
        ("images.npy", b"\x93NUMPY\1\0", "single NumPy array"),
        ("photo.jpg", b"\xff\xd8\xff", "not a data source"),
    ],
)
def test_non_npz_file_reports_its_type(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        load_data(tmp_path / name)


def test_idx_files_load_with_or_without_gzip(tmp_path):
    def encode_idx(array):
        return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()

    gray, labels = X[..., 1], Y.astype(np.uint8)
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(encode_idx(gray[:9])))
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(encode_idx(labels[:9]))
    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(encode_idx(gray[9:]))
    with pytest.raises(InputError, match=r"t10k-labels\.idx1-ubyte"):
        load_data(tmp_path, 8)
    (tmp_path / "t10k-labels.idx1-ubyte").write_bytes(encode_idx(labels[9:]))
    test = load_data(tmp_path, 8).splits["test"]
    np.testing.assert_array_equal(test.images([0, 1, 2])[..., 2], gray[9:])
    assert test.labels.tolist() == [0, 1, 2]
    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(encode_idx(gray[9:])[:-1])
    with pytest.raises(InputError, match="cut short"):
        load_data(tmp_path, 8)
