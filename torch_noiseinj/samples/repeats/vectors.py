"""Samples as vectors in a space where the distance between two of them tells how alike they are."""

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from torch_noiseinj.samples.repeats.inputs import Comparable
from torch_noiseinj.samples.streamed import Rows, a_few, pieces

HELD_ENTRIES = 2**23  # a large matrix is computed in chunks of at most so many entries
_MOST_DIMENSIONS = 256  # wider samples are projected at random, which changes distances by about 4%
_SCALE_ROWS = 4096  # so many rows are enough to estimate the scale of a column
_SHORTEST_LENGTH = 1e-300  # keeps an empty row from being divided by zero
_ROWS_FOR_SCALES = 64  # and so many must do for samples that are read from disk


def column_scales(numbers: np.ndarray) -> list[np.ndarray]:
    """Return one or two ways to scale the columns before searching for samples that are nearly equal.

    The first divides each column by its standard deviation, so that a column with a large unit cannot hide the others.
    But it magnifies tiny differences in a nearly constant column, so the second divides by at least the median standard
    deviation. Only the second is returned if the two are similar, and for wide samples such as images.
    """
    stds = numbers[:: 1 + len(numbers) // _SCALE_ROWS].std(0, np.float64)
    if not (stds > 0).any():
        return [np.ones_like(stds)]
    typical = np.median(stds[stds > 0])
    standardised, floored = np.where(stds > 0, stds, typical), np.maximum(stds, typical)
    is_one_enough = len(stds) > _MOST_DIMENSIONS or (floored < 2 * standardised).all()
    return [floored] if is_one_enough else [standardised, floored]


def random_projection(columns: int, rng: np.random.Generator) -> scipy.sparse.csr_array:
    """Return a matrix that maps ``columns`` columns to at most ``_MOST_DIMENSIONS``, and nearly keeps distances.

    It adds each column, with a random sign, to one random dimension.
    """
    dimensions = rng.permutation(columns) % _MOST_DIMENSIONS
    signs = rng.choice([-1.0, 1.0], columns)
    return scipy.sparse.csr_array((signs, (np.arange(columns), dimensions)), (columns, min(columns, _MOST_DIMENSIONS)))


def as_vectors(inputs: Comparable, scales: np.ndarray) -> Tensor:
    """Return the samples as centred vectors of a few hundred dimensions at most, in which near means alike.

    Numbers are divided by their columns' ``scales``, and categories are one-hot encoded. Bags of words are scaled to
    one common length, so that their distance follows their cosine. Whatever is too wide is projected at random.
    """
    numbers, categories, sparse = inputs
    rng = np.random.default_rng(0)
    projection = random_projection(numbers.shape[1], rng)
    chunk_rows = max(1, HELD_ENTRIES // max(1, numbers.shape[1]))
    chunks = (numbers[start : start + chunk_rows] for start in range(0, len(numbers), chunk_rows))
    parts = [np.vstack([(chunk - numbers[0]) / scales @ projection for chunk in chunks])]
    parts += [random_projection(codes.max() + 1, rng)[codes].toarray() for codes in categories.T]
    if sparse.nnz:
        lengths = np.sqrt((sparse * sparse).sum(1)).clip(min=_SHORTEST_LENGTH)[:, None]
        unit_vectors = (sparse @ random_projection(sparse.shape[1], rng)).toarray() / lengths
        other_columns = max(1, numbers.shape[1] + categories.shape[1])
        parts.append(unit_vectors * other_columns**0.5)  # so that the words weigh as much as all other columns together
    vectors = np.hstack(parts)
    if vectors.shape[1] > 2 * _MOST_DIMENSIONS:
        vectors = vectors @ random_projection(vectors.shape[1], rng)
    return torch.from_numpy(vectors - vectors.mean(0))


def sketched(rows: Rows, like: Rows) -> np.ndarray:
    """Return short stand-ins for rows that are too large to hold. Equal rows stay equal, and near ones near.

    The rows are projected at random to a few hundred columns, in one pass. The columns are first scaled by their
    spread in the rows ``like``, so only sketches that were made like the same rows can be compared.
    """
    examples = a_few(like, _ROWS_FOR_SCALES).numpy()
    scaling = scipy.sparse.diags_array(1 / column_scales(examples)[0])
    projection = (scaling @ random_projection(rows.shape[1], np.random.default_rng(0))).astype(np.float32)
    sketches, start = np.empty((len(rows), projection.shape[1]), np.float32), 0
    for piece in pieces(rows):
        sketches[start : start + len(piece)] = (piece.numpy() - examples[0]) @ projection
        start += len(piece)
    return sketches
