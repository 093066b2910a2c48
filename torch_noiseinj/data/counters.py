"""Deciding about the columns that look like row counters, but may be inputs that were swept.

A counter gives away the target of a file that is sorted by it, while a swept input is needed to predict it. The two
look alike. So such a column is left out if a quick model does as well without it, and otherwise the user is asked.
"""

import functools
from collections.abc import Callable, Mapping

import numpy as np

from torch_noiseinj.config.data import DataOptions
from torch_noiseinj.data.dataset import Inputs
from torch_noiseinj.data.readers.names import listed
from torch_noiseinj.data.target import Target
from torch_noiseinj.errors import AmbiguousDataError, Reading
from torch_noiseinj.samples.partitions import Units
from torch_noiseinj.samples.quick_model import MOST_ROWS, NOTICEABLE, QuickModel, consecutive_blocks, subsample_of_sets
from torch_noiseinj.samples.repeats.exact import FEW_SETTINGS, equal_rows
from torch_noiseinj.samples.row_order import are_dates_as_numbers, is_monotonic, looks_like_counter

_IN_ORDER_BY_CHANCE = 10  # in one of many columns, so many values may happen to be sorted


def _is_suspect(name: str, values: np.ndarray, target: Target, first_equal_rows: Callable[[], np.ndarray]) -> bool:
    """Return whether a column of numbers may tell no more than a row's place in the file.

    ``first_equal_rows()`` gives, for each row of the table, the position of the first row that equals it. That is slow,
    and so is called only if needed.
    """
    present = values[~np.isnan(values)]
    if are_dates_as_numbers(name, present):
        return False
    if looks_like_counter(present):
        return True
    # In a file that is sorted by class, any column that keeps rising gives the class away, be it a clock or an ID.
    distinct = np.unique(present)
    has_many_values = len(distinct) > max(len(values) / 2, _IN_ORDER_BY_CHANCE)
    if has_many_values and is_monotonic(present) and target.is_sorted_by_class:
        return True
    # Rows may have been duplicated after they were counted, as in 1, 2, 2, 3. So test again without the duplicates. A
    # column with only a few values is exempt, since it is more likely a setting at which several rows were measured.
    if not (FEW_SETTINGS < len(distinct) < len(present) and looks_like_counter(distinct)):
        return False
    without_duplicates = values[np.unique(first_equal_rows())]
    return looks_like_counter(without_duplicates[~np.isnan(without_duplicates)])


def _question(names: list[str], with_them: str, without: str, data: DataOptions) -> AmbiguousDataError:
    """Return the error that asks whether the columns ``names`` are real inputs, or only number the rows.

    ``with_them`` and ``without`` are the percentages of the target that a quick model explains with and without those
    columns. Each ``Reading`` is one possible answer, with the ``data`` keys that give it.
    """
    it, it_is = ("it", "it is") if len(names) == 1 else ("them", "they are")
    readings = [
        Reading(f"If {it_is} measured or set, and known for new samples", {"numeric": [*data.numeric, *names]}),
        Reading(f"If {it_is} only there to number the rows", {"drop": [*data.drop, *names]}),
    ]
    if len(names) == 1 and not (data.group or data.time):
        readings.append(Reading("If it is the time, and you want to predict the future", {"time": names[0]}))
    return AmbiguousDataError(
        f"{listed(names)} may only number the rows, and so give away their order. A quick model explains {with_them} "
        f"of the target with {it}, and {without} without {it}.",
        readings,
    )


def needless_counters(
    inputs: Inputs, columns: Mapping[str, np.ndarray], target: Target, units: Units | None, data: DataOptions
) -> list[str]:
    """Return the names of those ``columns`` of the inputs that look like row counters, and that a model can spare.

    If a quick model is clearly worse without the columns, an error asks the user what they are. Under a split by time a
    counter cannot give the target away, so the columns are then kept without asking, unless the rows are sorted by
    class.
    """
    first_equal_rows = functools.cache(lambda: equal_rows(inputs.comparable()))
    suspects = [name for name, values in columns.items() if _is_suspect(name, values, target, first_equal_rows)]
    if not suspects or len(suspects) == inputs.width:  # a model must have some input
        return []

    is_by_time = data.split == "ordered" or (units is not None and units.timed)
    # The rows that share a label in ``sets`` are held out together, as the run's splits would hold them out.
    if is_by_time:
        times = np.arange(len(target.y)) if units is None else units.labels
        sets = consecutive_blocks(times, target.class_numbers)
    else:
        sets = first_equal_rows() if units is None else units.labels
    rows = subsample_of_sets(sets, MOST_ROWS)
    if len(np.unique(sets[rows])) < 2:  # planning the splits will refuse that
        return suspects
    errors_with = QuickModel(inputs.take(rows).comparable(), target.y[rows]).held_out(sets[rows])
    errors_without = QuickModel(inputs.without(suspects).take(rows).comparable(), target.y[rows]).held_out(sets[rows])
    if not errors_without.is_clearly_above(errors_with, NOTICEABLE):
        return suspects
    if is_by_time and not target.is_sorted_by_class:
        return []
    raise _question(suspects, errors_with.percentage, errors_without.percentage, data)
