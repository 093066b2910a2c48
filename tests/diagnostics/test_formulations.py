import math

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from scipy import special

import torch_noiseinj as ni
from oracles import AUGMENTATIONS, distance, problem
from torch_noiseinj.diagnostics.formulations import GaussianDesign, LimitingDesign
from torch_noiseinj.features import RandomLayer
from torch_noiseinj.fit.closed_form.path import solve_path
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.solution import FitRequest


def test_smoothed_activations_match_closed_forms():
    h, noise = np.linspace(-3, 3, 13), ni.GaussianNoise(0.7)
    np.testing.assert_allclose(ni.smoothed_activation("sign", noise)(h), special.erf(h / 0.7 / 2**0.5), atol=1e-14)
    np.testing.assert_allclose(ni.smoothed_activation("erf", noise)(h), special.erf(h / 1.98**0.5), atol=1e-13)
    np.testing.assert_allclose(ni.smoothed_activation("sigmoid", ni.Dropout(0.2))(h), 0.8 * special.expit(h) + 0.1)


@pytest.mark.parametrize("augmentation", AUGMENTATIONS, ids=repr)
def test_the_limiting_formulation_solves_equation_14(augmentation):
    (x, y), model = problem(1100, 20), ni.RandomFeatures(20, 30, "softplus", seed=0)
    mean = ni.smoothed_activation("softplus", augmentation)(x @ model.F)
    penalty = ni.penalty_matrix(model, augmentation)
    w = torch.linalg.solve(mean.T @ mean / 1100 + penalty + 0.01 * torch.eye(30).double(), mean.T @ y / 1100)
    design = LimitingDesign(x, RandomLayer(model.F, model.activation), augmentation)
    (found,) = solve_path(design, Targets(y[:, None]), [FitRequest(30, math.inf, 0.01)])
    assert distance(found.weights[:, 0], w) < 1e-10
    assert found.train_error == pytest.approx(float((y - mean @ w).square().mean() + w @ penalty @ w) / 2)


@pytest.mark.parametrize("augmentation", AUGMENTATIONS, ids=repr)
def test_gaussian_and_real_copies_vary_by_the_penalty_matrix(augmentation):
    x, model = problem(3000, 400)[0], ni.RandomFeatures(400, 100, seed=0)
    w = torch.linalg.svd(model.F).Vh[0]
    expected = float(w @ ni.penalty_matrix(model, augmentation) @ w)
    gaussian = GaussianDesign(x, RandomLayer(model.F, model.activation), augmentation).materialised(2)
    for rows in (gaussian, ni.augmented_features(model, x, augmentation=augmentation, copies=2)):
        halves = ((rows[0] - rows[1]) @ w).square() / 2
        assert abs(halves.mean() - expected) < 4 * halves.std() / math.sqrt(3000)


@pytest.mark.parametrize("augmentation", [None, *AUGMENTATIONS], ids=repr)
def test_equivalence_holds_with_many_inputs(augmentation):
    model = ni.RandomFeatures(300, 200, "sign", seed=0, matrix="uniform")
    found = ni.check_equivalence(model, augmentation, samples=5000)
    assert found.distance < 1.95 / math.sqrt(5000)  # the Kolmogorov test at the 0.1% level
    axes = Figure().subplots()
    found.plot(axes)
    assert [line.get_ydata().sum() / 4 for line in axes.lines] == pytest.approx([1, 1], abs=2e-3)


def test_equivalence_fails_where_it_should():
    model = ni.RandomFeatures(2, 200, seed=0)
    model.set_readout(torch.ones(200))
    with pytest.warns(ni.AssumptionWarning, match="norm 1"):
        found = ni.check_equivalence(model, ni.GaussianNoise(0.5))
    assert found.distance > 10 * found.sampling_distance
    with pytest.warns(ni.AssumptionWarning, match="even"):
        ni.check_equivalence(ni.RandomFeatures(100, 20, torch.cos, seed=0), samples=100)
