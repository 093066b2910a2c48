"""Estimates of an objective's Hessian, from which L-BFGS starts. They decide its speed, and not its result.

An objective holds several *problems*, such as the folds of a cross-validation, which weight the same rows differently.
Weights and gradients are (width + 1, problems, outputs), and their last row is the intercept.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torch_noiseinj._util.products import add_gram
from torch_noiseinj.fit.closed_form.factorisations import factorise
from torch_noiseinj.fit.iterative.objective import Objective

# A row with less than this fraction of the mean curvature is left out. Samples that are classified surely add little
# to the Hessian, but cost as much as the others.
_NEGLIGIBLE = 0.01
_LEAST_CURVATURE = 1e-9  # is added to a loss's curvature, so that there is a step even where the loss is flat
# The diagonal grows by this fraction, which is more than centring or factorising takes away.
_ROUNDING = 1e-11

# The cost of a Hessian, in passes. These figures are rough, and affect only the speed.
_LINEAR_HESSIAN_COST = 4  # where that cost grows no faster with the width than a pass does
_HESSIAN_OVERHEAD = 3  # for weighting the rows by their curvature
_FEATURES_PER_PASS = 100  # the Gram matrix of this many features costs about as much as one pass
_COLUMNS_PER_PASS = 10  # each further ten columns of weights make a pass take about as long again

InverseHessian = Callable[[Tensor], Tensor]  # multiplies a gradient by the inverse of a Hessian


def _cholesky_solver(lower: Tensor, ridges: Tensor | float) -> Callable[[Tensor], Tensor]:
    """Return a function that solves (A + diag(ridges))·x = b for x, where ``lower`` is the lower triangle of A."""
    factor = lower.clone()
    factor.diagonal().add_(ridges)
    factorise(factor, 1e-300)  # which keeps a row of zeros from failing

    def solve(rhs: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(factor, rhs, upper=False)
        return torch.linalg.solve_triangular(factor.mT, half, upper=True)

    return solve


class SharedHessian(NamedTuple):
    """One approximate Hessian that all problems and outputs share, from their mean curvature on each row.

    For one problem, one output and finitely many copies it is nearly exact. It is held for centred features, on which
    the intercept is independent of the other weights.
    """

    gram: Tensor  # of the rows weighted by their curvature: the lower triangle of (width, width), or only the diagonal
    centre: Tensor  # the rows' mean under that weighting, or zeros without an intercept
    intercept_curvature: Tensor | None

    @classmethod
    def of(cls, objective: Objective, weights: Tensor) -> Self:
        """Compute Σ_rows curvature·xxᵀ at ``weights``, or only its diagonal, in one pass over the rows x.

        A row's curvature is the loss's second derivative times the row's weight, averaged over the problems and
        outputs. For infinitely many copies, their variances add to the diagonal. With an intercept, the matrix is then
        centred.
        """
        is_full, width = objective.has_full_hessian, objective.width
        gram = weights.new_zeros((width, width) if is_full else (width,))
        diagonal = gram.diagonal() if is_full else gram  # a view
        row_sum, total_curvature = weights.new_zeros(width), weights.new_zeros(())
        for block in objective.blocks:
            by_problem = objective.loss_curvatures(block, weights).mean(-1) + _LEAST_CURVATURE
            curvatures = (objective.row_weights[block.samples] * by_problem).mean(1, keepdim=True)
            if is_full:  # rows of negligible curvature are skipped
                curvatures = torch.where(curvatures > _NEGLIGIBLE * curvatures.mean(), curvatures, 0)
                matters = curvatures[:, 0] > 0
                add_gram(gram, block.rows.values[matters].mul_(curvatures[matters].sqrt().to(block.rows.values)))
            else:
                gram += (block.rows.values.square().t() @ curvatures.to(block.rows.values.dtype))[:, 0]
            row_sum += block.rows.transposed_times(curvatures)[:, 0]
            total_curvature += curvatures.sum()
            if block.variances is not None:
                variances = block.summed_variances(curvatures)[:, 0]
                diagonal += variances if block.mixing is None else variances @ block.mixing.values.square()
        diagonal *= 1 + _ROUNDING
        if not objective.intercept:
            return cls(gram, torch.zeros_like(row_sum), None)
        centre = row_sum / total_curvature
        if is_full:
            gram.addr_(row_sum, centre, alpha=-1)
        else:
            gram -= row_sum * centre
        return cls(gram, centre, total_curvature)

    @property
    def diagonal(self) -> Tensor:
        return self.gram.diagonal() if self.gram.ndim == 2 else self.gram

    def inverse(self, ridge: float) -> InverseHessian:
        """Return a function that multiplies a gradient by the inverse of this Hessian plus the ``ridge``.

        The function converts the gradient to centred features, solves for the weights and the intercept separately, and
        converts the intercept's step back.
        """
        if not ridge:  # without any, the matrix may be singular
            ridge = _ROUNDING * float(self.diagonal.mean()) or 1.0
        solve = _cholesky_solver(self.gram, ridge) if self.gram.ndim == 2 else None  # None: only a diagonal is held

        def apply(gradient: Tensor) -> Tensor:
            of_weights, of_intercept = gradient.flatten(1)[:-1], gradient.flatten(1)[-1]
            centred = torch.addr(of_weights, self.centre, of_intercept, alpha=-1)
            step = centred / (self.gram + ridge)[:, None] if solve is None else solve(centred)
            intercept_step = of_intercept  # which is 0 without an intercept
            if self.intercept_curvature is not None:
                intercept_step = of_intercept / self.intercept_curvature - self.centre @ step
            return torch.cat([step, intercept_step[None]]).view_as(gradient)

        return apply


class SoftmaxHessian(NamedTuple):
    """The Hessian of the multi-class log-loss over the weights of all classes. All problems share their mean one."""

    lower: Tensor  # its lower triangle. The rows go by class, and within a class by weight
    classes: int

    @classmethod
    def of(cls, objective: Objective, weights: Tensor) -> Self:
        """Compute the Hessian at ``weights``, in one pass over the rows x, each with a last entry for the intercept.

        With the probabilities p, its block for two classes c ≠ d is -Σ p_c·p_d·xxᵀ (``between_classes``), and that for
        one class c is Σ p_c·(1 - p_c)·xxᵀ (``within_class``).
        """
        size, _, classes = weights.shape
        between_classes = weights.new_zeros(classes * size, classes * size)
        within_class = weights.new_zeros(classes, size, size)
        for block in objective.blocks:
            rows = torch.nn.functional.pad(block.rows.values, (0, 1), value=float(objective.intercept))
            rows *= objective.row_weights[block.samples].mean(1, keepdim=True).sqrt()
            probabilities = objective.outputs(block, weights).mean(1).softmax(-1).to(rows)
            add_gram(between_classes, (probabilities[:, :, None] * rows[:, None]).flatten(1))
            for gram, p in zip(within_class, probabilities.T, strict=True):
                add_gram(gram, rows * (p * (1 - p) + _LEAST_CURVATURE**2).sqrt()[:, None])
        lower = between_classes.neg_()
        by_class = lower.view(classes, size, classes, size)
        by_class.diagonal(dim1=0, dim2=2).copy_(within_class.permute(1, 2, 0))  # the blocks with c = d
        # Moving all classes alike changes no loss, and no gradient points that way. Any curvature will do there.
        least_curvatures = within_class.diagonal(dim1=1, dim2=2).amin(0)  # of each weight, over the classes
        by_class.diagonal(dim1=1, dim2=3).add_(least_curvatures / classes)  # on the diagonal of every block
        lower.diagonal().mul_(1 + _ROUNDING)
        return cls(lower, classes)

    @property
    def diagonal(self) -> Tensor:
        return self.lower.diagonal()

    def inverse(self, ridge: float) -> InverseHessian:
        """Return a function that multiplies a gradient by the inverse of this Hessian plus the ``ridge``."""
        ridges = torch.full_like(self.diagonal, ridge).view(self.classes, -1)
        ridges[:, -1] = 0  # the intercepts have no penalty
        solve = _cholesky_solver(self.lower, ridges.flatten())

        def apply(gradient: Tensor) -> Tensor:
            by_class = gradient.permute(2, 0, 1)  # (classes, width + 1, problems), as the Hessian is ordered
            step = solve(by_class.flatten(0, 1)).reshape(by_class.shape)
            return (step - step.mean(0)).permute(1, 2, 0)  # a step that all classes share would change no loss

        return apply


class ObjectiveWithHessian(Objective):
    """The mean loss on the rows, with what L-BFGS needs to know of its curvature."""

    easy_ridge = 0.0  # above which a fit converges quickly from zero weights; with this Hessian, any does

    def hessian(self, weights: Tensor, softmax: bool = False) -> SharedHessian | SoftmaxHessian:
        """Estimate the Hessian at ``weights``. ``softmax`` asks for the costly one over all classes."""
        return (SoftmaxHessian if softmax else SharedHessian).of(self, weights)

    @property
    def hessian_cost(self) -> float:
        """About how many passes take as long as computing and factorising one Hessian.

        A pass takes about rows·width operations. The Hessian's Gram matrix takes rows·width², which is ``width`` times
        as many, though in a far faster product. Factorising it adds width³, which is width/rows of that again. A pass
        with many columns of weights is slower, so that the same Hessian is worth fewer of them.
        """
        if not (self.has_full_hessian and self.blocks.are_kept):
            return _LINEAR_HESSIAN_COST  # the Hessian is only a diagonal, or making the rows dominates both costs
        rows = len(self.y) * self.blocks.rows_per_sample
        weight_columns = self.zeros()[0].numel()  # problems × outputs
        gram_cost = self.width / _FEATURES_PER_PASS
        with_factorisation = gram_cost * (1 + self.width / rows)
        pass_slowdown = 1 + weight_columns / _COLUMNS_PER_PASS
        return _HESSIAN_OVERHEAD + with_factorisation / pass_slowdown
