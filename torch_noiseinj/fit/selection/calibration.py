"""The smooth score by which classifiers are compared: the log-loss of their held-out outputs, at the best scale.

Two classifiers that differ by 0.02 in their error disagree on many more samples than that, so a count of wrong classes
can seldom tell them apart. Their outputs can.

A sample's *signal* is its held-out output, minus that of a constant that was fitted on the same training samples.
Holding a sample out lowers the share of its own class, which under a heavy ridge makes every prediction wrong. The
constant has the same bias, so the signal is free of it. With the class shares π, the logits are

    factor · signal + log π,

at the one factor that minimises their log-loss (compare PreVal, by Dempster, Webb and Schmidt, 2024). That score does
not depend on how far the ridge has shrunk the outputs, and it puts all losses on one scale.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torch_noiseinj.losses import Loss
from torch_noiseinj.metrics import class_index

_LEAST_SHARE = 1e-12  # stands for the share of a class without samples, whose logarithm must be finite
# The factor is sought for a signal whose root mean square is 1. One above 0 keeps the order of the outputs.
_LEAST_FACTOR = 1e-3
_PRECISION = 1e-7  # of the factor, relative to its size
_MOST_STEPS = 50


class Calibration(NamedTuple):
    """The map from a tuned classifier's outputs to its logits. Under a heavy ridge, only those predict well."""

    factor: float
    offset: Tensor  # (outputs,)

    def __call__(self, outputs: Tensor) -> Tensor:
        return self.factor * outputs + self.offset


def logits_of_shares(mean_targets: Tensor) -> Tensor:
    """Return the logits that always predict the class shares, given the mean of the ±1 targets in the last axis."""
    shares = ((1 + mean_targets) / 2).clamp(_LEAST_SHARE, 1 - _LEAST_SHARE)
    return shares.logit() if shares.shape[-1] == 1 else shares.log()


def constant_outputs(mean_targets: Tensor, loss: Loss) -> Tensor:
    """Return the outputs of a fit that has only an intercept, given the mean of its ±1 targets."""
    return logits_of_shares(mean_targets) if loss.classifies else mean_targets


def signals_of(outputs: Tensor, training_means: Tensor, loss: Loss) -> Tensor:
    """Return what held-out ``outputs``, as (candidates, samples, outputs), add to the prediction of a constant.

    ``training_means`` has, for each sample, the mean targets of the samples from which it was predicted. The fit knows
    nothing about a class that those lack, so that class gets no signal.
    """
    is_known = training_means.abs() < 1 - 4 * _LEAST_SHARE
    return (loss.comparable(outputs) - constant_outputs(training_means, loss)) * is_known


def best_factors(signals: Tensor, prior: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """Return for each candidate the factor at which factor·signals + ``prior`` has the lowest weighted log-loss.

    As in Platt's scaling, the labels are softened by one sample's worth of doubt. That keeps the factor finite if no
    sample is classified wrongly. The loss is convex in the factor, and Newton's method finds its minimum. A step that
    leaves the interval which is known to hold the minimum is replaced by a bisection.
    """
    weights = weights / weights.sum()
    doubt = 1 / (1 + 1 / weights.square().sum())  # with equal weights, 1/(1 + samples)
    if signals.shape[-1] == 1:  # the first of two classes has the logit 0
        signals, prior = functional.pad(signals, (1, 0)), functional.pad(prior, (1, 0))
    signals = signals - signals.mean(-1, keepdim=True)  # which changes no probability
    sizes = (signals.square().mean(-1) @ weights).sqrt()
    signals = signals / sizes.where(sizes > 0, 1)[:, None, None]
    labels = (1 - doubt) * functional.one_hot(class_index(y), len(prior)).to(prior) + doubt * prior.softmax(0)
    signal_of_labels = (signals * labels).sum(-1) @ weights

    factors = torch.ones_like(sizes)
    low, high = torch.zeros_like(sizes), torch.full_like(sizes, torch.inf)
    for _ in range(_MOST_STEPS):
        weighted = torch.addcmul(prior, factors[:, None, None], signals).softmax(-1).mul_(signals)
        expected = weighted.sum(-1)  # each sample's signal, averaged over the predicted classes
        slope = expected @ weights - signal_of_labels
        curvature = (weighted.mul_(signals).sum(-1) - expected.square()) @ weights
        low, high = low.where(slope > 0, factors), factors.where(slope > 0, high)
        newton = (factors - slope / curvature).clamp(min=_LEAST_FACTOR).minimum(10 * factors)
        bisection = ((low + high) / 2).minimum(10 * factors).clamp(min=_LEAST_FACTOR)
        previous, factors = factors, newton.where((low <= newton) & (newton <= high), bisection)
        is_moving = ((factors - previous).abs() > _PRECISION * factors) & (sizes > 0)
        if not is_moving.any():
            break
    return (factors / sizes).where(sizes > 0, 0)
