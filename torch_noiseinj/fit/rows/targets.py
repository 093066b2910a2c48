"""What a fit is to predict."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_noiseinj.errors import NumericalError


class Targets(NamedTuple):
    """The targets ``y`` as (samples, outputs), optional sample weights, and whether to fit an intercept."""

    y: Tensor
    weights: Tensor | None = None
    intercept: bool = False

    def checked(self) -> "Targets":
        """Return these targets, or raise ``NumericalError`` if the sum of their squares overflows."""
        if not self.y.square().sum().isfinite():
            raise NumericalError(
                f"the squared error overflows with targets up to {self.y.abs().max():.3g}; divide the targets by a "
                "constant"
            )
        return self

    def subset(self, samples: Tensor | slice) -> "Targets":
        """Return the targets and the sample weights of these samples only."""
        return Targets(self.y[samples], None if self.weights is None else self.weights[samples], self.intercept)

    @property
    def sample_weights(self) -> Tensor:
        """The weight of each sample, which is 1 if no weights were given."""
        return self.y.new_ones(len(self.y)) if self.weights is None else self.weights

    def row_weights(self, copies: int) -> Tensor:
        """Return the weight of one copy of each sample, scaled so that all copies of all samples sum to 1."""
        return self.sample_weights / (copies * self.sample_weights.sum())

    def centre(self, values: Tensor) -> Tensor:
        """Return the weighted mean of ``values`` over the samples if the fit has an intercept, and otherwise zeros."""
        if not self.intercept:
            return values.new_zeros(values.shape[1:])
        return torch.tensordot(self.sample_weights, values, dims=1) / self.sample_weights.sum()

    def centred(self) -> tuple["Targets", Tensor]:
        """Return the targets minus their ``centre``, and that centre. A large mean then costs no precision."""
        centre = self.centre(self.y)
        return self._replace(y=self.y - centre), centre
