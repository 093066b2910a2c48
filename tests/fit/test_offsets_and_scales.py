"""Features with a large offset, or with very unequal scales, are fitted and tuned as well as standardised ones."""

import math

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

import torch_noiseinj as ni
from torch_noiseinj.fit.arguments import checked_design
from torch_noiseinj.fit.closed_form import sums
from torch_noiseinj.fit.closed_form.sums import Sums
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.selection import leave_one_out
from torch_noiseinj.fit.selection.folds import Folds, by_folds
from torch_noiseinj.fit.selection.judge import Validation
from torch_noiseinj.fit.selection.ridge_scale import ridge_unit
from torch_noiseinj.fit.selection.search import select
from torch_noiseinj.metrics import SQUARED_ERROR
from torch_noiseinj.samples.partitions import Units

pytestmark = pytest.mark.filterwarnings("error::torch_noiseinj.NumericalWarning")

RNG = np.random.default_rng(0)
Z = RNG.normal(size=(60, 5))
Y = Z[:, 0] + Z[:, 1] + Z[:, 2] + 0.1 * RNG.normal(size=60)
WEIGHTS = RNG.uniform(0.5, 2, 60)
INPUTS = {
    "offset": Z + 1e5,
    "huge offset": Z + 1e8,
    "float32 near 8000": (8000 + 0.05 * Z).astype(np.float32).astype(float),
    "one large column": Z * [1, 1e5, 1, 1, 1],
    "one huge column": Z * [1, 1e8, 1, 1, 1],
    "both, and a constant": np.c_[Z * [1, 1e6, 1, 0.1, 1] + [1e6, 0, 0, 1e3, 0], np.full(60, 1e6 / 3)],
}
RIDGES = [1e-4, 1e-2, 1]
every_input = pytest.mark.parametrize("x", INPUTS.values(), ids=INPUTS)


def reference(x, seen, alpha):
    """scikit-learn's predictions for all of ``x``, by a fit on the ``seen`` samples."""
    x = x - x[0]
    return Ridge(alpha, solver="svd").fit(x[seen], Y[seen], WEIGHTS[seen]).predict(x)


def setting(x, augmentation=None):
    design = checked_design(ni.FrozenFeatures(), x, augmentation, 0)
    return design, Targets(torch.tensor(Y)[:, None], torch.tensor(WEIGHTS), True)


@every_input
def test_the_fit_equals_scikit_learns(x):
    model = ni.FrozenFeatures()
    fit = ni.fit_ridge(model, x, Y, ridge=1e-4, intercept=True, sample_weight=WEIGHTS)
    np.testing.assert_allclose(model(x).detach(), reference(x, slice(None), 1e-4 * WEIGHTS.sum()), atol=1e-6)
    assert fit.solver == "cholesky"


@every_input
def test_infinitely_many_noisy_copies_add_their_variance_to_the_ridge(x):
    model, noise = ni.FrozenFeatures(), ni.GaussianNoise(0.01)
    ni.fit_ridge(model, x, Y, augmentation=noise, copies=math.inf, ridge=1e-4, intercept=True, sample_weight=WEIGHTS)
    np.testing.assert_allclose(model(x).detach(), reference(x, slice(None), 2e-4 * WEIGHTS.sum()), atol=1e-6)


@every_input
@pytest.mark.parametrize("form", [leave_one_out.rank_one, leave_one_out.exact])
def test_leaving_one_out_equals_scikit_learns_refits(x, form):
    predictions = form(*setting(x), 1)(RIDGES)
    for ridge, at_ridge in zip(RIDGES, predictions, strict=True):
        expected = [reference(x, np.arange(60) != i, ridge * WEIGHTS.sum())[i] for i in range(0, 60, 12)]
        np.testing.assert_allclose(at_ridge[::12, 0], expected, atol=1e-6)


@every_input
def test_folds_equal_scikit_learns_refits(x):
    folds = Folds.of(Units(np.arange(60)), 3, 0)
    (predictions,) = by_folds(*setting(x), 1, folds)([1e-4])
    for part in folds.parts:
        seen = np.setdiff1d(np.arange(60), part)
        expected = reference(x, seen, 1e-4 * WEIGHTS[seen].sum())
        np.testing.assert_allclose(predictions[part, 0], expected[part], atol=1e-6)


@every_input
def test_tuning_in_float32_scores_as_float64_does(monkeypatch, x):
    monkeypatch.setattr(sums, "_FLOAT32_FROM", 0)
    monkeypatch.setattr("torch_noiseinj.fit.selection.search._ENOUGH_ROWS", 10**6)
    rough, precise = (
        select(*setting(x), [ni.GaussianNoise(0.01)], RIDGES, 4, Validation(SQUARED_ERROR, in_float32=in_float32))[
            0
        ].scores
        for in_float32 in (True, False)
    )
    np.testing.assert_allclose(rough, precise, rtol=1e-3)


def test_sums_with_different_origins_merge():
    x, targets = torch.tensor(Z + 100 * (np.arange(60) >= 20)[:, None]), setting(Z)[1]
    parts = [Sums.empty(5, targets) for _ in range(3)]
    for part, samples in zip(parts, torch.arange(60).split(20), strict=True):
        part.add(x[None, samples], targets.subset(samples))
    assert [part.origin is None for part in parts] == [True, False, False]
    for order in (parts, parts[::-1]):
        total = Sums.empty(5, targets)
        for part in order:
            total.merge(part)
        equations = total.normal_equations(5)
        np.testing.assert_allclose(equations.gram.tril(), np.tril(np.cov(x.T, aweights=WEIGHTS, bias=True)))
        np.testing.assert_allclose(equations.x_mean, np.average(x, 0, WEIGHTS))


@pytest.mark.parametrize(
    ("x", "settings"),
    [
        (Z, {"features": lambda z: z + 1e5}),
        ((8000 + 0.05 * Z).astype(np.float32), {"features": "identity", "data": {"scaling": "none"}}),
        (INPUTS["one large column"], {"features": "identity", "data": {"scaling": "none"}}),
    ],
    ids=["network with an offset", "float32 near 8000", "one large column"],
)
def test_a_comparison_finds_an_exactly_linear_target(x, settings):
    result = ni.compare(x, Z[:, 0] + Z[:, 2], [], trials=2, baselines=False, **settings)
    assert result.table.test_error.max() < 1e-3
    curves = result.tables["learning_curves"]
    assert curves.filter(regex="^(measured|predicted)").abs().max().max() < 1e-2


def test_a_refusal_names_unequal_scales_and_no_small_column_is_dropped_silently():
    x = np.c_[Z * [1, 1e9, 1, 1, 1], Z[:, 0]]  # singular, so that no Cholesky factor exists
    folds = Folds.of(Units(np.arange(60)), 3, 0)
    for predict in (leave_one_out.rank_one(*setting(x), 1), by_folds(*setting(x), 1, folds)):
        with pytest.raises(ni.NumericalError, match=r"unequal scales.*data\.scaling=each"):
            predict([0.0])


def test_tuning_warns_of_inputs_that_all_its_ridges_would_suppress():
    with pytest.warns(ni.NumericalWarning, match=r"unequal scales.*data\.scaling=each"):
        ridge_unit(setting(Z[:, :2] * [1, 1e5])[0])


@pytest.mark.filterwarnings("error")
def test_a_few_dead_units_of_an_encoder_get_no_warning():
    x = np.random.default_rng(0).normal(size=(60, 384)) * np.where(np.arange(384) < 3, 1e-8, 1)
    assert ridge_unit(setting(x)[0]) == 1
