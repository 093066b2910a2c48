"""Few-shot data is classified, down to one sample of each class."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import torch_noiseinj as ni
from torch_noiseinj.data.target import target_of_array

QUICK = {"features": "identity", "trials": 2, "learning_curves": False, "baselines": False}


def shots(ways, count, seed=0):
    """Samples that are sorted by class."""
    y = np.repeat(np.arange(ways), count)
    centres = np.random.default_rng(ways).normal(size=(ways, 12))
    return centres[y] + np.random.default_rng(seed).normal(size=(len(y), 12)), y


@pytest.mark.parametrize(("ways", "count"), [(5, 2), (10, 4), (20, 3), (100, 2)])
@pytest.mark.parametrize("has_counter", [False, True])
def test_equally_few_samples_of_each_number_are_classes(ways, count, has_counter):
    x, y = shots(ways, count)
    x = np.c_[x, np.arange(len(y))] if has_counter else x
    assert target_of_array(y, len(y), "auto", lambda: x, has_test=False).classes == list(range(ways))


def test_few_shot_classes_may_differ_in_size_or_be_drawn_from_a_larger_set():
    x, y = shots(30, 4)
    drawn = np.sort(np.random.default_rng(0).choice(1000, 30, replace=False))[y]
    for inputs, labels in ((x, drawn), (x[2:], y[2:])):
        assert len(target_of_array(labels, len(labels), "auto", inputs.copy, has_test=False).classes) == 30


@pytest.mark.parametrize("case", ["replicated doses", "unequal counts", "ranks", "prices twice"])
def test_other_whole_numbers_with_few_samples_are_values(case):
    rng = np.random.default_rng(0)
    y = {
        "replicated doses": np.repeat(np.arange(12), 3),
        "unequal counts": rng.integers(12, size=36),
        "ranks": rng.permutation(36),
        "prices twice": np.repeat(rng.permutation(9999)[:40], 2),
    }[case]
    x = rng.normal(size=(len(y), 3)) + y[:, None] * (case == "replicated doses")
    assert target_of_array(y, len(y), "auto", lambda: x, has_test=False).classes is None


def test_a_dataset_that_names_its_classes_is_classified_whatever_their_sizes():
    class Named(torch.utils.data.TensorDataset):
        classes = [*"abcdefghijkl"]

    x, y = (torch.tensor(each[3:]) for each in shots(12, 4))
    assert "classification into 12" in ni.compare(Named(x, y), methods=["none"], **QUICK).verdict
    for as_values in (torch.utils.data.TensorDataset(x, y), Named(x, y + 0.5)):
        assert "Target: regression" in ni.compare(as_values, methods=["none"], **QUICK).verdict


@pytest.mark.parametrize("way_in", ["matrix", "frame"])
@pytest.mark.parametrize("ways", [2, 5, 12])
@pytest.mark.quick_cases(2)
def test_one_sample_of_each_class_is_fitted_as_by_scikit_learn(ways, way_in):
    (x, y), (x_test, y_test) = shots(ways, 1), shots(ways, 20, seed=1)
    peer = make_pipeline(StandardScaler(), RidgeClassifier(ways * 0.5)).fit(x, y)
    wrap = pd.DataFrame if way_in == "frame" else np.asarray
    keys = {"features": "identity", "trials": 2, "test": (wrap(x_test), y_test), "noise": {"std": 0.5}}
    result = ni.compare(wrap(x), y, ["noise"], ridge=0.5, **keys)
    assert result.table.test_error[0] == pytest.approx(1 - peer.score(x_test, y_test))
    assert result.best.predict(wrap(x_test)).astype(int).tolist() == peer.predict(x_test).tolist()
    assert result.recommendation is None and result.table.filter(like="estimated").isna().all(axis=None)
    with pytest.raises(ValueError, match=f"{ways} training samples are too few to tune on.*ridge=1"):
        ni.compare(wrap(x), y, ["noise"], **keys)


def test_without_a_test_part_one_sample_of_each_class_is_refused():
    with pytest.raises(ValueError, match="without a test part half the rows"):
        ni.compare(*shots(12, 1), ridge=1, data={"task": "classification"}, **QUICK)
