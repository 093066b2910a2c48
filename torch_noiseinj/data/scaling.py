"""Standardising numbers by the averages and the spreads of the training samples."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from torch_noiseinj.samples.streamed import Rows, StreamedRows, pieces

ROUNDING = 1e-12  # float64 values that differ by less than this share of their size count as the same
_ROUNDING_STEPS = 4  # in a lower precision, the same holds within this many machine epsilons
_BLOCK_ENTRIES = 2**22  # how many entries are converted to float64 at once, which bounds the memory


def _rounding(dtype: torch.dtype) -> float:
    return max(ROUNDING, _ROUNDING_STEPS * torch.finfo(dtype).eps)


def _moments(columns: Tensor) -> Tensor:
    """Return each column's mean and variance as (2, columns), ignoring NaN. Variation by rounding alone counts as 0."""
    rounding, columns = _rounding(columns.dtype), columns.double()
    mean = columns.nanmean(0).nan_to_num()
    deviations = (columns - mean).nan_to_num()
    variance = deviations.square().sum(0) / (~columns.isnan()).sum(0).clamp(min=1)
    varies = deviations.amax(0) - deviations.amin(0) > rounding * mean.abs()
    return torch.stack([mean, torch.where(varies, variance, 0)])


def _streamed_moments(rows: StreamedRows) -> Tensor:
    """Return each column's mean and variance as (2, columns), from one pass over rows that have no NaN.

    With deviations = row - first, the mean is first + E[deviations], and the variance is E[deviations²] minus
    E[deviations]². Taking them from the first row means that a large mean costs no precision. Variation by rounding
    alone counts as 0.
    """
    first = rows[:1][0].double()
    total, squares, lowest, highest = first.new_zeros(4, len(first))  # of the deviations; the first row's are 0
    for piece in pieces(rows):
        deviations = piece.double() - first
        total, squares = total + deviations.sum(0), squares + deviations.square().sum(0)
        lowest, highest = lowest.minimum(deviations.amin(0)), highest.maximum(deviations.amax(0))
    mean, variance = first + total / len(rows), squares / len(rows) - (total / len(rows)).square()
    varies = highest - lowest > _rounding(rows.dtype) * mean.abs()
    return torch.stack([mean, torch.where(varies, variance, 0)])


class Scaling(NamedTuple):
    """A standardisation: rows become (row - mean)·gain. Both have an entry for each column, or one for all.

    ``gain`` is a plain factor here, such as 1/std. A model's file stores both fields under their names.
    """

    mean: Tensor
    gain: Tensor

    @classmethod
    def learn(cls, rows: Rows, mode: str, has_columns: bool = True) -> Self:
        """Learn the scaling that ``mode``, the key ``data.scaling``, names. NaN marks a missing value.

        Every mode but "none" subtracts the mean, and makes a constant column 0. Then "each" divides each column by its
        own standard deviation, "shared" divides all by the root of their mean variance, and "center" does not divide.

        ``has_columns`` is false for samples such as images. With "shared", those get one mean and one variance over all
        their entries, so that an image can still be shifted.
        """
        if mode == "none":
            return cls(*torch.tensor([0, 1], dtype=rows.dtype, device=rows.device))  # the mean 0, and the factor 1
        if isinstance(rows, StreamedRows):
            mean, variance = _streamed_moments(rows)
        else:
            column_blocks = rows.split(max(1, _BLOCK_ENTRIES // len(rows)), dim=1)
            mean, variance = torch.cat([_moments(block) for block in column_blocks], dim=1)
        if mode == "shared" and not has_columns:
            mean, variance = mean.mean(), variance.mean() + mean.var(correction=0)  # within and between columns
        reference_variance = {"each": variance, "shared": variance.mean(), "center": torch.ones_like(variance)}[mode]
        gain = torch.where(variance > 0, reference_variance.rsqrt(), 0)
        # Images are large, and so stay in their own precision.
        return cls(mean, gain) if has_columns else cls(mean.to(rows.dtype), gain.to(rows.dtype))

    def applied(self, rows: Tensor) -> Tensor:
        """Return the standardised rows. If the scaling changes nothing they are not copied, and may stay sparse."""
        if not self.mean.any() and (self.gain == 1).all():
            return rows
        return (rows.to_dense() - self.mean).mul_(self.gain)
