"""Many widths, copies and ridges from one pass over the rows, each by the cheapest accurate factorisation."""

import math
import warnings
from collections.abc import Iterable

import torch

from torch_noiseinj._util.devices import full_precision
from torch_noiseinj.errors import NumericalError, NumericalWarning
from torch_noiseinj.fit.closed_form import factorisations
from torch_noiseinj.fit.closed_form.factorisations import FLOAT64_BOUND, LAST_RESORT_BOUND, Solved
from torch_noiseinj.fit.closed_form.kept_rows import is_worth_keeping
from torch_noiseinj.fit.closed_form.sums import Sums
from torch_noiseinj.fit.closed_form.wide import WideProblem, is_wide
from torch_noiseinj.fit.memory import check_width_fits, closed_form_bytes
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.labelled import solve_in_span
from torch_noiseinj.fit.rows.moments import DEFAULT_TOLERANCE
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.solution import UNEQUAL_SCALES, FitRequest, Solution, grouped
from torch_noiseinj.losses import SQUARED, Loss


def has_closed_form(design: Design | type[Design], loss: Loss) -> bool:
    """Whether the fit is least squares on dense rows. Sparse inputs have too many columns for a Gram matrix."""
    return loss is SQUARED and design.has_dense_rows


def solve_path(
    design: Design, targets: Targets, requests: Iterable[FitRequest], tolerance: float = DEFAULT_TOLERANCE
) -> list[Solution]:
    """Solve the ridge regression of each request in closed form, and return the solutions in the requests' order.

    ``tolerance`` is the relative error that is allowed in the covariance of infinitely many noisy copies.
    """
    requests = [request._replace(copies=design.distinct_copies(request.copies)) for request in requests]
    if design.needs_labels and any(request.width > len(design.x) for request in requests):
        return solve_in_span(design, requests, lambda reduced, asked: solve_path(reduced, targets, asked, tolerance))
    targets, y_centre = targets.centred()
    finite = {request for request in requests if request.copies < math.inf}
    solutions: dict[FitRequest, Solution] = {}
    with full_precision(design.x.device), torch.no_grad():
        if design.serves_narrower_widths:
            solutions.update(_solve_finite(design, targets, finite))
        else:
            for of_one_width in grouped(finite, "width"):
                solutions.update(_solve_finite(design, targets, set(of_one_width)))
        # Infinitely many copies are solved in the dual form where that suits them, and else from their expected sums.
        solutions.update(_solve_wide(design, targets, set(requests) - finite))
        if infinite := sorted(set(requests) - finite - set(solutions)):
            widest = design.narrowed(infinite[-1].width)
            check_width_fits(closed_form_bytes(widest.size(math.inf)), widest.size(math.inf))
            sums = Sums.of(widest, targets, math.inf, tolerance)
            solutions.update(zip(infinite, solve_sums(sums, infinite), strict=True))
    ordered = [solutions[request] for request in requests]
    return [solution._replace(intercept=solution.intercept + y_centre) for solution in ordered]


def _solve_wide(design: Design, targets: Targets, requests: set[FitRequest]) -> Solved:
    """Solve those requests for infinitely many copies that the dual form suits, and answers accurately."""
    widths = {request.width for request in requests}
    if len(widths) != 1:
        return  # in the primal form, several widths share their work
    narrowed = design.narrowed(widths.pop())
    if not is_wide(narrowed, math.inf):
        return
    problem = WideProblem(narrowed, targets)
    for request in requests:
        if (kernel := problem.kernel(request.ridge, FLOAT64_BOUND)) is not None:
            yield request, problem.solution(kernel)


def solve_sums(sums: Sums, requests: list[FitRequest]) -> list[Solution]:
    """Solve each request from float64 ``sums`` alone, without the rows, or raise ``NumericalError``."""
    solutions = dict(factorisations.primal(sums, requests))
    unsolved = [request for request in requests if request not in solutions]
    try:
        solutions.update(factorisations.spectral(sums, unsolved))
    except NumericalError:  # unequal scales defeat an eigendecomposition, but a Cholesky factor may reach its bound
        solutions.update(factorisations.primal(sums, unsolved, LAST_RESORT_BOUND))
        solutions.update(factorisations.spectral(sums, [request for request in unsolved if request not in solutions]))
    return [solutions[request] for request in requests]


def _solve_finite(design: Design, targets: Targets, requests: set[FitRequest]) -> dict[FitRequest, Solution]:
    """Solve requests with finitely many copies. What a fast method cannot solve accurately goes on to a sturdier one.

    The order is: the primal form in the design's dtype, the same in float64, the dual form, and QR with an SVD.
    """
    samples = len(design.x)
    wide = {request for request in requests if request.width > samples * request.copies}  # more features than rows
    for_dual: set[FitRequest] = set()  # these skip the primal form
    for group in grouped(wide, "copies"):
        if _dual_is_cheaper(group, samples):
            for_dual.update(group)
    in_float64 = design.in_float64()
    solutions = dict(_primal_pass(design, targets, requests - for_dual))
    unsolved = requests - for_dual - set(solutions)
    if design.dtype != torch.float64 and unsolved:
        message = (
            "the ridge is too small for an accurate fit in float32, so the fit was repeated in float64. To save that "
            f"time, raise the ridge or use float64 from the start. {UNEQUAL_SCALES}"
        )
        warnings.warn(message, NumericalWarning, stacklevel=4)
        solutions.update(_primal_pass(in_float64, targets, unsolved - wide))
    for group in grouped(wide - set(solutions), "copies"):
        solutions.update(factorisations.dual(in_float64.narrowed(group[-1].width), targets, group))
    for group in grouped(requests - set(solutions), "copies"):
        solutions.update(factorisations.orthogonal(in_float64.narrowed(group[-1].width), targets, group))
    return solutions


def _dual_is_cheaper(requests: list[FitRequest], samples: int) -> bool:
    """Whether the dual form takes fewer operations than the primal, for requests of equal copies and ascending width.

    Each forms one Gram matrix. The dual then factorises once for each request, and the primal once for each ridge.
    """
    rows, width = samples * requests[0].copies, requests[-1].width
    ridges = len({request.ridge for request in requests})
    dual_operations = rows**2 * width + len(requests) * rows**3 / 3
    primal_operations = rows * width**2 + ridges * width**3 / 3
    return dual_operations < primal_operations


def _primal_pass(design: Design, targets: Targets, requests: set[FitRequest]) -> Solved:
    """Sum the copies in one pass, and solve each request as soon as its number of copies has been summed.

    Requests whose weights would be inaccurate are skipped.
    """
    if not requests:
        return
    design = design.narrowed(max(request.width for request in requests))
    sums = Sums.empty(design.width, targets, is_worth_keeping(design, requests, targets.y.shape[1]))
    summed_copies = 0
    for group in grouped(requests, "copies"):
        copies = int(group[0].copies)
        sums.add_copies(design, targets, range(summed_copies, copies))
        summed_copies = copies
        solved = list(factorisations.primal(sums, group))
        if sums.kept_rows is not None and len(solved) < len(group):  # the float32 Gram matrix was too inaccurate
            sums.redo_in_float64()
            solved = list(factorisations.primal(sums, group))
        yield from solved
