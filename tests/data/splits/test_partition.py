import hashlib
import shutil
from collections import Counter
from itertools import compress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import keras_scaled as ks
from keras_scaled.data.config import DataConfig
from keras_scaled.data.evaluation_split import load_split
from keras_scaled.data.loading import read_data
from keras_scaled.data.sources.dispatch import open_source
from keras_scaled.data.splits.holdout import hold_out
from keras_scaled.runs.migrations.source import restore_source


def draw_keys(count):
    return np.random.default_rng(0).integers(0, 2**64, count, np.uint64)


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.integers(2, 40), min_size=1, max_size=6), st.floats(0.01, 0.99), st.integers(0, 9)
)
def test_holdout_is_stratified_and_keeps_copies_together(counts, fraction, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    mask = hold_out(np.tile(draw_keys(len(labels)), 2), np.tile(labels, 2), fraction, seed)
    is_val, copies = np.split(mask, 2)
    assert (is_val == copies).all()
    for label, count in enumerate(counts):
        assert 1 <= is_val[labels == label].sum() < count
        assert abs(is_val[labels == label].sum() - fraction * count) < 1


def test_holdout_is_stable_when_images_are_added():
    keys, labels = draw_keys(1010), np.zeros(1010, int)
    before, after = hold_out(keys[:1000], labels[:1000], 0.1, 0), hold_out(keys, labels, 0.1, 0)
    assert (before != after[:1000]).sum() <= 10


@given(st.integers(0, 9), st.integers(0, 30))
def test_seen_images_are_never_held_out(seed, count):
    seen = np.arange(30) < count
    is_val = hold_out(draw_keys(30), np.zeros(30, int), 0.2, seed, seen)
    assert not (is_val & seen).any()
    assert is_val.sum() == min(6, 30 - count)


def test_image_in_two_formats_stays_in_one_split(tmp_path, photos):
    for path in list(photos(tmp_path, {"train/a": 20, "train/b": 20}).rglob("*.png")):
        Image.open(path).save(path.with_suffix(".bmp"))
    (tmp_path / "test/a").mkdir(parents=True)
    Image.open(tmp_path / "train/a/0.png").convert("RGBA").save(tmp_path / "test/a/0.tif")
    splits = ks.load_data(tmp_path, 8).splits
    train, val = ({name[:-4] for name in splits[split].names} for split in ("train", "val"))
    assert (len(train), len(val), train & val) == (35, 4, set())
    assert "train/a/0" not in train | val


def test_image_key_is_equal_for_file_and_array(tmp_path, npz):
    gray = np.random.default_rng(0).integers(0, 256, (4, 8, 8), np.uint8)
    for index, image in enumerate(gray):
        (tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        Image.fromarray(image).convert("RGB").save(tmp_path / "ab"[index % 2] / f"{index}.png")
    trained = load_split(tmp_path, ["a", "b"], DataConfig(8)).keys
    for images in (gray, np.stack([gray] * 3, 3), gray / 255):
        source = npz(x_test=images, y_test=[0, 1] * 2)
        with pytest.raises(ks.InputError, match="trained on all"):
            load_split(source, ["a", "b"], DataConfig(8), trained=trained)


@pytest.mark.parametrize("seed", range(4))
def test_clips_are_held_out_whole(tmp_path, photos, seed):
    counts = {f"a/frames/clip{n}": 3 + n % 2 for n in range(10)} | {"c/only": 10}
    root = photos(tmp_path, counts | {"b/long": 20, "b/short": 2, "b/other": 3})
    shutil.copy(root / "a/frames/clip1/0.png", root / "a/frames/clip2/copy.png")
    splits = ks.load_data(root, 8, seed=seed, val_fraction=0.2).splits
    train, val = (Counter(n.rpartition("/")[0] for n in splits[s].names) for s in ("train", "val"))
    assert train.keys() & val.keys() == {"c/only"}
    assert ("a/frames/clip1" in val) == ("a/frames/clip2" in val)
    assert 4 <= sum(count for directory, count in val.items() if directory[0] == "a") <= 11
    assert "b/long" in train
    assert sum(train.values()) + sum(val.values()) == 71


def test_two_clips_of_a_class_do_not_straddle_the_split(tmp_path, photos):
    splits = ks.load_data(photos(tmp_path, {"a/clip1": 4, "a/clip2": 4, "b/clip3": 8}), 8).splits
    train, val = ({name.split("/")[1] for name in splits[x].names} for x in ("train", "val"))
    assert (len(train), len(val), train & val) == (2, 1, set())


def test_pooled_subdirectories_are_reported(tmp_path, photos, caplog):
    ks.load_data(photos(tmp_path, {"a/indoor": 4, "a/outdoor": 4, "b": 8}), 8)
    assert "'indoor', 'outdoor' are too few to be taken for groups" in caplog.text


def test_large_image_key_is_independent_of_format_and_size(tmp_path, npz, picture):
    paths = [tmp_path / name / "a" / "photo" for name in ("jpeg", "png", "turned", "other")]
    for path in paths:
        path.parent.mkdir(parents=True)
    Image.fromarray(picture).resize((1200, 900)).save(paths[0], "JPEG")
    image, exif = Image.open(paths[0]).copy(), Image.Exif()
    arrays, exif[0x0112] = npz(x_train=np.array([image]), y_train=["a"]), 6
    image.save(paths[1], "PNG", compress_level=1)
    image.transpose(Image.Transpose.ROTATE_90).save(paths[2], "PNG", exif=exif, compress_level=1)
    image.putpixel((1199, 899), (0, 0, 0))
    image.save(paths[3], "BMP")
    sources = [arrays, *(path.parents[1] for path in paths)]
    *copies, other = (
        set(load_split(source, ["a"], DataConfig(size), "all").keys)
        for size, source in enumerate(sources, 8)
    )
    assert len(set.intersection(*copies)) == 1
    assert not other & set.union(*copies)


def test_format_1_splits_files_with_valid_header(tmp_path, photos):
    files = sorted(photos(tmp_path, {"a": 9, "b": 9}).rglob("*.png"))
    for file in files[:4]:
        file.write_bytes(file.read_bytes()[:-100])
    for number in range(4):
        (tmp_path / f"b/junk{number}.png").write_text(str(number))
    keys = [hashlib.sha256(file.read_bytes()).digest()[:8] for file in files]
    is_val = hold_out(np.frombuffer(b"".join(keys), "<u8"), np.repeat([0, 1], 9), 0.5, 0)
    config = DataConfig(8, val_fraction=0.5, skip_unreadable=True)
    source = restore_source(tmp_path, config, 1, open_source(tmp_path).fingerprint)
    data = read_data(source, config)
    assert [tmp_path / x for x in data.splits["val"].names] == list(compress(files[4:], is_val[4:]))
