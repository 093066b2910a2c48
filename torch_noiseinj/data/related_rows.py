"""Asking the user how to split rows that are related, if the answer would change the error.

No name or value tells a column of students, whose rows must stay together, from a column of cities, which is an
ordinary input. Only the user knows which rows will come in the future. But one can measure whether that matters: a
quick model is scored once with related rows held out together, and once with as many unrelated ones.

A *relation* is one way in which rows may be related, such as sharing a value or being close in time. The question is
an ``AmbiguousDataError``. Each of its ``Reading``s is one possible answer, with the ``data`` keys that give it.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from torch_noiseinj.config.data import DataOptions
from torch_noiseinj.data.dataset import Dataset
from torch_noiseinj.errors import AmbiguousDataError, Reading
from torch_noiseinj.samples.quick_model import (
    MOST_ROWS,
    NOTICEABLE,
    HeldOutErrors,
    QuickModel,
    consecutive_blocks,
    subsample_of_sets,
)
from torch_noiseinj.samples.repeats import Repeats, find_repeats
from torch_noiseinj.samples.row_order import is_monotonic

_FEWEST_SAMPLES = 20  # with fewer, no difference could be clear
_MOST_COLUMNS = 8  # that are tested as groups
_STRETCH = 20  # the consecutive rows that a subsample of a long table keeps together
_PREFERENCE = 1.25  # a later relation is named in place of an earlier one only if its error is so many times as large
_IF_KNOWN = "If the same ones will come again"


class _Relation(NamedTuple):
    """One way in which rows may be related, and what to ask if that matters."""

    sets: np.ndarray  # a label for each row; the rows that share one are held out together
    finding: str  # the first sentence of the question
    known_and_new: tuple[str, str]  # what the question calls held-out rows that have related training rows, and not
    readings: list[Reading]
    drawn_together: np.ndarray | None = None  # the labels by which a subsample is drawn, if not the ``sets``
    is_scored: np.ndarray | None = None  # a mask of the rows whose errors count, if not all do
    matters: Callable[[HeldOutErrors, HeldOutErrors], bool] = HeldOutErrors.is_far_worse_than


def _variance_between_groups(groups: np.ndarray, y: np.ndarray) -> float:
    """Estimate what share of the targets' variance lies between the ``groups``, and not within them."""
    deviations = y - pd.DataFrame(y).groupby(groups).transform("mean").to_numpy()
    within = np.square(deviations).sum() / (len(y) - len(np.unique(groups)))
    return float(1 - within / y.var(0).sum())


def _divides_the_classes(groups: np.ndarray, classes: np.ndarray | None) -> bool:
    """Return whether most classes lie in a single group, as species do in a genus. No model could predict a new one."""
    return classes is not None and pd.Series(groups).groupby(classes).nunique().median() < 2


def _by_columns(dataset: Dataset, if_known: dict[str, object]) -> Iterator[_Relation]:
    """Yield a relation for each column that could name groups: rows are related if they share its value.

    If there are many such columns, only those are taken that explain most of the target's variance. ``if_known`` has
    the keys for the answer that the same values will come again in the future.
    """
    columns, target = dataset.possible_groups, dataset.target
    names = [name for name, groups in columns.items() if not _divides_the_classes(groups, target.class_numbers)]
    if len(names) > _MOST_COLUMNS:
        names = sorted(names, key=lambda name: -_variance_between_groups(columns[name], target.y))[:_MOST_COLUMNS]
    for name in names:
        readings = [Reading("To predict for new ones", {"group": name}), Reading(_IF_KNOWN, if_known)]
        finding = f"Rows with the same {name!r} resemble each other."
        yield _Relation(columns[name], finding, known_and_new=("known values of it", "new ones"), readings=readings)


