"""Samples as points in a space where the distance between two of them tells how alike they are."""

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from torch_noiseinj.samples.repeats.inputs import Comparable

HELD_ENTRIES = 2**23  # of a matrix that is made a part at a time
_MOST_DIMENSIONS = 256  # wider samples are projected at random, which changes distances by about 4%
_SCALE_ROWS = 4096  # are enough to tell a column's unit


def column_scales(numbers: np.ndarray) -> list[np.ndarray]:
    """The units in which to compare the columns.

    Standardising keeps a column with a large unit from hiding the others, but blows up the jitter in a column that is
    otherwise constant. So the samples are also compared with no unit below the typical one. That alone suits wide
    samples, such as images.
    """
    stds = numbers[:: 1 + len(numbers) // _SCALE_ROWS].std(0, np.float64)
    if not (stds > 0).any():
        return [np.ones_like(stds)]
    typical = np.median(stds[stds > 0])
    standardised, floored = np.where(stds > 0, stds, typical), np.maximum(stds, typical)
    is_one_enough = len(stds) > _MOST_DIMENSIONS or (floored < 2 * standardised).all()
    return [floored] if is_one_enough else [standardised, floored]


def as_points(inputs: Comparable, scales: np.ndarray) -> Tensor:
    """The samples as centred points in few enough dimensions. Bags of words have one length, as for the cosine."""
    numbers, categories, sparse = inputs
    rng = np.random.default_rng(0)

    def projection(columns: int) -> scipy.sparse.csr_array:
        """It adds each column, with a random sign, to one dimension."""
        dimensions = rng.permutation(columns) % _MOST_DIMENSIONS
        entries = rng.choice([-1.0, 1.0], columns), (np.arange(columns), dimensions)
        return scipy.sparse.csr_array(entries, (columns, min(columns, _MOST_DIMENSIONS)))

    to_points, step = projection(numbers.shape[1]), max(1, HELD_ENTRIES // max(1, numbers.shape[1]))
    chunks = (numbers[start : start + step] for start in range(0, len(numbers), step))
    parts = [np.vstack([(chunk - numbers[0]) / scales @ to_points for chunk in chunks])]
    parts += [projection(codes.max() + 1)[codes].toarray() for codes in categories.T]
    if sparse.nnz:
        lengths = np.sqrt((sparse * sparse).sum(1)).clip(min=1e-300)[:, None]
        other_columns = max(1, numbers.shape[1] + categories.shape[1])  # together they weigh as much as the words
        parts.append((sparse @ projection(sparse.shape[1])).toarray() / lengths * other_columns**0.5)
    points = np.hstack(parts)
    if points.shape[1] > 2 * _MOST_DIMENSIONS:
        points = points @ projection(points.shape[1])
    return torch.from_numpy(points - points.mean(0))
