"""Ridge regression in the dual form, for far fewer samples than features, where a sample is a single row.

That is so without augmentation. It is also so for infinitely many copies whose features are perturbed independently:
the fit is then least squares on the mean features, with a penalty D + λ whose diagonal D holds their variances.

With the weighted and centred mean features A, and P = (D + λ)⁻¹, the weights are PAᵀ(K + I)⁻¹y for the kernel
K = APAᵀ. Each ridge costs samples²·features, and no matrix over the features is ever formed.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_noiseinj.augment.base import Augmentation, has_known_distribution
from torch_noiseinj.features import FeatureMap, Identity
from torch_noiseinj.fit.closed_form.sums import EPSILON
from torch_noiseinj.fit.memory import FitSize
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.solution import Solution

# From here on, a dozen kernels over the samples, one for each ridge, cost less than one Gram matrix over the features.
_FEATURES_PER_SAMPLE = 3


def suits_dual_form(size: FitSize, features: type[FeatureMap], augmentation: Augmentation | None) -> bool:
    """Whether this module applies to a fit on real, dense copies, and is clearly faster than the primal form."""
    if size.width < _FEATURES_PER_SAMPLE * size.samples:
        return False
    if augmentation is None:
        return True
    are_independent = augmentation.stage != "input" or features is Identity
    return size.copies == math.inf and has_known_distribution(augmentation) and are_independent


def is_wide(design: Design, copies: float) -> bool:
    """Whether a fit on that many ``copies`` of the design's samples is made in this module's dual form."""
    has_usual_rows = design.has_dense_rows and design.has_real_copies
    return has_usual_rows and suits_dual_form(design.size(copies), type(design.features), design.augmentation)


class Kernel(NamedTuple):
    """The dual problem at one ridge."""

    scaled_rows: Tensor  # AP
    inverse: Tensor  # of K + I. With an intercept, the direction of a constant is removed from it
    coefficients: Tensor  # that inverse times the weighted targets, which equals the weighted residuals


class WideProblem:
    """The mean features and their variances, from which the fit at any ridge follows."""

    def __init__(self, design: Design, targets: Targets) -> None:
        """Compute the diagonal D as ``variances``, and the centred and weighted mean features A as ``rows``."""
        design = design.in_float64()
        sample_weights = targets.row_weights(copies=1)  # which sum to 1
        self.variances = targets.y.new_zeros(design.width)
        if design.is_augmented:
            parts = []
            for samples, (means, variances, _) in design.independent_limit():
                parts.append(means)
                self.variances += sample_weights[samples] @ variances.expand(len(means), -1)
        else:
            parts = [design.clean_features()]
        means = torch.cat(parts)
        self.has_intercept = targets.intercept
        self.x_mean, self.y_mean = targets.centre(means), targets.centre(targets.y)
        self.root_weights = sample_weights.sqrt()[:, None]
        self.rows, self.y = (means - self.x_mean) * self.root_weights, (targets.y - self.y_mean) * self.root_weights

    def kernel(self, ridge: float, bound: float) -> Kernel | None:
        """Invert K + I at this ``ridge``, or return ``None`` if its relative rounding error could exceed ``bound``."""
        scaled_rows = self.rows / (self.variances + ridge)
        matrix = scaled_rows @ self.rows.T
        if not EPSILON * float(torch.linalg.matrix_norm(matrix)) <= bound:
            return None
        # With an intercept, the rows are centred, so K + I has the eigenvalue 1 along a constant target. That would
        # dwarf the rest of the inverse. So this direction gets a typical eigenvalue first, and its part of the inverse
        # is then subtracted without a loss of digits. ``constant`` projects onto it, and is 0 without an intercept.
        constant = float(self.has_intercept) * self.root_weights @ self.root_weights.T
        typical = matrix.diagonal().mean()
        matrix.diagonal().add_(1)
        factor = torch.linalg.cholesky_ex(matrix + typical * constant).L
        inverse = torch.cholesky_inverse(factor) - constant / (1 + typical)
        return Kernel(scaled_rows, inverse, inverse @ self.y)

    def solution(self, kernel: Kernel) -> Solution:
        weights = kernel.scaled_rows.T @ kernel.coefficients
        train_error = (kernel.coefficients.square().sum() + self.variances @ weights.square().sum(1)) / 2
        return Solution(weights, self.y_mean - self.x_mean @ weights, float(train_error), "dual")
