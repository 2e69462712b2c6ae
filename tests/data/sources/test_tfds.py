"""Tests on real tfds directories that are generated locally. Nothing is downloaded."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

from keras_scaled.data.batches import evaluation_batches, training_batches
from keras_scaled.data.config import Augmentation, DataConfig
from keras_scaled.data.decode.pixels import read_image
from keras_scaled.data.evaluation_split import load_split
from keras_scaled.data.loading import load_data
from keras_scaled.data.preprocess import prepare
from keras_scaled.data.sources import subsets
from keras_scaled.data.sources import tfds as reader
from keras_scaled.data.sources.dispatch import open_source
from keras_scaled.errors import InputError

NAMES = ["x", "y", "z"]


def encode_image(number, shape):
    rng = np.random.default_rng(number)
    file = io.BytesIO()
    pixels = rng.integers(0, 256, shape or (*rng.integers(10, 30, 2), 3), np.uint8)
    # Like ImageNet, mostly JPEG with a PNG among them.
    Image.fromarray(pixels).save(file, "PNG" if shape or number % 7 == 0 else "JPEG")
    return file.getvalue()


class Varied(tfds.core.GeneratorBasedBuilder, skip_registration=True):
    VERSION = tfds.core.Version("1.0.0")
    SPLITS = (("train", range(48)), ("validation", range(48, 59)), ("test", range(59, 62)))
    SHAPE = None
    code_path = Path(__file__)  # which tfds cannot always find in a namespace package

    def _info(self):
        features = {
            "image": tfds.features.Image(shape=(*self.SHAPE, 1) if self.SHAPE else None),
            "coarse": tfds.features.ClassLabel(num_classes=2),
            "kind": tfds.features.ClassLabel(names=NAMES),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "kind"),
        )

    def _split_generators(self, _):
        return {name: self._generate_examples(numbers) for name, numbers in self.SPLITS}

    def _generate_examples(self, numbers):
        for number in numbers:
            label = number % 3 if number < 59 else -1
            image = io.BytesIO(encode_image(number, self.SHAPE))
            yield number, {"image": image, "coarse": 0, "kind": label}


class Grey(Varied, skip_registration=True):
    SPLITS = (("train", range(30)), ("test", range(30, 36)))
    SHAPE = (8, 8)


@pytest.fixture(scope="module", autouse=True)
def disable_gcs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        yield


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tfds")
    for builder in (Varied, Grey):
        config = tfds.download.DownloadConfig(num_shards=3, try_download_gcs=False)
        builder(data_dir=directory).download_and_prepare(download_config=config)
    return directory


@pytest.fixture(autouse=True)
def disable_catalog(monkeypatch):
    def builder(name, data_dir):
        raise tfds.core.DatasetNotFoundError(f"Dataset {name} not found.")

    monkeypatch.setattr(tfds, "builder", builder)


@pytest.fixture
def streamed(data_dir, monkeypatch):
    monkeypatch.setattr(reader, "STREAM_ABOVE", 0)
    return load_data("tfds:varied", 12, 5, 0.8, data_dir=data_dir)


def sort_pairs(images, labels):
    return sorted(zip(map(bytes, np.uint8(images)), map(int, labels), strict=True))


def get_expected(numbers, shape=None):
    images = [prepare(read_image(encode_image(number, shape)), 12, 0.8) for number in numbers]
    return sort_pairs(images, [number % 3 for number in numbers])


def create_batches(split, **changes):
    defaults = {"size": 12, "batch_size": 8, "seed": 0, "start": 0, "augmentation": Augmentation()}
    return training_batches(split, **defaults | changes)


@pytest.mark.parametrize("stream_above", [0, 1 << 30])
def test_cached_and_streamed_pixels_equal_prepared_files(
    data_dir, monkeypatch, stacked, stream_above
):
    monkeypatch.setattr(reader, "STREAM_ABOVE", stream_above)
    data = load_data("tfds:varied", 12, 5, 0.8, data_dir=data_dir)
    assert data.class_names == NAMES
    assert data.test is None  # It has no labels.
    assert sort_pairs(*stacked(data.train)) == get_expected(range(48))
    images, labels = stacked(data.val)
    assert sort_pairs(images, labels) == get_expected(range(48, 59))
    np.testing.assert_array_equal(data.splits["val"].labels, labels)
    np.testing.assert_array_equal(data.splits["val"].images([9, 2]), images[[9, 2]])
    renamed = load_split(
        "tfds:varied", NAMES[::-1], DataConfig(12, data_dir=data_dir), "validation"
    )
    np.testing.assert_array_equal(renamed.labels, 2 - labels)

    gray = load_data("tfds:grey:1.0.0", 12, 5, 0.8, data_dir=data_dir)
    assert sort_pairs(*stacked(gray.test)) == get_expected(range(30, 36), (8, 8))
    assert len(gray.splits["val"]) == 3
    both = sort_pairs(*stacked(gray.train)) + sort_pairs(*stacked(gray.val))
    assert sorted(both) == get_expected(range(30), (8, 8))


@pytest.mark.parametrize("stream_above", [0, 1 << 30])
def test_class_subset_selects_records(data_dir, monkeypatch, stacked, stream_above):
    monkeypatch.setattr(reader, "STREAM_ABOVE", stream_above)
    data = load_data("tfds:varied:classes=2", 12, 5, 0.8, data_dir=data_dir)
    class_ids = [NAMES.index(name) for name in data.class_names]
    assert len(class_ids) == 2
    for batches, numbers in ((data.train, range(48)), (data.val, range(48, 59))):
        images, labels = stacked(batches)
        selected = [number for number in numbers if number % 3 in class_ids]
        assert sort_pairs(images, np.take(class_ids, labels)) == get_expected(selected)


def test_streamed_subset_is_cached(data_dir, monkeypatch, stacked):
    monkeypatch.setattr(reader, "STREAM_ABOVE", 0)
    first = load_data("tfds:varied:classes=2", 12, data_dir=data_dir)
    monkeypatch.setattr(subsets, "_copy_records", None)
    again = load_data("tfds:varied:classes=2", 12, data_dir=data_dir)
    np.testing.assert_equal(stacked(again.val), stacked(first.val))
    assert not any(str(data_dir) in file for file in again.splits["train"]._ranges.files)


def test_streamed_shards_partition_each_epoch(streamed, stacked):
    split = streamed.splits["train"]
    shards = [stacked(create_batches(split, stop=12, shard=(index, 4))) for index in range(4)]
    for epoch in (slice(12), slice(12, 24)):
        seen = [
            pair for images, labels in shards for pair in sort_pairs(images[epoch], labels[epoch])
        ]
        assert sorted(seen) == get_expected(range(48))
    assert (shards[0][0][:12] != shards[0][0][12:]).any()

    val = streamed.splits["val"]
    index = [stacked(evaluation_batches(val, batch_size=10, shard=(i, 2)))[2] for i in range(2)]
    assert [part.tolist() for part in index] == [
        [0, 1, 2, 3, 4, 10, -1, -1, -1, -1],
        [5, 6, 7, 8, 9, -1, -1, -1, -1, -1],
    ]


def test_stream_resumes_exactly_without_py_func(streamed, stacked):
    split = streamed.splits["train"]
    settings = {"augmentation": Augmentation(crop="resized", flip=True), "shard": (1, 2), "size": 9}
    full = create_batches(split, stop=14, **settings)
    assert full.element_spec[0].shape == (4, 9, 9, 3)
    assert b"PyFunc" not in full._as_serialized_graph().numpy()
    resumed = create_batches(split, start=8, stop=14, **settings)
    np.testing.assert_array_equal(stacked(resumed)[0], stacked(full)[0][32:])
    with pytest.raises(InputError, match="balance"):
        create_batches(split, stop=1, balance=True)


def test_data_dir_may_be_a_url(data_dir, streamed, stacked):
    url = f"file://{data_dir}"
    data = load_data("tfds:varied", 12, 5, 0.8, data_dir=url)
    assert sort_pairs(*stacked(data.val)) == get_expected(range(48, 59))
    varied, gray = (open_source(f"tfds:{x}", DataConfig(data_dir=url)) for x in ("varied", "grey"))
    assert varied.fingerprint == streamed.fingerprint != gray.fingerprint


def test_missing_dataset_is_prepared_or_raises(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"(?s)tfds:grey is not in.*not found"):
        load_data("tfds:grey", data_dir=tmp_path)
    monkeypatch.setattr(tfds, "builder", lambda name, data_dir: Grey(data_dir=data_dir))
    assert len(load_data("tfds:grey", data_dir=tmp_path).splits["test"]) == 6


def test_missing_shard_raises(data_dir, tmp_path):
    copy = shutil.copytree(data_dir, tmp_path / "copy")
    next(copy.glob("grey/*/grey-train.tfrecord-00001*")).unlink()
    with pytest.raises(InputError, match=r"grey-train\.tfrecord-00001"):
        load_data("tfds:grey", data_dir=copy)
