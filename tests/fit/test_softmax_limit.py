"""The cross-entropy of more than two classes, averaged over infinitely many copies."""

import math

import numpy as np
import pytest
import torch

import torch_noiseinj as ni
from oracles import distance, problem
from torch_noiseinj.fit.arguments import checked_design
from torch_noiseinj.fit.iterative.lbfgs import objective_of
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.losses import LOGISTIC


def labelled(classes, samples=150, inputs=20):
    x, scores = problem(samples, inputs, outputs=classes)
    return x, scores.argmax(1)


@pytest.mark.parametrize("classes", [3, 12])
@pytest.mark.parametrize("augmentation", [ni.GaussianNoise(0.7), ni.InputDropout(0.3)], ids=repr)
def test_the_gradient_is_that_of_the_value(classes, augmentation):
    x, labels = labelled(classes, 40, 6)
    targets = Targets(2 * torch.eye(classes).double()[labels] - 1, None, True)
    design = checked_design(ni.FrozenFeatures(), x, augmentation, 0)
    objective = objective_of(design, targets, math.inf, LOGISTIC, torch.ones(40, 1).double())
    weights, *steps = torch.tensor(np.random.default_rng(0).normal(size=(4, *objective.zeros().shape)))
    for step in steps:
        change = objective(weights + 1e-5 * step)[0] - objective(weights - 1e-5 * step)[0]
        assert float((objective(weights)[1] * step).sum()) == pytest.approx(float(change) / 2e-5, rel=1e-6)


@pytest.mark.parametrize(("classes", "allowance"), [(3, 0.003), (12, 0.01)])
@pytest.mark.parametrize("augmentation", [ni.GaussianNoise(0.7), ni.InputDropout(0.3)], ids=repr)
def test_the_limit_does_as_well_on_fresh_copies_as_a_fit_on_many(classes, allowance, augmentation):
    """The ``allowance`` is for the limit's approximations, which are coarser above ten classes."""
    (x, labels), fresh = labelled(classes), 400
    rows = ni.augmented_features(ni.FrozenFeatures(), x, augmentation=augmentation, copies=fresh, seed=9)

    def fitted(copies):
        """Return the fit's result, and its penalised loss on each of the fresh copies of the data."""
        model = ni.FrozenFeatures()
        fit = ni.fit_logistic(model, x, labels, augmentation=augmentation, copies=copies, ridge=0.01, seed=0)
        readout = model.readout.detach()
        losses = -(rows @ readout).log_softmax(-1)[:, range(len(x)), labels].mean(1)
        return fit, losses + 0.01 / 2 * readout.square().sum()

    (limit, of_limit), (_, of_many) = fitted(math.inf), fitted(100)
    assert limit.approximate
    assert (of_limit - of_many).mean() < 3 * (of_limit - of_many).std() / fresh**0.5
    assert abs(limit.objective - of_limit.mean()) < 3 * of_limit.std() / fresh**0.5 + allowance


def test_sparse_inputs_give_the_fit_of_dense_ones():
    (x, labels), models = labelled(4), [ni.FrozenFeatures(), ni.FrozenFeatures()]
    for model, inputs in zip(models, (x.relu(), x.relu().to_sparse()), strict=True):
        ni.fit_logistic(model, inputs, labels, augmentation=ni.InputDropout(0.5), copies=math.inf, ridge=0.01)
    assert distance(models[0].readout, models[1].readout) < 1e-5
