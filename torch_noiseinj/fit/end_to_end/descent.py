"""Training candidates by Adam, with a learning rate that falls to 0 along a cosine."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.streams import Stream, torch_stream
from torch_noiseinj._util.threads import check_wanted
from torch_noiseinj.features import FeatureMap, Frozen
from torch_noiseinj.fit.end_to_end.learners import BatchedLayers, Candidate, NetworkCopy
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.losses import SQUARED, Loss

# A candidate has diverged once its loss is this many times that of the zero readout from which it started.
_DIVERGED_LOSS = 100


class Budget(NamedTuple):
    """What every candidate gets. With ``lr=None``, the kind of features decides the learning rate."""

    steps: int
    batch_size: int
    lr: float | None


class TrainedModel(NamedTuple):
    """A candidate at some step. Its outputs are features(x) @ weights + intercept, on the targets' own scale."""

    features: FeatureMap
    weights: Tensor
    intercept: Tensor


def batches(samples: int, batch_size: int, seed: int, device: torch.device) -> Iterator[Tensor]:
    """Yield the indices of one batch after another, for ever. The samples are shuffled anew for each epoch.

    An epoch's last batch is left out if it is incomplete, since batch normalisation fails on a single sample.
    """
    generator, batch_size = torch_stream(device, seed, Stream.BATCHES), min(batch_size, samples)
    while True:
        order = torch.randperm(samples, generator=generator, device=device)
        yield from order[: samples - samples % batch_size].split(batch_size)


def _centre_and_scale(targets: Targets, loss: Loss) -> tuple[Tensor, float]:
    """Return the centre and the scale that standardise the targets of the squared loss, or else 0 and 1.

    Adam's steps have the same size however large the targets are.
    """
    if loss is not SQUARED:
        return targets.y.new_zeros(targets.y.shape[1]), 1.0
    centred, centre = targets.centred()
    return centre, float(centred.y.square().mean().sqrt()) or 1.0


class Descent:
    """Some candidates on their way through training, all from the same weights and on the same batches.

    A user's network trains only one candidate at a time. The design's own augmentation is ignored.
    """

    def __init__(
        self, design: Design, targets: Targets, candidates: Sequence[Candidate], loss: Loss, budget: Budget
    ) -> None:
        self.x, self.loss, self.step = design.x, loss, 0
        self.centre, self.scale = _centre_and_scale(targets, loss)
        self.y = ((targets.y - self.centre) / self.scale).to(design.dtype)
        self.sample_weights = (targets.sample_weights / targets.sample_weights.mean()).to(design.dtype)
        self.first_loss = float(self._mean_losses(torch.zeros_like(self.y), slice(None)))  # of the zero readout
        self.has_diverged = np.zeros(len(candidates), bool)

        kind = NetworkCopy if isinstance(design.features, Frozen) else BatchedLayers
        self.learner = kind(design, candidates, targets.y.shape[1], targets.intercept)
        self.batches = batches(len(design.x), budget.batch_size, design.seed, design.x.device)
        self.optimizer = torch.optim.Adam(self.learner.parameters(), budget.lr or kind.default_lr, fused=True)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, budget.steps)

    def _mean_losses(self, outputs: Tensor, samples: Tensor | slice) -> Tensor:
        """Return each candidate's weighted mean loss, given its ``outputs`` for those ``samples``."""
        return (self.loss.value(outputs, self.y[samples]).sum(-1) * self.sample_weights[samples]).mean(-1)

    def advance_to(self, step: int) -> np.ndarray:
        """Train up to that step, and return each candidate's mean loss on the batches since the last call.

        A GPU is waited for only once, at the end.
        """
        losses = []
        for samples in itertools.islice(self.batches, step - self.step):
            check_wanted()
            self.optimizer.zero_grad()
            with torch.enable_grad():
                mean_losses = self._mean_losses(self.learner.outputs(self.x[samples]), samples)
                mean_losses.sum().backward()
            self.learner.add_weight_decay()
            self.optimizer.step()
            self.schedule.step()
            losses.append(mean_losses.detach())
        self.step = step
        means = torch.stack(losses).double().mean(0).cpu().numpy()
        self.has_diverged |= ~(means <= _DIVERGED_LOSS * self.first_loss)  # which is also true of NaN
        return means * self.scale**2  # which undoes the standardising of the targets

    def model(self, candidate: int) -> TrainedModel:
        """Return a candidate as it is now. A user's network in it goes on changing if the training goes on."""
        readout, intercept = self.learner.readout[candidate].detach(), self.learner.intercept[candidate, 0].detach()
        features = self.learner.feature_map(candidate)
        return TrainedModel(features, self.scale * readout.double(), self.scale * intercept.double() + self.centre)
