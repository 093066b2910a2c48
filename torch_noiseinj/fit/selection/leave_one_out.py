"""Leave-one-sample-out predictions, for a whole ridge path from one eigendecomposition.

Leaving out one row would keep that sample's other copies in the training set. Here a sample's label leaves with all
of its copies X_i, and the sample is scored on its clean features, or on their mean over fresh copies. With
A = XᵀX + nℓλI and residuals e_i, exactly

    w_without_i = w - A⁻¹X_iᵀ (I - X_i A⁻¹ X_iᵀ)⁻¹ e_i.

The objective is least squares on each sample's mean features, plus a penalty from the scatter of its copies, which
holds no label. The rank-one form leaves out the mean alone and keeps the scatter, so that X_i is a single row. A
sample that repeats leaves with its repeats, and X_i then has the mean of each of them.

The penalty nℓλ stays as it is, so both equal a refit on n - 1 samples with ridge λ·n/(n - 1).
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.products import product
from torch_noiseinj._util.streams import Stream
from torch_noiseinj.augment import Augmentation
from torch_noiseinj.augment.base import has_known_distribution
from torch_noiseinj.fit.averaging.held_out import CLEAN, HeldOutFeatures, HeldOutInputs
from torch_noiseinj.fit.closed_form.diagonal_basis import DiagonalBases, DiagonalBasis
from torch_noiseinj.fit.closed_form.factorisations import LAST_RESORT_BOUND
from torch_noiseinj.fit.closed_form.sums import Sums
from torch_noiseinj.fit.closed_form.wide import WideProblem
from torch_noiseinj.fit.memory import check_width_fits, selection_bytes
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.sizes import BLOCK, MOST_EXACT_COPIES
from torch_noiseinj.samples.partitions import Units

FORMS = ("auto", "rank_one", "exact")
MOST_REPEATS = 128  # the rank-one form solves a system of this size for each repeated sample and ridge
# With fewer samples, the rank-one form can be too hopeful by 5% or more at a ridge far below the best one. At the best
# ridge it is not, so this matters only where the ridge is fixed.
FEW_SAMPLES = 300
_CACHED_ENTRIES = 2**18  # of rows, which stay in the processor's cache while the exact form goes through the ridges


class Predictor(Protocol):
    def __call__(self, ridges: Sequence[float], inputs: HeldOutInputs = CLEAN) -> Tensor:
        """Predict each sample from its ``inputs`` by a fit that has not seen it, as (ridges, samples, outputs)."""


def _held_out_features(design: Design) -> Callable[[HeldOutInputs], HeldOutFeatures]:
    """Return a function from a predictor's inputs to their features. It keeps the last ones, for further ridges."""
    return functools.lru_cache(1)(lambda inputs: inputs.features(design, (Stream.TRAIN,), keeps=True))


def _repeated_rows(repeats: Units | None, device: torch.device) -> list[Tensor]:
    """Return the row numbers of duplicates: a matrix for those that occur twice, one for three times, and so on.

    Each line of a matrix holds the rows of one sample.
    """
    if repeats is None:
        return []
    order = np.argsort(repeats.labels, kind="stable")
    counts = repeats.row_counts[repeats.labels[order]]
    return [torch.from_numpy(order[counts == n].reshape(-1, n)).to(device) for n in np.unique(counts[counts > 1])]


