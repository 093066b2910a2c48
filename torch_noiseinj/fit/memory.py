"""Estimates of the memory that fits take at their peak, so that work which cannot fit is refused before it starts.

Every function here gives bytes. The terms inside them count float64 numbers.
"""

import math
from typing import NamedTuple

import torch

from torch_noiseinj._util.memory import check_memory
from torch_noiseinj.fit.sizes import BLOCK, FOLDS, HELD_OUT_ROWS, MOST_EXACT_COPIES, MOST_ROWS, chunk_rows, input_block
from torch_noiseinj.samples.streamed import REMEMBERED_BYTES

FLOAT64_BYTES = 8
# L-BFGS keeps its rows between passes if they take at most this much, and otherwise makes them again in each pass.
LBFGS_KEPT_BYTES = 2**28
LBFGS_KEPT_BYTES_IN_FOLDS = 2**31  # cross-validation passes over the rows hundreds of times
# Cross-validation keeps the averaged features of its held-out samples for all ridges if they take at most this much.
AVERAGED_KEPT_BYTES = 2**28

FULL_HESSIAN_SIZE = 6144  # the most rows of L-BFGS's Hessian; beyond them only its diagonal is used
_MOST_POOLED_SIDE = 2048  # beyond it, an eigendecomposition for each strength costs more than it saves
MOST_KEPT_BYTES, KEPT_FROM_WIDTH = 4e8, 1000  # of the rows that a closed-form fit may keep; see kept_rows.py

# How many arrays of each kind exist at the same time:
_CHOLESKY_MATRICES = 2.2  # the Gram matrix, its factor, and some work space
_LIMIT_MATRICES = 7  # of width × width, for infinitely many copies
_EIGEN_MATRICES = 5  # of width × width, for the eigendecomposition that predicts SGD's curves
_CHUNK_ARRAYS = 3  # of a chunk's size, while its rows are drawn, perturbed and multiplied
_BLOCK_ARRAYS = 6  # of a block of large samples, while it is read, perturbed and handed to a network
_KERNEL_ARRAYS = 6  # of samples × (width + samples), in the dual form
_HESSIAN_MATRICES = 3  # the Hessian, its factor, and the next one while it is made
_POOLED_ROW_ARRAYS = 4  # of samples × width: the means, centred, weighted and rotated
_LBFGS_ARRAYS = 30  # of the weights: the history of steps and gradients, and the current ones
_LEAVE_ONE_OUT_ARRAYS = 4  # of samples × width, for the rank-one form
_PREDICTION_ARRAYS = 4  # of held-out outputs, while they are scored
_READOUT_ARRAYS = 3  # of each readout, while it is solved and tested
_ADAM_ARRAYS = 5  # of each weight: itself, its gradient while it is summed, and Adam's two moments
_BATCH_ARRAYS = 8  # of a batch's values, at each stage of the forward and of the backward pass

LBFGS_SPARSE_ENTRY_BYTES = 56  # an entry's value and indices, in the three layouts that L-BFGS holds
SPARSE_ENTRY_BYTES = 24  # an entry's value, row and column


class FitSize(NamedTuple):
    """The dimensions of a fit on dense inputs."""

    samples: int
    inputs: int  # values in one sample
    width: int  # features
    copies: float
    device: torch.device
    has_matrix: bool = True  # whether the features have a random matrix of inputs × width
    is_streamed: bool = False  # whether the samples stay on disk
    is_wide: bool = False  # whether the fit and its tuning are in the dual form of closed_form/wide.py


