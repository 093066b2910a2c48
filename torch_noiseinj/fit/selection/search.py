"""Choosing a strength and a ridge by cross-validation over samples, never over copies."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torch_noiseinj._util.checks import Array
from torch_noiseinj.augment import Augmentation, check_augmentation
from torch_noiseinj.errors import NumericalError, NumericalWarning
from torch_noiseinj.fit.averaging.held_out import CLEAN, HeldOutInputs
from torch_noiseinj.fit.closed_form.path import has_closed_form
from torch_noiseinj.fit.closed_form.sums import Float32TooCoarseError, gains_from_float32
from torch_noiseinj.fit.closed_form.wide import is_wide
from torch_noiseinj.fit.memory import check_width_fits, selection_bytes
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.labelled import classes_of
from torch_noiseinj.fit.rows.moments import has_limit, is_linear
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.selection import leave_one_out, ridge_search
from torch_noiseinj.fit.selection.calibration import Calibration
from torch_noiseinj.fit.selection.folds import Folds, by_folds
from torch_noiseinj.fit.selection.judge import HeldOutJudge, Validation
from torch_noiseinj.fit.selection.leave_one_out import Predictor, usable_form
from torch_noiseinj.fit.selection.nested import Nested, nested
from torch_noiseinj.fit.selection.ridge_search import Outcome, Scored, best_of
from torch_noiseinj.losses import SQUARED, Loss
from torch_noiseinj.metrics import class_index
from torch_noiseinj.samples.partitions import IN_TIME_ORDER, LEAVE_ONE_OUT, Units

# With so many rows for each feature, more copies change the cross-validated error at a useful strength by under 1%.
_ENOUGH_ROWS, _FEWEST_COPIES = 20, 4


class Selection(NamedTuple):
    """The candidate that cross-validation chose, and the scores of all candidates."""

    row: int  # the position of the chosen augmentation
    ridge: float
    score: float  # of the chosen candidate. As the best of many it is too good, which ``nested`` is not
    calibration: Calibration | None  # by which a tuned classifier predicts
    nested: Nested
    constant_costs: Array  # of predicting a constant, to compare with ``nested.costs``
    scores: Array  # (augmentations tried, ridges), with NaN for a candidate that dropped out or was not tried
    losses: Array  # (augmentations tried, ridges, outputs), with NaN in the same places
    nested_by_row: dict[int, Nested]  # of each augmentation that has a result, with its ridge tuned
    scheme: str  # how samples were held out, such as "5-fold by group"

    @classmethod
    def of(
        cls,
        chosen_index: int,
        best: Scored,
        by_augmentation: dict[int, list[Scored]],
        grid: Sequence[Sequence[Outcome]],
        judge: HeldOutJudge,
        scheme: str,
    ) -> "Selection":
        """Describe the choice of ``best``, whose augmentation has the position ``chosen_index``.

        ``by_augmentation`` has all scores that it was chosen among, by their augmentation's position. ``grid`` has the
        outcome of each augmentation and each listed ridge.
        """
        scores = np.full((len(grid), len(grid[0])), np.nan)
        losses = np.full((*scores.shape, len(best.losses)), np.nan)
        for line, column in np.ndindex(scores.shape):
            if isinstance(outcome := grid[line][column], Scored):
                scores[line, column], losses[line, column] = outcome.score, outcome.losses
        kept_shares = judge.jackknife.kept_shares
        return cls(
            row=chosen_index,
            ridge=best.ridge,
            score=best.score,
            calibration=best.calibration,
            nested=nested([each for scored in by_augmentation.values() for each in scored], kept_shares),
            constant_costs=judge.constant_costs,
            scores=scores,
            losses=losses,
            nested_by_row={index: nested(scored, kept_shares) for index, scored in by_augmentation.items()},
            scheme=scheme,
        )


class _Scheme(NamedTuple):
    """A way to hold samples out: by folds, or one at a time."""

    name: str
    predictor: Callable[[Design, bool], Predictor]  # from a design, and whether its copies may be made in float32
    scored_samples: np.ndarray  # those that get a prediction
    training_means: Tensor  # for each sample, the ``centre`` of the targets from which it is predicted


def _copies_for_ranking(design: Design, copies: float) -> float:
    """Return a number of copies on which least squares scores about as on that many ``copies``, but more quickly.

    If they are more than enough, that is their limit, or else just enough of them. The limit of input noise in a
    nonlinear layer is a series, which takes as long as 20 copies, and with few inputs far longer.
    """
    enough = max(math.ceil(_ENOUGH_ROWS * design.width / len(design.x)), _FEWEST_COPIES)
    if copies < enough or (augmentation := design.augmentation) is None:
        return copies
    is_series = augmentation.stage == "input" and not is_linear(design.features)
    return math.inf if has_limit(design.features, augmentation) and not is_series else enough


def _fold_scheme(targets: Targets, copies: float, validation: Validation, loss: Loss, seed: int) -> _Scheme:
    """Divide the samples into folds, which keep groups and repeats whole, and follow the time order if there is one."""
    units = validation.units or Units(np.arange(len(targets.y)))
    classes = class_index(targets.y).cpu().numpy() if validation.metric.task == "classification" else None
    if validation.has_one_part:
        folds = Folds.with_one_validation_part(units, seed)
    else:
        folds = Folds.of(units, validation.folds, seed, classes)
    if len(folds.parts) < 2:
        raise ValueError(
            "cross-validation has nothing to hold out: repeats of a sample must stay in one fold, and that leaves only "
            "one fold. Give more distinct samples"
        )
    name = f"{len(folds.scored)}-fold"
    if validation.units is not None and not units.are_repeats:
        name += IN_TIME_ORDER if units.timed else " by group"
    scored_samples = np.sort(np.concatenate([folds.parts[fold] for fold in folds.scored]))

    def predictor(design: Design, in_float32: bool) -> Predictor:
        is_rough = in_float32 and has_closed_form(design, loss)
        used_copies = _copies_for_ranking(design, copies) if is_rough else copies
        return by_folds(design, targets, used_copies, folds, loss, in_float32)

    return _Scheme(name, predictor, scored_samples, folds.training_means(targets))


def _leave_one_out_scheme(targets: Targets, copies: float, ridges: Sequence[float], validation: Validation) -> _Scheme:
    """Return the scheme that leaves out one sample at a time, in whichever form suits each augmentation."""

    def predictor(design: Design, in_float32: bool) -> Predictor:
        prefers_exact = len(ridges) == 1 and len(design.x) < leave_one_out.FEW_SAMPLES
        form = usable_form(validation.form, design.augmentation, copies, validation.most_repeats, prefers_exact)
        if form == "exact":
            return leave_one_out.exact(design, targets, copies)
        if is_wide(design, copies):
            return leave_one_out.in_the_dual(design, targets, copies, validation.units)
        used_copies = _copies_for_ranking(design, copies) if in_float32 else copies
        return leave_one_out.rank_one(design, targets, used_copies, in_float32, validation.units)

    training_means = leave_one_out.training_means(targets, validation.units)
    return _Scheme(LEAVE_ONE_OUT, predictor, np.arange(len(targets.y)), training_means)


def _predictor_with_fallback(scheme: _Scheme, design: Design, in_float32: bool) -> Predictor:
    """Return the scheme's predictor. If it starts ``in_float32``, it changes to float64 once a ridge is too small."""
    current = scheme.predictor(design, in_float32)

    def predict(ridges: Sequence[float], inputs: HeldOutInputs = CLEAN) -> Tensor:
        nonlocal current
        try:
            return current(ridges, inputs)
        except Float32TooCoarseError:
            current = scheme.predictor(design, False)
            return current(ridges, inputs)

    return predict