def rank_one(
    design: Design, targets: Targets, copies: float, in_float32: bool = False, repeats: Units | None = None
) -> Predictor:
    """Return a leave-one-sample-out predictor that leaves out only the mean of each sample's copies.

    Its cost for each ridge does not depend on the number of copies. ``in_float32`` makes the copies in float32.
    Rows that ``repeats`` marks as the same sample are left out together.
    """
    design, (targets, y_centre) = design.in_float64(), targets.centred()
    mean_features = targets.y.new_zeros(len(design.x), design.width)
    sums = Sums.of(design, targets, copies, means=mean_features, in_float32=in_float32)
    bases, weights = DiagonalBases(sums), targets.row_weights(1)
    repeated_rows, held_out = _repeated_rows(repeats, mean_features.device), _held_out_features(design)

    @functools.lru_cache(1)
    def rotated_means(basis: DiagonalBasis) -> Tensor:
        return basis.rotated(mean_features)

    @functools.lru_cache(1)
    def rotated_held_out(basis: DiagonalBasis, inputs: HeldOutInputs) -> Tensor:
        if inputs.are_the_rows_of(design):
            return rotated_means(basis)
        return basis.rotated(held_out(inputs).all())

    def predict(ridges: Sequence[float], inputs: HeldOutInputs = CLEAN) -> Tensor:
        sums.check_precise_enough(ridges)
        basis = bases.for_ridges(ridges)
        inverses, means, tested = basis.inverses(ridges).T, rotated_means(basis), rotated_held_out(basis, inputs)
        readouts = (inverses[:, :, None] * basis.rhs[:, None]).flatten(1)

        def outputs(rows: Tensor) -> Tensor:
            """Return the outputs of the fit on all samples, as (samples, ridges, outputs)."""
            return product(rows, readouts).view(len(rows), len(ridges), -1)

        def influence(rows: Tensor) -> Tensor:
            """Return how much each sample's target moves the output at that sample's row, as (samples, ridges)."""
            return weights[:, None] * (product(rows * means, inverses) + basis.intercept_term)

        residuals = targets.y[:, None] - outputs(means)
        corrections = (influence(tested) / (1 - influence(means)))[..., None] * residuals
        for rows, (ridge, inverse) in itertools.product(repeated_rows, enumerate(inverses.T)):
            # The same formula, with a matrix over the repeats of a sample in place of each number.
            scaled, row_weights = (means[rows] * inverse).mT, weights[rows][:, None]
            on_means = row_weights * (means[rows] @ scaled + basis.intercept_term)
            on_tested = row_weights * (tested[rows] @ scaled + basis.intercept_term)
            corrections[rows, ridge] = on_tested @ _left_out_residuals(on_means, residuals[rows, ridge])
        return (outputs(tested) - corrections).transpose(0, 1) + y_centre

    return predict


def in_the_dual(design: Design, targets: Targets, copies: float, repeats: Units | None = None) -> Predictor:
    """Return the same predictor as ``rank_one``, for a design that ``is_wide``, from a kernel over the samples.

    A ridge that is too small for the kernel is left to ``rank_one``.
    """
    design = design.in_float64()
    problem, held_out = WideProblem(design, targets), _held_out_features(design)
    repeated_rows = _repeated_rows(repeats, design.x.device)
    through_intercept = problem.root_weights.T if targets.intercept else 0.0

    @functools.cache
    def primal() -> Predictor:
        check_width_fits(selection_bytes(design.size(copies), None), design.size(copies))
        return rank_one(design, targets, copies, repeats=repeats)

    def predict(ridges: Sequence[float], inputs: HeldOutInputs = CLEAN) -> Tensor:
        tested, predictions = held_out(inputs).all() - problem.x_mean, []
        for ridge in ridges:
            if (kernel := problem.kernel(ridge, LAST_RESORT_BOUND)) is None:
                return primal()(ridges, inputs)
            cross, residuals = tested @ kernel.scaled_rows.T, kernel.coefficients
            influence = cross @ kernel.inverse + through_intercept  # of each weighted target, on each tested output
            # The kernel's inverse is I minus the hat matrix.
            corrections = (influence.diagonal() / kernel.inverse.diagonal())[:, None] * residuals
            for rows in repeated_rows:
                blocks = rows[:, :, None], rows[:, None, :]
                left_out = torch.linalg.solve_ex(kernel.inverse[blocks], residuals[rows]).result
                corrections[rows] = influence[blocks] @ left_out
            predictions.append(cross @ residuals - corrections)
        return torch.stack(predictions) + problem.y_mean

    return predict


