"""Many widths, copies and ridges from one pass over the rows, each by the cheapest accurate solver."""

import math
import warnings
from collections.abc import Iterable

import torch

from torch_noiseinj._util.devices import full_precision
from torch_noiseinj._util.memory import check_memory
from torch_noiseinj.errors import NumericalWarning
from torch_noiseinj.fit import solvers
from torch_noiseinj.fit.design import Design, Targets, chunk_rows
from torch_noiseinj.fit.gram import Sums
from torch_noiseinj.fit.kept_rows import is_worth_keeping
from torch_noiseinj.fit.marginal import DEFAULT_TOLERANCE
from torch_noiseinj.fit.solvers import Request, Solution, grouped


def memory_needed(samples: int, inputs: int, width: int, copies: float, device: torch.device) -> float:
    """About how many bytes a fit takes at its peak."""
    if copies == math.inf:
        matrices = 7.0 * width**2
    else:
        rows = samples * copies
        matrices = 2.2 * width**2 if rows >= width else rows * (width + 2.2 * rows)
    chunks = 3 * min(chunk_rows(inputs, device), samples * copies) * (width + inputs)
    return 8 * (matrices + chunks + inputs * (samples + 2 * width))


def check_fits(design: Design, copies: float) -> None:
    samples, inputs = design.x.shape
    needed = memory_needed(samples, inputs, design.width, copies if design.random else 1, design.x.device)
    check_memory(needed, design.x.device, f"lower num_features={design.width}")


def solve_path(
    design: Design, targets: Targets, requests: Iterable[Request], tolerance: float = DEFAULT_TOLERANCE
) -> list[Solution]:
    """Solve the requests, in their order. A request uses the leading features and the first copies."""
    requests = [request if design.random else request._replace(copies=1) for request in requests]
    targets, centre = targets.centred()
    sampled = {request for request in requests if request.copies < math.inf}
    found: dict[Request, Solution] = {}
    with full_precision(design.x.device), torch.no_grad():
        for group in [sampled] if design.nested else grouped(sampled, "width"):
            found.update(_solve_sampled(design, targets, set(group)))
        if limits := sorted(set(requests) - sampled):
            sums = Sums.of(design.narrowed(limits[-1].width), targets, math.inf, tolerance)
            found.update(solve_sums(sums, limits))
    return [found[request].shifted(centre) for request in requests]


def solve_sums(sums: Sums, requests: list[Request]) -> dict[Request, Solution]:
    """Solve from float64 sums alone."""
    found = dict(solvers.primal(sums, requests))
    return found | dict(solvers.spectral(sums, [request for request in requests if request not in found]))


def _solve_sampled(design: Design, targets: Targets, requests: set[Request]) -> dict[Request, Solution]:
    samples, exact = len(design.x), design.in_float64()
    wide = {request for request in requests if request.width > samples * request.copies}
    for_dual = {request for group in grouped(wide, "copies") if _dual_is_cheaper(group, samples) for request in group}
    found = dict(_primal_pass(design, targets, requests - for_dual))
    missed = requests - for_dual - set(found)
    if design.dtype != torch.float64 and missed:
        message = "the ridge is too small for float32 at this size, so the fit was repeated in float64"
        warnings.warn(message, NumericalWarning, stacklevel=4)
        found.update(_primal_pass(exact, targets, missed - wide))
    for group in grouped(wide - set(found), "copies"):
        found.update(solvers.dual(exact.narrowed(group[-1].width), targets, group))
    for group in grouped(requests - set(found), "copies"):
        found.update(solvers.orthogonal(exact.narrowed(group[-1].width), targets, group))
    return found


def _dual_is_cheaper(group: list[Request], samples: int) -> bool:
    """Compare operations: the dual form factorises once for each request, the primal once for each ridge."""
    rows, width, ridges = (samples * group[0].copies, group[-1].width, len({request.ridge for request in group}))
    return rows**2 * width + len(group) * rows**3 / 3 < rows * width**2 + ridges * width**3 / 3


def _primal_pass(design: Design, targets: Targets, requests: set[Request]) -> solvers.Solutions:
    """Stream the copies once, and solve whenever as many as a request wants have gone by."""
    if not requests:
        return
    design = design.narrowed(max(request.width for request in requests))
    groups, outputs = grouped(requests, "copies"), targets.y.shape[1]
    solves = [(each[0].ridge, len(each) * outputs) for group in groups for each in grouped(group, "ridge")]
    sums, done = Sums.empty(design.width, targets, is_worth_keeping(design, groups[-1][0].copies, solves)), 0
    for group in groups:
        sums.add_copies(design, targets, done, int(group[0].copies))
        done = int(group[0].copies)
        found = list(solvers.primal(sums, group))
        if sums.kept is not None and len(found) < len(group):
            sums.redo_in_float64()
            found = list(solvers.primal(sums, group))
        yield from found
