import numpy as np
import pytest

from keras_scaled.data.splits.folds import NO_FOLD, assign_folds


@pytest.mark.parametrize("seed", range(5))
def test_folds_keep_groups_together_and_spread_a_rare_class(seed):
    rng = np.random.default_rng(seed)
    keys = np.r_[rng.integers(0, 60, 300), 100 + np.arange(12)].astype(np.uint64)
    labels = (keys >= 100).astype(int)
    folds = assign_folds(keys, labels, 4, seed)
    assert ((folds == NO_FOLD) == (keys == 0)).all()
    assert all(len(set(folds[keys == key])) == 1 for key in keys)
    assert np.bincount(folds[labels == 1]).tolist() == [3] * 4
    assert np.ptp(np.bincount(folds[keys > 0])) <= 3
    order = rng.permutation(len(keys))
    assert (assign_folds(keys[order], labels[order], 4, seed) == folds[order]).all()
