"""Noise that is shaped like the scatter of the features within their classes.

The idea is from Wang et al., "Implicit Semantic Data Augmentation for Deep Networks" (2019), who keep a covariance for
each class. With few labels, one pooled covariance is all that can be estimated.
"""

import copy
from typing import Any, Self

import torch
from torch import Tensor

from torch_noiseinj.augment.base import Augmentation, drawn_by
from torch_noiseinj.augment.methods import register

NEEDS_CLASSES = "class_noise needs a target of classes, and this one has real values. Use feature_noise instead"
NEEDS_DENSE = "class_noise would fill in the zeros of sparse inputs. Give it dense ones, such as an encoder's features"
NEEDS_TWO = "class_noise needs two samples of some class, but each class has only one. Leave it out of the methods"


def class_residuals(features: Tensor, classes: Tensor, weights: Tensor) -> Tensor:
    """Return the matrix R for which RᵀR is the pooled covariance of the ``features`` about their class means.

    It has a row for each sample. With equal ``weights``, that covariance has the usual denominator, samples - classes.
    Otherwise the lightest sample counts as one, so that a weight of 2 beside weights of 1 is a repeated sample.
    """
    count = int(classes.max()) + 1
    totals = weights.new_zeros(count).index_add_(0, classes, weights)
    sums = features.new_zeros(count, features.shape[1]).index_add_(0, classes, features * weights[:, None])
    residuals = features - (sums / totals.where(totals > 0, 1)[:, None])[classes]
    lightest = weights.where(weights > 0, torch.inf).min()
    degrees = (totals.sum() - lightest * (totals > 0).sum()).maximum(lightest)
    return residuals * (weights / degrees).sqrt()[:, None]


@register
class ClassNoise(Augmentation):
    """Add Gaussian noise to the features, with ``std``² times the covariance that they have within their classes.

    That covariance is pooled over the classes. Each fit estimates it from its own training samples and their labels.
    """

    method = "class_noise"
    stage = "features"
    level_name = "std"
    needs_labels = True
    std = Augmentation.level

    factor: Tensor | None = None  # a matrix R for which RᵀR is the covariance, once a fit has estimated that

    def __init__(self, std: Any) -> None:
        super().__init__(std)

    def with_factor(self, factor: Tensor) -> Self:
        """Return a copy that draws noise with the covariance std²·factorᵀ·factor."""
        estimated = copy.copy(self)
        estimated.factor = factor
        return estimated

    def forward(self, values: Tensor, generator: torch.Generator | None = None) -> Tensor:
        if not self.training:
            return values
        if self.factor is None:
            raise ValueError(
                "ClassNoise needs the training labels, which only a fit on frozen features gives it. It cannot be "
                "called by itself, in a chain, or on test samples"
            )
        draw = torch.randn(
            len(values), len(self.factor), dtype=torch.float32, device=values.device, **drawn_by(generator)
        )
        factor = self.factor[:, : values.shape[1]]  # a narrower model has the leading features
        return torch.addmm(values, draw.to(values), factor.to(values), alpha=self.strength)


def has_class_noise(augmentation: Augmentation) -> bool:
    """Whether the augmentation, or any part of it, needs the training labels."""
    return any(getattr(part, "needs_labels", False) for part in augmentation.modules())