def _check_enough_samples(samples: int, validation: Validation) -> None:
    """Raise ``ValueError`` if there are too few samples, or too few groups or times, to cross-validate."""
    least_samples = validation.folds or 2
    if samples < least_samples:
        raise ValueError(f"cross-validation needs at least {least_samples} samples, got n_samples={samples}")
    if (units := validation.units) is None:
        return
    # In time order, the earliest part is only trained on, and comes on top of the folds.
    unscored = 1 if units.timed else 0
    least_units = validation.folds + unscored if validation.folds else 2
    if units.size < least_units:
        raise ValueError(f"cross-validation needs at least {least_units} {units.noun} for training, got {units.size}")


class _Scoreboard:
    """Collects the held-out scores of one augmentation after another, at every ridge, and picks the best."""

    def __init__(
        self, judge: HeldOutJudge, ridges: Sequence[float], validation: Validation, scheme: str, fits_each_ridge: bool
    ) -> None:
        self.judge, self.ridges, self.validation, self.scheme = judge, ridges, validation, scheme
        self.fits_each_ridge = fits_each_ridge  # whether each ridge costs a fit of its own, as under L-BFGS
        self.outcomes: list[list[Outcome]] = []  # for each augmentation, at each of the listed ridges
        self.candidates: dict[int, list[Scored]] = {}  # by augmentation: those with a score, also beyond the list

    def _judge(self, ridges: Sequence[float], predictions: Tensor) -> list[Scored]:
        """Score each ridge by its held-out ``predictions``: on all samples, and again without each block of them."""
        return self.judge(ridges, predictions[:, self.judge.samples])

    @property
    def finalists(self) -> list[Scored]:
        """The score of each augmentation at its best ridge."""
        return [scored[best_of(scored)] for scored in self.candidates.values()]

    @property
    def is_settled(self) -> bool:
        """Whether stronger augmentations need not be tried.

        That holds once the last ``patience`` strengths lost to an earlier one, with a loss that rose at each of them.
        """
        patience, finalists = self.validation.patience, self.finalists
        some_have_no_score = len(finalists) < len(self.outcomes)
        if patience is None or some_have_no_score:
            return False
        return ridge_search.has_passed_the_best(finalists, patience)

    def enter(self, predict: Predictor) -> None:
        """Score the next augmentation, whose held-out predictions come from ``predict``, at the listed ridges.

        Where each ridge costs a fit, only those near the previous augmentation's best ridge are tried. If the best
        ridge is at an end of the list, further ones may be tried. A ridge that is too small to leave one sample out
        raises its ``NumericalError`` if the caller can fall back to folds.
        """
        outcomes: list[Outcome]
        if self.fits_each_ridge and (patience := self.validation.patience):
            last_best = self.finalists[-1].ridge if self.candidates else None
            outcomes = ridge_search.ridges_around_the_best(predict, self._judge, self.ridges, last_best, patience)
        else:
            outcomes = [*ridge_search.scored_ridges(predict, self._judge, self.ridges)]
        scored = [outcome for outcome in outcomes if isinstance(outcome, Scored)]
        errors = [outcome for outcome in outcomes if isinstance(outcome, NumericalError)]
        can_fall_back = self.validation.falls_back and self.scheme == LEAVE_ONE_OUT
        if errors and can_fall_back:
            raise errors[0]
        if scored:
            if self.validation.extends and len(self.ridges) > 1:
                scored += ridge_search.beyond_the_ends(predict, self._judge, scored, self.validation.ridge_unit)
            self.candidates[len(self.outcomes)] = scored
        self.outcomes.append(outcomes)

    def _report_failures(self) -> None:
        """Warn if some candidates could not be scored, and raise their ``NumericalError`` if none could."""
        failures: dict[float, NumericalError] = {}  # by ridge. The one at the largest ridge is reported
        for outcomes in self.outcomes:
            for ridge, outcome in zip(self.ridges, outcomes, strict=True):
                if isinstance(outcome, NumericalError):
                    failures[ridge] = outcome
        if not self.candidates:
            raise failures[max(failures)]
        if failures:
            message = (
                "tuning chose among fewer candidates, because some could not be fitted accurately and dropped out: "
                f"{failures[max(failures)]}"
            )
            warnings.warn(message, NumericalWarning, stacklevel=3)

    def result(self) -> Selection:
        """Return the best candidate so far, with the scores of all."""
        self._report_failures()
        finalists = self.finalists
        winner = best_of(finalists)
        index = list(self.candidates)[winner]  # of its augmentation among all, since some may have no score
        return Selection.of(index, finalists[winner], self.candidates, self.outcomes, self.judge, self.scheme)


