"""L-BFGS, for losses that have no closed form."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import torch_noiseinj as ni
from oracles import AUGMENTATIONS, distance, least_squares, problem
from torch_noiseinj.fit.arguments import checked_design
from torch_noiseinj.fit.iterative.lbfgs import solve_lbfgs
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.selection.folds import Folds, by_folds
from torch_noiseinj.fit.solution import FitRequest
from torch_noiseinj.losses import LOGISTIC, SQUARED, Loss
from torch_noiseinj.samples.partitions import Units

HUBER = Loss(
    "huber",
    value=lambda outputs, y: torch.nn.functional.huber_loss(outputs, y, reduction="none"),
    slope=lambda outputs, y: (outputs - y).clamp(-1, 1),
    curvature=lambda outputs, y: ((outputs - y).abs() < 1).double(),
)


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("augmentation", [None, *AUGMENTATIONS], ids=repr)
def test_the_logistic_loss_gives_scikit_learns_fit(augmentation, intercept):
    x, y = problem(270, 5)
    y, weights = (y + 0.3).sign(), torch.tensor(np.random.default_rng(0).uniform(0.2, 2, 270))
    design = checked_design(ni.RandomFeatures(5, 20, seed=0), x, augmentation, 1)
    requests = [FitRequest(20, 3, 1e-3), FitRequest(20, 3, 0.1), FitRequest(8, 2, 1e-3)]
    solutions = solve_lbfgs(design, Targets(y[:, None], weights, intercept), requests, LOGISTIC)
    for (width, copies, ridge), found in zip(requests, solutions, strict=True):
        rows = design.materialised(copies)[..., :width].flatten(0, 1)
        penalty = ridge * copies * weights.sum().item()
        peer = LogisticRegression(C=1 / penalty, fit_intercept=intercept, solver="newton-cholesky", tol=1e-12)
        peer.fit(rows, y.repeat(copies), weights.repeat(copies).numpy())
        assert distance(rows @ found.weights[:, 0] + found.intercept, peer.decision_function(rows)) < 1e-5


def test_the_squared_loss_gives_least_squares_for_each_output():
    x, y = problem(50, 5, outputs=3)
    design = checked_design(ni.RandomFeatures(5, 70, seed=0), x, AUGMENTATIONS[0], 1)
    (found,) = solve_lbfgs(design, Targets(y), [FitRequest(70, 2, 1e-4)], SQUARED)
    weights, error = least_squares(design.materialised(2), y, 1e-4)
    assert distance(found.weights, weights) < 1e-5
    assert found.train_error == pytest.approx(error, rel=1e-5)


def test_a_start_without_curvature_is_left_behind():
    x, y = problem(80, 5, outputs=1)
    design = checked_design(ni.RandomFeatures(5, 10, seed=0), x, None, 0)
    near, far = (
        solve_lbfgs(design, Targets(y + shift, None, True), [FitRequest(10, 1, 1e-2)], HUBER)[0] for shift in (0, 500)
    )
    assert distance(far.weights, near.weights) < 1e-5


@pytest.mark.slow
def test_a_wrong_slope_is_reported():
    x, y = problem(30, 5, outputs=1)
    design = checked_design(ni.RandomFeatures(5, 10, seed=0), x, None, 0)
    wrong = Loss("wrong", SQUARED.value, lambda outputs, y: y - outputs, SQUARED.curvature)
    with pytest.raises(ni.NumericalError, match=r"loss=wrong.*derivatives"):
        solve_lbfgs(design, Targets(y), [FitRequest(10, 1, 1e-2)], wrong)


def test_folds_by_refits_equal_folds_by_sums(monkeypatch):
    monkeypatch.setattr("torch_noiseinj.fit.selection.folds.TOLERANCE", 1e-14)
    x, y = problem(40, 5, outputs=2)
    design, targets = checked_design(ni.RandomFeatures(5, 10, seed=0), x, None, 0), Targets(y + 3, None, True)
    same_loss = Loss("same", SQUARED.value, SQUARED.slope, SQUARED.curvature)
    folds = Folds.of(Units(np.arange(len(design.x))), 4, 0)
    found, expected = (by_folds(design, targets, 1, folds, loss)([1e-3, 1]) for loss in (same_loss, SQUARED))
    assert distance(found, expected) < 1e-6