def _rows_bytes(size: FitSize) -> float:
    """Estimate the memory of the samples, of the feature map, and of making one chunk of rows from them."""
    rows = size.samples * size.copies
    block = input_block(size.inputs)  # samples that are perturbed together; fewer than BLOCK if each is large
    if size.is_streamed or block < BLOCK:  # the inputs are perturbed one block at a time
        chunks = _CHUNK_ARRAYS * min(chunk_rows(size.width, size.width, size.device), rows) * size.width
        chunks += _BLOCK_ARRAYS * block * size.inputs
    else:
        chunks = (
            _CHUNK_ARRAYS * min(chunk_rows(size.inputs, size.width, size.device), rows) * (size.width + size.inputs)
        )
    data = REMEMBERED_BYTES if size.is_streamed else FLOAT64_BYTES * size.samples * size.inputs
    random_matrix = 2 * size.inputs * size.width if size.has_matrix else 0
    return data + FLOAT64_BYTES * (chunks + random_matrix)


def closed_form_bytes(size: FitSize) -> float:
    """Estimate the peak memory of one closed-form fit."""
    samples, width, rows = size.samples, size.width, size.samples * size.copies
    cholesky_matrices = _CHOLESKY_MATRICES + (size.device.type != "cpu")  # a GPU does not factorise in place
    if size.is_wide:  # far more features than samples, so a kernel over the samples replaces the Gram matrix
        matrices: float = _KERNEL_ARRAYS * samples * (width + samples)
    elif size.copies == math.inf:
        matrices = _LIMIT_MATRICES * width**2
    elif rows >= width:
        may_keep_rows = width >= KEPT_FROM_WIDTH and FLOAT64_BYTES * rows * width <= MOST_KEPT_BYTES
        kept_rows = rows * width if may_keep_rows else 0
        matrices = cholesky_matrices * width**2 + kept_rows
    else:  # the dual form holds all rows, and factorises their kernel matrix
        matrices = rows * width + cholesky_matrices * rows**2
    return FLOAT64_BYTES * matrices + _rows_bytes(size)


def selection_bytes(size: FitSize, folds: int | None) -> float:
    """Estimate the peak memory of cross-validating closed-form fits. ``folds=None`` leaves one sample out."""
    if size.is_wide:
        return closed_form_bytes(size)
    block_of_copies = _CHUNK_ARRAYS * BLOCK * min(size.copies, MOST_EXACT_COPIES) * size.width
    features_of_samples = 0 if folds else _LEAVE_ONE_OUT_ARRAYS * min(size.samples, MOST_ROWS) * size.width
    gram_of_each_fold = (folds or FOLDS) * size.width**2  # leaving one out may have to fall back to folds
    one_fit = closed_form_bytes(size._replace(copies=math.inf))
    return one_fit + FLOAT64_BYTES * (block_of_copies + features_of_samples + gram_of_each_fold)


def held_out_bytes(size: FitSize, outputs: int, ridges: int) -> float:
    """Estimate the memory of cross-validation's readouts and held-out outputs, which it holds for all ridges."""
    return FLOAT64_BYTES * _PREDICTION_ARRAYS * outputs * ridges * (size.samples + size.width)


def averaging_bytes(size: FitSize, is_validated: bool) -> float:
    """Estimate the memory of averaging held-out samples over copies. It does not grow with the number of copies."""
    chunks = _CHUNK_ARRAYS * chunk_rows(size.inputs, size.width, size.device) * (size.width + size.inputs)
    kept = min(FLOAT64_BYTES * size.samples * size.width, AVERAGED_KEPT_BYTES) if is_validated else 0
    return FLOAT64_BYTES * (chunks + HELD_OUT_ROWS * size.width) + kept


def readout_bytes(width: int, outputs: int, readouts: int) -> float:
    """Estimate the memory of solving for that many ``readouts``, and of testing them together."""
    return FLOAT64_BYTES * _READOUT_ARRAYS * outputs * readouts * width


def thread_bytes(size: FitSize) -> int:
    """Estimate the memory of each thread that sums a slice of the samples, with its own chunk and Gram matrix."""
    chunk = chunk_rows(size.inputs, size.width, size.device) * (size.width + size.inputs)
    return FLOAT64_BYTES * _CHUNK_ARRAYS * (chunk + size.width**2)


