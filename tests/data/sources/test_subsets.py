import numpy as np
import pytest

import keras_scaled as ks
from keras_scaled.data import cache
from keras_scaled.data.snapshot import get_or_create_snapshot
from keras_scaled.data.sources.dispatch import open_source


def test_subsets_are_seeded_and_nested():
    sources = ("sample:classes=3", "sample:classes=6", "sample:classes=6:seed=1", "sample")
    small, large, other, full = map(open_source, sources)
    assert set(small.class_names) < set(large.class_names) != set(other.class_names)
    names = np.array(full.class_names)[full.labels]
    for split, indices in full.parts.items():
        rows = indices[np.isin(names[indices], small.class_names)]
        np.testing.assert_array_equal(small.images[small.parts[split]], full.images[rows])
        actual = np.take(small.class_names, small.labels[small.parts[split]])
        assert list(actual) == list(names[rows])


@pytest.mark.parametrize("suffix", [":classes=1", ":classes=11", ":classes=x", ",classes=3"])
def test_invalid_subset_raises(suffix):
    with pytest.raises(ks.InputError, match="classes"):
        open_source(f"sample{suffix}")


@pytest.mark.parametrize("memory", [0, cache.MEMORY_LIMIT])
def test_snapshot_gives_same_batches(stripes, stacked, tmp_path, monkeypatch, memory):
    monkeypatch.setattr(cache, "MEMORY_LIMIT", memory)
    first = get_or_create_snapshot(tmp_path, lambda: ks.load_data(stripes, 20, crop=0.8))
    second = get_or_create_snapshot(tmp_path, pytest.fail)
    for a, b in zip(stacked(first.val), stacked(second.val), strict=True):
        np.testing.assert_array_equal(a, b)
