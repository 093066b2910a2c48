"""Choosing a strength and a ridge by cross-validation over samples, never over copies."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.checks import Array
from torch_noiseinj._util.memory import check_memory
from torch_noiseinj._util.streams import Stream, numpy_stream
from torch_noiseinj.augment import Augmentation, check_augmentation
from torch_noiseinj.errors import NumericalError, NumericalWarning
from torch_noiseinj.fit import leave_one_out
from torch_noiseinj.fit.design import Design, Targets
from torch_noiseinj.fit.folds import FOLDS, Folds, by_folds
from torch_noiseinj.fit.gram import TooRoughError, can_be_rough
from torch_noiseinj.fit.jackknife import Jackknife
from torch_noiseinj.fit.leave_one_out import MOST_COPIES, Predictor
from torch_noiseinj.fit.nested import NestedScore, nested_score
from torch_noiseinj.fit.path import memory_needed
from torch_noiseinj.fit.ridge_search import Scored, best_of, beyond_the_ends, scored_ridges
from torch_noiseinj.fit.solve import has_closed_form
from torch_noiseinj.losses import SQUARED, Loss
from torch_noiseinj.metrics import Metric, weighted_mean
from torch_noiseinj.samples.partitions import LEAVE_ONE_OUT, Units, jackknife_blocks


class Validation(NamedTuple):
    """How candidates are compared. Without ``folds``, groups or times, one sample is left out at a time."""

    metric: Metric
    folds: int | None = None
    weights: Tensor | None = None  # of the samples in the metric, if not those of the fit
    units: Units | None = None
    form: str = "auto"  # of leaving one out
    extends: bool = False  # whether a choice at an end of the ridges leads beyond them
    falls_back: bool = True  # to folds, if a ridge is too small to leave one out; or else that candidate drops out
    rough: bool = False  # whether the copies may be made in float32
    ridge_unit: float = 1.0  # the variance of the features, by which the search beyond the ridges is bounded
    patience: int | None = None  # for ascending strengths: how many in a row must be worse to end the search


class Selection(NamedTuple):
    row: int  # the position of the augmentation
    ridge: float
    score: float  # of the chosen candidate. As the best of many it is too good, which ``nested`` is not
    nested: NestedScore
    scores: Array  # (augmentations tried, ridges), with NaN for a candidate that dropped out
    losses: Array  # (augmentations tried, ridges, outputs), likewise
    nested_by_row: dict[int, NestedScore]  # of each augmentation that has a result, with its ridge tuned
    scheme: str


class _Scheme(NamedTuple):
    name: str
    predictor: Callable[[Design, bool], Predictor]  # with whether it is rough
    rows: np.ndarray  # the samples that get a prediction


def selection_memory(
    samples: int, inputs: int, width: int, copies: float, device: torch.device, folds: int | None
) -> float:
    """About how many bytes ``select`` takes at its peak."""
    rows = 3 * 256 * min(copies, MOST_COPIES) + (0 if folds else 4 * min(samples, leave_one_out.MOST_ROWS))
    return memory_needed(samples, inputs, width, math.inf, device) + 8 * width * (rows + (folds or FOLDS) * width)


def _fold_scheme(targets: Targets, copies: float, validation: Validation, loss: Loss, seed: int) -> _Scheme:
    units = validation.units or Units(np.arange(len(targets.y)))
    folds = Folds.of(units, validation.folds or min(FOLDS, units.size - units.timed), seed)
    if len(folds.parts) < 2:
        raise ValueError("cross-validation has nothing to hold out: all folds but one only repeat samples of that one")
    how = "" if validation.units is None or units.are_repeats else " in time order" if units.timed else " by group"
    rows = np.sort(np.concatenate([folds.parts[fold] for fold in folds.scored]))
    name = f"{len(folds.scored)}-fold{how}"
    return _Scheme(name, lambda each, rough: by_folds(each, targets, copies, folds, loss, rough), rows)


def _leave_one_out_form(design: Design, copies: float, ridges: Sequence[float], validation: Validation) -> str | None:
    """``None`` where folds must be used."""
    units = validation.units
    if validation.folds is not None or not (units is None or units.are_repeats):
        return None
    most_repeats = 1 if units is None else int(units.row_counts.max())
    prefers_exact = len(ridges) == 1 and len(design.x) < leave_one_out.FEW_SAMPLES
    return leave_one_out.usable_form(validation.form, design.augmentation, copies, most_repeats, prefers_exact)


def _leave_one_out_scheme(targets: Targets, copies: float, ridges: Sequence[float], validation: Validation) -> _Scheme:
    def predictor(design: Design, rough: bool) -> Predictor:
        if _leave_one_out_form(design, copies, ridges, validation) == "exact":
            return leave_one_out.exact(design, targets, copies)
        return leave_one_out.rank_one(design, targets, copies, rough, validation.units)

    return _Scheme(LEAVE_ONE_OUT, predictor, np.arange(len(targets.y)))


def _predictor(scheme: _Scheme, design: Design, rough: bool) -> Predictor:
    """A rough one is made again in float64 once a ridge is too small for it."""
    current = scheme.predictor(design, rough)

    def predict(ridges: Sequence[float], x: Tensor | None = None) -> Tensor:
        nonlocal current
        try:
            return current(ridges, x)
        except TooRoughError:
            current = scheme.predictor(design, False)
            return current(ridges, x)

    return predict


def _check_enough(samples: int, validation: Validation) -> None:
    units = validation.units
    least = validation.folds or 2
    if samples < least:
        raise ValueError(f"cross-validation needs at least {least} samples, got n_samples={samples}")
    if units is not None and units.size < (least := (validation.folds or 2 - units.timed) + units.timed):
        raise ValueError(f"cross-validation needs at least {least} {units.noun} for training, got {units.size}")


class _Contest:
    """The candidates' scores on one kind of held-out inputs."""

    def __init__(
        self, targets: Targets, ridges: Sequence[float], validation: Validation, scheme: _Scheme, loss: Loss, seed: int
    ) -> None:
        self.ridges, self.validation, self.scheme, self.loss = ridges, validation, scheme, loss
        self.rows = torch.from_numpy(scheme.rows).to(targets.y.device)
        weights = (targets.masses if validation.weights is None else validation.weights)[self.rows]
        units = (validation.units or Units(np.arange(len(targets.y)))).select(scheme.rows)
        blocks = jackknife_blocks(units, numpy_stream(seed, Stream.BLOCKS)) if len(scheme.rows) > 1 else []
        self.jackknife = Jackknife(targets.y[self.rows], weights, blocks)
        self.entries: list[list[Scored | NumericalError]] = []  # for each augmentation, at each of the listed ridges
        self.candidates: dict[int, list[Scored]] = {}  # by augmentation: those with a score, also beyond the list

    def _judge(self, ridges: Sequence[float], predictions: Tensor) -> list[Scored]:
        metric, jackknife, outputs = self.validation.metric, self.jackknife, predictions[:, self.rows]
        # For each ridge and each set of samples, its score and then each output's loss. They leave the device together.
        scores = torch.stack([jackknife.scores(metric, each) for each in self.loss.comparable(outputs)])
        losses = torch.stack([weighted_mean(each, jackknife.weights) for each in self.loss.value(outputs, jackknife.y)])
        tables = torch.cat([scores[..., None], losses], -1).cpu().numpy()
        sign = -1 if metric.higher_is_better else 1
        return [
            Scored(ridge, float(table[0, 0]), sign, table[0, 1:], table[1:, 0], table[1:, 1:].mean(1))
            for ridge, table in zip(ridges, tables, strict=True)
        ]

    @property
    def finalists(self) -> list[Scored]:
        """Each augmentation at its best ridge."""
        return [scored[best_of(scored)] for scored in self.candidates.values()]

    @property
    def is_settled(self) -> bool:
        """Whether the last strengths lost to an earlier one, each with a higher loss than the one before it."""
        patience, finalists = self.validation.patience, self.finalists
        if patience is None or len(finalists) <= patience or len(finalists) < len(self.entries):
            return False
        losses = [each.losses.mean() for each in finalists[-patience - 1 :]]
        return best_of(finalists) < len(finalists) - patience and bool((np.diff(losses) > 0).all())

    def enter(self, predict: Predictor) -> None:
        """Score the next augmentation at every ridge."""
        found = scored_ridges(predict, self._judge, self.ridges)
        scored = [each for each in found if isinstance(each, Scored)]
        if len(scored) < len(found) and self.validation.falls_back and self.scheme.name == LEAVE_ONE_OUT:
            raise next(each for each in found if isinstance(each, NumericalError))
        if scored:
            if self.validation.extends and len(self.ridges) > 1:
                scored += beyond_the_ends(predict, self._judge, scored, self.validation.ridge_unit)
            self.candidates[len(self.entries)] = scored
        self.entries.append(found)

    def result(self) -> Selection:
        scores = np.full((len(self.entries), len(self.ridges)), np.nan)
        losses = np.full((*scores.shape, self.jackknife.y.shape[1]), np.nan)
        failures: dict[float, NumericalError] = {}
        for row, column in np.ndindex(scores.shape):
            if isinstance(each := self.entries[row][column], Scored):
                scores[row, column], losses[row, column] = each.score, each.losses
            else:
                failures[self.ridges[column]] = each
        if not self.candidates:
            raise failures[max(failures)]
        if failures:
            message = f"some candidates are too ill-conditioned, and dropped out: {failures[max(failures)]}"
            warnings.warn(message, NumericalWarning, stacklevel=2)

        finalists, kept_shares = self.finalists, self.jackknife.kept_shares
        row, best = list(zip(self.candidates, finalists, strict=True))[best_of(finalists)]
        nested = nested_score([each for scored in self.candidates.values() for each in scored], kept_shares)
        by_row = {index: nested_score(scored, kept_shares) for index, scored in self.candidates.items()}
        return Selection(row, best.ridge, best.score, nested, scores, losses, by_row, self.scheme.name)


