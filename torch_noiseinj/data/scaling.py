"""Standardising numbers by the averages and the spreads of the training samples."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

ROUNDING = 1e-12  # float64 values that differ by less than this share of their size count as the same
_ROUNDING_STEPS = 4  # in a lower precision, the same holds within this many machine epsilons
_BLOCK_ENTRIES = 2**22  # how many entries are converted to float64 at once, which bounds the memory


def _moments(columns: Tensor) -> Tensor:
    """Return each column's mean and variance as two rows, ignoring NaN. Variation by rounding alone counts as 0."""
    rounding = max(ROUNDING, _ROUNDING_STEPS * torch.finfo(columns.dtype).eps)
    columns = columns.double()
    mean = columns.nanmean(0).nan_to_num()
    deviations = (columns - mean).nan_to_num()
    variance = deviations.square().sum(0) / (~columns.isnan()).sum(0).clamp(min=1)
    varies = deviations.amax(0) - deviations.amin(0) > rounding * mean.abs()
    return torch.stack([mean, variance * varies])


class Scaling(NamedTuple):
    """A standardisation: rows become (row - mean)·gain. Both have an entry for each column, or one for all."""

    mean: Tensor
    gain: Tensor

    @classmethod
    def learn(cls, rows: Tensor, mode: str, has_columns: bool = True) -> Self:
        """Learn the scaling that ``data.scaling`` names. NaN marks a missing value, and a constant column becomes 0.

        ``has_columns`` is false for samples such as images. With a ``shared`` scaling those also get one mean for all
        their entries, so that they can still be shifted.
        """
        if mode == "none":
            return cls(*torch.tensor([0, 1], dtype=rows.dtype, device=rows.device))
        blocks = rows.split(max(1, _BLOCK_ENTRIES // len(rows)), 1)
        mean, variance = torch.cat([_moments(block) for block in blocks], 1)
        if mode == "shared" and not has_columns:
            mean, variance = mean.mean(), variance.mean() + mean.var(correction=0)
        reference_variance = {"each": variance, "shared": variance.mean(), "center": torch.ones_like(variance)}[mode]
        gain = torch.where(variance > 0, reference_variance.rsqrt(), 0)
        # Images are large, and so stay in their own precision.
        return cls(mean, gain) if has_columns else cls(mean.to(rows.dtype), gain.to(rows.dtype))

    def applied(self, rows: Tensor) -> Tensor:
        """Return the standardised rows. Sparse rows stay sparse only if the scaling changes nothing."""
        if rows.is_sparse and not self.mean.any() and (self.gain == 1).all():
            return rows
        return (rows.to_dense() - self.mean).mul_(self.gain)