def select(
    design: Design,
    targets: Targets,
    augmentations: Sequence[Augmentation | None],
    ridges: Sequence[float],
    copies: float,
    validation: Validation,
    loss: Loss = SQUARED,
    inputs: Sequence[HeldOutInputs] = (CLEAN,),
    plain_predictors: dict[str, Predictor] | None = None,
) -> list[Selection]:
    """Choose the augmentation and the ridge with the best held-out score, once for each of the ``inputs``.

    Held-out samples are predicted from those inputs, which may be corrupted, and may be averaged over copies.
    ``plain_predictors`` is a cache: calls that differ only in their candidates can pass the same dict, and then fit
    plain ridge only once.

    All candidates are held out in the same way: one sample at a time, unless the validation ``needs_folds``.
    """
    _check_enough_samples(len(design.x), validation)
    candidates = [replace(design, augmentation=check_augmentation(augmentation)) for augmentation in augmentations]
    if any(candidate.needs_labels for candidate in candidates):
        classes_of(targets)  # which refuses targets that do not suit
    if is_closed_form := has_closed_form(design, loss):
        in_dual_form = all(is_wide(each, copies) or each.needs_labels for each in candidates)
        size = design.size(copies)._replace(is_wide=in_dual_form and len(design.x) < design.width)
        check_width_fits(selection_bytes(size, validation.folds), size)
    cache = {} if plain_predictors is None else plain_predictors

    def predictor(scheme: _Scheme, candidate: Design) -> Predictor:
        """Return the candidate's predictor. That of plain ridge comes from the cache."""
        in_float32 = validation.in_float32 and (not is_closed_form or gains_from_float32(candidate, copies))
        if candidate.is_augmented:
            return _predictor_with_fallback(scheme, candidate, in_float32)
        if scheme.name not in cache:
            cache[scheme.name] = scheme.predictor(candidate, in_float32)
        return cache[scheme.name]

    def compare_by(scheme: _Scheme) -> list[Selection]:
        """Score the candidates in turn, on one scoreboard for each of the ``inputs``, until all boards are settled."""
        judge = HeldOutJudge(targets, scheme.scored_samples, scheme.training_means, validation, loss, design.seed)
        boards = [_Scoreboard(judge, ridges, validation, scheme.name, not is_closed_form) for _ in inputs]
        for candidate in candidates:
            if all(board.is_settled for board in boards):
                break
            predict = predictor(scheme, candidate)
            for board, board_inputs in zip(boards, inputs, strict=True):
                if not board.is_settled:
                    board.enter(functools.partial(predict, inputs=board_inputs))
            del predict  # it may hold all copies, which must be freed before the next candidate makes its own
        return [board.result() for board in boards]

    applied = [candidate.augmentation for candidate in candidates]
    if not validation.needs_folds(is_closed_form, len(design.x), validation.most_repeats, applied, copies, ridges):
        try:
            return compare_by(_leave_one_out_scheme(targets, copies, ridges, validation))
        except NumericalError:
            if not validation.falls_back:
                raise
    return compare_by(_fold_scheme(targets, copies, validation, loss, design.seed))
