"""Scoring candidates on held-out samples, with what is needed later to allow for having chosen the best."""

import copy
import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.checks import Array
from torch_noiseinj._util.streams import Stream, numpy_stream
from torch_noiseinj.augment import Augmentation
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.selection.calibration import (
    Calibration,
    best_factors,
    constant_outputs,
    logits_of_shares,
    signals_of,
)
from torch_noiseinj.fit.selection.jackknife import Jackknife
from torch_noiseinj.fit.selection.leave_one_out import usable_form
from torch_noiseinj.fit.selection.ridge_search import Scored
from torch_noiseinj.losses import LOGISTIC, Loss
from torch_noiseinj.metrics import Metric
from torch_noiseinj.samples.partitions import Units, jackknife_blocks


class Validation(NamedTuple):
    """How candidates are compared. Without ``folds``, groups or times, one sample is left out at a time."""

    metric: Metric
    folds: int | None = None
    weights: Tensor | None = None  # of the samples in the metric, if they differ from those in the fit
    units: Units | None = None  # the groups, times or repeats, whose samples are held out together
    form: str = "auto"  # of leaving one sample out: one of ``leave_one_out.FORMS``
    extends: bool = False  # whether to try further ridges if the best one is the largest or the smallest
    # What happens if a ridge is too small to leave one sample out. True: all candidates are compared by folds. False:
    # that candidate drops out.
    falls_back: bool = True
    # Whether the copies may be made in float32. If there are many, fewer of them or their limit may then be used too.
    in_float32: bool = False
    ridge_unit: float = 1.0  # the variance of the features, which bounds the search for further ridges
    patience: int | None = None  # how many ascending strengths, or ridges of L-BFGS, must be worse to end a search
    calibrates: bool = True  # whether a classifier will predict by its calibrated logits, as a tuned one must
    has_one_part: bool = False  # whether only the validation part of trained features is held out
    # Beyond these limits folds are taken, though one sample could be left out.
    most_samples: float = math.inf
    least_ridge: float = 0.0

    def needs_folds(
        self,
        has_closed_form: bool,
        samples: int,
        most_repeats: int,
        augmentations: Iterable[Augmentation | None],
        copies: float,
        ridges: Sequence[float],
    ) -> bool:
        """Whether candidates with these ``augmentations`` and ``ridges`` must be compared by folds.

        Otherwise a formula can leave out one sample at a time. ``most_repeats`` is the number of rows of the most
        repeated sample.
        """
        has_groups_or_times = self.units is not None and not self.units.are_repeats
        if self.folds or self.has_one_part or has_groups_or_times or not has_closed_form:
            return True
        if samples > self.most_samples or max(ridges) < self.least_ridge:
            return True
        return not all(usable_form(self.form, augmentation, copies, most_repeats) for augmentation in augmentations)

    @property
    def most_repeats(self) -> int:
        """The number of rows in the largest of the ``units``."""
        return 1 if self.units is None else int(self.units.row_counts.max())


class HeldOutJudge:
    """Scores predictions for the training samples ``held_out``: on all of them, and again without each block."""

    def __init__(
        self,
        targets: Targets,
        held_out: np.ndarray,
        training_means: Tensor,
        validation: Validation,
        loss: Loss,
        seed: int,
    ) -> None:
        """Divide the held-out samples into random blocks that keep the units whole. By default a unit is one sample.

        ``training_means`` has, for every sample, the ``centre`` of the targets from which that sample is predicted.
        """
        self.metric, self.loss, self.calibrates = validation.metric, loss, validation.calibrates
        self.samples = torch.from_numpy(held_out).to(targets.y.device)
        self.training_means, self.mean_targets = training_means[self.samples], targets.centre(targets.y)
        self.fit_weights = targets.sample_weights[self.samples]
        weights = targets.sample_weights if validation.weights is None else validation.weights
        units = (validation.units or Units(np.arange(len(targets.y)))).select(held_out)
        blocks = jackknife_blocks(units, numpy_stream(seed, Stream.BLOCKS)) if len(held_out) > 1 else []
        self.jackknife = Jackknife(targets.y[self.samples], weights[self.samples], blocks)

    def __call__(self, ridges: Sequence[float], outputs: Tensor) -> list[Scored]:
        """Score the candidates with these ``ridges`` by their ``outputs``: (candidates, samples, outputs)."""
        metric, jackknife = self.metric, self.jackknife
        losses = jackknife.weights @ self.loss.value(outputs, jackknife.y) / jackknife.weights.sum(1, keepdim=True)
        if metric.task == "classification":
            scores, costs, factors = self._judge_classes(outputs)
        else:
            scores = jackknife.scores(metric, outputs)
            costs, factors = metric.cost(scores), outputs.new_ones(len(outputs), 2)
        # One table for each ridge, so that all leave the device together. Its first row is for all samples, and the
        # others lack one block each. Its columns are the score, the cost, both factors, and the losses of the outputs.
        columns = scores[..., None], costs[..., None], factors[:, None].expand(*scores.shape, 2), losses
        return [
            Scored(
                ridge, table[:, 0], table[:, 1], table[0, 4:], table[:, 4:].mean(1), self._calibration(table[0, 2:4])
            )
            for ridge, table in zip(ridges, torch.cat(columns, -1).cpu().numpy(), strict=True)
        ]

    def _judge_classes(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the scores and the costs of classifiers as (candidates, 1 + blocks), and their ``best_factors``.

        A metric that counts wrong classes has the smooth score of ``calibration.py`` as its cost. Any other metric is
        its own cost. Either sees the outputs without the bias against the held-out class.
        """
        metric, jackknife, y = self.metric, self.jackknife, self.jackknife.y
        signals = signals_of(outputs, self.training_means, self.loss)
        unbiased = signals + constant_outputs(self.mean_targets, self.loss)
        if metric.class_weights is None:
            scores = jackknife.scores(metric, self.loss.comparable(unbiased))
            return scores, metric.cost(scores), outputs.new_ones(len(outputs), 2)
        prior = logits_of_shares(self.mean_targets)
        if not self.calibrates:  # it will predict by its own outputs, so its cost must not gain from another threshold
            signals, prior = unbiased, torch.zeros_like(prior)
        # The factors follow the weights of the fit, so that they do not undo any class weights.
        factors = best_factors(signals, prior, y, self.fit_weights * metric.class_weights(y, self.fit_weights))
        logits = factors[:, :1, None] * signals + factors[:, 1:, None] * prior
        weights = jackknife.weights * metric.class_weights(y, jackknife.weights[0])
        costs = LOGISTIC.value(logits, y).sum(-1) @ weights.T / weights.sum(1)
        return jackknife.scores(metric, logits if self.calibrates else unbiased), costs, factors

    def _calibration(self, factors: Array) -> Calibration | None:
        """Return the map from a fit's outputs to the logits that were scored, if the classifier is to predict by it."""
        if not self.calibrates or self.metric.class_weights is None:
            return None
        of_signal, of_prior = factors.tolist()
        constant = constant_outputs(self.mean_targets, self.loss)
        return Calibration(of_signal, of_prior * logits_of_shares(self.mean_targets) - of_signal * constant)

    @functools.cached_property
    def constant_costs(self) -> Array:
        """The costs of predicting a constant, which a useful model beats: on all samples, and without blocks."""
        outputs = constant_outputs(self.training_means, self.loss)
        as_tuned = copy.copy(self)
        as_tuned.calibrates = True  # so that it predicts the class shares
        return as_tuned([math.inf], outputs[None])[0].costs
