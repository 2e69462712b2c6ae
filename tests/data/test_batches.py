import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_scaled.data.batches import evaluation_batches, training_batches
from keras_scaled.data.config import Augmentation, DataConfig
from keras_scaled.data.evaluation_split import load_split
from keras_scaled.data.loading import load_data
from keras_scaled.data.preprocess import prepare
from keras_scaled.errors import InputError

LABELS = np.repeat([0, 1, 2], [15, 5, 3])
IMAGES = np.random.default_rng(0).integers(0, 256, (23, 12, 12, 3), np.uint8)
IMAGES[:, 0, 0, 0] = np.arange(23)  # The first pixel holds the image's index.


@pytest.fixture
def source(npz):
    return npz(x_train=IMAGES, y_train=LABELS)


@pytest.fixture
def split(source):
    return load_split(source, ["0", "1", "2"], DataConfig(12))


def get_batches(split, **changes):
    defaults = {"size": 12, "batch_size": 6, "seed": 0, "start": 0, "augmentation": Augmentation()}
    return training_batches(split, **defaults | changes)


def get_ids(images):
    return images[:, 0, 0, 0].astype(int)


def test_each_epoch_has_new_permutation(split, stacked):
    data = get_batches(split, stop=6)
    assert len(data) == 6
    assert data.element_spec == (tf.TensorSpec([6, 12, 12, 3]), tf.TensorSpec([6], tf.int32))
    images, labels = stacked(data)
    np.testing.assert_array_equal(images, IMAGES[get_ids(images)])
    np.testing.assert_array_equal(labels, LABELS[get_ids(images)])
    first, second = get_ids(images).reshape(2, 18).tolist()
    assert len(set(first)) == len(set(second)) == 18
    assert first != second
    assert first != get_ids(stacked(get_batches(split, stop=3, seed=1))[0]).tolist()


@pytest.mark.parametrize(
    "changes",
    [
        {"augmentation": Augmentation(crop="pad", flip=True, randaugment=2, erase=0.5)},
        {"augmentation": Augmentation(crop="resized"), "balance": True, "size": 8},
    ],
)
def test_resumed_shards_concatenate_to_unsharded_batch(split, changes):
    unsharded = list(get_batches(split, stop=8, **changes))
    shards = [
        get_batches(split, start=4, stop=8, shard=(index, 2), **changes) for index in range(2)
    ]
    for expected, *parts in zip(unsharded[4:], *shards, strict=True):
        for component in range(2):
            joined = np.concatenate([part[component] for part in parts])
            np.testing.assert_array_equal(joined, expected[component])


def test_resume_does_not_replay_earlier_steps(split):
    assert len(list(get_batches(split, start=10**12, stop=10**12 + 2))) == 2
    assert not list(get_batches(split, start=5, stop=5))


def test_split_smaller_than_batch_is_repeated(split, stacked):
    images, _ = stacked(get_batches(split, batch_size=46, stop=1))
    assert np.bincount(get_ids(images)).tolist() == [2] * 23


def test_balance_samples_classes_and_images_uniformly(split, stacked):
    images, labels = stacked(get_batches(split, stop=3, balance=True))
    assert np.bincount(labels).tolist() == [6, 6, 6]
    counts = np.bincount(get_ids(images), minlength=23)
    assert all(np.ptp(counts[label == LABELS]) <= 1 for label in range(3))


def test_smaller_size_resizes_same_batch(split, stacked):
    full, small = (stacked(get_batches(split, stop=2, size=size))[0] for size in (12, 7))
    np.testing.assert_array_equal(small, prepare(full, 7))


def test_batch_size_not_divisible_by_shards_is_rejected(split):
    with pytest.raises(InputError, match="multiple of 4"):
        get_batches(split, stop=1, shard=(0, 4))


@pytest.mark.parametrize(("batch_size", "shards"), [(5, 1), (23, 1), (10, 2), (64, 3)])
def test_evaluation_yields_each_example_once(split, stacked, batch_size, shards):
    parts = [
        evaluation_batches(split, batch_size=batch_size, shard=(index, shards))
        for index in range(shards)
    ]
    assert len({len(list(part)) for part in parts}) == 1
    assert all(spec.shape.is_fully_defined() for spec in parts[0].element_spec)
    images, labels, index = map(np.concatenate, zip(*map(stacked, parts), strict=True))
    is_valid = index != -1
    assert sorted(index[is_valid]) == list(range(23))
    np.testing.assert_array_equal(images[is_valid], IMAGES[index[is_valid]])
    np.testing.assert_array_equal(labels[is_valid], LABELS[index[is_valid]])


def test_fit_dataset_reshuffles_all_images_deterministically(source, stacked):
    data = load_data(source, 12, 6)
    first, second = (get_ids(stacked(data.train)[0]).tolist() for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second)
    assert sorted([*first, *get_ids(stacked(data.val)[0])]) == list(range(23))
    assert first == get_ids(stacked(load_data(source, 12, 6).train)[0]).tolist()

    model = keras.Sequential([keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(3)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(data.train, validation_data=data.val, epochs=2, shuffle=False, verbose=0)
    assert model.optimizer.iterations.numpy() == 2 * len(data.train) == 2 * np.ceil(len(first) / 6)