def _by_same_inputs(labels: np.ndarray) -> _Relation:
    """Return the relation of having the same inputs. Rows with the same inputs share one of the ``labels``.

    Such rows may be duplicates, so the relation matters already if it raises the error noticeably.
    """
    readings = [Reading("To predict for new ones", {"repeats": "same_inputs"}), Reading(_IF_KNOWN, {"split": "random"})]
    return _Relation(
        sets=labels,
        finding="Many rows have the same inputs, or nearly so, but targets of their own.",
        known_and_new=("inputs that it knows", "new ones"),
        readings=readings,
        matters=lambda together, apart: together.is_clearly_above(apart, NOTICEABLE),
    )


def _by_order(dataset: Dataset, date_column: str | None) -> _Relation:
    """Return the relation of being neighbours: by the dates in ``date_column``, or without one in the rows' order.

    The rows are ranked, and then cut into blocks of neighbours, each of which is held out together. A subsample of a
    long table is drawn in stretches of ``_STRETCH`` rows, so that it still has neighbours.
    """
    target = dataset.target
    if date_column is None:
        ranks, which_rows = np.arange(len(target.y)), "The order of the rows matters: neighbouring rows"
        purpose = "To predict for later rows, or for new subjects whose groups you cannot give"
        by_time = Reading(purpose, {"split": "ordered"})
    else:
        ranks = dataset.unordered_dates[date_column].argsort(kind="stable").argsort()
        which_rows = f"Rows that are close in {date_column!r}"
        by_time = Reading("To predict for later dates", {"time": date_column})
    at_random = Reading("If new samples will come from the same times, subjects or settings", {"split": "random"})
    blocks = consecutive_blocks(ranks, target.class_numbers)
    # If the rows are sorted by the target, the first and the last block have its extremes, and are hard for that reason
    # alone. So those two are not scored.
    is_sorted_by_target = target.classes is None and is_monotonic(target.y[ranks.argsort(), 0])
    return _Relation(
        sets=blocks,
        finding=f"{which_rows} resemble each other.",
        known_and_new=("rows between those that it knows", "a new stretch of rows"),
        readings=[by_time, at_random],
        drawn_together=ranks // _STRETCH,
        is_scored=(blocks > 0) & (blocks < blocks.max()) if is_sorted_by_target else None,
    )


def _relations(dataset: Dataset, repeats: Repeats, data: DataOptions) -> Iterator[_Relation]:
    """Yield all relations that the split would ignore, beginning with those that are best to name in a question."""
    if dataset.units is not None:  # dates order the rows, but the same subjects may be in the past and the future
        yield from _by_columns(dataset, if_known={"split": "ordered"})
        return
    yield from _by_columns(dataset, if_known={"split": "random"})
    same_inputs, duplicates = repeats.same_inputs, repeats.kept_together(data.repeats)
    # Both are labels that count from 0. With fewer labels, ``same_inputs`` joins rows that the split would still part.
    if same_inputs is not None and (duplicates is None or same_inputs.max() < duplicates.max()):
        yield _by_same_inputs(same_inputs)
    for date_column in (*dataset.unordered_dates, None):  # None stands for the order of the rows
        yield _by_order(dataset, date_column)


def _first_of_each(labels: np.ndarray | None, count: int) -> np.ndarray:
    """Return the ascending positions of the first row with each label, or of all ``count`` rows if there are none."""
    return np.arange(count) if labels is None else np.sort(np.unique(labels, return_index=True)[1])


