"""Long bursts and flipped copies are linked, similar images are not, and references match."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

import keras_scaled as ks
from keras_scaled.data.sources.dispatch import SAMPLE_FILE
from keras_scaled.data.splits.descriptors import compute_descriptors, search_descriptors
from keras_scaled.data.splits.grouping import group_near_duplicates, merge_keys
from keras_scaled.data.splits.near_duplicates import (
    SIGNATURE_DTYPE,
    compute_signature,
    find_duplicate_pairs,
    match_reference,
)
from keras_scaled.data.splits.similarity import orient_images
from keras_scaled.runs.migrations.format5 import link_near_duplicates


def create_signatures(images):
    signatures = np.zeros(len(images), SIGNATURE_DTYPE)
    for index, image in enumerate(images):
        signatures[index] = compute_signature(np.atleast_3d(image))
    return signatures


def create_burst(image, frame_count, motion=0.03, noise=3, exposure=0.15, drift=0.0):
    """Return moved, zoomed, re-exposed and noisy crops, which pan by `drift` of the width."""
    rng = np.random.default_rng(frame_count)
    frames = []
    for index in range(frame_count):
        # Like a video, the pan pauses for several frames at a time.
        offset = drift * (index // 6 * 6) / frame_count
        box = np.array([0.05 + offset, 0.05, 0.95 - drift + offset, 0.95])
        box = (box + rng.uniform(-motion, motion, 4)) * np.tile(image.size, 2)
        pixels = np.asarray(image.resize((64, 48), box=tuple(box)))
        pixels = pixels * rng.uniform(1 - exposure, 1 + exposure)
        frames.append((pixels + rng.normal(0, noise, pixels.shape)).clip(0, 255).astype("uint8"))
    return frames


def create_parts(mold, count, scratch_count):
    """Return photos of different parts from one mold."""
    rng = np.random.default_rng(scratch_count)
    parts = [Image.fromarray(x) for x in create_burst(mold, count, motion=0.005)]
    for part in parts:
        for start in rng.uniform(0, 48, (scratch_count, 2)):
            ImageDraw.Draw(part).line([*start, *start + rng.normal(0, 6, 2)], "grey")
    return parts


def group_images(images, **options):
    """Return the lowest index that each image is linked with."""
    pairs, _ = find_duplicate_pairs(create_signatures(images), **options)
    return merge_keys(np.arange(len(images), dtype=np.uint64), *pairs.T).astype(int)


def write_scenes(directory, scenes):
    for number, frames in enumerate(scenes):
        directory.mkdir(parents=True, exist_ok=True)
        for index, frame in enumerate(frames):
            Image.fromarray(np.asarray(frame)).save(directory / f"{number}-{index}.jpg", quality=90)


def get_scenes(split):
    return {name.partition("-")[0] for name in split.names}


@pytest.mark.parametrize(("frame_count", "scene_count"), [(21, 3), (30, 5), (100, 2)])
def test_long_bursts_do_not_straddle_the_split(tmp_path, scene, frame_count, scene_count):
    for label in range(2):
        images = [scene(10 * label + number) for number in range(scene_count)]
        write_scenes(tmp_path / str(label), [create_burst(x, frame_count) for x in images])
    splits = ks.load_data(tmp_path, 8).splits
    assert len(splits["val"]) == 2 * frame_count
    assert not get_scenes(splits["val"]) & get_scenes(splits["train"])


def test_mirrored_copies_do_not_straddle_the_split(tmp_path, scene):
    for label in range(2):
        images = [scene(20 * label + number) for number in range(20)]
        write_scenes(tmp_path / str(label), [(x, ImageOps.mirror(x)) for x in images])
    splits = ks.load_data(tmp_path, 8).splits
    assert len(splits["val"]) == 8
    assert not get_scenes(splits["val"]) & get_scenes(splits["train"])


def test_single_burst_class_is_not_validated(tmp_path, scene, caplog):
    write_scenes(tmp_path / "burst", [create_burst(scene(0), 30)])
    write_scenes(tmp_path / "varied", [[scene(seed)] for seed in range(1, 21)])
    names = ks.load_data(tmp_path, 8).splits["val"].names
    assert [name.partition("/")[0] for name in names] == ["varied"] * 2
    assert "No image of class 'burst' validates" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"exposure": 0.4},
        {"motion": 0.05},
        {"motion": 0.005, "noise": 16},
        {"motion": 0, "drift": 0.3},
    ],
)
def test_each_burst_is_one_component_with_a_linear_number_of_pairs(scene, options):
    frames = [frame for seed in range(3) for frame in create_burst(scene(seed), 60, **options)]
    np.testing.assert_array_equal(group_images(frames), np.arange(180) // 60 * 60)
    assert len(find_duplicate_pairs(create_signatures(frames))[0]) < 4 * len(frames)


def test_every_flip_and_rotation_is_linked(scene):
    images = [scene(seed) for seed in range(7)]
    copies = [x.transpose(method) for x, method in zip(images, Image.Transpose, strict=True)]
    assert group_images(images + copies).tolist() == [*range(7)] * 2


def test_format_5_search_is_unchanged(scene):
    images = [scene(0), scene(0).resize((60, 45)), ImageOps.mirror(scene(0))]
    images += [frame for seed in (1, 2) for frame in create_burst(scene(seed), 25)]
    pairs, _ = find_duplicate_pairs(create_signatures(images), find_bursts=False)
    assert pairs.tolist() == [[0, 1]]  # as release 0.7.0 found


def test_template_images_are_not_a_burst_but_copies_are_linked(scene):
    parts = create_parts(scene(0), 30, 0) + create_parts(scene(0), 30, 3)
    parts.append(ImageOps.mirror(parts[40]))
    groups = group_images(parts, labels=np.minimum(np.arange(61) // 30, 1))
    assert np.bincount(groups).max() < 10
    assert groups[60] == groups[40]


def test_flat_shapes_of_one_class_are_not_a_burst():
    rng = np.random.default_rng(0)
    images = [Image.new("L", (64, 64)) for _ in range(120)]
    for index, image in enumerate(images):
        corner = rng.uniform(8, 20, 2)
        draw = ImageDraw.Draw(image)
        draw_shape = draw.rectangle if index % 2 else draw.ellipse
        draw_shape([*corner, *corner + rng.uniform(22, 38)], 220)
    assert np.bincount(group_images(images, labels=np.arange(120) % 2)).max() < 30


def test_dissolved_class_keeps_copies_together():
    parts = {"train": np.arange(8)}
    examples = SimpleNamespace(labels=np.arange(8) // 4, class_names=["a", "b"], parts=parts)
    keys = np.arange(8, dtype=np.uint64)
    pairs = np.array([[0, 1], [1, 2], [2, 3], [4, 5], [5, 6], [6, 7]])
    similarity = np.array([0.999, 0.95, 0.95, 0.95, 0.95, 0.95])
    assert group_near_duplicates(examples, keys, pairs, similarity).tolist() == [
        0,
        0,
        2,
        3,
        4,
        5,
        6,
        7,
    ]
    # Class "b" can be validated, so only format 5 dissolves class "a".
    assert group_near_duplicates(examples, keys, pairs[:3]).tolist() == [0, 0, 0, 0, 4, 5, 6, 7]
    assert link_near_duplicates(examples, keys, pairs[:3]).tolist() == keys.tolist()
    # Class "a" would have no training image left.
    examples.parts = {"train": np.arange(1, 8), "test": np.arange(1)}
    assert group_near_duplicates(examples, keys, pairs[:3]).tolist() == keys.tolist()


@pytest.mark.parametrize("count", [40, 2000])
def test_descriptor_search_finds_planted_orientations(count):
    rng = np.random.default_rng(count)
    queries = np.zeros(count, SIGNATURE_DTYPE)
    queries["gray"] = rng.integers(0, 256, queries["gray"].shape)
    expected = rng.integers(0, 8, count)
    reference = queries.copy()
    reference["gray"] = orient_images(queries["gray"], expected)
    descriptors = compute_descriptors(queries), compute_descriptors(reference)
    indices, orientations, cosines = search_descriptors(*descriptors, 3)
    np.testing.assert_array_equal(indices[:, 0], np.arange(count))
    np.testing.assert_array_equal(orientations[:, 0], expected)
    np.testing.assert_allclose(cosines[:, 0], 1, atol=1e-4)
    assert all(len(set(row)) == 3 for row in indices.tolist())


def test_reference_matches_copies_and_other_frames_only(scene):
    bursts = [create_burst(scene(seed), 43) for seed in range(4)]
    singles = [scene(seed) for seed in range(10, 20)]
    reference = create_signatures([x for burst in bursts[:3] for x in burst[:40]] + singles * 2)
    seen = [singles[0], singles[1].resize((60, 45)), ImageOps.mirror(singles[2])]
    seen += [*bursts[0][40:], bursts[1][41][:, ::-1]]
    unseen = [*bursts[3], scene(30), scene(30).resize((60, 45))]
    matched = match_reference(create_signatures(seen + unseen), reference)
    assert matched.tolist() == [True] * len(seen) + [False] * len(unseen)


def test_reference_may_be_empty_tiny_or_flat(scene):
    frames = create_signatures([*create_burst(scene(0), 2, motion=0.01), scene(1)])
    assert match_reference(frames[:0], frames).shape == (0,)
    assert match_reference(frames, frames[:0]).tolist() == [False] * 3
    assert match_reference(frames[1:], frames[:1]).tolist() == [True, False]
    flat = create_signatures([Image.linear_gradient("L"), Image.new("L", (64, 64), 90)])
    assert match_reference(flat, flat).tolist() == [True, False]


def test_reference_does_not_match_similar_images(scene):
    with np.load(SAMPLE_FILE) as sample:
        clothes = create_signatures(sample["x_train"][:1100])
    assert match_reference(clothes[:100], clothes[100:]).sum() <= 1
    parts = create_signatures(create_parts(scene(0), 40, 2) + create_parts(scene(0), 40, 4))
    labels = np.arange(80) // 40
    assert match_reference(parts[::2], parts[1::2], labels[1::2]).sum() <= 4


def test_reference_with_class_templates_matches_only_copies(scene):
    parts = create_parts(scene(0), 24, 1) + create_parts(scene(1), 24, 1)
    reference = create_signatures(parts[::2])
    queries = create_signatures([ImageOps.mirror(parts[0]), *parts[1::2]])
    matched = match_reference(queries, reference, np.arange(24) // 12)
    assert matched[0]
    assert matched.sum() <= 4
