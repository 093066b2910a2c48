"""Label noise and the training size as axes of a run, on synthetic and on given data."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import torch_noiseinj as ni
from runs import TINY, run, table
from torch_noiseinj._util.streams import Stream, derive_seed
from torch_noiseinj.config.files import default_keys
from torch_noiseinj.data import SOURCES
from torch_noiseinj.store.configuration import parse_config

QUICK = {"features": "identity", "ridge": 0.1, "trials": 2, "learning_curves": False, "device": "cpu"}


def splits_of(data, settings, seed=3):
    config = parse_config(default_keys("table") | {"data": {"name": data}})
    source = SOURCES[data](config.source)
    (size,) = source.sizes(None, None)
    return [source.at(each).split(seed, size) for each in settings]


@pytest.mark.parametrize(
    ("command", "key"), [(TINY, "teacher.flip_prob"), ([*TINY, "teacher=relu"], "teacher.noise_std")]
)
@pytest.mark.slow
def test_a_list_of_label_noise_equals_the_single_runs_and_can_grow(command, key):
    command = [*command, "features_per_sample=1", "ridge=tuned"]
    run(*command, f"{key}=0.1")
    both = run(f"{key}=[0.1,0.3]")
    columns = ["method", "ridge", "test_error", "train_error", "test_error_theory_finite"]
    singles = pd.concat([run(*command, f"{key}={value}", out=f"at{value}") for value in (0.1, 0.3)], ignore_index=True)
    pd.testing.assert_frame_equal(both[columns], singles[columns], rtol=1e-6)
    assert (singles.test_error_theory_finite[3:].to_numpy() > singles.test_error_theory_finite[:3].to_numpy()).all()


def test_exactly_that_share_of_training_labels_gets_another_class_and_the_shares_nest():
    clean, some, more = splits_of("digits", [{"label_noise": share} for share in (0, 0.1, 0.3)])
    is_wrong = [(split.y != clean.y).any(1) for split in (some, more)]
    assert [int(wrong.sum()) for wrong in is_wrong] == [round(share * len(clean.y)) for share in (0.1, 0.3)]
    assert is_wrong[1][is_wrong[0]].all() and ((more.y == 1).sum(1) == 1).all()
    assert all((a == b).all() for a, b in [(more.x, clean.x), (more.x_test, clean.x_test), (more.y_test, clean.y_test)])


def test_noise_on_values_is_relative_to_their_spread():
    clean, noisy = splits_of("diabetes", [{}, {"label_noise": 0.5}])
    ratio, standard_error = float((noisy.y - clean.y).std() / clean.y.std()), 0.5 / np.sqrt(2 * len(clean.y))
    assert abs(ratio - 0.5) < 4 * standard_error
    assert (noisy.y_test == clean.y_test).all()


def test_smaller_training_parts_nest_keep_every_class_and_leave_the_test_part():
    whole, small, larger = splits_of("digits", [{"train_samples": count} for count in (None, 10, 100)])
    assert (len(small.y), len(larger.y)) == (10, 100) and (larger.y[:10] == small.y).all()
    assert (small.y == 1).sum(0).tolist() == [1] * 10 and set((larger.y == 1).sum(0).tolist()) <= {9, 10, 11}
    assert (small.y_test == whole.y_test).all()
    assert small.x.mean(0).abs().max() < 1e-9  # the scaling is learnt from the ten rows alone


def test_a_fit_on_fewer_noisy_rows_is_ridge_regression_on_them():
    rows = run(
        *("data=diabetes", "features=identity", "methods=none", "ridge=0.1", "trials=1", "learning_curves=false"),
        *("train_samples=[20,60]", "label_noise=[0,1]"),
    )
    settings = [{"train_samples": row.samples, "label_noise": row.label_noise} for row in rows.itertuples()]
    splits = splits_of("diabetes", settings, derive_seed(0, Stream.TRIAL, 0))
    predictions = [Ridge(0.1 * len(each.x)).fit(each.x, each.y).predict(each.x_test).ravel() for each in splits]
    expected = [np.mean((values - splits[0].y_test.numpy().ravel()) ** 2) for values in predictions]
    np.testing.assert_allclose(rows.test_error, expected, rtol=1e-6)
    linear = table("out/baselines.csv").query("baseline == 'linear'")
    assert linear.test_error.nunique() == 4


def test_the_saved_model_has_all_rows_and_clean_labels():
    x = np.random.default_rng(0).normal(size=(80, 3))
    y = x @ [1.0, 2, 3]
    noisy, clean = (ni.compare(x, y, [], **QUICK, **keys) for keys in ({"label_noise": 2, "train_samples": 10}, {}))
    assert noisy.table.test_error[0] > 10 * clean.table.test_error[0]
    np.testing.assert_allclose(noisy.best.predict(x), clean.best.predict(x))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["data=diabetes", "train_samples=400"], "train_samples=400 is more than the 33. training rows"),
        (["data=digits", "train_samples=8"], "needs 10 or more"),
        (["data=digits", "label_noise=1.5"], "at most 1"),
        (["label_noise=0.1"], "not for data=synthetic. Instead, set teacher.flip_prob"),
        (["train_samples=50"], "Instead, set samples_per_dim"),
        (["data=digits", "teacher.flip_prob=[0,0.1]"], "Instead, set label_noise"),
        (["data=digits", "inputs.spread=10"], "inputs.spread can only be changed for data=synthetic"),
        (["teacher.flip_prob=[0.1,0.5]"], "teacher.flip_prob must"),
        (["teacher.noise_std=[0,1]"], "teacher.noise_std is for"),
    ],
)
@pytest.mark.quick_cases(3)
def test_a_key_that_does_not_apply_is_refused_before_the_work(keys, message, measured):
    with pytest.raises(SystemExit, match=message):
        run(*keys)
    assert not measured
