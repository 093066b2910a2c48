"""The paper's two stand-ins for training on real copies. They join the fits and the theory's moments."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_noiseinj._util.products import product
from torch_noiseinj._util.streams import Stream
from torch_noiseinj.activations import Function, get_activation
from torch_noiseinj.augment import Augmentation, GaussianNoise, check_augmentation
from torch_noiseinj.augment.base import distribution_of
from torch_noiseinj.config.choices import choices_of
from torch_noiseinj.features import RandomLayer, as_layer
from torch_noiseinj.fit.models import layer_of
from torch_noiseinj.fit.rows.design import Copier, Design
from torch_noiseinj.fit.rows.draws import draws
from torch_noiseinj.fit.rows.moments import dropout_moments
from torch_noiseinj.model import RandomFeatures
from torch_noiseinj.theory.moments import Moments, moments

_draw_normal = GaussianNoise(1).draw
_SAMPLES_AT_ONCE = 1024  # whose mean features are held in memory; a multiple of the block of samples that share a seed


def smoothed_activation(activation: str | Function, augmentation: Augmentation | None) -> Function:
    """Return σ̂: the function from a clean pre-activation to the feature's mean over infinitely many copies."""
    sigma = get_activation(activation)
    distribution = distribution_of(check_augmentation(augmentation), "smoothed_activation")

    def smoothed(h: Any) -> Tensor:
        h = h.double() if isinstance(h, Tensor) else torch.tensor(h, dtype=torch.float64)
        if distribution.std:
            return sigma.smoothed(h, h.new_tensor(distribution.std))
        return dropout_moments(sigma, distribution, h)[0]

    return smoothed


def _penalty(matrix: Tensor, mu: Moments) -> Tensor:
    """Return R = μ̂1²·FᵀF + μ3²·I, the covariance of a copy's features in the theory, for F = ``matrix``."""
    penalty = mu.mu1_copy**2 * product(matrix.T, matrix)
    penalty.diagonal().add_(mu.mu3_sq)
    return penalty


def penalty_matrix(model: RandomFeatures, augmentation: Augmentation | None) -> Tensor:
    """Return R = μ̂1²·FᵀF + μ3²·I (equation 15). On Gaussian inputs, many copies act as the penalty ½wᵀRw."""
    layer = layer_of(model, "penalty_matrix")
    return _penalty(layer.matrix, moments(layer.activation, augmentation))


@dataclass(frozen=True)
class LimitingDesign(Design):
    """The paper's equation 14, which replaces infinitely many copies by the features σ̂(xF) and the penalty ½wᵀRw."""

    has_real_copies = False

    @property
    def layer(self) -> RandomLayer:
        return as_layer(self.features, "this formulation")

    @property
    def mu(self) -> Moments:
        """The five numbers by which the theory describes this activation under this augmentation."""
        return moments(self.layer.activation, self.augmentation)

    def mean(self, samples: slice) -> Tensor:
        """Return the features of these samples, averaged over infinitely many copies."""
        return smoothed_activation(self.layer.activation, self.augmentation)(self.layer.preactivations(self.x[samples]))

    def limit(self, sample_weights: Tensor, covariance: Tensor, tolerance: float) -> Iterator[tuple[slice, Tensor]]:
        """Yield slices of the samples with their features averaged over infinitely many copies, as the paper has them.

        The copies' covariance around that mean is the paper's penalty matrix R for every sample, so R times the total
        sample weight is added to ``covariance``. R is in closed form, and so needs no ``tolerance``.
        """
        covariance += sample_weights.sum() * _penalty(self.layer.matrix, self.mu)
        for samples in self.spans(_SAMPLES_AT_ONCE):
            yield samples, self.mean(samples)


@dataclass(frozen=True)
class GaussianDesign(LimitingDesign):
    """The paper's equation 6, which replaces the features by Gaussian ones with the same moments.

    A copy of the input a is μ0 + μ̃1·Fᵀa + μ̂1·Fᵀz + μ2·b + μ3·p. Of the standard normal vectors, b belongs to the
    sample, and z and p are drawn for each copy.
    """

    has_ternary_rows = False

    def mean(self, samples: slice) -> Tensor:
        """Return μ0 + μ̃1·Fᵀa + μ2·b, the part of the Gaussian features that all copies of a sample share."""
        mu = self.mu
        linear = mu.mu0 + mu.mu1_shared * self.layer.preactivations(self.x[samples])
        (b,) = draws(_draw_normal, linear, self.seed, (Stream.GAUSSIAN, 0), slice(0, 1), samples, tiled=True)
        return linear.add_(b, alpha=mu.mu2_sq**0.5)

    def copier(self, samples: slice) -> Copier:
        """Return a function that makes any slice of the Gaussian copies of ``samples``, as (copies, samples, width)."""
        mu, mean, matrix = self.mu, self.mean(samples).to(self.dtype), self.layer.matrix.to(self.dtype)

        def make(copies: slice) -> Tensor:
            p = draws(_draw_normal, mean, self.seed, (Stream.GAUSSIAN, 1), copies, samples, tiled=True)
            rows = torch.add(mean, p, alpha=mu.mu3_sq**0.5)
            if mu.mu1_copy:  # z has a column for each input, which the empty self.x[:0] tells ``draws``
                z = draws(_draw_normal, self.x[:0], self.seed, (Stream.COPIES,), copies, samples, tiled=False)
                rows.add_(product(z.to(self.dtype), matrix), alpha=mu.mu1_copy)
            return rows

        return make


FORMULATIONS: dict[str, type[Design]] = choices_of("formulation")
FORMULATIONS |= {"augmented": Design, "gaussian": GaussianDesign, "limiting": LimitingDesign}
