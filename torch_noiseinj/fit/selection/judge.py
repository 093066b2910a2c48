"""Scoring candidates on held-out samples, with what is needed later to allow for having chosen the best."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.streams import Stream, numpy_stream
from torch_noiseinj.augment import Augmentation
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.selection.jackknife import Jackknife
from torch_noiseinj.fit.selection.leave_one_out import usable_form
from torch_noiseinj.fit.selection.ridge_search import Scored
from torch_noiseinj.losses import Loss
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
    in_float32: bool = False  # whether the copies may be made in float32
    ridge_unit: float = 1.0  # the variance of the features, which bounds the search for further ridges
    patience: int | None = None  # how many ascending strengths, or ridges of L-BFGS, must be worse to end a search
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
        if self.folds or has_groups_or_times or not has_closed_form:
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

    def __init__(self, targets: Targets, held_out: np.ndarray, validation: Validation, loss: Loss, seed: int) -> None:
        """Divide the held-out samples into random blocks that keep the units whole. By default a unit is one sample."""
        self.metric, self.loss = validation.metric, loss
        self.samples = torch.from_numpy(held_out).to(targets.y.device)
        weights = targets.sample_weights if validation.weights is None else validation.weights
        units = (validation.units or Units(np.arange(len(targets.y)))).select(held_out)
        blocks = jackknife_blocks(units, numpy_stream(seed, Stream.BLOCKS)) if len(held_out) > 1 else []
        self.jackknife = Jackknife(targets.y[self.samples], weights[self.samples], blocks)

    def __call__(self, ridges: Sequence[float], outputs: Tensor) -> list[Scored]:
        """Score the candidates with these ``ridges`` by their ``outputs``: (candidates, samples, outputs)."""
        metric, jackknife = self.metric, self.jackknife
        scores = jackknife.scores(metric, self.loss.comparable(outputs))
        losses = jackknife.weights @ self.loss.value(outputs, jackknife.y) / jackknife.weights.sum(1, keepdim=True)
        # One table for each ridge, so that all leave the device together. Its first row is for all samples, and the
        # others lack one block each. Its first column is the score, and the others are the losses of the outputs.
        tables = torch.cat([scores[..., None], losses], -1).cpu().numpy()
        cost_sign = -1 if metric.higher_is_better else 1
        return [
            Scored(ridge, float(on_all[0]), cost_sign, on_all[1:], without_blocks[:, 0], without_blocks[:, 1:].mean(1))
            for ridge, on_all, without_blocks in zip(ridges, tables[:, 0], tables[:, 1:], strict=True)
        ]
