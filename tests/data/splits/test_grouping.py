"""Near-duplicates and groups stay in one split, and merely similar images are not merged."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageEnhance
from scipy.sparse import coo_array, csgraph

import keras_scaled as ks
from keras_scaled.data.sources.dispatch import SAMPLE_FILE
from keras_scaled.data.splits.grouping import merge_keys
from keras_scaled.data.splits.holdout import hold_out, hold_out_groups
from keras_scaled.data.splits.near_duplicates import (
    SIGNATURE_DTYPE,
    compute_signature,
    find_duplicate_pairs,
)
from keras_scaled.data.splits.nearest_neighbors import find_neighbors, l2_normalize


def create_signatures(images):
    signatures = np.zeros(len(images), SIGNATURE_DTYPE)
    for index, image in enumerate(images):
        signatures[index] = compute_signature(np.atleast_3d(image))
    return signatures


def create_next_frame(image):
    return ImageEnhance.Brightness(image.rotate(1.5).crop((4, 3, 118, 88))).enhance(1.08)


def get_scenes(split):
    return {name.rpartition("/")[2].partition("-")[0] for name in split.names}


@pytest.fixture
def bursts(tmp_path, scene):
    for number in range(20):
        (directory := tmp_path / "train" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        image = scene(number)
        image.save(directory / f"{number}-first.png")
        image.resize((60, 45)).save(directory / f"{number}-small.jpg", quality=70)
        create_next_frame(image).save(directory / f"{number}-later.jpg")
    return tmp_path


def test_copies_and_bursts_are_held_out_together_at_any_size(bursts):
    small, large = (ks.load_data(bursts, size, val_fraction=0.3).splits for size in (8, 40))
    assert len(small["val"]) == 18
    assert not get_scenes(small["val"]) & get_scenes(small["train"])
    assert small["val"].names == large["val"].names
    ungrouped = ks.load_data(bursts, 8, val_fraction=0.3, near_duplicates=False).splits
    assert get_scenes(ungrouped["val"]) & get_scenes(ungrouped["train"])


def test_near_duplicates_of_test_images_neither_train_nor_validate(bursts, caplog):
    (bursts / "test/a").mkdir(parents=True)
    (bursts / "train/a/4-later.jpg").rename(bursts / "test/a/4-later.jpg")
    splits = ks.load_data(bursts, 8).splits
    assert "4" not in get_scenes(splits["train"]) | get_scenes(splits["val"])
    assert "near-duplicates of images in test: 'train/a/4-first.png'" in caplog.text


def test_single_scene_class_is_split(tmp_path, scene, caplog):
    for label in range(2):
        (tmp_path / str(label)).mkdir()
        for side in range(60, 70):
            scene(label).resize((side, side)).save(tmp_path / f"{label}/{side}.png")
    assert len(ks.load_data(tmp_path, 8).splits["val"]) == 2
    assert "Nearly all images of class '0', '1'" in caplog.text


def test_similar_clothes_are_not_merged():
    with np.load(SAMPLE_FILE) as sample:
        images = sample["x_train"][:2000]
    assert len(find_duplicate_pairs(create_signatures(images))[0]) <= 5


def test_recolored_and_blank_images_are_not_copies(scene):
    image = np.asarray(scene(0))
    blanks = [np.full((50, 50, 3), level, np.uint8) for level in (90, 91)]
    copy = np.asarray(Image.fromarray(image).resize((300, 200)))
    pairs, _ = find_duplicate_pairs(create_signatures([image, image[..., ::-1], *blanks, copy]))
    assert pairs.tolist() == [[0, 4]]


@pytest.mark.parametrize("count", [2, 700, 5000])
def test_neighbor_search_finds_planted_pairs(count):
    rng = np.random.default_rng(count)
    vectors = rng.normal(size=(count // 2, 24)).astype(np.float32)
    vectors = l2_normalize(np.vstack([vectors, vectors + 0.1 * rng.normal(size=vectors.shape)]))
    others, cosines = find_neighbors(vectors, 3)
    np.testing.assert_array_equal(others[:, 0], np.roll(np.arange(count), count // 2))
    np.testing.assert_allclose(cosines, np.sum(vectors[:, None] * vectors[others], 2), atol=1e-5)
    assert all(len(set(row)) == len(row) for row in others.tolist())


@given(st.lists(st.tuples(st.integers(0, 19), st.integers(0, 19)), min_size=1))
def test_merge_keys_matches_scipy_components(pairs):
    ends = np.array(pairs, np.uint64).T
    graph = coo_array((np.ones(len(pairs)), tuple(ends.astype(int))), (20, 20))
    component = csgraph.connected_components(graph, directed=False)[1]
    expected = [np.flatnonzero(component == label).min() for label in component]
    assert merge_keys(np.arange(20, dtype=np.uint64), *ends).tolist() == expected


@settings(max_examples=40)
@given(st.integers(0, 999), st.integers(2, 60), st.booleans())
def test_group_holdout_keeps_groups_whole_and_classes_in_training(seed, group_count, multi_label):
    rng = np.random.default_rng(seed)
    keys, seen = rng.integers(0, group_count, 200).astype(np.uint64), np.arange(200) < 1
    rows = rng.random((200, 4)) < (0.5, 0.3, 0.1, 0.02)
    labels = rows.astype(np.uint8) if multi_label else rows.argmax(1)
    is_val = hold_out_groups(keys, labels, 0.2, seed, seen)
    assert not set(keys[is_val]) & set(keys[~is_val])
    assert not is_val[0]
    get_classes = (lambda x: x.any(0).tolist()) if multi_label else set
    assert get_classes(labels[~is_val]) == get_classes(labels)
    assert group_count < 30 or 25 <= is_val.sum() <= 60


def test_group_holdout_equals_holdout_without_groups():
    keys = np.random.default_rng(0).permutation(99).astype(np.uint64)
    labels = np.arange(99) % 7 // 2
    args = keys, labels, 0.2, 3, np.zeros(99, bool)
    np.testing.assert_array_equal(hold_out_groups(*args), hold_out(*args))


def test_group_in_test_split_is_excluded_from_training(tmp_path, photos, caplog):
    photos(tmp_path, {"images": 18})
    rows = [f"{n},{n % 2},{'test' if n > 14 else 'train'},p{n // 2}" for n in range(18)]
    (tmp_path / "t.csv").write_text("\n".join(["id,label,split,patient", *rows]))
    splits = ks.load_data(tmp_path, 8).splits.values()
    patients = [{int(name[7:-4]) // 2 for name in split.names} for split in splits]
    assert list(map(len, patients)) == [6, 1, 2]
    assert len(set.union(*patients)) == 9
    assert "in a group with images in test: 'images/14.png'" in caplog.text
