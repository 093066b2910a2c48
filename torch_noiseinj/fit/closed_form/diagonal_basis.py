"""A basis in which the normal equations are diagonal for every ridge, so that one decomposition serves all ridges.

Usually that is the eigenbasis of the Gram matrix G. But its rounding errors are relative to the largest eigenvalue, so
a column on a far larger scale drowns the others. A Cholesky factorisation G + λ₀I = LLᵀ does not mind the scales. With
L⁻¹L⁻ᵀ = QΘQᵀ, the basis V = L⁻ᵀQ gives Vᵀ(G + λI)V = I + (λ - λ₀)Θ, which is diagonal too.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_noiseinj._util.products import product, symmetrised
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.fit.closed_form.factorisations import LAST_RESORT_BOUND, accurate_factor
from torch_noiseinj.fit.closed_form.sums import EPSILON, NormalEquations, Sums
from torch_noiseinj.fit.solution import UNEQUAL_SCALES


class DiagonalBasis:
    """The normal equations in the basis ``vectors``, in which G + λI is the diagonal matrix base + (λ - λ₀)·slopes."""

    def __init__(
        self, vectors: Tensor, base: Tensor, slopes: Tensor, base_ridge: float, equations: NormalEquations
    ) -> None:
        self._vectors, self._base, self._slopes, self._base_ridge = vectors.contiguous(), base, slopes, base_ridge
        self._centre = equations.x_mean @ self._vectors
        self.rhs = self._vectors.T @ equations.rhs
        # An intercept is one more feature, orthogonal to the centred ones. It adds this to each product xᵀA⁻¹x.
        self.intercept_term = float(equations.has_intercept)

    def rotated(self, rows: Tensor) -> Tensor:
        """Return rows of features in this basis, centred if the fit has an intercept."""
        return product(rows, self._vectors).sub_(self._centre)

    def inverses(self, ridges: Sequence[float]) -> Tensor:
        """Return the diagonal of (G + ridge·I)⁻¹ in this basis for each ridge, as (ridges, width)."""
        return 1 / (self._base + (self._base.new_tensor(ridges)[:, None] - self._base_ridge) * self._slopes)


class DiagonalBases:
    """Finds, for given ridges, a basis in which the normal equations of ``sums`` are diagonal and accurate."""

    def __init__(self, sums: Sums) -> None:
        """Compute the eigenbasis of the Gram matrix, and the least ridge at which it is accurate despite rounding."""
        self._sums = sums
        equations = sums.normal_equations(sums.width)
        eigenvalues, vectors = torch.linalg.eigh(symmetrised(equations.gram))
        self._eigenbasis = DiagonalBasis(vectors, eigenvalues, torch.ones_like(eigenvalues), 0.0, equations)  # λ₀ = 0
        self._least_ridge = equations.rounding / LAST_RESORT_BOUND - float(eigenvalues[0])  # for the eigenbasis

    def for_ridges(self, ridges: Sequence[float]) -> DiagonalBasis:
        """Return a basis that is accurate at all the ``ridges``, or raise ``NumericalError`` if there is none."""
        if min(ridges) > self._least_ridge:
            return self._eigenbasis
        if (basis := self._by_cholesky(min(ridges), max(ridges))) is None:
            raise NumericalError(
                f"ridge={min(ridges):g} is too small to leave one sample out, because the features are nearly linearly "
                f"dependent; raise the ridge, or set tuning.folds=5. {UNEQUAL_SCALES}"
            )
        return basis

    def _by_cholesky(self, least_ridge: float, largest_ridge: float) -> DiagonalBasis | None:
        """Build the basis L⁻ᵀQ from the Cholesky factor L at the least ridge. Return ``None`` if it is inaccurate.

        Q is the ``rotation`` and Θ the ``slopes`` in L⁻¹L⁻ᵀ = QΘQᵀ. The slopes' rounding error is multiplied by the
        distance from the least ridge, so the ``largest_ridge`` decides whether the basis is accurate.
        """
        equations = self._sums.normal_equations(self._sums.width)
        if (factor := accurate_factor(self._sums, equations, least_ridge, LAST_RESORT_BOUND)) is None:
            return None
        identity = torch.eye(len(factor), dtype=factor.dtype, device=factor.device)
        inverse_factor = torch.linalg.solve_triangular(factor, identity, upper=False)
        slopes, rotation = torch.linalg.eigh(inverse_factor @ inverse_factor.T)
        if EPSILON * float(slopes[-1]) * (largest_ridge - least_ridge) > LAST_RESORT_BOUND:
            return None
        return DiagonalBasis(inverse_factor.T @ rotation, torch.ones_like(slopes), slopes, least_ridge, equations)
