"""Unlabeled images are loaded like training images, and never leak a held-out image."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageOps

from keras_scaled.data.batches import training_batches
from keras_scaled.data.config import Augmentation, DataConfig
from keras_scaled.data.evaluation_split import load_split
from keras_scaled.data.loading import read_data
from keras_scaled.data.records import concatenate_splits
from keras_scaled.data.snapshot import get_or_create_snapshot
from keras_scaled.data.source import Source
from keras_scaled.errors import InputError

CONFIG = DataConfig(16)
CROPPED = DataConfig(16, crop=0.8, augmentation=Augmentation(crop="resized", flip=True))
LABELED = {
    f"{split}/{'ab'[seed % 2]}/{seed}.png": seed
    for split, seeds in (("train", range(8)), ("val", range(8, 12)), ("test", range(12, 16)))
    for seed in seeds
}


@pytest.fixture
def write_scenes(tmp_path, scene):
    """Write an image, or the scene of a seed, under each relative name."""

    def write(directory, images):
        for name, image in images.items():
            (path := tmp_path / directory / name).parent.mkdir(parents=True, exist_ok=True)
            (scene(image) if isinstance(image, int) else image).save(path)
        return tmp_path / directory

    return write


@pytest.fixture
def source(write_scenes):
    return write_scenes("source", LABELED)


@pytest.fixture
def pool(write_scenes):
    return write_scenes("pool", {"100.png": 100, "masks/101.png": 101, "test/x/102.png": 102})


@pytest.fixture
def write_table(write_scenes):
    """Write a table with one scene for each row, whose first cell names it."""

    def write(heading, rows):
        root = write_scenes("source", {x.split(",")[0]: seed for seed, x in enumerate(rows)})
        (root / "labels.csv").write_text("\n".join([heading, *rows]))
        return root / "labels.csv"

    return write


def load(source, directory=None, config=CONFIG):
    return read_data(source, config, with_unlabeled=True, unlabeled_directory=directory)


def get_names(data):
    return data.unlabeled.files.names if data.unlabeled else []


def read_batch(split, config, **options):
    batches = training_batches(
        split, size=16, batch_size=4, seed=0, start=0, stop=6, augmentation=config.augmentation,
        **options,
    )  # fmt: skip
    return [np.concatenate(x) for x in zip(*batches.as_numpy_iterator(), strict=True)]


@pytest.mark.parametrize("config", [CROPPED, DataConfig((12, 20))])
def test_images_equal_those_of_a_training_split(source, write_scenes, config):
    rotated = Image.open(source / "train/a/0.png").rotate(30)
    rotated.getexif()[0x0112] = 6
    extra = {"a/0.png": 100, "a/1.png": 101, "b/2.png": 102}
    pool = write_scenes("pool/train", extra)
    rotated.save(pool / "b/3.jpg", exif=rotated.getexif())
    shutil.copytree(source / "val", pool.parent / "val")
    expected = read_data(pool.parent, config).splits["train"]
    actual = load(source, pool, CROPPED).unlabeled.load(config)
    assert [f"train/{name}" for name in actual.names] == expected.names
    assert (actual.labels.tolist(), actual.labels.dtype) == ([0] * 4, np.int32)
    np.testing.assert_array_equal(actual.images(range(4)), expected.images(range(4)))
    np.testing.assert_array_equal(read_batch(actual, config)[0], read_batch(expected, config)[0])


def test_leaks_and_copies_are_left_out(source, pool, write_scenes, scene, caplog):
    related = {
        "val_copy.png": 8,
        "test_reencoded.bmp": 12,
        "val_resized.jpg": scene(9).resize((80, 60)),
        "test_mirrored.png": ImageOps.mirror(scene(13)),
        "val_burst.png": scene(10).crop((2, 1, 118, 88)),
        "train_copy.png": 0,
        "train_reencoded.bmp": 1,
        "repeated.bmp": 100,
        "train_resized.jpg": scene(2).resize((80, 60)),
    }
    data = load(source, write_scenes("pool", related))
    assert get_names(data) == ["100.png", "masks/101.png", "test/x/102.png", "train_resized.jpg"]
    assert caplog.messages == [
        "Using 4 unlabeled images for distillation. Left out 5 as copies or near-duplicates of "
        "validation or test images; 3 as copies of training images or of each other."
    ]
    assert data.fingerprint == read_data(source, CONFIG).fingerprint


def test_directory_may_overlap_the_source(source, write_scenes):
    assert load(source, source).unlabeled is None
    assert load(source, source / "test/a").unlabeled is None
    write_scenes("source", {"unlabeled/100.png": 100})
    assert load(source).unlabeled is None
    assert get_names(load(source, source / "unlabeled")) == ["100.png"]
    assert get_names(load(source, source.parent)) == ["source/unlabeled/100.png"]


def test_directory_that_is_read_as_a_class_is_refused(source, write_scenes):
    write_scenes("source/train/extra", {"100.png": 100, "101.png": 101})
    with pytest.raises(InputError, match="is also the class 'extra'"):
        load(source, source / "train/extra")


def test_missing_empty_and_unreadable(source, pool, tmp_path, caplog):
    (tmp_path / "empty").mkdir()
    (pool / "broken.jpg").write_bytes(b"text")
    for directory, message in (
        (tmp_path / "absent", "is not a directory"),
        ("", "is not a directory"),
        (tmp_path / "empty", "has no images"),
        (pool, r"(?s)unlabeled images.*skip_unreadable.*broken.jpg"),
    ):
        with pytest.raises(InputError, match=message):
            load(source, directory)
    unlabeled = load(source, pool, DataConfig(16, skip_unreadable=True)).unlabeled
    assert len(unlabeled.load(DataConfig(8))) == 3
    assert "Left out 1 as unreadable." in caplog.text


def test_pixel_range_is_that_of_the_labeled_images(write_scenes):
    rng = np.random.default_rng(0)
    labeled = {x: Image.fromarray(rng.integers(0, 4096, (16, 16), np.uint16)) for x in LABELED}
    dark = rng.integers(0, 1000, (16, 16), np.uint16)
    pool = write_scenes("pool", {"dark.png": Image.fromarray(dark)})
    unlabeled = load(write_scenes("source", labeled), pool).unlabeled
    for config in (CONFIG, DataConfig(16, crop=1.0)):
        pixels = unlabeled.load(config).images([0])[0, ..., 0]
        np.testing.assert_allclose(pixels, dark * (255 / 4095), atol=0.51)


def test_rows_with_no_label_follow_their_splits_and_groups(write_table):
    rows = [f"{i}.png,{'ab'[i % 2]},{'train' if i < 8 else 'val'},{i // 2}" for i in range(12)]
    rows += ["new.png,,train,9", "known.png,n/a,train,0", "held_out.png,,train,005"]
    rows += ["val.png,,val,7", "test.png,,test,8"]
    table = write_table("file,label,split,patient", rows)
    assert read_data(table, CONFIG).unlabeled is None
    for directory in (None, table.parent):
        assert get_names(load(table, directory)) == ["known.png", "new.png"]
    assert get_names(load(f"{table}:classes=2")) == ["known.png", "new.png"]
    assert len(load(f"{table}:group=none").unlabeled) == 3


def test_multi_label_row_with_no_class_stays_labeled(write_table):
    cells = ["a", "b", "a;b", "none"] * 3 + [""]
    data = load(write_table("file,labels", [f"{i}.png,{x}" for i, x in enumerate(cells)]))
    assert get_names(data) == ["12.png"]
    labels = data.unlabeled.load(CONFIG).labels
    assert (labels.tolist(), labels.dtype) == ([[0, 0]], data.splits["train"].labels.dtype)


@pytest.mark.parametrize(
    ("template", "suffix"),
    [
        ("patient{group}/{seed}.png", ""),
        ("clip{group}/{seed}.png", ""),
        ("tree{group}_{seed}.png", r":group_pattern=tree(\d+)"),
    ],
)
def test_held_out_groups_in_paths_are_left_out(write_scenes, template, suffix):
    labeled = {f"{'ab'[x % 2]}/{template.format(group=x // 2, seed=x)}": x for x in range(12)}
    extra = {template.format(group=x, seed=x): 100 + x for x in range(7)}
    data = load(f"{write_scenes('source', labeled)}{suffix}", write_scenes("pool", extra))
    held_out = {100 + labeled[name] // 2 for name in data.splits["val"].names}
    assert {extra[name] for name in get_names(data)} == set(range(100, 107)) - held_out


def test_large_directory_is_sampled_before_decoding(source, write_scenes, monkeypatch, caplog):
    monkeypatch.setattr("keras_scaled.data.sources.unlabeled.MAX_UNLABELED_IMAGES", 3)
    pool = write_scenes("pool", {f"{seed}.png": seed for seed in range(100, 112)})
    names = get_names(load(source, pool))
    assert len(names) == 3
    assert "Left out 9 at random" in caplog.text
    assert get_names(load(source, pool, DataConfig(16, seed=1))) != names
    for path in pool.iterdir():
        if path.name not in names:
            path.write_bytes(b"text")
    assert get_names(load(source, pool)) == names


def test_stored_manifest_decides_which_images_are_used(source, pool, write_scenes):
    data = load(source, pool)
    write_scenes("pool", {"000.png": 103})
    restored = load(Source(source, data.manifest), pool)
    assert restored.unlabeled.names == data.unlabeled.names
    np.testing.assert_array_equal(restored.unlabeled.keys, data.unlabeled.keys)
    assert load(Source(source, read_data(source, CONFIG).manifest), pool).unlabeled is None
    (pool / "100.png").unlink()
    with pytest.raises(InputError, match="1 of the unlabeled images"):
        load(Source(source, data.manifest), pool)


def test_evaluation_excludes_unlabeled_training_images(source, pool, write_scenes, scene):
    data = load(source, pool)
    later = {"a/copy.png": 100, "a/mirrored.png": ImageOps.mirror(scene(101)), "b/new.png": 103}
    later_source = write_scenes("later", later)
    options = {"trained": data.unlabeled.keys, "manifest": data.manifest}
    assert load_split(later_source, ["a", "b"], CONFIG, **options).names == ["b/new.png"]


def test_snapshot_keeps_unlabeled_images(source, pool, tmp_path):
    data = get_or_create_snapshot(tmp_path / "snapshot", lambda: load(source, pool, CROPPED))
    shutil.rmtree(pool)
    restored = get_or_create_snapshot(tmp_path / "snapshot", pytest.fail)
    assert list(restored.splits) == list(data.splits) == ["train", "val", "test"]
    assert restored.unlabeled.names == data.unlabeled.names
    batches = (read_batch(x.unlabeled.load(CROPPED), CROPPED)[0] for x in (data, restored))
    np.testing.assert_array_equal(*batches)


@pytest.mark.parametrize("config", [CONFIG, CROPPED])
def test_concatenation_equals_one_split_of_all_images(source, write_scenes, config):
    pool = write_scenes("pool", {"100.png": 100, "101.png": 101})
    data = load(source, pool, config)
    shutil.copytree(pool, source / "train/c")
    expected = read_data(source, config).splits["train"]
    joined = concatenate_splits(data.splits["train"], data.unlabeled.load(config), expected.labels)
    maps = tf.random.stateless_uniform((10, 3, 3, 2), (0, 0))
    batches = (read_batch(split, config, maps=maps) for split in (joined, expected))
    for actual_part, expected_part in zip(*batches, strict=True):
        np.testing.assert_array_equal(actual_part, expected_part)


def test_concatenation_of_small_gray_arrays_and_files(npz, pool):
    pixels = np.random.default_rng(0).integers(0, 256, (8, 10, 10), np.uint8)
    data = load(npz(x_train=pixels, y_train=np.arange(8) % 2), pool, CROPPED)
    parts = data.splits["train"], data.unlabeled.load(CROPPED)
    joined = concatenate_splits(*parts, np.eye(9, dtype=np.float32))
    expected = np.concatenate([part.images(range(len(part))) for part in parts])
    for indices in ([8, 0, 6, 5], [1], [7]):
        np.testing.assert_array_equal(joined.images(indices), expected[indices])
    assert read_batch(joined, CROPPED)[0].shape == (24, 16, 16, 3)
