"""Four ways to minimise ½·mean‖y - wᵀx‖² + ½λ‖w‖², from the fastest to the most robust.

The Cholesky solvers leave out the requests that they cannot answer accurately; the others raise.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj._util.products import add_gram, symmetrised
from torch_noiseinj._util.streams import torch_stream
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.fit.design import Design, Targets
from torch_noiseinj.fit.gram import EPSILON, NOT_FINITE, NormalEquations, Sums
from torch_noiseinj.fit.kept_rows import gram_times

# Bounds on the relative error of the weights. They are worst cases; the tests measure the real errors.
FLOAT64_BOUND = 3e-8
FLOAT32_BOUND = 1e-2
LAST_RESORT_BOUND = 1e-6
_MOST_CORRECTIONS = 3


class Request(NamedTuple):
    width: int
    copies: float
    ridge: float


class Descent(NamedTuple):
    """The way that SGD took, at its logged steps."""

    lr: float
    steps: list[int]
    train_errors: list[float]
    weights: list[Tensor]


class Solution(NamedTuple):
    weights: Tensor  # (width, outputs)
    intercept: Tensor  # (outputs,)
    train_error: float
    solver: str
    descent: Descent | None = None

    def shifted(self, centre: Tensor) -> "Solution":
        return self._replace(intercept=self.intercept + centre)


Solutions = Iterator[tuple[Request, Solution]]


def grouped(requests: Iterable[Request], field: str) -> list[list[Request]]:
    """Groups with the same ``field``, in ascending order of it, each in ascending order of width."""
    groups = group_by(sorted(requests), lambda request: getattr(request, field))
    return [groups[value] for value in sorted(groups)]


def factorise(matrix: Tensor, ridge: float) -> int:
    """Overwrite ``matrix`` with the Cholesky factor of matrix + ridge·I. Return the failed pivot, or 0."""
    matrix.diagonal().add_(ridge)
    info = torch.empty((), dtype=torch.int32, device=matrix.device)
    torch.linalg.cholesky_ex(matrix.mT, upper=True, out=(matrix.mT, info))
    return int(info)


def _solve_leading(factor: Tensor, rhs: Tensor, mask: Tensor) -> Tensor:
    """Solve each column with the leading block of the factor that its column of ``mask`` covers."""
    half = torch.linalg.solve_triangular(factor, rhs, upper=False)
    return torch.linalg.solve_triangular(factor.mT, half * mask, upper=True)


def _accurate(factor: Tensor, mask: Tensor, ridge: float, least: float) -> list[bool]:
    """Whether each leading block has no eigenvalue below ``least``, by inverse iteration."""
    if ridge > least:
        return [True] * mask.shape[1]
    probe = torch.empty_like(mask).normal_(generator=torch_stream(mask.device, 0)) * mask
    for _ in range(4):
        probe = _solve_leading(factor, probe / probe.norm(dim=0), mask)
    return (probe.norm(dim=0) * least < 1).tolist()


def _correct(weights: Tensor, sums: Sums, equations: NormalEquations, ridge: float, mask: Tensor) -> list[bool]:
    """Refine ``weights`` in place on the kept rows, and say for each column of ``mask`` whether they are accurate.

    ``equations.gram`` holds the factor. A step leaves an error of at most its size times noise / least eigenvalue.
    """
    factor, centre, outputs = equations.gram, equations.x_mean[:, None], equations.rhs.shape[1]
    rhs, masks = equations.rhs.repeat(1, mask.shape[1]), mask.repeat_interleave(outputs, 1)
    for _ in range(_MOST_CORRECTIONS):
        product = gram_times(sums.kept or [], weights) / sums.targets[-1, -1] - centre @ (centre.T @ weights)
        step = _solve_leading(factor, rhs - product - ridge * weights, masks)
        weights += step
        size = float((step.norm(dim=0) / weights.norm(dim=0)).nan_to_num().max())
        # The bound needs steps that shrink, and so eigenvalues above twice the noise.
        accurate = _accurate(factor, mask, ridge, equations.noise * max(size / FLOAT64_BOUND, 2))
        if all(accurate) or size / FLOAT64_BOUND < 2:
            break
    return accurate


def primal(sums: Sums, requests: list[Request]) -> Solutions:
    """One factorisation for each ridge: a leading block of the factor is the factor of the leading block."""
    bound = FLOAT64_BOUND if sums.roundoff == EPSILON else FLOAT32_BOUND
    for group in grouped(requests, "ridge"):
        yield from _primal_widths(sums, group, bound)


def _primal_widths(sums: Sums, group: list[Request], bound: float) -> Solutions:
    ridge, widest = group[-1].ridge, group[-1].width
    equations = sums.normal_equations(widest)
    if failed := factorise(equations.gram, ridge):
        del equations
        if narrower := [request for request in group if request.width < failed]:
            yield from _primal_widths(sums, narrower, bound)
        return
    factor, rhs = equations.gram, equations.rhs
    widths = rhs.new_tensor([request.width for request in group])
    mask = (torch.arange(widest, device=rhs.device)[:, None] < widths).double()
    outputs = rhs.shape[1]
    weights = _solve_leading(factor, rhs.repeat(1, len(group)), mask.repeat_interleave(outputs, 1))
    if sums.kept is None or sums.roundoff == EPSILON:
        accurate = _accurate(factor, mask, ridge, equations.noise / bound)
    else:
        accurate = _correct(weights, sums, equations, ridge, mask)
    weights = weights.reshape(widest, len(group), outputs).transpose(0, 1)
    errors = (equations.energy - (weights * (rhs + ridge * weights)).sum((1, 2))).clamp(min=0) / 2
    for request, w, error, good in zip(group, weights, errors.tolist(), accurate, strict=True):
        if good:
            intercept = equations.y_mean - equations.x_mean @ w
            yield request, Solution(w[: request.width].clone(), intercept, error, "cholesky")


def dual(design: Design, targets: Targets, requests: list[Request]) -> Solutions:
    """The kernel form, for fewer rows than features. The requests share their copies."""
    copies = int(requests[0].copies)
    rows = design.materialised(copies)
    x_mean, y_mean = targets.centre(rows.mean(0)), targets.centre(targets.y)
    root = (targets.masses / (copies * targets.masses.sum())).sqrt()[:, None]
    rows, y = rows.sub_(x_mean).mul_(root).flatten(0, 1), ((targets.y - y_mean) * root).repeat(copies, 1)
    kernel, done = rows.new_zeros(len(rows), len(rows)), 0
    for group in grouped(requests, "width"):
        width = group[0].width
        add_gram(kernel, rows[:, done:width].T.contiguous())
        done, whole = width, y.new_ones(len(y), 1)
        for request in group:
            factor = kernel.tril()
            least = EPSILON * float(torch.linalg.matrix_norm(factor)) / FLOAT64_BOUND
            if factorise(factor, request.ridge) or not _accurate(factor, whole, request.ridge, least)[0]:
                continue
            coefficients = _solve_leading(factor, y, whole)
            w = rows[:, :width].T @ coefficients
            error = float((request.ridge * coefficients).square().sum()) / 2
            yield request, Solution(w, y_mean - x_mean[:width] @ w, error, "dual")


def _ill_conditioned(request: Request, enough: float) -> NumericalError:
    return NumericalError(
        f"ridge={request.ridge:g} is too small for float64: the {request.width} features are nearly linearly "
        f"dependent. Use ridge={10 ** math.ceil(math.log10(enough)):g} or more, or fewer features"
    )


def orthogonal(design: Design, targets: Targets, requests: list[Request]) -> Solutions:
    """A streamed QR and an SVD, which never square the condition number. The requests share their copies."""
    copies, lead = int(requests[0].copies), int(targets.intercept)
    root = (targets.masses / (copies * targets.masses.sum())).sqrt()[:, None]
    r = root.new_zeros(1, lead + design.width + targets.y.shape[1])
    for _, samples, features in design.chunks(0, copies):
        y = targets.y[samples].expand(len(features), -1, -1)
        rows = torch.cat([y.new_ones(*y.shape[:2], lead), features, y], -1) * root[samples]
        r = torch.linalg.qr(torch.cat([r, rows.flatten(0, 1)]), mode="r").R
    if not r.isfinite().all():
        raise ValueError(NOT_FINITE)
    # With an intercept the first row of R holds the means, and the rest is the R of the centred rows.
    means = r[0, 1:] / r[0, 0] if lead else torch.zeros_like(r[0])
    driver = "gesvd" if r.is_cuda else None  # CUDA's default loses the small singular values
    y, y_mean = r[lead:, lead + design.width :], means[design.width :]
    for group in grouped(requests, "width"):
        width = group[0].width
        x = r[lead:, lead : lead + width]
        u, s, vh = torch.linalg.svd(x[:width], full_matrices=False, driver=driver)
        top = max(float(s[0]), float(means[:width].norm()))
        cutoff = top * EPSILON * max(width, 32)
        kept = s > cutoff
        u, s, vh = u[:, kept], s[kept], vh[kept]
        # Values under the cutoff count as exact zeros, which is safe only if the rest lie far above it.
        enough = ((top * EPSILON if kept.all() else cutoff) / LAST_RESORT_BOUND) ** 2
        for request in group:
            if len(s) and float(s[-1]) ** 2 + request.ridge < enough:
                raise _ill_conditioned(request, enough)
            w = vh.T @ ((s / (s * s + request.ridge))[:, None] * (u.T @ y[:width]))
            error = float((y - x @ w).square().sum()) / 2
            yield request, Solution(w, y_mean - means[:width] @ w, error, "svd")


def spectral(sums: Sums, requests: list[Request]) -> Solutions:
    """An eigendecomposition, for a singular Gram matrix whose rows cannot be listed (infinite copies)."""
    for group in grouped(requests, "width"):
        equations = sums.normal_equations(group[0].width)
        values, vectors = torch.linalg.eigh(symmetrised(equations.gram))
        kept = values > 32 * equations.noise
        values, vectors = values[kept, None], vectors[:, kept]
        rhs = vectors.T @ equations.rhs
        for request in group:
            enough = equations.noise / LAST_RESORT_BOUND
            if len(values) and float(values[0]) + request.ridge < enough:
                raise _ill_conditioned(request, enough)
            w = rhs / (values + request.ridge)
            error = max(equations.energy - float((w * (2 * rhs - values * w)).sum()), 0) / 2
            w = vectors @ w
            yield request, Solution(w, equations.y_mean - equations.x_mean @ w, error, "eigh")
