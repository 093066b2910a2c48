"""Four ways to minimise ½·mean‖y - wᵀx‖² + ½λ‖w‖², from the fastest to the most robust.

``primal`` and ``dual`` use Cholesky factors, and skip the requests that they cannot answer accurately. ``orthogonal``
and ``spectral`` are the last resorts, and raise ``NumericalError`` instead.

A *mask* is a (width, requests) matrix whose columns are 1 on the leading features that each request uses, and else 0.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torch_noiseinj._util.products import add_gram, symmetrised
from torch_noiseinj._util.streams import torch_stream
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.fit.closed_form.kept_rows import gram_times
from torch_noiseinj.fit.closed_form.sums import EPSILON, NormalEquations, Sums
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.solution import NOT_FINITE, UNEQUAL_SCALES, FitRequest, Solution, grouped

# Bounds on the relative error of the weights. They are worst cases; the tests measure the real errors.
FLOAT64_BOUND = 3e-8
FLOAT32_BOUND = 1e-2
LAST_RESORT_BOUND = 1e-6
_MOST_CORRECTIONS = 3  # of weights that came from a float32 Gram matrix
_INVERSE_ITERATIONS = 4  # for estimating the smallest eigenvalue
_ZERO_MARGIN = 32  # an eigenvalue or singular value below this many rounding errors counts as 0

Solved = Iterator[tuple[FitRequest, Solution]]


class _OnDevice(NamedTuple):
    """A request's solution, whose training error has not been read from the device yet."""

    request: FitRequest
    weights: Tensor
    intercept: Tensor
    train_error: Tensor


def _read_together(solutions: list[_OnDevice], solver: str) -> Solved:
    """Yield the finished solutions, after waiting for a GPU only once for all their training errors."""
    errors = torch.stack([solution.train_error for solution in solutions]).tolist() if solutions else []
    for (request, weights, intercept, _), error in zip(solutions, errors, strict=True):
        yield request, Solution(weights, intercept, error, solver)


def factorise(matrix: Tensor, ridge: float) -> Tensor:
    """Overwrite ``matrix`` with the lower Cholesky factor of matrix + ridge·I.

    Return 0 on success, and otherwise the size of the smallest leading block that is not positive definite. That number
    stays on the device, so a caller who knows that it cannot fail does not wait for a GPU.
    """
    matrix.diagonal().add_(ridge)
    if matrix.is_cuda:  # in place, the factor would be an upper one to cuSOLVER, which is its slower mode
        factor, info = torch.linalg.cholesky_ex(matrix)
        matrix.copy_(factor)
        return info
    info = torch.empty((), dtype=torch.int32, device=matrix.device)
    torch.linalg.cholesky_ex(matrix.mT, upper=True, out=(matrix.mT, info))
    return info


def _solve_leading(factor: Tensor, rhs: Tensor, mask: Tensor) -> Tensor:
    """Solve factor·factorᵀ·w = rhs. Each column uses only the leading equations that its column of ``mask`` marks."""
    half = torch.linalg.solve_triangular(factor, rhs, upper=False)
    return torch.linalg.solve_triangular(factor.mT, half * mask, upper=True)


def _eigenvalues_exceed(factor: Tensor, mask: Tensor, least: float, scales: Tensor | float = 1.0) -> list[bool]:
    """Say whether all eigenvalues exceed ``least``, for each leading block of factor·factorᵀ that ``mask`` marks.

    The matrix's rows and columns are first divided by ``scales``. The test is by inverse iteration: after a few
    products with the inverse, a normalised random vector grows to the norm 1/(smallest eigenvalue).
    """
    vectors = torch.empty_like(mask).normal_(generator=torch_stream(mask.device, 0)) * mask
    for _ in range(_INVERSE_ITERATIONS):
        vectors = scales * _solve_leading(factor, scales * vectors / vectors.norm(dim=0), mask)
    return (vectors.norm(dim=0) * least < 1).tolist()


def _is_well_conditioned(factor: Tensor, mask: Tensor, ridge: float, least: float) -> list[bool]:
    """Say whether all eigenvalues exceed ``least``, for each leading block of factor·factorᵀ that ``mask`` marks.

    The matrix includes the ``ridge``, so a ridge above ``least`` settles it without any work.
    """
    return [True] * mask.shape[1] if ridge > least else _eigenvalues_exceed(factor, mask, least)


