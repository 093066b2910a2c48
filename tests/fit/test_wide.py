"""Far more features than samples: the dual form of the fit, of its tuning and of its learning curves."""

import math

import numpy as np
import pytest
import torch

import torch_noiseinj as ni
from oracles import distance, problem
from torch_noiseinj.fit.arguments import checked_design
from torch_noiseinj.fit.closed_form.path import solve_path
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.selection import leave_one_out
from torch_noiseinj.fit.solution import FitRequest
from torch_noiseinj.samples.partitions import Units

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