def select(
    design: Design,
    targets: Targets,
    augmentations: Sequence[Augmentation | None],
    ridges: Sequence[float],
    copies: float,
    validation: Validation,
    loss: Loss = SQUARED,
    inputs: Sequence[Tensor | None] = (None,),
    shared: dict[str, Predictor] | None = None,
) -> list[Selection]:
    """For each of the ``inputs``, the candidate with the best held-out score. All candidates share one scheme.

    Held-out samples are predicted from those inputs, which may be corrupted; ``None`` is the clean ones. Calls that
    differ only in their candidates can pass one ``shared``, and then fit the plain features once.

    Folds take the place of leaving one sample out where that has no usable closed form: for another loss, sparse
    inputs, groups or times, and where ``leave_one_out.usable_form`` finds none.
    """
    samples = len(design.x)
    _check_enough(samples, validation)
    if is_closed := has_closed_form(design, loss):
        needed = selection_memory(samples, design.x.shape[1], design.width, copies, design.x.device, validation.folds)
        check_memory(needed, design.x.device, f"lower num_features={design.width}")
    designs = [replace(design, augmentation=check_augmentation(candidate)) for candidate in augmentations]

    plain = {} if shared is None else shared

    def compared(scheme: _Scheme) -> list[Selection]:
        contests = [_Contest(targets, ridges, validation, scheme, loss, design.seed) for _ in inputs]
        for each in designs:
            if all(contest.is_settled for contest in contests):
                break
            if each.random or not is_closed:
                predict = _predictor(scheme, each, validation.rough and is_closed and can_be_rough(each, copies))
            else:
                predict = plain[scheme.name] = plain.get(scheme.name) or scheme.predictor(each, False)
            for contest, x in zip(contests, inputs, strict=True):
                if not contest.is_settled:
                    contest.enter(functools.partial(predict, x=x))
            del predict  # which may hold all copies
        return [contest.result() for contest in contests]

    if is_closed and all(_leave_one_out_form(each, copies, ridges, validation) for each in designs):
        with contextlib.suppress(NumericalError) if validation.falls_back else contextlib.nullcontext():
            return compared(_leave_one_out_scheme(targets, copies, ridges, validation))
    return compared(_fold_scheme(targets, copies, validation, loss, design.seed))