def lbfgs_bytes(size: FitSize, outputs: int, folds: int = 0, ridges: int = 1) -> float:
    """Estimate the peak memory of L-BFGS on dense rows: for one fit, or for that many ``folds`` fitted together."""
    rows = size.samples * (2 if size.copies == math.inf else size.copies)  # the limit has a mean and a variance
    kept = FLOAT64_BYTES * rows * size.width
    if kept > (LBFGS_KEPT_BYTES_IN_FOLDS if folds else LBFGS_KEPT_BYTES):
        kept = 0  # the rows are made anew in each pass
    # The Hessian is a square over the weights of all outputs, or else of one, or else only a negligible diagonal.
    affordable_sides = [side for side in (size.width, outputs * size.width) if side <= FULL_HESSIAN_SIZE]
    side = max(affordable_sides, default=0)
    chunk = min(chunk_rows(size.inputs, size.width, size.device), rows)
    hessian = _HESSIAN_MATRICES * side**2 + 2 * chunk * side
    columns = max(folds, 1) * outputs  # of the weights, which the history and each ridge's minimiser hold
    weights_and_outputs = columns * ((_LBFGS_ARRAYS + ridges) * size.width + _CHUNK_ARRAYS * chunk)
    return kept + FLOAT64_BYTES * (hessian + weights_and_outputs) + _rows_bytes(size)


def _pooled_side(size: FitSize, is_augmented: bool) -> int:
    """Return the side of the matrices of ``iterative/pooled.py``, which without copies stays in the samples' span."""
    return size.width if is_augmented else min(size.width, size.samples)


def is_poolable(size: FitSize, is_augmented: bool) -> bool:
    """Whether ``iterative/pooled.py`` can afford its eigendecomposition, and the features of all samples."""
    has_room = FLOAT64_BYTES * _POOLED_ROW_ARRAYS * size.samples * size.width <= LBFGS_KEPT_BYTES_IN_FOLDS
    return has_room and _pooled_side(size, is_augmented) <= _MOST_POOLED_SIDE


def pooled_bytes(size: FitSize, outputs: int, problems: int, has_own_covariances: bool) -> float:
    """Estimate the peak memory of ``iterative/pooled.py``. Several problems are folds, which are solved in float32."""
    side, bases = min(size.width, size.samples), problems if has_own_covariances else 1
    moments = _POOLED_ROW_ARRAYS * size.samples * size.width + bases * side * (size.samples + _EIGEN_MATRICES * side)
    weights_and_outputs = problems * outputs * (_LBFGS_ARRAYS * side + _CHUNK_ARRAYS * (size.samples + outputs))
    return FLOAT64_BYTES * (moments + weights_and_outputs / min(problems, 2))


def sgd_bytes(size: FitSize, test_samples: int) -> float:
    """Estimate the memory of SGD's stored copies, and of predicting its curves on ``test_samples`` samples."""
    stored_copies = size.samples * (1 if size.copies == math.inf else size.copies) * size.width
    test_features = 2 * test_samples * size.width  # as they are, and in the Gram matrix's eigenbasis
    return FLOAT64_BYTES * (stored_copies + test_features + _EIGEN_MATRICES * size.width**2)


def end_to_end_bytes(size: FitSize, outputs: int, batch_size: int, candidates: int, dtype: torch.dtype) -> float:
    """Estimate the memory of training that many ``candidates`` of a random layer as one batched network."""
    weights = (size.inputs + 1 + outputs) * size.width
    batch = min(batch_size, size.samples) * (size.inputs + size.width)
    return dtype.itemsize * candidates * (_ADAM_ARRAYS * weights + _BATCH_ARRAYS * batch)


def check_width_fits(needed_bytes: float, size: FitSize) -> None:
    """Raise ``MemoryError``, with the advice to use fewer features, if the device cannot hold ``needed_bytes``."""
    check_memory(needed_bytes, size.device, f"lower num_features={size.width}")
