"""Far more features than samples: the dual form of the fit, of its tuning and of its learning curves."""

import math

import numpy as np
import pytest
import torch

import torch_noiseinj as ni
from oracles import distance, problem
from torch_noiseinj.diagnostics import learning_curves as curves
from torch_noiseinj.fit.arguments import checked_design
from torch_noiseinj.fit.averaging.held_out import HeldOut
from torch_noiseinj.fit.closed_form.path import solve_path
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.selection import leave_one_out
from torch_noiseinj.fit.solution import FitRequest
from torch_noiseinj.samples.partitions import Units
from torch_noiseinj.theory.covariances import Scoring, readouts
from torch_noiseinj.theory.pools import FullMoments, LowRankMoments, Pool

X, Y = problem(14, 60, outputs=2)
X = X + 2
WEIGHTS = np.random.default_rng(0).uniform(0.2, 2, len(X))
WEIGHTS /= WEIGHTS.sum()
# Each augmentation, with the variance that it gives each input of each sample.
VARIANCES = [
    (None, np.zeros(X.shape)),
    (ni.GaussianNoise(0.5), np.full(X.shape, 0.25)),
    (ni.InputDropout(0.2), 0.2 / 0.8 * X.numpy() ** 2),
]
each_method = pytest.mark.parametrize(("augmentation", "variances"), VARIANCES, ids=["none", "noise", "input_dropout"])


def linear_design(x, augmentation):
    return checked_design(ni.FrozenFeatures(), x, augmentation, 0)


def primal_outputs(seen, variances, ridge, intercept):
    """The outputs on all samples of the fit on the ``seen`` ones. The penalty always comes from all samples."""
    rows, roots = np.c_[X, np.full(len(X), float(intercept))], np.sqrt(WEIGHTS)[:, None]
    penalty = np.pad(np.diag(np.sqrt(WEIGHTS @ variances + ridge)), [(0, 0), (0, 1)])
    a, b = np.r_[(roots * rows)[seen], penalty], np.r_[(roots * Y.numpy())[seen], np.zeros((len(penalty), 2))]
    return rows @ np.linalg.lstsq(a, b)[0]


@each_method
@pytest.mark.parametrize("intercept", [False, True])
def test_the_dual_fit_is_penalised_least_squares(augmentation, variances, intercept):
    targets = Targets(Y, torch.tensor(WEIGHTS), intercept)
    (found,) = solve_path(linear_design(X, augmentation), targets, [FitRequest(60, math.inf, 0.3)])
    assert found.solver == "dual"
    assert distance(X @ found.weights + found.intercept, primal_outputs(slice(None), variances, 0.3, intercept)) < 1e-9


@each_method
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("labels", [np.arange(14), np.array([0, 1, 2, 0, 3, 4, 4, 5, 6, 4, 7, 8, 9, 9])])
def test_leaving_out_in_the_dual_equals_refits(augmentation, variances, intercept, labels):
    targets, ridges = Targets(Y, torch.tensor(WEIGHTS), intercept), [1e-4, 0.3, 100]
    found = leave_one_out.in_the_dual(linear_design(X, augmentation), targets, math.inf, Units(labels))(ridges)
    for predictions, ridge in zip(found, ridges, strict=True):
        expected = [primal_outputs(labels != label, variances, ridge, intercept)[i] for i, label in enumerate(labels)]
        assert distance(predictions, np.array(expected)) < 1e-7


@pytest.mark.parametrize("copies", [1, 4, math.inf])
@pytest.mark.parametrize(("ridge", "variance"), [(1e-4, 0), (0.5, 0), (1e-4, 1), (0.5, 0.1)])
def test_low_rank_moments_predict_what_the_full_matrices_do(copies, ridge, variance):
    rng, y = np.random.default_rng(0), Y.numpy()
    means, variances = np.c_[X - X.mean(0), np.ones(len(X))], np.append(variance * rng.random(60), 0)
    test, ridges = Scoring(rng.normal(size=(5, 61)), rng.normal(size=(5, 2))), np.append(np.full(60, ridge), 0)
    found, expected = (
        readouts(Pool(moments, means.T @ y / len(y), y.T @ y / len(y), means, y), 10, copies, ridges)
        for moments in (LowRankMoments(means, variances), FullMoments(means.T @ means / len(y), np.diag(variances)))
    )
    assert distance(found.mean, expected.mean) < 1e-5
    assert found.squared_error(test) == pytest.approx(expected.squared_error(test), rel=1e-5)


@pytest.mark.parametrize("augmentation", [None, ni.GaussianNoise(1), ni.InputDropout(0.5)], ids=repr)
def test_wide_learning_curves_are_those_of_the_primal_form(augmentation, monkeypatch):
    """The primal form estimates the moments from sampled copies, so it is compared in standard errors over seeds."""
    x, y = problem(90, 100, outputs=1)

    def predicted(seed):
        design = checked_design(ni.FrozenFeatures(), x[:30], augmentation, seed)
        traces = curves.learning_curves(design, y[:30].sign(), HeldOut(x[30:], y[30:].sign()), math.inf, 0.1, False)
        return [*traces["samples"].predicted, *traces["copies"].predicted]

    found = predicted(0)
    monkeypatch.setattr(curves, "is_wide", lambda *_: False)
    monkeypatch.setattr(curves, "POOL_COPIES", 300)
    monkeypatch.setattr(curves, "TRAINING_SETS", 1)
    sampled = np.array([predicted(seed) for seed in range(8)])
    assert (abs(found - sampled.mean(0)) < 4 * sampled.std(0, ddof=1) / 8**0.5 + 1e-6).all()


def test_condensed_test_rows_give_the_mean_squared_error(monkeypatch):
    monkeypatch.setattr(curves, "HELD_OUT_ROWS", 40)
    (x, y), readout = problem(130, 5, outputs=2), np.random.default_rng(0).normal(size=(6, 2))
    features, targets = curves._scoring(linear_design(x, None), HeldOut(x, y), None)
    errors = y.numpy() - x.numpy() @ readout[:-1] - readout[-1]
    assert len(features) == 8
    assert np.square(targets - features @ readout).sum() == pytest.approx(np.square(errors).sum(1).mean())
