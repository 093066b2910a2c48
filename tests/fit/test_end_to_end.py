"""Training the features: the batched candidates, against plain PyTorch loops, and the validation part."""

import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import torch_noiseinj as ni
from torch_noiseinj._util.streams import Stream, torch_stream
from torch_noiseinj.fit.arguments import checked_design
from torch_noiseinj.fit.end_to_end.descent import Budget, Descent, batches
from torch_noiseinj.fit.end_to_end.learners import Candidate
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.selection.folds import Folds
from torch_noiseinj.losses import LOSSES
from torch_noiseinj.samples.partitions import Units

CPU, SEED, BUDGET = torch.device("cpu"), 3, Budget(steps=40, batch_size=16, lr=0.02)
X = torch.tensor(np.random.default_rng(0).normal(size=(50, 6)))
LABELS = X[:, :3].argmax(1)
VALUES = X[:, :1].abs() - X[:, 1:2].abs()
VALUES = (VALUES - VALUES.mean()) / VALUES.std(correction=0)
TASKS = {
    "squared": (VALUES, lambda outputs, rows: functional.mse_loss(outputs, VALUES[rows]) / 2),
    "logistic": (
        2.0 * functional.one_hot(LABELS).double() - 1,
        lambda outputs, rows: functional.cross_entropy(outputs, LABELS[rows]),
    ),
}
METHODS = [
    None,
    ni.GaussianNoise(0.3),
    ni.GaussianNoise(1),
    ni.InputDropout(0.2),
    ni.Dropout(0.3),
    ni.InvertedDropout(0.3),
]
CANDIDATES = [Candidate(*pair) for pair in itertools.product(METHODS, (0, 0.03))]


def plain_loop(first, activation, candidate, task):
    """Train ``first``, the activation and a zero readout as any PyTorch user would. Return the outputs on X."""
    (y, loss_of), (augmentation, weight_decay) = TASKS[task], candidate
    readout = nn.Linear(first.eval()(X).shape[1], y.shape[1]).double()
    for weights in readout.parameters():
        nn.init.zeros_(weights)
    parameters = [*first.parameters(), *readout.parameters()]
    groups = [
        {"params": [weights for weights in parameters if weights.ndim > 1], "weight_decay": weight_decay},
        {"params": [weights for weights in parameters if weights.ndim == 1]},
    ]
    optimizer = torch.optim.Adam(groups, BUDGET.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, BUDGET.steps)
    generator = torch_stream(CPU, SEED, Stream.COPIES)

    def at(stage, values):
        if augmentation is None or augmentation.stage != stage:
            return values
        return augmentation.perturb(values, augmentation.draw(values.shape, CPU, generator))

    first.train()
    for rows in itertools.islice(batches(len(X), BUDGET.batch_size, SEED, CPU), BUDGET.steps):
        optimizer.zero_grad()
        features = at("features", activation(at("preactivation", first(at("input", X[rows])))))
        loss_of(readout(features), rows).backward()
        optimizer.step()
        schedule.step()
    return readout(activation(first.eval()(X))).detach()


def trained_outputs(model, candidates, task):
    targets = Targets(TASKS[task][0], None, True).checked()
    descent = Descent(checked_design(model, X, None, SEED), targets, candidates, LOSSES[task], BUDGET)
    for step in (7, BUDGET.steps):
        descent.advance_to(step)
    models = map(descent.model, range(len(candidates)))
    return [model.features(X) @ model.weights + model.intercept for model in models]


@pytest.mark.parametrize("task", TASKS)
def test_each_batched_candidate_equals_a_plain_loop_on_the_same_batches(task):
    model = ni.RandomFeatures(6, 10, "tanh", seed=0, bias_std=0.5)
    found = trained_outputs(model, CANDIDATES, task)
    for candidate, outputs in zip(CANDIDATES, found, strict=True):
        first = nn.Linear(6, 10).double()
        first.load_state_dict({"weight": model.F.T, "bias": model.feature_bias})
        torch.testing.assert_close(outputs, plain_loop(first, torch.tanh, candidate, task), rtol=0, atol=1e-7)
    assert all((a - b).abs().max() > 1e-3 for a, b in itertools.combinations(found, 2))


@pytest.mark.parametrize("augmentation", [None, ni.GaussianNoise(0.3), ni.InvertedDropout(0.3)], ids=repr)
def test_a_copy_of_a_network_trains_as_in_a_plain_loop(augmentation):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh()).double()
    candidate = Candidate(augmentation, 0.03)
    (found,) = trained_outputs(ni.FrozenFeatures(network), [candidate], "squared")
    expected = plain_loop(copy.deepcopy(network), nn.Identity(), candidate, "squared")
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-7)


def test_every_epoch_has_each_sample_at_most_once():
    first, second = torch.stack(list(itertools.islice(batches(50, 16, 0, CPU), 6))).view(2, -1)
    assert len(first.unique()) == len(second.unique()) == 48 and not torch.equal(first, second)


@pytest.mark.parametrize("seed", range(5))
def test_the_validation_part_keeps_groups_whole(seed):
    groups = np.unique(np.random.default_rng(seed).integers(0, 30, 200), return_inverse=True)[1]
    fitted, held_out = Folds.with_one_validation_part(Units(groups), seed).parts
    assert sorted([*fitted, *held_out]) == list(range(200))
    assert not set(groups[fitted]) & set(groups[held_out]) and 25 <= len(held_out) <= 55
