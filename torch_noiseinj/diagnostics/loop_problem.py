"""The least-squares problem that SGD solves, as the numbers from which the theory predicts it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_noiseinj._util.checks import Array
from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.memory import check_memory
from torch_noiseinj._util.products import symmetrised
from torch_noiseinj.fit.closed_form.sums import EPSILON, Sums
from torch_noiseinj.fit.memory import FLOAT64_BYTES
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.moments import has_limit
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.sizes import BLOCK
from torch_noiseinj.theory.epochs import LeastSquares
from torch_noiseinj.theory.gradient_noise import GradientNoise

# Where fresh copies have no exact Gram matrix, it is that of this many sampled rows, which is right to about 1/√rows.
_GRAM_ROWS = 2**16
# The gradient noise of fresh copies is that of at least this many pairs of rows. It is a small part of the errors, so
# it needs fewer.
_NOISE_PAIRS = 2**12
# How many arrays exist at the same time, of rows × width and of width × width:
_ROW_ARRAYS, _SQUARE_ARRAYS = 4, 8


class LoopProblem(NamedTuple):
    """A loop's problem and its gradient noise, in the eigenbasis of the Gram matrix."""

    least_squares: LeastSquares
    noise: GradientNoise
    design: Design
    basis: Tensor  # (features, eigendirections), with one more row for an intercept

    def clean_features(self, x: Tensor) -> Array:
        """Return the features of the unperturbed inputs ``x``, in the eigenbasis."""
        return _in_basis(self.design.clean(x), self.basis)


def _in_basis(features: Tensor, basis: Tensor) -> Array:
    """Express ``features`` in the ``basis``. Any further row of that is for an intercept, whose feature is 1."""
    width = features.shape[-1]
    return (features @ basis[:width] + basis[width:].sum(0)).cpu().numpy()


def _normal_equations(design: Design, y: Tensor, copies: float, intercept: bool) -> tuple[Tensor, Tensor]:
    """Return the Gram matrix of the rows, and their mean product with the targets ``y``.

    Weight decay acts on an intercept too, so that is simply one more feature, which is always 1.
    """
    if copies == math.inf and design.augmentation is not None and not has_limit(design.features, design.augmentation):
        # There is no exact form, so many copies are sampled instead. A user's augmentation is called once for each copy
        # and block of samples, so filling a block by repeating the samples saves time.
        samples = torch.arange(len(y), device=y.device).repeat(max(1, BLOCK // len(y)))
        design, y = design.subset(samples), y[samples]
        copies = math.ceil(_GRAM_ROWS / len(y))
    sums = Sums.of(design, Targets(y), copies)
    equations = sums.normal_equations(design.width)
    gram, rhs = equations.gram, equations.rhs
    if intercept:
        gram = torch.block_diag(gram, gram.new_ones(1, 1))
        gram[-1, :-1] = sums.cross[:, -1] / sums.total_weight
        rhs = torch.cat([rhs, y.mean(0, keepdim=True)])
    return symmetrised(gram), rhs


def least_squares_of(design: Design, y: Tensor, copies: float, intercept: bool) -> tuple[LeastSquares, Tensor]:
    """Describe least squares on that many ``copies`` of the ``design``'s samples, whose targets are ``y``.

    Return the problem in the eigenbasis of its Gram matrix, and that basis as (features, eigendirections). Directions
    in which the features never vary from zero are left out, since SGD does not move in them.
    """
    gram, rhs = _normal_equations(design, y, copies, intercept)
    curvature, basis = torch.linalg.eigh(gram)
    moves = curvature > EPSILON * curvature[-1]
    curvature, basis, y_square = curvature[moves], basis[:, moves], y.square().mean(0)[:, None]
    return LeastSquares(*(values.cpu().numpy() for values in (curvature, rhs.T @ basis, y_square))), basis


def loop_problem(design: Design, y: Tensor, copies: float, intercept: bool) -> LoopProblem:
    """Return the problem of ``least_squares_of``, together with the noise of its gradients on random batches."""
    copies = design.distinct_copies(copies)
    are_fresh = copies == math.inf
    drawn_copies = 2 * math.ceil(_NOISE_PAIRS / len(y)) if are_fresh else int(copies)
    needed = FLOAT64_BYTES * design.width * (_ROW_ARRAYS * drawn_copies * len(y) + _SQUARE_ARRAYS * design.width)
    for device in {CPU, y.device}:
        check_memory(needed, device, "predict_sgd needs fewer features, samples or fixed copies")

    least_squares, basis = least_squares_of(design, y, copies, intercept)
    if not len(least_squares.curvature):
        raise ValueError("all features are zero, so SGD cannot move the readout; check the inputs and the activation")
    rows = _in_basis(design.stacked(drawn_copies), basis)
    # Fresh copies are split into two halves, which hold independent copies of the same samples.
    first, second = (rows[: len(rows) // 2], rows[len(rows) // 2 :]) if are_fresh else (rows, None)
    row_targets = y.T.repeat(1, len(first) // len(y)).cpu().numpy()
    noise = GradientNoise(first, second, row_targets)
    return LoopProblem(least_squares, noise, design, basis)