class _Check:
    """Measures on one data set whether a relation matters.

    Of a sample and its repeats only the first is used, since no split parts them. ``distinct_rows`` has those
    positions.
    """

    def __init__(self, dataset: Dataset, repeats: Repeats | None, data: DataOptions) -> None:
        self.dataset, self.knows_repeats = dataset, repeats is not None
        repeat_labels = None if repeats is None else repeats.kept_together(data.repeats)
        self.distinct_rows = _first_of_each(repeat_labels, len(dataset.target.y))
        self.most_rows = min(MOST_ROWS, data.max_rows or MOST_ROWS) if dataset.is_read_in_part else MOST_ROWS
        self.fitted = functools.lru_cache(1)(self._fitted)  # in a small data set, all relations have the same rows

    def _fitted(self, drawn: tuple[int, ...]) -> tuple[np.ndarray, QuickModel | None]:
        """Fit the quick model on the rows at the positions ``drawn``. Return the positions used, and the model.

        If repeats were not sought in the whole data set, they are removed here. The model is ``None`` if there are too
        few rows, or if their target is constant.
        """
        rows, target = np.array(drawn), self.dataset.target
        inputs = self.dataset.inputs.take(rows).comparable()
        if not self.knows_repeats:
            repeats = find_repeats(inputs, target.y[rows], target.classes is not None)
            distinct = _first_of_each(repeats.same_inputs, len(rows))
            rows, inputs = rows[distinct], inputs.select(distinct)
        can_fit = len(rows) >= _FEWEST_SAMPLES and np.ptp(target.y[rows], axis=0).any()
        return rows, QuickModel(inputs, target.y[rows]) if can_fit else None

    def errors_if_it_matters(self, relation: _Relation) -> tuple[HeldOutErrors, HeldOutErrors] | None:
        """Return the quick model's errors with related rows held out together and apart, or ``None`` if alike.

        The model is fitted on a subsample. For ``together``, each of the relation's ``sets`` is held out in turn. For
        ``apart``, ``other_sets`` are held out, which ignore the relation as the run's own split would.
        """
        labels = relation.sets if relation.drawn_together is None else relation.drawn_together
        drawn = self.distinct_rows[subsample_of_sets(labels[self.distinct_rows], self.most_rows)]
        rows, model = self.fitted(tuple(drawn))
        sets, times = relation.sets[rows], self.dataset.units
        is_scored = np.ones(len(rows), bool) if relation.is_scored is None else relation.is_scored[rows]
        if model is None or len(np.unique(sets)) < 2 or not is_scored.any():
            return None
        # Unrelated rows are held out in sets of the same sizes, so that both fits have as many rows.
        other_sets = np.random.default_rng(0).permutation(sets)
        # If the run splits by time, the rows that it holds out together are those of a stretch of time.
        if times is not None and len(np.unique(by_time := consecutive_blocks(times.labels[rows]))) > 1:
            other_sets = by_time
        # A test with a fixed ridge is quick, and rules out nearly every relation. A tuned ridge must confirm the rest.
        for tunes_ridge in (False, True):
            together = model.held_out(sets, tunes_ridge).of_rows(is_scored)
            apart = model.held_out(other_sets, tunes_ridge).of_rows(is_scored)
            if not relation.matters(together, apart):
                return None
        return together, apart


def ask_if_rows_are_related(dataset: Dataset, repeats: Repeats | None, data: DataOptions) -> None:
    """Raise a question if the split would part related rows, and that would make the error far too low.

    Nothing is asked if the user has said how to split, or if the rows are split by subject. If several relations
    matter, the question is about the first, unless a later one has a clearly larger error. ``repeats`` is ``None`` if
    repeats have not been sought among all samples.
    """
    has_groups = dataset.units is not None and not dataset.units.timed
    if data.split != "auto" or data.time is not None or has_groups or dataset.test is not None:
        return
    check = _Check(dataset, repeats, data)
    question, error_in_question = None, 0.0
    for relation in _relations(dataset, repeats or Repeats(), data):
        if (errors := check.errors_if_it_matters(relation)) is None:
            continue
        together, apart = errors
        if (error := together.model.mean()) > _PREFERENCE * error_in_question:
            known, new = relation.known_and_new
            finding = (
                f"{relation.finding} A quick model explains {apart.percentage} of the target for {known}, and "
                f"{together.percentage} for {new}, where its error is {error / apart.model.mean():,.1f} times as large."
            )
            question, error_in_question = AmbiguousDataError(finding, relation.readings), error
    if question is not None:
        raise question