def _is_accurate(sums: Sums, factor: Tensor, mask: Tensor, ridge: float, rounding: float, bound: float) -> list[bool]:
    """Say whether the Cholesky ``factor`` gives weights within the relative ``bound``, for each column of ``mask``.

    The weights' relative error is about ``rounding``, the Gram matrix's error, over its smallest eigenvalue. That is
    too pessimistic for features of unequal scales, which do a Cholesky factorisation no harm. So a matrix that fails is
    judged again with each feature divided by its own scale.
    """
    accurate = _is_well_conditioned(factor, mask, ridge, rounding / bound)
    if all(accurate):
        return accurate
    scales, scaled_rounding = sums.scales_and_rounding(len(factor), ridge)
    accurate_if_scaled = _eigenvalues_exceed(factor, mask, scaled_rounding / bound, scales[:, None])
    return [unscaled or scaled for unscaled, scaled in zip(accurate, accurate_if_scaled, strict=True)]


def accurate_factor(sums: Sums, equations: NormalEquations, ridge: float, bound: float) -> Tensor | None:
    """Return the Cholesky factor of ``equations.gram`` + ridge·I, in place; or ``None`` if it misses the ``bound``."""
    factor = equations.gram
    if factorise(factor, ridge):
        return None
    (accurate,) = _is_accurate(sums, factor, factor.new_ones(len(factor), 1), ridge, equations.rounding, bound)
    return factor if accurate else None


def _correct_on_kept_rows(
    weights: Tensor, sums: Sums, equations: NormalEquations, ridge: float, mask: Tensor
) -> list[bool]:
    """Refine in place the ``weights`` from a float32 Gram matrix, by their residual on the kept float64 rows.

    This is iterative refinement: a step solves for rhs - (Gram + ridge)·weights with the float32 Cholesky factor, which
    ``equations.gram`` must hold. A step leaves an error of at most its own size times rounding / smallest eigenvalue.
    Return, for each column of ``mask``, whether that error is within float64's bound.
    """
    factor, centre = equations.gram, equations.x_mean[:, None]
    # Like the weights, these two have a column for each request and output.
    rhs, column_mask = equations.rhs.repeat(1, mask.shape[1]), mask.repeat_interleave(equations.rhs.shape[1], 1)
    for _ in range(_MOST_CORRECTIONS):
        gram_product = gram_times(sums.kept_rows or [], weights) / sums.total_weight - centre @ (centre.T @ weights)
        step = _solve_leading(factor, rhs - gram_product - ridge * weights, column_mask)
        weights += step
        step_over_bound = float((step.norm(dim=0) / weights.norm(dim=0)).nan_to_num().max()) / FLOAT64_BOUND
        # The bound needs steps that shrink, and so eigenvalues above twice the rounding.
        accurate = _is_well_conditioned(factor, mask, ridge, least=equations.rounding * max(step_over_bound, 2))
        if all(accurate) or step_over_bound < 2:  # in the second case, a smaller step would change no answer
            break
    return accurate


def primal(sums: Sums, requests: list[FitRequest], float64_bound: float = FLOAT64_BOUND) -> Solved:
    """Solve the normal equations by Cholesky factorisation, and yield the requests whose weights are accurate.

    One factorisation for each ridge serves all widths: a leading block of the factor is the leading block's factor.
    """
    bound = float64_bound if sums.epsilon == EPSILON else FLOAT32_BOUND
    # The caches serve all ridges, and so save a GPU from waiting for the host.
    norm_and_y_square = functools.cache(sums.norm_and_y_square)

    @functools.cache
    def mask_of(widths: tuple[int, ...]) -> Tensor:
        """Return the mask for requests of these ascending widths, as (widest, requests)."""
        return (torch.arange(widths[-1], device=sums.gram.device)[:, None] < sums.gram.new_tensor(widths)).double()

    def equations_of(width: int) -> NormalEquations:
        return sums.normal_equations(width, norm_and_y_square(width))

    solved: list[_OnDevice] = []
    for same_ridge in grouped(requests, "ridge"):
        solved += _primal_at_one_ridge(sums, same_ridge, bound, equations_of, mask_of)
    return _read_together(solved, "cholesky")


