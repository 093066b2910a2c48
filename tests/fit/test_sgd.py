import math
import warnings

import pytest
import torch

import torch_noiseinj as ni
from oracles import AUGMENTATIONS, distance, problem
from torch_noiseinj.fit.iterative import descent


@pytest.mark.filterwarnings("error::torch_noiseinj.NumericalWarning")
@pytest.mark.parametrize("augmentation", [None, *AUGMENTATIONS], ids=repr)
@pytest.mark.parametrize(("activation", "scale", "outputs"), [("relu", 1, None), ("sign", 1, 2), ("identity", 300, 1)])
@pytest.mark.quick_cases(5)
def test_the_defaults_reach_the_closed_form_objective(augmentation, activation, scale, outputs):
    x, y = problem(120, 30, outputs)
    model = ni.RandomFeatures(30, 80, activation, seed=0)
    copies, ridge = {"augmentation": augmentation, "copies": 3, "seed": 5}, 1e-3 * scale**2
    best = ni.fit_ridge(model, scale * x, y, ridge=ridge, **copies).objective
    result = ni.fit_sgd(model, scale * x, y, ridge=ridge, **copies)
    w = model.readout.detach()
    residuals = ni.augmented_features(model, scale * x, **copies) @ w - y
    assert result.objective == pytest.approx(float(residuals.square().sum() / 360 + ridge * w.square().sum()) / 2)
    assert best < result.objective < 1.01 * best


@pytest.mark.parametrize("augmentation", AUGMENTATIONS[:3], ids=repr)
@pytest.mark.quick_cases(1)
def test_fresh_copies_converge_to_the_exact_limit(augmentation):
    x, y = problem(60, 10)
    models = [ni.RandomFeatures(10, 40, seed=0) for _ in range(3)]
    fit = {"augmentation": augmentation, "ridge": 1e-2}
    ni.fit_ridge(models[0], x, y, copies=math.inf, **fit)
    ni.fit_sgd(models[1], x, y, copies=math.inf, steps=4000, **fit)
    ni.fit_ridge(models[2], x, y, copies=1000, **fit)
    assert distance(models[1].readout, models[0].readout) < distance(models[2].readout, models[0].readout) < 0.05


def test_any_optimizer_can_be_used():
    (x, y), model = problem(100, 10), ni.RandomFeatures(10, 20, "tanh", seed=0)
    best, seen = ni.fit_ridge(model, x, y, ridge=1e-2).objective, []
    result = ni.fit_sgd(
        model,
        x,
        y,
        ridge=1e-2,
        steps=1001,
        optimizer=lambda parameters: torch.optim.Adam(parameters, lr=1e-2),
        callback=lambda step, weights: seen.append((step, weights)),
    )
    assert result.objective < 1.01 * best
    assert [step for step, _ in seen] == [step for step, _ in result.history]
    assert seen[-1][0] == 1001
    assert torch.equal(seen[-1][1], model.readout)


def test_divergence_stops_with_advice():
    model = ni.RandomFeatures(10, 20, seed=0)
    with pytest.raises(ni.NumericalError, match="Lower lr"):
        ni.fit_sgd(model, *problem(50, 10), lr=10)
    assert not model.readout.any()


@pytest.mark.parametrize("copies", [2, math.inf])
def test_a_plateau_is_not_taken_for_the_minimum(copies):
    (x, _), model = problem(60, 8), ni.RandomFeatures(8, 20, seed=0)
    fit = {"y": x[:, 0].clone(), "augmentation": ni.GaussianNoise(0.3), "copies": copies}
    with warnings.catch_warnings(action="error"):
        ni.fit_sgd(model, x, **fit)
    x[:, 7] += 20_000
    with pytest.warns(ni.NumericalWarning, match="stalled.*Standardise"):
        ni.fit_sgd(model, x, **fit)


def test_an_optimizer_must_be_a_factory():
    with pytest.raises(ValueError, match="optimizer must be a function"):
        ni.fit_sgd(ni.RandomFeatures(3, 4), *problem(5, 3), optimizer="adam")


def test_running_out_of_steps_warns(monkeypatch):
    monkeypatch.setattr(descent, "MAX_STEPS", 1024)
    with pytest.warns(ni.NumericalWarning, match="not settled"):
        ni.fit_sgd(ni.RandomFeatures(10, 50, seed=0), *problem(50, 10), ridge=1e-8)
