import math

import numpy as np
import pytest
import torch

import torch_noiseinj as ni
from oracles import AUGMENTATIONS, distance, least_squares, problem
from runs import TINY, run
from torch_noiseinj.estimator import AugmentedRidgeRegressor

X, Y = problem(40, 4)


def biased(width=12, activation="relu"):
    return ni.RandomFeatures(4, width, activation, seed=1, bias_std=0.5)


def test_relu_features_fit_a_sine_only_with_a_bias():
    x, x_test = np.random.default_rng(0).standard_normal((2, 500, 1))

    def r2(**settings):
        model = AugmentedRidgeRegressor(method="none", ridge=[1e-6, 1e-4], random_state=0, **settings)
        return model.fit(x, np.sin(3 * x[:, 0])).score(x_test, np.sin(3 * x_test[:, 0]))

    assert r2(bias_std=0) < 0.05 < 0.95 < r2()


def test_the_bias_is_gaussian_and_leaves_f_as_it_is():
    wide = biased(4000)
    assert float(wide.feature_bias.std()) == pytest.approx(0.5, abs=3 * 0.5 / math.sqrt(2 * 4000))
    assert torch.equal(wide.feature_bias[:12], biased().feature_bias)
    assert torch.equal(biased().F, ni.RandomFeatures(4, 12, seed=1).F)
    np.testing.assert_allclose(wide.features(X), torch.relu(X @ wide.F + wide.feature_bias))


@pytest.mark.parametrize("activation", ["relu", "sign", "tanh"])
@pytest.mark.parametrize("augmentation", AUGMENTATIONS, ids=lambda each: each.method)
def test_the_copies_are_those_of_the_module_and_the_fit_is_least_squares(augmentation, activation):
    model, copies = biased(activation=activation), 2000
    rows = ni.augmented_features(model, X[:3], augmentation=augmentation, copies=copies)
    torch.manual_seed(0)
    own = model.features(X[:3].expand(copies, 3, 4), augmentation)
    se = ((rows.var(0) + own.var(0)) / copies).sqrt()
    assert ((rows.mean(0) - own.mean(0)).abs() <= 4.5 * se + 1e-12).all()
    ni.fit_ridge(model, X, Y, augmentation=augmentation, copies=3, ridge=1e-2, seed=0)
    rows = ni.augmented_features(model, X, augmentation=augmentation, copies=3, seed=0)
    assert distance(model.readout, least_squares(rows, Y, 1e-2)[0]) < 1e-9


@pytest.mark.parametrize("activation", ["relu", "sign", "tanh"])
@pytest.mark.parametrize("augmentation", AUGMENTATIONS[:3], ids=lambda each: each.method)
@pytest.mark.quick_cases(3)
def test_the_exact_limit_is_that_of_many_copies(augmentation, activation):
    def readout(copies, seed=0):
        model = biased(6, activation)
        ni.fit_ridge(model, X, Y, augmentation=augmentation, copies=copies, ridge=1e-2, seed=seed)
        return model.readout.detach()

    sampled = torch.stack([readout(300, seed) for seed in range(16)])
    assert ((readout(math.inf) - sampled.mean(0)).abs() < 4.5 * sampled.std(0) / 4).all()


@pytest.mark.parametrize(("saved", "loading"), [(0.5, 0), (0, 0.5), (0.5, 1)])
def test_a_state_dict_brings_its_own_bias(saved, loading):
    model, other = ni.RandomFeatures(4, 6, seed=0, bias_std=saved), ni.RandomFeatures(4, 6, seed=1, bias_std=loading)
    ni.fit_ridge(model, X, Y)
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(X), model(X))


def test_the_closed_form_does_not_speak_for_a_bias():
    rows = run(*TINY, "bias_std=[0,0.5]", "methods=none", "features_per_sample=1").set_index("bias_std")
    assert rows.theory.to_dict() == {0: "closed_form", 0.5: "sampled"}
    with pytest.warns(ni.AssumptionWarning, match="bias_std=0"):
        ni.penalty_matrix(biased(), ni.GaussianNoise(0.5))
