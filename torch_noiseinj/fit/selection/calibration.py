"""The smooth score by which classifiers are compared: the log-loss of their held-out outputs, at the best scale.

Two classifiers that differ by 0.02 in their error disagree on many more samples than that, so a count of wrong classes
can seldom tell them apart. Their outputs can.

A sample's *signal* is its held-out output, minus that of a constant that was fitted on the same training samples.
Holding a sample out lowers the share of its own class, which under a heavy ridge makes every prediction wrong. The
constant has the same bias, so the signal is free of it. With the class shares π, the logits are

    a · signal + b · log π,

at the factors that minimise their log-loss (compare PreVal, by Dempster, Webb and Schmidt, 2024). That score does not
depend on how far the ridge has shrunk the outputs, and it puts all losses on one scale. b matters only for unequal
classes. A signal of 0 is that of an average sample, which lies nearer to the common class than halfway. With b fixed at
1, two well separated classes of 25% and 75% had a quarter more errors.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torch_noiseinj.losses import Loss
from torch_noiseinj.metrics import class_index

_LEAST_SHARE = 1e-12  # stands for the share of a class without samples, whose logarithm must be finite
# The first factor is sought for a signal whose root mean square is 1. One above 0 keeps the order of the outputs.
_LEAST_FACTOR = 1e-3
_PRIOR_FACTOR_VARIANCE = 4.0  # of the Gaussian belief that the second factor is 1
_PRECISION = 1e-4  # a smaller step is the last, and leaves an error of about its square
_ROUNDING, _LEAST_CURVATURE = 1e-12, 1e-12
_MOST_STEPS = 100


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
    """Return the two factors at which a·signals + b·``prior`` has the lowest weighted log-loss, as (candidates, 2).

    As in Platt's scaling, the labels are softened by one sample's worth of doubt, which keeps a finite if no sample is
    classified wrongly. A weak penalty holds b at 1 where the classes are about equally common. The loss is convex, and
    Newton's method finds its minimum. A step that raises the loss is halved.
    """
    weights = weights / weights.sum()
    doubt = 1 / (1 + 1 / weights.square().sum())  # with equal weights, 1/(1 + samples)
    penalty = doubt / _PRIOR_FACTOR_VARIANCE
    if signals.shape[-1] == 1:  # the first of two classes has the logit 0
        signals, prior = functional.pad(signals, (1, 0)), functional.pad(prior, (1, 0))
    signals = signals - signals.mean(-1, keepdim=True)  # which changes no probability
    sizes = (signals.square().mean(-1) @ weights).sqrt()
    signals = signals / sizes.where(sizes > 0, 1)[:, None, None]
    labels = (1 - doubt) * functional.one_hot(class_index(y), len(prior)).to(prior) + doubt * prior.softmax(0)
    of_labels = torch.stack([(signals * labels).sum(-1) @ weights, (labels @ prior @ weights).expand_as(sizes)], 1)

    def loss_and_step(factors: Tensor) -> tuple[Tensor, Tensor]:
        """Return each candidate's loss and its Newton step, from the moments of both terms under the probabilities."""
        a, b = factors.T
        logits = torch.addcmul(b[:, None, None] * prior, a[:, None, None], signals)
        largest = logits.amax(-1, keepdim=True)
        totals = logits.sub_(largest).exp_().sum(-1, keepdim=True)
        loss = (totals.log() + largest)[..., 0] @ weights - (factors * of_labels).sum(1) + penalty * (b - 1) ** 2 / 2
        chances = logits.div_(totals)
        mean_prior, mean_prior_square = chances @ prior, chances @ prior.square()
        mean_signal, mean_product = chances.mul_(signals).sum(-1), chances @ prior
        slope_a = mean_signal @ weights - of_labels[:, 0]
        slope_b = mean_prior @ weights - of_labels[:, 1] + penalty * (b - 1)
        aa = (chances.mul_(signals).sum(-1) - mean_signal.square()) @ weights + _LEAST_CURVATURE
        bb = (mean_prior_square - mean_prior.square()) @ weights + penalty
        is_free = (a > _LEAST_FACTOR) | (slope_a < 0)  # otherwise a stays at its bound, and only b moves
        ab = (mean_product - mean_signal * mean_prior) @ weights * is_free
        step = torch.stack([(ab * slope_b - bb * slope_a) * is_free, ab * slope_a - aa * slope_b], 1)
        return loss, step / (aa * bb - ab**2)[:, None]

    factors = torch.ones_like(of_labels)
    loss, step = loss_and_step(factors)
    for _ in range(_MOST_STEPS):
        tried = factors + step
        tried[:, 0].clamp_(min=_LEAST_FACTOR)
        if ((tried - factors).abs() <= _PRECISION * (1 + factors.abs())).all():
            break
        new_loss, new_step = loss_and_step(tried)
        is_better = new_loss <= loss + _ROUNDING
        loss = new_loss.where(is_better, loss)
        factors, step = tried.where(is_better[:, None], factors), new_step.where(is_better[:, None], step / 2)
    return torch.stack([(tried[:, 0] / sizes).where(sizes > 0, 0), tried[:, 1]], 1)
