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
    """Return the row numbers of the samples that repeat, as one matrix for each number n of occurrences.

    Each matrix is (samples that occur n times, n), so that one line holds the rows of one sample.
    """
    if repeats is None:
        return []
    order = np.argsort(repeats.labels, kind="stable")  # which puts the rows of each sample next to each other
    counts = repeats.row_counts[repeats.labels[order]]  # how often each of those rows' samples occurs
    return [torch.from_numpy(order[counts == n].reshape(-1, n)).to(device) for n in np.unique(counts[counts > 1])]


def training_means(targets: Targets, repeats: Units | None) -> Tensor:
    """Return for each sample the ``centre`` of the targets without that sample and its ``repeats``."""
    centred, centre = targets.centred()
    if not targets.intercept:
        return centre.expand_as(targets.y)
    weights = targets.sample_weights[:, None].clone()  # of each row, and then of all rows that leave with it
    sums = weights * centred.y
    for rows in _repeated_rows(repeats, weights.device):
        weights[rows], sums[rows] = weights[rows].sum(1, keepdim=True), sums[rows].sum(1, keepdim=True)
    return centre - sums / (targets.sample_weights.sum() - weights)


def rank_one(
    design: Design, targets: Targets, copies: float, in_float32: bool = False, repeats: Units | None = None
) -> Predictor:
    """Return a leave-one-sample-out predictor that leaves out only the mean of each sample's copies.

    Its cost for each ridge does not depend on the number of copies. ``in_float32`` makes the copies in float32.
    Rows that ``repeats`` marks as the same sample are left out together.

    A sample's prediction is the full fit's output, minus influence(tested)/(1 - influence(means)) times its residual.
    ``means`` are the mean features that it trains with, and ``tested`` the features from which it is predicted. Both
    are rotated to a basis in which A is diagonal at every ridge.
    """
    design = design.in_float64()
    targets, y_centre = targets.centred()
    mean_features = targets.y.new_zeros(len(design.x), design.width)
    sums = Sums.of(design, targets, copies, means=mean_features, in_float32=in_float32)
    bases, weights = DiagonalBases(sums), targets.row_weights(copies=1)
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
        """Return each sample's prediction by the fit without it, as (ridges, samples, outputs)."""
        sums.check_precise_enough(ridges)
        basis = bases.for_ridges(ridges)
        inverses = basis.inverses(ridges).T  # the diagonal of A⁻¹, as (width, ridges)
        means, tested = rotated_means(basis), rotated_held_out(basis, inputs)
        readouts = (inverses[:, :, None] * basis.rhs[:, None]).flatten(1)  # (width, ridges × outputs)

        def outputs(rows: Tensor) -> Tensor:
            """Return the outputs of the fit on all samples, as (samples, ridges, outputs)."""
            return product(rows, readouts).view(len(rows), len(ridges), -1)

        def influence(rows: Tensor) -> Tensor:
            """Return how much each sample's target moves the output at that sample's row, as (samples, ridges)."""
            return weights[:, None] * (product(rows * means, inverses) + basis.intercept_term)

        residuals = targets.y[:, None] - outputs(means)
        corrections = (influence(tested) / (1 - influence(means)))[..., None] * residuals
        # Samples that repeat get the same formula, with a matrix over their repeats in place of each influence.
        for rows in repeated_rows:  # (samples, repeats)
            row_weights, their_means = weights[rows][:, None], means[rows]
            both = torch.cat([their_means, tested[rows]], 1)
            for ridge_index, inverse in enumerate(inverses.T):
                influences = row_weights * (both @ (their_means * inverse).mT + basis.intercept_term)
                on_means, on_tested = influences.chunk(2, 1)
                corrections[rows, ridge_index] = on_tested @ _left_out_residuals(on_means, residuals[rows, ridge_index])
        return (outputs(tested) - corrections).transpose(0, 1) + y_centre

    return predict


def in_the_dual(design: Design, targets: Targets, copies: float, repeats: Units | None = None) -> Predictor:
    """Return the same predictor as ``rank_one``, for a design that ``is_wide``, from a kernel over the samples.

    With the kernel K, the residuals are (K + I)⁻¹y, and the outputs are cross·residuals, where ``cross`` is the kernel
    between the tested features and the training rows. Leaving sample i out subtracts influence_ii/(K + I)⁻¹_ii times
    its residual. A ridge that is too small for the kernel is left to ``rank_one``.
    """
    design = design.in_float64()
    problem, held_out = WideProblem(design, targets), _held_out_features(design)
    repeated_rows = _repeated_rows(repeats, design.x.device)
    through_intercept = problem.root_weights.T if targets.intercept else 0.0  # each target's influence on all outputs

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
            for rows in repeated_rows:  # the same formula, with the matrices' blocks over the repeats of each sample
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
    # How much each copy's target moves each output. The last row of this and of ``outputs`` is for the prediction.
    hat = row_weights * (scaled @ rows[:, :-1].mT + basis.intercept_term)
    correction = hat[:, -1:] @ _left_out_residuals(hat[:, :-1], y - outputs[:, :-1])
    return outputs[:, -1] - correction[:, 0]


def exact(design: Design, targets: Targets, copies: float) -> Predictor:
    """Return a predictor that leaves out one sample with all of its copies, exactly and in float64."""
    design = design.in_float64()
    targets, y_centre = targets.centred()
    count = int(design.distinct_copies(copies))
    bases, row_weights = DiagonalBases(Sums.of(design, targets, count)), targets.row_weights(count)
    samples_at_once = max(1, _CACHED_ENTRIES // (count * design.width)) if design.x.device.type == "cpu" else BLOCK
    held_out = _held_out_features(design)

    def predict(ridges: Sequence[float], inputs: HeldOutInputs = CLEAN) -> Tensor:
        basis = bases.for_ridges(ridges)
        inverses, features, predictions = basis.inverses(ridges), held_out(inputs), []
        for samples in design.spans(BLOCK):
            rows = basis.rotated(design.copier(samples)(slice(0, count))).transpose(0, 1)  # (samples, copies, width)
            tested = rows if inputs.are_the_rows_of(design) else basis.rotated(features.of(samples))[:, None]
            block = torch.cat([rows, tested], 1)
            y, weights = targets.y[samples, None], row_weights[samples, None, None]
            for start in range(0, len(y), samples_at_once):  # so few that their rows stay in the cache for all ridges
                few = slice(start, start + samples_at_once)
                of_few = block[few], y[few], weights[few]
                predictions.append(torch.stack([_exact_predictions(basis, inverse, *of_few) for inverse in inverses]))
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
    if augmentation is not None and augmentation.needs_labels:  # then a sample's label is in every other one's copies
        return None
    if augmentation is not None and asked != "rank_one":  # without copies, the two forms are the same
        can_be_exact = copies <= MOST_EXACT_COPIES and most_repeats == 1
        if asked == "exact" or not has_known_distribution(augmentation):
            return "exact" if can_be_exact else None
        if prefers_exact and can_be_exact:
            return "exact"
    return "rank_one" if most_repeats <= MOST_REPEATS else None
