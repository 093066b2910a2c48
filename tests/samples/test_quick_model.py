"""The quick model's held-out errors are those of refits, and its subsamples keep sets of rows together."""

import numpy as np
import pytest
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from torch_noiseinj.samples import quick_model
from torch_noiseinj.samples.quick_model import QuickModel, consecutive_blocks, subsample_of_sets
from torch_noiseinj.samples.repeats import Comparable


@pytest.mark.parametrize("seed", range(3))
def test_the_held_out_errors_equal_refits(seed):
    rng = np.random.default_rng(seed)
    x, sets = rng.normal(size=(70, 3)), rng.integers(12, size=70)
    y = np.sin(x[:, :2]) + rng.normal(size=(70, 2)) / 3
    features, standardised = quick_model._centred_features(Comparable.of(x)), (y - y.mean(0)) / y.std(0)

    def refitted(model):
        predictions = cross_val_predict(model, features, standardised, groups=sets, cv=LeaveOneGroupOut())
        return np.square(predictions - standardised).mean(1)

    errors = QuickModel(Comparable.of(x), y).held_out(sets)
    best = min((refitted(Ridge(70 * ridge)) for ridge in quick_model._RIDGES), key=np.mean)
    np.testing.assert_allclose(errors.model, best, rtol=1e-6)
    np.testing.assert_allclose(errors.constant, refitted(DummyRegressor()), rtol=1e-6)


def test_a_subsample_takes_small_sets_whole_and_thins_large_ones():
    small, large = np.arange(20_000) % 5000, np.arange(20_000) % 25
    assert set(np.bincount(small[subsample_of_sets(small, 2000)])) == {0, 4}
    assert set(np.bincount(large[subsample_of_sets(large, 2000)])) == {80}


def test_blocks_of_a_file_that_is_sorted_by_class_have_every_class():
    classes = np.repeat([0, 1, 2], [20, 50, 30])
    blocks = consecutive_blocks(np.arange(100), classes)
    assert blocks.tolist() == np.concatenate([np.repeat(range(10), size) for size in (2, 5, 3)]).tolist()
