import itertools
import math

import numpy as np
import pytest
import torch
from scipy import integrate

import torch_noiseinj as ni
from oracles import AUGMENTATIONS, distance, problem
from torch_noiseinj.fit.arguments import checked_design


def limit(model, x, std, tolerance=1e-6):
    covariance = torch.zeros(model.num_features, model.num_features, dtype=torch.float64)
    design, weights = checked_design(model, x, ni.GaussianNoise(std), 0), torch.ones(len(x)).double() / len(x)
    mean = torch.cat([block for _, block in design.limit(weights, covariance, tolerance)])
    return mean, covariance.tril() + covariance.tril(-1).T


@pytest.mark.parametrize("augmentation", AUGMENTATIONS[1:3], ids=repr)
def test_dropout_equals_the_sum_over_all_masks(augmentation):
    (x, y), model, rate = problem(15, 4), ni.RandomFeatures(4, 6, "softplus", seed=0), augmentation.rate
    rows, targets, softplus = [], [], torch.nn.functional.softplus
    for mask in map(torch.tensor, itertools.product([0, 1], repeat=6)):
        root = math.sqrt((1 - rate) ** int(mask.sum()) * rate ** (6 - int(mask.sum())) / 15)
        h = x @ model.F
        rows.append(
            root * (softplus(h * mask) if type(augmentation) is ni.Dropout else softplus(h) * mask / (1 - rate))
        )
        targets.append(root * y)
    w, residual, *_ = np.linalg.lstsq(torch.cat(rows), torch.cat(targets), rcond=None)
    result = ni.fit_ridge(model, x, y, augmentation=augmentation, copies=math.inf, ridge=0)
    assert distance(model.readout, w) < 1e-10
    assert result.train_error == pytest.approx(float(residual[0]) / 2, rel=1e-10)


@pytest.mark.parametrize("ridge", [0, 1e-2])
def test_noise_on_a_linear_model_is_tikhonov_regularisation(ridge):
    (x, y), model = problem(30, 5), ni.RandomFeatures(5, 9, "identity", seed=0)
    ni.fit_ridge(model, x, y, augmentation=ni.GaussianNoise(0.7), copies=math.inf, ridge=ridge)
    rows = torch.cat([x @ model.F / math.sqrt(30), 0.7 * model.F, math.sqrt(ridge) * torch.eye(9).double()])
    w = np.linalg.lstsq(rows, torch.cat([y / math.sqrt(30), torch.zeros(14)]), rcond=None)[0]
    assert distance(model.readout, w) < 1e-9


@pytest.mark.parametrize("inputs", [1, 2, 3, 50])
@pytest.mark.parametrize("tolerance", [1e-3, 1e-6, 1e-9])
@pytest.mark.parametrize("activation", ["sign", "relu"])
def test_the_covariance_meets_its_tolerance_on_the_arccosine_kernels(inputs, tolerance, activation):
    model = ni.RandomFeatures(inputs, 60, activation, seed=0)
    norms = model.F.norm(dim=0)
    angle = (model.F.T @ model.F / torch.outer(norms, norms)).clamp(-1, 1).fill_diagonal_(1).acos()
    expected = 1 - 2 * angle / math.pi
    if activation == "relu":
        expected = torch.outer(norms, norms) * (angle.sin() + (math.pi - angle) * angle.cos() - 1) / (2 * math.pi)
    scale = expected.diagonal().sqrt()
    found = limit(model, torch.zeros(2, inputs), 1.0, tolerance)[1]
    assert ((found - expected).abs() / torch.outer(scale, scale)).max() <= tolerance


@pytest.mark.parametrize("angle", [0, 0.02, 0.3, 2])
def test_strong_noise_on_a_smooth_activation_meets_the_arcsine_kernel(angle):
    model = ni.RandomFeatures(matrix=[[1, math.cos(angle)], [0, math.sin(angle)]], activation="erf")
    found, share = limit(model, torch.zeros(2, 2), 30.0)[1], 2 * 900 / (1 + 2 * 900)
    assert float(found[1, 0]) == pytest.approx(2 / math.pi * math.asin(share * math.cos(angle)), abs=1e-6)


@pytest.mark.parametrize("activation", ["relu", "step", "tanh", "softplus", torch.sign, lambda h: h.clamp(-0.3, 0.8)])
@pytest.mark.parametrize("std", [0.05, 3])
def test_one_input_column_matches_direct_integration(activation, std):
    model = ni.RandomFeatures(matrix=[[0.5, -1.3, 0.0]], activation=activation)
    mean, covariance = limit(model, torch.tensor([[0.25]]), std)
    points = [(kink / f - 0.25) / std for kink in (0, -0.3, 0.8) for f in (0.5, -1.3)]

    def integrand(v):
        features = np.append(model.features([0.25 + std * v]), 1)
        return np.outer(features, features) * math.exp(-v * v / 2) / math.sqrt(2 * math.pi)

    second = integrate.quad_vec(integrand, -9, 9, points=points, epsabs=1e-13, epsrel=1e-13)[0]
    np.testing.assert_allclose(mean[0], second[3, :3], atol=1e-9)
    expected = second[:3, :3] - np.outer(second[3, :3], second[3, :3])
    np.testing.assert_allclose(covariance, expected, atol=1e-6 * expected.max() + 1e-13)


def test_quadrature_agrees_with_the_closed_forms_on_three_columns():
    x = problem(10, 3)[0]
    named, wrapped = (limit(ni.RandomFeatures(3, 16, kind, seed=0), x, 0.5) for kind in ("sign", torch.sign))
    assert distance(wrapped[0], named[0]) < 1e-9
    assert distance(wrapped[1], named[1]) < 2e-6


@pytest.mark.parametrize(
    ("activation", "inputs", "gaussian", "augmentation"),
    [
        ("relu", 20, True, ni.GaussianNoise(0.5)),
        ("tanh", 20, False, ni.GaussianNoise(1.0)),
        ("sign", 3, False, ni.GaussianNoise(0.5)),
        ("relu", 3, True, ni.GaussianNoise(0.5)),
        ("softplus", 3, False, ni.GaussianNoise(0.5)),
        ("sigmoid", 3, False, ni.Dropout(0.3)),
        ("sign", 20, True, ni.InvertedDropout(0.3)),
    ],
)
@pytest.mark.quick_cases(2)
def test_sampled_fits_approach_the_limit_as_one_over_root_copies(activation, inputs, gaussian, augmentation):
    x, y = problem(40, inputs)
    x = x if gaussian else torch.where(x > 0.5, x.exp(), -0.5)
    model = ni.RandomFeatures(inputs, 30, activation, seed=0)

    def weights(copies, seed=0):
        ni.fit_ridge(model, x, y, augmentation=augmentation, copies=copies, ridge=1e-2, seed=seed)
        return model.readout.detach().clone()

    exact = weights(math.inf)
    few, many = (
        np.array([copies * distance(weights(copies, copies + seed), exact) ** 2 for seed in range(12)])
        for copies in (30, 1000)
    )
    assert abs(many.mean() - few.mean()) < 4 * math.sqrt((few.var(ddof=1) + many.var(ddof=1)) / 12)
    assert many.mean() < 2 * few.mean()


def test_input_dropout_says_what_to_use_instead():
    with pytest.raises(ValueError, match=r"finite number of copies.*SGD.*noise"):
        ni.fit_ridge(ni.RandomFeatures(3, 4), *problem(9, 3), augmentation=ni.InputDropout(0.1), copies=math.inf)
