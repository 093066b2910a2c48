"""The weights that train: many random layers as one batched network, or one copy of a user's network."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torch_noiseinj.augment import Augmentation
from torch_noiseinj.augment.base import LAYER
from torch_noiseinj.features import FeatureMap, Frozen, RandomLayer
from torch_noiseinj.features.trainable import TrainableNetwork
from torch_noiseinj.fit.end_to_end.perturbations import Augment, Perturber, can_share_draws
from torch_noiseinj.fit.rows.design import Design


class Candidate(NamedTuple):
    """One way to train: with this augmentation, and with the penalty ½·weight_decay·‖weights‖²."""

    augmentation: Augmentation | None
    weight_decay: float


class Learner:
    """The base class of the networks in training. Each holds one or more candidates, along the first axis.

    A subclass computes the features. Every readout starts at zero, and biases get no weight decay.
    """

    default_lr: float

    def __init__(self, design: Design, candidates: Sequence[Candidate], outputs: int, intercept: bool) -> None:
        self.design = design
        zeros = design.x.new_zeros(len(candidates), design.width + 1, outputs, dtype=design.dtype)
        self.readout = zeros[:, :-1].clone().requires_grad_()
        self.intercept = zeros[:, -1:].clone().requires_grad_(intercept)
        self.weight_decays = zeros.new_tensor([candidate.weight_decay for candidate in candidates]).view(-1, 1, 1)
        # Neighbouring candidates with the same augmentation form a group, which shares its random draws.
        self.perturbers: list[Perturber] = []
        self.group_sizes: list[int] = []
        for augmentation, members in itertools.groupby(candidates, lambda candidate: candidate.augmentation):
            count = len(list(members))
            sizes = [count] if can_share_draws(augmentation) else [1] * count
            self.group_sizes += sizes
            self.perturbers += [Perturber(augmentation, design.seed, design.x.device, design.form) for _ in sizes]

    def parameters(self) -> list[Tensor]:
        """Return the tensors that the optimiser changes."""
        return [self.readout, self.intercept] if self.intercept.requires_grad else [self.readout]

    def features(self, x: Tensor, augments: list[Augment]) -> Tensor:
        """Return the features (candidates, samples, width) of a batch, perturbed at every stage before the last."""
        raise NotImplementedError

    def feature_map(self, candidate: int) -> FeatureMap:
        """Return a candidate's features as they are now. They are valid only until the next step."""
        raise NotImplementedError

    def add_weight_decay(self) -> None:
        """Add the gradient of the penalty to that of the loss, as ``weight_decay`` does in ``torch.optim.Adam``."""
        _add_to_gradient(self.readout, self.weight_decays)

    def outputs(self, x: Tensor) -> Tensor:
        """Return the outputs (candidates, samples, outputs) on a fresh copy of each sample in the batch ``x``."""
        augments = [perturber.for_batch(len(x)) for perturber in self.perturbers]
        features = self._perturbed("features", self.features(x, augments), augments)
        return torch.baddbmm(self.intercept, features, self.readout)

    def _perturbed(self, stage: str, values: Tensor, augments: list[Augment]) -> Tensor:
        """Apply each group's augmentation at ``stage`` to that group's part of the ``values``."""
        if not any(stage in perturber.stages for perturber in self.perturbers):
            return values
        parts = values.split(self.group_sizes)
        return torch.cat([augment(stage, part) for augment, part in zip(augments, parts, strict=True)])


def _add_to_gradient(weights: Tensor, weight_decay: Tensor) -> None:
    """Add ``weight_decay`` times the ``weights`` to their gradient. Weights that the loss does not use have none."""
    if weights.grad is not None:
        weights.grad.addcmul_(weights.detach(), weight_decay)


class BatchedLayers(Learner):
    """A copy of the random layer σ(xF + b) for each candidate. One batched product serves them all.

    Adam treats every weight on its own, so the candidates train just as they would alone.
    """

    default_lr = 0.01

    def __init__(self, design: Design, candidates: Sequence[Candidate], outputs: int, intercept: bool) -> None:
        super().__init__(design, candidates, outputs, intercept)
        assert isinstance(design.features, RandomLayer)
        self.layer = layer = design.features
        bias = layer.matrix.new_zeros(layer.width) if layer.bias is None else layer.bias
        self.matrix = layer.matrix.to(design.dtype).repeat(len(candidates), 1, 1).requires_grad_()
        self.bias = bias.to(design.dtype).repeat(len(candidates), 1, 1).requires_grad_()

    def parameters(self) -> list[Tensor]:
        return [self.matrix, self.bias, *super().parameters()]

    def features(self, x: Tensor, augments: list[Augment]) -> Tensor:
        """Return σ(xF + b) as (candidates, samples, width). ``augments`` has one entry for each group of candidates."""
        x = x.to(self.design.dtype)
        groups = zip(augments, self.group_sizes, strict=True)
        inputs = torch.cat([augment("input", x).expand(size, -1, -1) for augment, size in groups])
        preactivations = torch.baddbmm(self.bias, inputs, self.matrix)
        return self.layer.activation.overwriting(self._perturbed("preactivation", preactivations, augments))

    def feature_map(self, candidate: int) -> FeatureMap:
        matrix, bias = self.matrix[candidate].detach(), self.bias[candidate, 0].detach()
        return replace(self.layer, matrix=matrix.to(torch.float64, copy=True), bias=bias.to(torch.float64, copy=True))

    def add_weight_decay(self) -> None:
        super().add_weight_decay()
        _add_to_gradient(self.matrix, self.weight_decays)


class NetworkCopy(Learner):
    """A copy of the user's network, for a single candidate. Its outputs count as pre-activations and as features."""

    default_lr = 1e-3

    def __init__(self, design: Design, candidates: Sequence[Candidate], outputs: int, intercept: bool) -> None:
        super().__init__(design, candidates, outputs, intercept)
        assert isinstance(design.features, Frozen) and len(candidates) == 1
        self.network = TrainableNetwork(design.features, design.x.device)

    def parameters(self) -> list[Tensor]:
        return [*self.network.parameters, *super().parameters()]

    def features(self, x: Tensor, augments: list[Augment]) -> Tensor:
        (augment,) = augments
        features = self.network(augment("input", x), augment(LAYER, ()))
        return augment("preactivation", features.to(self.design.dtype)[None])

    def feature_map(self, candidate: int) -> FeatureMap:
        return self.network.frozen()

    def add_weight_decay(self) -> None:
        super().add_weight_decay()
        for weights in self.network.parameters:
            if weights.grad is not None and weights.grad.is_sparse:  # as an embedding's may be, which Adam refuses
                weights.grad = weights.grad.to_dense()
            if weights.ndim > 1:  # the others are biases, or the scales of normalisation layers
                _add_to_gradient(weights, self.weight_decays.view(()))