def _primal_at_one_ridge(
    sums: Sums,
    requests: list[FitRequest],
    bound: float,
    equations_of: Callable[[int], NormalEquations],
    mask_of: Callable[[tuple[int, ...]], Tensor],
) -> Iterator[_OnDevice]:
    """Solve ``requests`` of one ridge and ascending widths with one factor. Yield those within the error ``bound``.

    ``equations_of`` gives fresh normal equations for a width, and ``mask_of`` the mask for some widths. If the
    factorisation fails at some width, the narrower requests are tried again on their own.
    """
    widest, _, ridge = requests[-1]
    equations = equations_of(widest)
    failure = factorise(equations.gram, ridge)
    may_fail = ridge <= equations.rounding / bound  # if not, ``failure`` is left unread, so as not to wait for a GPU
    if may_fail and (failed_width := int(failure)):
        del equations  # frees the matrix before the next one is made
        if narrower := [request for request in requests if request.width < failed_width]:
            yield from _primal_at_one_ridge(sums, narrower, bound, equations_of, mask_of)
        return
    factor, rhs, outputs = equations.gram, equations.rhs, equations.rhs.shape[1]
    mask = mask_of(tuple(request.width for request in requests))
    weights = _solve_leading(factor, rhs.repeat(1, len(requests)), mask.repeat_interleave(outputs, 1))
    if sums.kept_rows is None or sums.epsilon == EPSILON:
        accurate = _is_accurate(sums, factor, mask, ridge, equations.rounding, bound)
    else:
        accurate = _correct_on_kept_rows(weights, sums, equations, ridge, mask)
    weights = weights.reshape(widest, len(requests), outputs).transpose(0, 1)  # (requests, widest, outputs)
    # At the solution, gram·w = rhs - ridge·w, so the mean squared residual is y_square - wᵀ(rhs + ridge·w).
    errors = (equations.y_square - (weights * (rhs + ridge * weights)).sum((1, 2))).clamp(min=0) / 2
    intercepts = equations.y_mean - equations.x_mean @ weights
    for request, w, intercept, error, is_accurate in zip(requests, weights, intercepts, errors, accurate, strict=True):
        if is_accurate:
            yield _OnDevice(request, w[: request.width].clone(), intercept, error)


def _kernel_is_accurate(kernel: Tensor, factor: Tensor, ridge: float) -> bool:
    """Whether the Cholesky ``factor`` of kernel + ridge·I gives weights that are accurate despite rounding."""
    least_eigenvalue = EPSILON * float(torch.linalg.matrix_norm(kernel.tril())) / FLOAT64_BOUND
    return _is_well_conditioned(factor, factor.new_ones(len(factor), 1), ridge, least_eigenvalue)[0]


def dual(design: Design, targets: Targets, requests: list[FitRequest]) -> Solved:
    """Solve in the kernel form, which suits fewer rows than features, and yield the requests that come out accurate.

    With the centred and weighted rows X, the weights are Xᵀ·coefficients, where coefficients = (XXᵀ + ridge·I)⁻¹y. All
    requests must have the same number of copies.
    """
    copies = int(requests[0].copies)
    rows = design.materialised(copies)
    x_mean, y_mean = targets.centre(rows.mean(0)), targets.centre(targets.y)
    root_weights = targets.row_weights(copies).sqrt()[:, None]
    rows = rows.sub_(x_mean).mul_(root_weights).flatten(0, 1)
    y = ((targets.y - y_mean) * root_weights).repeat(copies, 1)
    safe_ridge = EPSILON * float(torch.linalg.vector_norm(rows).square()) / FLOAT64_BOUND  # accurate at every width
    kernel = rows.new_zeros(len(rows), len(rows))  # XXᵀ over the first ``kernel_width`` features
    kernel_width, solved = 0, []
    for same_width in grouped(requests, "width"):
        width = same_width[0].width
        add_gram(kernel, rows[:, kernel_width:width].T.contiguous())
        kernel_width = width
        for request in same_width:
            factor = kernel.tril()
            failure = factorise(factor, request.ridge)
            if request.ridge <= safe_ridge and (failure or not _kernel_is_accurate(kernel, factor, request.ridge)):
                continue
            coefficients = _solve_leading(factor, y, mask=y.new_ones(len(y), 1))
            w = rows[:, :width].T @ coefficients
            error = (request.ridge * coefficients).square().sum() / 2  # the residuals are ridge·coefficients
            solved.append(_OnDevice(request, w, y_mean - x_mean[:width] @ w, error))
    return _read_together(solved, "dual")


def _ill_conditioned(request: FitRequest, least_ridge: float) -> NumericalError:
    """Return the error for a ridge that is too small. It advises the next power of ten above ``least_ridge``."""
    return NumericalError(
        f"ridge={request.ridge:g} is too small for float64: the {request.width} features are nearly linearly "
        f"dependent. Use ridge={10 ** math.ceil(math.log10(least_ridge)):g} or more, or fewer features. "
        f"{UNEQUAL_SCALES}"
    )


def _streamed_qr(design: Design, targets: Targets, copies: int) -> Tensor:
    """Return R from the QR decomposition of the weighted rows [1, features, y]. The 1 is only for an intercept.

    Each chunk of rows is stacked under the R so far and decomposed again, so the rows are never all in memory.
    """
    columns_of_ones = 1 if targets.intercept else 0
    root_weights = targets.row_weights(copies).sqrt()[:, None]
    r = root_weights.new_zeros(1, columns_of_ones + design.width + targets.y.shape[1])
    for _, samples, features in design.chunks(0, copies):
        y = targets.y[samples].expand(len(features), -1, -1)
        rows = torch.cat([y.new_ones(*y.shape[:2], columns_of_ones), features, y], -1) * root_weights[samples]
        r = torch.linalg.qr(torch.cat([r, rows.flatten(0, 1)]), mode="r").R
    if not r.isfinite().all():
        raise ValueError(NOT_FINITE)
    return r


