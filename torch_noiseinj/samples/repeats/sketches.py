"""Short stand-ins for samples that are too large to hold, in which repeats can be sought in their place."""

import numpy as np
import scipy.sparse

from torch_noiseinj.samples.repeats.inputs import Comparable
from torch_noiseinj.samples.repeats.vectors import column_scales, random_projection
from torch_noiseinj.samples.streamed import Rows, a_few, pieces

_ROWS_FOR_SCALES = 64


def sketched(rows: Rows, like: Rows) -> np.ndarray:
    """Project the rows at random to a few hundred columns, in one pass. Equal rows stay equal, and near ones near.

    The columns are first scaled by their spread in the rows ``like``. Only sketches made like the same rows compare.
    """
    examples = a_few(like, _ROWS_FOR_SCALES).numpy()
    scaling = scipy.sparse.diags_array(1 / column_scales(examples)[0])
    projection = (scaling @ random_projection(rows.shape[1], np.random.default_rng(0))).astype(np.float32)
    sketches, start = np.empty((len(rows), projection.shape[1]), np.float32), 0
    for piece in pieces(rows):
        sketches[start : start + len(piece)] = (piece.numpy() - examples[0]) @ projection
        start += len(piece)
    return sketches


def comparable_sketches(sketches: np.ndarray) -> Comparable:
    samples = len(sketches)
    return Comparable(sketches, np.empty((samples, 0), int), scipy.sparse.csr_array((samples, 0)))
