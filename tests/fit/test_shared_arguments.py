"""The three fit functions take the same arguments wherever those apply."""

import inspect
import math

import numpy as np
import pytest
import scipy.sparse
import torch
from sklearn.linear_model import Ridge

import torch_noiseinj as ni
from oracles import distance, problem

X, Y = problem(40, 6)
WEIGHTS = np.where(Y > 0, 5.0, 1.0) * (np.arange(40) % 7 > 0)  # they depend on the target, and some are 0
COPIES = {"augmentation": ni.GaussianNoise(0.5), "copies": 3, "seed": 1}


def test_the_signatures_agree():
    names = ["augmentation", "copies", "ridge", "seed", "intercept", "sample_weight"]
    signatures = [inspect.signature(fit).parameters for fit in (ni.fit_ridge, ni.fit_logistic, ni.fit_sgd)]
    assert len({tuple(parameters[name].default for name in names) for parameters in signatures}) == 1
    assert all("tolerance" in parameters for parameters in signatures)


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("width", [20, 200], ids=["primal", "dual"])
def test_a_weighted_ridge_path_equals_scikit_learns_fits(width, intercept):
    model, ridges = ni.RandomFeatures(6, width, seed=0), [1e-3, 1, 0.1]
    fit = ni.fit_ridge(model, X, Y, ridge=ridges, intercept=intercept, sample_weight=WEIGHTS, **COPIES)
    rows, y, weights = ni.augmented_features(model, X, **COPIES).flatten(0, 1), Y.repeat(3), np.tile(WEIGHTS, 3)
    for ridge, (readout, offset) in zip(ridges, fit.path, strict=True):
        expected = Ridge(ridge * weights.sum(), fit_intercept=intercept).fit(rows.numpy(), y.numpy(), weights)
        assert distance(readout, expected.coef_) < 1e-8
        assert float(offset) == pytest.approx(expected.intercept_, abs=1e-8)
    assert torch.equal(model.readout, fit.path[-1][0])
    error = np.average((y.numpy() - expected.predict(rows.numpy())) ** 2, weights=weights) / 2
    assert (fit.train_error, fit.objective) == pytest.approx((error, error + 0.1 * np.sum(expected.coef_**2) / 2))


def test_whole_weights_act_as_repeated_samples_for_infinitely_many_copies():
    weighted, repeated = (ni.RandomFeatures(6, 20, seed=0) for _ in range(2))
    settings, rows = {"augmentation": ni.Dropout(0.3), "copies": math.inf}, np.arange(40).repeat(WEIGHTS.astype(int))
    ni.fit_ridge(weighted, X, Y, sample_weight=WEIGHTS, **settings)
    ni.fit_ridge(repeated, X[rows], Y[rows], **settings)
    assert distance(weighted.readout, repeated.readout) < 1e-10


@pytest.mark.filterwarnings("error::torch_noiseinj.NumericalWarning")
@pytest.mark.parametrize(
    ("loss", "x", "copies"),
    [("squared", X, 3), ("squared", X, math.inf), ("logistic", X, 3), ("squared", scipy.sparse.csr_array(X), 3)],
    ids=["squared", "fresh copies", "logistic", "sparse"],
)
def test_weighted_sgd_reaches_the_weighted_minimum(loss, x, copies):
    exact, by_sgd, unweighted = (ni.FrozenFeatures() for _ in range(3))
    fit, y = (ni.fit_ridge, Y) if loss == "squared" else (ni.fit_logistic, Y > 0)
    settings = {"augmentation": ni.Dropout(0.3), "copies": copies, "ridge": 0.1, "intercept": True}
    expected = fit(exact, x, y, sample_weight=WEIGHTS, **settings)
    fit(unweighted, x, y, **settings)
    result = ni.fit_sgd(by_sgd, x, y, loss=loss, sample_weight=WEIGHTS, tolerance=0.01, **settings)
    assert result.objective == pytest.approx(expected.objective, rel=0.03)
    assert distance(by_sgd(x), exact(x)) < 0.03 < 0.2 < distance(unweighted(x), exact(x))


@pytest.mark.parametrize("fit", [ni.fit_ridge, ni.fit_logistic, ni.fit_sgd])
@pytest.mark.parametrize("weights", [-WEIGHTS, 0 * WEIGHTS, WEIGHTS[1:]], ids=["negative", "zeros", "too few"])
def test_bad_weights_are_refused(fit, weights):
    with pytest.raises(ValueError, match="sample_weight must"):
        fit(ni.RandomFeatures(6, 5, seed=0), X, Y.sign(), sample_weight=weights)
