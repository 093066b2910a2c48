"""The standard error on one table, against the spread of the same mean over many fresh tables."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import torch_noiseinj as ni
from torch_noiseinj.analysis.estimates import Sharing, estimate

ROWS, TRIALS, BLOCKS = 1000, 20, 20


def mean_predictor_scores(rng, training_rows, test_rows):
    """For one fresh table, each trial's squared error of the training rows' mean, with its jackknife."""
    y = rng.permuted(np.tile(rng.standard_normal(ROWS), (TRIALS, 1)), axis=1)
    losses = (y[:, -test_rows:] - y[:, :training_rows].mean(1, keepdims=True)) ** 2
    blocks, means = losses.reshape(TRIALS, BLOCKS, -1).mean(2), losses.mean(1, keepdims=True)
    return np.hstack([means, (BLOCKS * means - blocks) / (BLOCKS - 1)])


@pytest.mark.parametrize(("training_rows", "test_rows"), [(760, 240), (80, 920), (10, 980), (10, 240)])
def test_the_interval_covers_the_true_error_and_is_not_many_times_too_wide(training_rows, test_rows):
    rng, tables = np.random.default_rng(0), 150
    sharing = Sharing(test_rows / training_rows, test_rows / ROWS, training_rows / ROWS)
    runs = [estimate(mean_predictor_scores(rng, training_rows, test_rows), sharing) for _ in range(tables)]
    means, errors = np.transpose(runs)
    covered = np.abs(means - (1 + 1 / training_rows)) <= stats.t.ppf(0.975, TRIALS - 1) * errors
    assert covered.mean() > 0.95 - 3 * np.sqrt(0.95 * 0.05 / tables)
    assert errors.mean() < 1.6 * means.std()


def test_the_default_split_keeps_the_rule_of_nadeau_and_bengio():
    scores = mean_predictor_scores(np.random.default_rng(0), 760, 240)
    for values in (scores, scores[:, :1]):
        assert estimate(values, Sharing(240 / 760, 0.24, 0.76)) == estimate(values, Sharing(240 / 760))


@pytest.mark.parametrize("keys", [{"data": {"test_fraction": 0.98}}, {"train_samples": 40}])
def test_a_run_on_few_rows_of_a_large_table_has_about_the_error_of_independent_trials(keys):
    values = np.random.default_rng(0).normal(size=(2000, 16))
    quick = {"features": "identity", "ridge": 0.01, "trials": 8, "learning_curves": False, "baselines": False}
    result = ni.compare(values[:, 1:], values.sum(1), ["none"], **quick | keys)
    for quantity in ("test_error", "train_error"):
        by_trial = result.measurements.query("quantity == @quantity").value
        assert stats.sem(by_trial) < result.table[f"{quantity}_se"][0] < 1.7 * stats.sem(by_trial)


def test_the_interval_of_a_gain_covers_the_truth_about_95_times_in_100():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/interval_coverage.py"))
    tables, (ordinary, *_) = 200, script["SPLITTINGS"]
    means, errors, degrees = script["simulate"]("classes", ordinary, tables, trials=5)[..., 1]
    covered = np.abs(means - means.mean()) <= stats.t.ppf(0.975, degrees) * errors
    assert covered.mean() == pytest.approx(0.95, abs=2.5 * np.sqrt(0.95 * 0.05 / tables))
    assert errors.mean() == pytest.approx(means.std(), rel=0.25)
