"""Asking the user how to split rows that are related, if the answer would change the error.

No name or value tells a column of students, whose rows must stay together, from a column of cities, which is an
ordinary input. Only the user knows which rows will come in the future. But one can measure whether that matters: a
quick model is scored once with related rows held out together, and once with as many unrelated ones.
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
    """Yield the relations of sharing a value in a column. Of many columns, take those that tell most of the target.

    ``if_known`` has the keys that say that the same values will come again.
    """
    columns, target = dataset.possible_groups, dataset.target
    names = [name for name, groups in columns.items() if not _divides_the_classes(groups, target.class_numbers)]
    if len(names) > _MOST_COLUMNS:
        names = sorted(names, key=lambda name: -_variance_between_groups(columns[name], target.y))[:_MOST_COLUMNS]
    for name in names:
        readings = [Reading("To predict for new ones", {"group": name}), Reading(_IF_KNOWN, if_known)]
        finding = f"Rows with the same {name!r} resemble each other."
        yield _Relation(columns[name], finding, ("known values of it", "new ones"), readings)


def _by_same_inputs(labels: np.ndarray) -> _Relation:
    """Return the relation of having the same inputs. Any noticeable effect matters, since these may be duplicates."""
    return _Relation(
        labels,
        "Many rows have the same inputs, or nearly so, but targets of their own.",
        ("inputs that it knows", "new ones"),
        [Reading("To predict for new ones", {"repeats": "same_inputs"}), Reading(_IF_KNOWN, {"split": "random"})],
        matters=lambda together, apart: together.is_clearly_above(apart, NOTICEABLE),
    )


def _by_order(dataset: Dataset, date_column: str | None) -> _Relation:
    """Return the relation of being near each other in time by a column of dates, or else in the order of the rows."""
    target = dataset.target
    if date_column is None:
        places, which_rows = np.arange(len(target.y)), "The order of the rows matters: neighbouring rows"
        purpose = "To predict for later rows, or for new subjects whose groups you cannot give"
        by_time = Reading(purpose, {"split": "ordered"})
    else:
        places = dataset.unordered_dates[date_column].argsort(kind="stable").argsort()  # each row's rank by date
        which_rows = f"Rows that are close in {date_column!r}"
        by_time = Reading("To predict for later dates", {"time": date_column})
    blocks = consecutive_blocks(places, target.class_numbers)
    # If the rows are sorted by the target, the outer blocks have its extremes, and are hard for that reason alone.
    is_sorted = target.classes is None and is_monotonic(target.y[places.argsort(), 0])
    return _Relation(
        blocks,
        f"{which_rows} resemble each other.",
        ("rows between those that it knows", "a new stretch of rows"),
        [by_time, Reading("If new samples will come from the same times, subjects or settings", {"split": "random"})],
        drawn_together=places // _STRETCH,
        is_scored=(blocks > 0) & (blocks < blocks.max()) if is_sorted else None,
    )


def _relations(dataset: Dataset, repeats: Repeats, data: DataOptions) -> Iterator[_Relation]:
    """Yield all relations that the split would ignore, beginning with those that are best to name in a question."""
    if dataset.units is not None:  # dates order the rows, but the same subjects may be in the past and the future
        yield from _by_columns(dataset, {"split": "ordered"})
        return
    yield from _by_columns(dataset, {"split": "random"})
    same_inputs, duplicates = repeats.same_inputs, repeats.kept_together(data.repeats)
    if same_inputs is not None and (duplicates is None or same_inputs.max() < duplicates.max()):
        yield _by_same_inputs(same_inputs)
    for date_column in (*dataset.unordered_dates, None):
        yield _by_order(dataset, date_column)


def _first_of_each(labels: np.ndarray | None, count: int) -> np.ndarray:
    """Return the ascending positions of the first row with each label, or of all ``count`` rows if there are none."""
    return np.arange(count) if labels is None else np.sort(np.unique(labels, return_index=True)[1])


class _Check:
    """Measures on one data set whether a relation matters. A sample's repeats are left out: no split parts them."""

    def __init__(self, dataset: Dataset, repeats: Repeats | None, data: DataOptions) -> None:
        self.dataset, self.knows_repeats = dataset, repeats is not None
        self.distinct_rows = _first_of_each(repeats and repeats.kept_together(data.repeats), len(dataset.target.y))
        self.most_rows = min(MOST_ROWS, data.max_rows or MOST_ROWS) if dataset.is_read_in_part else MOST_ROWS
        self.fitted = functools.lru_cache(1)(self._fitted)  # in a small data set, all relations have the same rows

    def _fitted(self, drawn: tuple[int, ...]) -> tuple[np.ndarray, QuickModel | None]:
        """Return those of the ``drawn`` rows that are different samples, and the model of them if there are enough."""
        rows, target = np.array(drawn), self.dataset.target
        inputs = self.dataset.inputs.take(rows).comparable()
        if not self.knows_repeats:
            repeats = find_repeats(inputs, target.y[rows], target.classes is not None)
            distinct = _first_of_each(repeats.same_inputs, len(rows))
            rows, inputs = rows[distinct], inputs.select(distinct)
        can_fit = len(rows) >= _FEWEST_SAMPLES and np.ptp(target.y[rows], axis=0).any()
        return rows, QuickModel(inputs, target.y[rows]) if can_fit else None

    def errors_if_it_matters(self, relation: _Relation) -> tuple[HeldOutErrors, HeldOutErrors] | None:
        """Return the errors with related rows held out together and apart, or ``None`` if they hardly differ."""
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
        for tunes in (False, True):  # nearly every relation fails the first test, which is quicker
            together, apart = (model.held_out(labels, tunes).of_rows(is_scored) for labels in (sets, other_sets))
            if not relation.matters(together, apart):
                return None
        return together, apart


def ask_if_rows_are_related(dataset: Dataset, repeats: Repeats | None, data: DataOptions) -> None:
    """Raise a question if the split would part related rows, and that would make the error far too low.

    Nothing is asked if the user has said how to split, or if the rows are split by subject. ``repeats`` is ``None``
    if they have not been sought among all samples.
    """
    has_groups = dataset.units is not None and not dataset.units.timed
    if data.split != "auto" or data.time is not None or has_groups or dataset.test is not None:
        return
    check, question, largest_error = _Check(dataset, repeats, data), None, 0.0
    for relation in _relations(dataset, repeats or Repeats(), data):
        if (errors := check.errors_if_it_matters(relation)) is None:
            continue
        together, apart = errors
        if together.model.mean() > _PREFERENCE * largest_error:
            (known, new), ratio = relation.known_and_new, together.model.mean() / apart.model.mean()
            finding = (
                f"{relation.finding} A quick model explains {apart.percentage} of the target for {known}, and "
                f"{together.percentage} for {new}, where its error is {ratio:,.1f} times as large."
            )
            question, largest_error = AmbiguousDataError(finding, relation.readings), together.model.mean()
    if question is not None:
        raise question