def _left_out_residuals(hat: Tensor, residuals: Tensor) -> Tensor:
    """Return (I - hat)⁻¹·residuals: the residuals of a group of rows under the fit that leaves that group out.

    ``hat`` is the group's block of the hat matrix. Both arguments have a leading axis of groups.
    """
    identity = torch.eye(hat.shape[-1], dtype=hat.dtype, device=hat.device)
    return torch.linalg.solve_ex(identity - hat, residuals).result


def _exact_predictions(basis: DiagonalBasis, inverse: Tensor, rows: Tensor, y: Tensor, row_weights: Tensor) -> Tensor:
    """Predict each of some samples by the fit without any of its copies, at one ridge. Return (samples, outputs).

    ``rows`` is (samples, copies + 1, width) in the ``basis``: each sample's copies, followed by the features from which
    it is predicted. ``inverse`` is the diagonal of A⁻¹ at that ridge.
    """
    scaled = rows * inverse
    outputs = scaled @ basis.rhs
    hat = row_weights * (scaled @ rows[:, :-1].mT + basis.intercept_term)
    correction = hat[:, -1:] @ _left_out_residuals(hat[:, :-1], y - outputs[:, :-1])
    return outputs[:, -1] - correction[:, 0]


def exact(design: Design, targets: Targets, copies: float) -> Predictor:
    """Return a predictor that leaves out one sample with all of its copies, exactly and in float64."""
    design, (targets, y_centre) = design.in_float64(), targets.centred()
    count = int(design.distinct_copies(copies))
    bases, row_weights = DiagonalBases(Sums.of(design, targets, count)), targets.row_weights(count)
    samples_at_once = max(1, _CACHED_ENTRIES // (count * design.width)) if design.x.device.type == "cpu" else BLOCK
    held_out = _held_out_features(design)

    def predict(ridges: Sequence[float], inputs: HeldOutInputs = CLEAN) -> Tensor:
        basis = bases.for_ridges(ridges)
        inverses, features, predictions = basis.inverses(ridges), held_out(inputs), []
        for samples in design.spans(BLOCK):
            rows = basis.rotated(design.copier(samples)(slice(0, count))).transpose(0, 1)
            tested = rows if inputs.are_the_rows_of(design) else basis.rotated(features.of(samples))[:, None]
            block = torch.cat([rows, tested], 1), targets.y[samples, None], row_weights[samples, None, None]
            for part in zip(*(tensor.split(samples_at_once) for tensor in block), strict=True):
                predictions.append(torch.stack([_exact_predictions(basis, inverse, *part) for inverse in inverses]))
        return torch.cat(predictions, 1) + y_centre

    return predict


def usable_form(
    asked: str, augmentation: Augmentation | None, copies: float, most_repeats: int, prefers_exact: bool = False
) -> str | None:
    """Decide how to leave one sample out: ``"rank_one"``, ``"exact"``, or ``None`` if folds are much cheaper.

    ``asked`` is one of the ``FORMS``, and ``most_repeats`` is the number of rows of the most repeated sample. With
    ``prefers_exact``, ``"auto"`` takes the exact form wherever it can.

    The rank-one form is accurate where the copies scatter evenly around their mean, as under the noises and dropouts
    that declare their distribution. Under other augmentations, such as rotations, some copies are the clean sample or
    lie near it. The scatter that stays in the fit then tells where the held-out sample is, and the estimate is too low.
    """
    if augmentation is not None and asked != "rank_one":  # without copies, the two forms are the same
        can_be_exact = copies <= MOST_EXACT_COPIES and most_repeats == 1
        if asked == "exact" or not has_known_distribution(augmentation):
            return "exact" if can_be_exact else None
        if prefers_exact and can_be_exact:
            return "exact"
    return "rank_one" if most_repeats <= MOST_REPEATS else None