def orthogonal(design: Design, targets: Targets, requests: list[FitRequest]) -> Solved:
    """Solve by a QR decomposition of the rows and an SVD, which unlike a Gram matrix do not square the conditioning.

    The few rows of R = [x, y] have the same least-squares problem as all rows. With x = u·diag(s)·vh, the weights are
    vhᵀ·diag(s/(s² + ridge))·uᵀy. All requests must have the same number of copies. One that is too ill-conditioned
    raises ``NumericalError``.
    """
    r = _streamed_qr(design, targets, int(requests[0].copies))
    means = torch.zeros_like(r[0])
    if targets.intercept:  # the first row of R holds the means, and the rest is the R of the centred rows
        means, r = r[0, 1:] / r[0, 0], r[1:, 1:]
    y, y_mean = r[:, design.width :], means[design.width :]
    driver = "gesvd" if r.is_cuda else None  # CUDA's default loses the small singular values
    for same_width in grouped(requests, "width"):
        width = same_width[0].width
        x = r[:, :width]
        u, s, vh = torch.linalg.svd(x[:width], full_matrices=False, driver=driver)  # the lower rows of x are 0
        rounding = EPSILON * max(float(s[0]), float(means[:width].norm()))
        cutoff = rounding * max(width, _ZERO_MARGIN)
        is_nonzero = s > cutoff
        u, s, vh = u[:, is_nonzero], s[is_nonzero], vh[is_nonzero]
        # Values under the cutoff count as exact zeros, which is safe only if the rest lie far above it.
        least_eigenvalue = ((rounding if is_nonzero.all() else cutoff) / LAST_RESORT_BOUND) ** 2
        for request in same_width:
            if len(s) and float(s[-1]) ** 2 + request.ridge < least_eigenvalue:
                raise _ill_conditioned(request, least_eigenvalue)
            w = vh.T @ ((s / (s * s + request.ridge))[:, None] * (u.T @ y[:width]))
            error = float((y - x @ w).square().sum()) / 2
            yield request, Solution(w, y_mean - means[:width] @ w, error, "svd")


def _scaled_rank(sums: Sums, equations: NormalEquations) -> int:
    """Return the numerical rank of the Gram matrix, after dividing each feature by its root mean square.

    The rank is the number of eigenvalues that lie clearly above the rounding error. Without that division, one feature
    with huge values would raise the rounding error so far that the other features would count as zeros.
    """
    root_mean_squares, rounding_error = sums.scales_and_rounding(width=len(equations.gram), ridge=0.0)
    scaled_gram = symmetrised(equations.gram) / root_mean_squares / root_mean_squares[:, None]
    return int((torch.linalg.eigvalsh(scaled_gram) > _ZERO_MARGIN * rounding_error).sum())


def spectral(sums: Sums, requests: list[FitRequest]) -> Solved:
    """Solve by an eigendecomposition, for a singular Gram matrix whose rows are not at hand.

    Eigenvalues at the level of rounding count as zeros. Too ill-conditioned a request raises ``NumericalError``.
    """
    for same_width in grouped(requests, "width"):
        equations = sums.normal_equations(same_width[0].width)
        values, vectors = torch.linalg.eigh(symmetrised(equations.gram))
        is_nonzero = values > _ZERO_MARGIN * equations.rounding
        values, vectors = values[is_nonzero, None], vectors[:, is_nonzero]
        smallest = float(values[0]) if len(values) else math.inf
        if not is_nonzero.all() and _scaled_rank(sums, equations) > len(values):
            smallest = 0.0  # some of those zeros are real features on a small scale, which must not be dropped
        least_eigenvalue = equations.rounding / LAST_RESORT_BOUND  # with the ridge, for accurate weights
        rhs = vectors.T @ equations.rhs  # in the eigenbasis, like the weights' ``coordinates``
        for request in same_width:
            if smallest + request.ridge < least_eigenvalue:
                raise _ill_conditioned(request, least_eigenvalue)
            coordinates = rhs / (values + request.ridge)
            error = max(equations.y_square - float((coordinates * (2 * rhs - values * coordinates)).sum()), 0) / 2
            w = vectors @ coordinates
            yield request, Solution(w, equations.y_mean - equations.x_mean @ w, error, "eigh")
