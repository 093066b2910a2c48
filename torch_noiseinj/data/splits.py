"""Dividing a fixed set of samples, such as the rows of a file, into the training and the test part of each trial.

A *unit* is a set of rows that must stay on one side of every split: a group, the rows of one time, or a sample with its
repeats. Where there are none of these, each row is a unit.
"""

from abc import ABC, abstractmethod

import numpy as np
import pandas as pd

from torch_noiseinj._util.streams import Stream, numpy_stream
from torch_noiseinj.config.data import DataOptions
from torch_noiseinj.data.dataset import Dataset
from torch_noiseinj.data.target import class_numbers
from torch_noiseinj.samples.partitions import BLOCKS, Units, latest, may_stay_in_part, random_split, with_repeats

MIN_TRAINING_ROWS = 5
_MIN_TRAINING_UNITS = 2  # cross-validation fits on one and scores another
_MIN_TEST_ROWS = 2
IF_BY_DESIGN = "If future samples will repeat these too, set data.repeats=independent"


def subsample(rows: np.ndarray, count: int, classes: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    """Draw ``count`` of the row positions ``rows`` at random, or return them all if there are no more than that.

    If ``classes`` gives the class of every row of the data, each class keeps its share.
    """
    if count >= len(rows):
        return rows
    single_rows = Units(np.arange(len(rows)))
    _, drawn = random_split(single_rows, count, None if classes is None else classes[rows], rng)
    return rows[drawn]


def first_rows(rows: np.ndarray, count: int, classes: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    """Return the first ``count`` of the row positions ``rows``, after putting them into a random order.

    If ``classes`` gives the class of every row of the data, the rows are sorted by their relative place within their
    class, from 0 to 1. So the order begins with one row of each class, and then keeps the classes' shares. A smaller
    part is the start of a larger one, so that differences between the sizes are not swamped by chance.
    """
    rows = rng.permutation(rows)
    if classes is None:
        return rows[:count]
    by_class = pd.Series(rows).groupby(classes[rows])
    place_within_class = (by_class.cumcount() / by_class.transform("size")).to_numpy()
    return rows[np.argsort(place_within_class, kind="stable")[:count]]


class Splitter(ABC):
    """A way to split a data set for any seed. Each subclass is one kind of split, and sets the attributes below.

    ``repeats`` has a number for each row that it shares with its repeats, or is ``None`` if no rows count as repeats.
    """

    training_rows: int  # of a trial on average, before data.max_rows draws only some of them
    test_rows: int
    test_units: Units  # of all rows from which the test rows are taken
    notes: list[str]  # sentences that describe the split to the user
    tested_units = 0  # how many units each trial draws for testing, if the test rows differ between the trials
    shared_blocks: np.ndarray | None = None  # if they do: for each row, the jackknife block that it has in all trials
    fixed_test: np.ndarray | None = None  # the test rows, if every trial has the same ones
    is_seen: np.ndarray | None = None  # a mask of the given test rows that repeat a training sample or share its group

    def __init__(self, dataset: Dataset, repeats: np.ndarray | None, data: DataOptions) -> None:
        self.data, self.target, self.row_count = data, dataset.target, len(dataset.target.y)
        units = with_repeats(dataset.units, repeats)
        self.has_units = units is not None
        self.units = self.test_units = units or Units(np.arange(self.row_count))
        self.strata = self.target.class_numbers if data.stratify else None  # the classes whose shares a split keeps
        # The share of the rows that a trial draws. It is below 1 only with data.max_rows.
        self.drawn_share = min((data.max_rows or self.row_count) / self.row_count, 1.0)

    @abstractmethod
    def rows(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Draw the positions of a trial's training and test rows. In a given test part, they count within that."""

    def _first_of_each_class(self, rows: np.ndarray, shots: int) -> np.ndarray:
        """Return the first ``shots`` of the ``rows`` in each class. A sample's repeats do not count again."""
        if self.units.are_repeats:
            rows = rows[~pd.Series(self.units.labels[rows]).duplicated()]
        classes, names = class_numbers(self.target.y)[rows], self.target.classes or []
        counts = np.bincount(classes, minlength=len(names))
        if counts.min() < shots:
            raise ValueError(
                f"shots={shots} needs so many training samples of each class, but the class "
                f"{str(names[counts.argmin()])!r} has only {counts.min()}. Lower shots, or remove that class"
            )
        return rows[pd.Series(classes).groupby(classes).cumcount() < shots]

    def few_shot_rows(self, shots: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Draw ``shots`` training rows of each class, and return them with the test rows."""
        train, test = self.rows(rng)
        return self._first_of_each_class(train, shots), test

    def drawn(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return those of the training ``rows`` that ``data.max_rows`` leaves."""
        return subsample(rows, round(self.drawn_share * len(rows)), self.strata, rng)

    def _test_size(self, wanted: float) -> int:
        """Round a number of test rows, raise it to the minimum, and then cap it at ``data.max_test_rows``."""
        size = max(round(wanted), _MIN_TEST_ROWS)
        return min(size, self.data.max_test_rows or size)

    def _chosen_once(self, candidates: np.ndarray, count: float, strata: np.ndarray | None) -> np.ndarray:
        """Choose ``count`` of the rows ``candidates`` as the test rows of every trial, whatever the seed."""
        return np.sort(subsample(candidates, self._test_size(count), strata, numpy_stream(0, Stream.SUBSAMPLE)))

    def repeats_note(self, distinct: int) -> str:
        """Return the note that says that only so many rows are ``distinct``, and how the splits treat the others."""
        across_units = ""  # ``units.repeats`` is set only if some sample repeats in several groups or at several times
        if self.units.repeats is not None and self.units.timed:
            across_units = "Repeats at a later time are not tested on. "
        elif self.units.repeats is not None:
            across_units = (
                "If a sample's repeats lie in both training and test groups, those on one side are left out. "
            )
        return (
            f"The {self.row_count:,} rows are only {distinct:,} different samples: the others repeat them, exactly or "
            f"nearly. A sample and its repeats stay on one side of every split. {across_units}{IF_BY_DESIGN}."
        )

    def _remedies_for_missing_class(self, class_size: int, is_test: bool) -> list[str]:
        """Return the change to the split, if there is one, that could bring a class into the part that lacks it.

        ``is_test`` says whether that is the test part, and ``class_size`` is the class's number of rows in all the
        data.
        """
        if self.drawn_share < 1:
            return ["raise data.max_rows"]
        if is_test and self.data.max_test_rows:
            return ["raise data.max_test_rows"]
        if self.units.timed:
            return [f"{_how_to_split_at_random(self.data)}, if the order of the rows does not matter"]
        if self.strata is None:
            return ["set data.stratify=true"]
        return ["set data.test_fraction=0.5"] if class_size > 1 else []

    def missing_class_error(self, class_number: int, is_test: bool, needed_by: str) -> ValueError:
        """Return the error for a class that a trial's test part, or else its cross-validation, lacks."""
        name = str((self.target.classes or [])[class_number])
        in_class = class_numbers(self.target.y) == class_number
        size = "1 row" if in_class.sum() == 1 else f"{in_class.sum():,} rows"
        if self.has_units and not self.units.timed:
            size += f" in {self.units.select(in_class).size:,} {self.units.noun}"
        remedies = self._remedies_for_missing_class(int(in_class.sum()), is_test)
        remedies += ["merge it with another class or remove it", "choose metric=error"]
        part = "test part" if is_test else "rows that cross-validation scores"
        return ValueError(
            f"{needed_by} averages over all classes, but the class {name!r} is missing from the {part} in a trial. It "
            f"has {size}. You can {', or '.join(remedies)}"
        )


def _how_to_split_at_random(data: DataOptions) -> str:
    """Return the advice, for messages, on how to get a random split in place of one by time."""
    return "set data.split=random" + (" and leave out data.time" if data.time else "")


class AtRandom(Splitter):
    """Each trial tests on a random choice of units of its own."""

    def __init__(self, dataset: Dataset, repeats: np.ndarray | None, data: DataOptions) -> None:
        """Work out how many units and rows a trial tests and trains on, and refuse a split that leaves too few."""
        super().__init__(dataset, repeats, data)
        units = self.units
        self.tested_units = tested = round(data.test_fraction * units.size)
        trained = units.size - tested
        fewest_training_rows = np.sort(units.row_counts)[:trained].sum()  # if a trial trains on the smallest units
        if tested < 1 or trained < _MIN_TRAINING_UNITS or fewest_training_rows < MIN_TRAINING_ROWS:
            noun = units.noun if self.has_units else "rows"
            needed_units = f"{_MIN_TRAINING_UNITS} {units.noun} and " if self.has_units else ""
            of_key = "" if dataset.units is None else " of data.group"
            on_repeats = f". The other rows repeat those samples. {IF_BY_DESIGN}" if units.are_repeats else ""
            raise ValueError(
                f"data.test_fraction leaves {tested} of the {units.size} {noun}{of_key} for testing. Testing needs "
                f"one, and training {needed_units}{MIN_TRAINING_ROWS} rows. Change data.test_fraction, or add "
                f"samples{on_repeats}"
            )
        self.training_rows = round(self.row_count * trained / units.size)
        self.test_rows = self._test_size(self.drawn_share * self.row_count * tested / units.size)
        self.shared_blocks = (numpy_stream(0, Stream.BLOCKS).permutation(units.size) % BLOCKS)[units.labels]
        note = f"Each trial tests on {tested:,} of the {units.size:,} groups, and tunes by group (data.group)."
        self.notes = [] if dataset.units is None else [note]

    def rows(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Split the units at random, and thin out both parts as ``data.max_rows`` and ``data.max_test_rows`` ask."""
        train, test = random_split(self.units, self.tested_units, self.strata, rng)
        if not (len(train) and len(test)):
            raise ValueError(
                f"the groups share so many repeated samples that a split leaves one side empty. {IF_BY_DESIGN}"
            )
        test = subsample(test, self._test_size(self.drawn_share * len(test)), self.strata, rng)
        return self.drawn(train, rng), test

    def few_shot_rows(self, shots: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Train on the first rows of each class in a random order of the units, and test on all unrelated rows."""
        shuffled, _ = random_split(self.units, 0, None, rng)
        train = self._first_of_each_class(shuffled, shots)
        is_related = np.isin(self.units.labels, self.units.labels[train])
        if self.units.repeats is not None:
            is_related |= np.isin(self.units.repeats, self.units.repeats[train])
        test = np.flatnonzero(~is_related)
        if len(test) < _MIN_TEST_ROWS:
            raise ValueError(f"shots={shots} leaves no samples to test on. Lower it, or give a test part of your own")
        return train, subsample(test, self._test_size(self.drawn_share * len(test)), self.strata, rng)


class ByTime(Splitter):
    """Every trial tests on the latest rows. Late rows that repeat an earlier sample are not used at all."""

    fixed_test: np.ndarray

    def __init__(self, dataset: Dataset, repeats: np.ndarray | None, data: DataOptions) -> None:
        """Take the latest ``data.test_fraction`` of the rows for testing, and refuse a split that leaves too few.

        A late row is testable unless it repeats an early one. ``key`` is the setting that asked for a split by time.
        """
        super().__init__(dataset, repeats, data)
        units, key = self.units, "data.split" if data.split == "ordered" else "data.time"
        is_late = latest(units, round(data.test_fraction * self.row_count))
        is_testable = is_late & may_stay_in_part(units, is_late, numpy_stream(0, Stream.SPLIT))
        late, testable = int(is_late.sum()), int(is_testable.sum())
        self.early_rows, self.training_rows = np.flatnonzero(~is_late), self.row_count - late
        can_train = self.training_rows >= MIN_TRAINING_ROWS and units.select(~is_late).size >= _MIN_TRAINING_UNITS
        if testable < _MIN_TEST_ROWS or not can_train:
            besides = f", besides {late - testable} that repeat earlier ones" if late > testable else ""
            raise ValueError(
                f"{key}: with {units.size} different times, data.test_fraction leaves {testable} of the "
                f"{self.row_count} rows for testing{besides}. Testing needs {_MIN_TEST_ROWS} rows, and training needs "
                f"{MIN_TRAINING_ROWS} rows from {_MIN_TRAINING_UNITS} different times. Change data.test_fraction, or "
                f"for a random split, {_how_to_split_at_random(data)}"
            )
        self.fixed_test = self._chosen_once(np.flatnonzero(is_testable), self.drawn_share * testable, self.strata)
        self.test_rows = len(self.fixed_test)
        subset = "" if self.test_rows == late else f"{self.test_rows:,} of "
        self.notes = [f"Every trial tests on {subset}the latest {late:,} rows, and tunes in time order ({key})."]

    def rows(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return self.drawn(rng.permutation(self.early_rows), rng), self.fixed_test


class ByTestPart(Splitter):
    """Every trial tests on the user's own test part, which does not affect which training rows stay together.

    ``joint_repeats`` is like ``repeats``, for the training rows followed by the test rows.
    """

    fixed_test: np.ndarray

    def __init__(
        self, dataset: Dataset, repeats: np.ndarray | None, joint_repeats: np.ndarray | None, data: DataOptions
    ) -> None:
        """Choose the test rows, and mark as ``is_seen`` those that repeat a training sample or share its group."""
        super().__init__(dataset, repeats, data)
        test, test_repeats = dataset.tested, None
        given_rows = len(test.y)
        self.is_seen = np.zeros(given_rows, bool) if test.in_training_group is None else test.in_training_group
        if joint_repeats is not None:
            training_repeats, test_repeats = np.split(joint_repeats, [self.row_count])
            self.is_seen = self.is_seen | np.isin(test_repeats, training_repeats)
        self.test_units = with_repeats(test.groups, test_repeats) or Units(np.arange(given_rows))
        test_strata = None if self.strata is None else class_numbers(test.y)
        self.fixed_test = self._chosen_once(np.arange(given_rows), given_rows, test_strata)
        self.training_rows, self.test_rows = self.row_count, len(self.fixed_test)
        subset = "" if self.test_rows == given_rows else f"{self.test_rows:,} of "
        self.notes = [f"Every trial tests on {subset}the {given_rows:,} rows of the given test part."]

    def rows(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        shuffled_rows, _ = random_split(self.units, 0, self.strata, rng)  # with no test units, this only shuffles
        return self.drawn(shuffled_rows, rng), self.fixed_test

    def _remedies_for_missing_class(self, class_size: int, is_test: bool) -> list[str]:
        if is_test:
            return ["add samples of it to the test part"]
        return super()._remedies_for_missing_class(class_size, is_test)
