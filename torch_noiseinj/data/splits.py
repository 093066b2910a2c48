"""Dividing a fixed set of samples, such as the rows of a file, into the training and the test part of each trial.

A *unit* is a set of rows that must stay on one side of every split: a group, the rows of one time, or a sample with its
repeats. Where there are none of these, each row is a unit.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from torch_noiseinj._util.checks import Array
from torch_noiseinj._util.streams import Stream, numpy_stream
from torch_noiseinj.config.data import SourceOptions
from torch_noiseinj.data.source import Source
from torch_noiseinj.data.target import class_numbers
from torch_noiseinj.samples.partitions import (
    Units,
    blocks_of_test_part,
    divide,
    is_at_home,
    latest,
    random_split,
    with_repeats,
)
from torch_noiseinj.samples.repeats import Repeats

MIN_TRAINING_ROWS = 5
_MIN_TRAINING_UNITS = 2  # cross-validation fits on one and scores another
_MIN_TEST_ROWS = 2
_IF_BY_DESIGN = "If future samples will repeat these too, set data.repeats=independent"


class GivenTestPart(NamedTuple):
    """What planning the splits needs to know about a test part that the user supplied."""

    y: Array
    joint_repeats: Repeats | None  # among the training samples followed by the test samples
    groups: Units | None = None
    in_training_group: np.ndarray | None = None  # for each row, whether the training part has its group too


def _subsample(rows: np.ndarray, count: int, classes: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    """Draw ``count`` of the row positions ``rows`` at random, or return them all if there are no more than that.

    If ``classes`` gives the class of every row of the data, each class keeps its share.
    """
    if count >= len(rows):
        return rows
    single_rows = Units(np.arange(len(rows)))
    _, drawn = random_split(single_rows, count, None if classes is None else classes[rows], rng)
    return rows[drawn]


class Partitioned(Source):
    """A source that draws each trial's training and test rows from one fixed set of samples.

    A subclass reads the samples, sets ``task`` and ``class_names``, and calls ``plan`` once. After that, ``rows`` gives
    the split for any seed.
    """

    # Keys that say how to read or group the samples are not listed: their effect shows in the samples' digest.
    keys: ClassVar[tuple[str, ...]] = (
        *Source.keys,
        *("data.scaling", "data.test_fraction", "data.max_rows", "data.max_test_rows"),
    )
    saves_model = True
    sources: pd.Series  # each sample's position in the user's data, indexed by its line, row or file name
    class_names: list[str] | None

    def __init__(self, options: SourceOptions) -> None:
        super().__init__(options)
        paths = options.data.path, options.data.test_path
        self.path, self.test_path = (None if path is None else Path(path).expanduser() for path in paths)

    @property
    def _time_key(self) -> str:
        """The key by which messages refer to a split by time."""
        return "data.split" if self.options.data.split == "ordered" else "data.time"

    @property
    def _how_to_split_at_random(self) -> str:
        """The advice, for messages, on how to get a random split in place of one by time."""
        return "set data.split=random" + (" and leave out data.time" if self.options.data.time else "")

    def _strata(self, y: Array) -> np.ndarray | None:
        """Return each sample's class number if the splits are to be stratified, and otherwise ``None``."""
        return class_numbers(y) if self.options.data.stratify and self.task == "classification" else None

    def _kept_together(self, repeats: Repeats | None) -> np.ndarray | None:
        """Return a number for each row that it shares with its repeats, or ``None`` if no rows count as repeats.

        A hash of these numbers is appended to ``repeats_digest``, because they change the splits.
        """
        labels = repeats and repeats.kept_together(self.options.data.repeats)
        if labels is not None:
            digest = hashlib.sha256(labels.astype("<i8").tobytes()).hexdigest()[:8]
            self.repeats_digest += f"-repeats{digest}"
        return labels

    def plan(self, found: Repeats | None, y: Array, units: Units | None, test: GivenTestPart | None) -> list[str]:
        """Decide how the trials will split the samples, and return sentences that describe this to the user.

        The test part is ``test`` if the user gave one, the latest rows if ``units`` are times, and otherwise a random
        choice of units. ``units`` are the samples' groups or times, if they have any. ``found`` has their repeats, if
        those were sought.
        """
        self.outputs = y.shape[1]
        self.strata = self._strata(y)
        self._targets = y
        self._test_targets = y if test is None else test.y
        self._has_given_test = test is not None
        self.repeats_digest = ""
        repeats = self._kept_together(found)
        self._set_units(with_repeats(units, repeats), len(y))

        # Each kind of split below changes those of these defaults that concern it.
        self._test_units = self._units  # the units of the rows from which the test part is taken
        self._tested_units = 0  # how many units each trial draws for testing
        self._fixed_test: np.ndarray | None = None  # the test rows, if every trial has the same ones
        self._rows_before_test: np.ndarray | None = None  # in a split by time, the rows that may be trained on
        self._is_new: np.ndarray | None = None  # if some test rows repeat training samples, a mask of the others
        if test is not None:
            self.samples, notes = len(y), self._plan_given_test(test)
        elif self._units.timed:
            self.samples, notes = self._plan_by_time()
        else:
            self.samples, notes = self._plan_at_random()

        self.rows_per_unit = 1.0 if self._test_units.timed else float(self._test_units.row_counts.mean())
        self.training_share = self._unit_share * (1 - self._tested_units / self._units.size)
        notes += self._apply_max_rows()
        return notes if repeats is None else [self._repeats_note(repeats), *notes]

    def _set_units(self, units: Units | None, row_count: int) -> None:
        """Store which rows must stay together, and what share of the rows and of the units a trial draws."""
        self._has_units = units is not None
        self._units = units or Units(np.arange(row_count))
        self.most_repeats = int(self._units.row_counts.max()) if self._units.are_repeats else 1
        self.has_groups_or_times = self._has_units and not self._units.are_repeats
        # The share of the rows that a trial draws. It is below 1 only with data.max_rows.
        self._drawn_share = min((self.options.data.max_rows or row_count) / row_count, 1.0)
        # The chance that a trial draws at least one row of a unit.
        self._unit_share = float(1 - np.mean((1 - self._drawn_share) ** self._units.row_counts))

    def _apply_max_rows(self) -> list[str]:
        """Reduce the number of training rows as ``data.max_rows`` asks, and return a note if that changes it."""
        if self._drawn_share == 1:
            return []
        self.samples = round(self._drawn_share * self.samples)
        if self.samples < MIN_TRAINING_ROWS:
            raise ValueError(
                f"data.max_rows leaves {self.samples} rows for training, but at least {MIN_TRAINING_ROWS} are needed. "
                "Raise data.max_rows"
            )
        return [f"Each trial draws {self.samples:,} training rows of its own, besides its test rows (data.max_rows)."]

    def _repeats_note(self, repeats: np.ndarray) -> str:
        """Return the note that says how many rows are distinct samples, and how the splits treat their repeats."""
        distinct = int(repeats.max()) + 1
        across_units = ""
        if self._units.repeats is not None:
            across_units = (
                "Repeats at a later time are not tested on. "
                if self._units.timed
                else "If a sample's repeats lie in both training and test groups, those on one side are left out. "
            )
        return (
            f"The {len(repeats):,} rows are only {distinct:,} different samples: the others repeat them, exactly or "
            f"nearly. A sample and its repeats stay on one side of every split. {across_units}{_IF_BY_DESIGN}."
        )

    def _test_size(self, wanted: float) -> int:
        """Round a number of test rows, raise it to the minimum, and then cap it at ``data.max_test_rows``."""
        size = max(round(wanted), _MIN_TEST_ROWS)
        return min(size, self.options.data.max_test_rows or size)

    def _fix_test(self, candidates: np.ndarray, count: float, classes: np.ndarray | None) -> np.ndarray:
        """Choose ``count`` of the rows ``candidates`` as the test rows of every trial, and return them."""
        rng = numpy_stream(0, Stream.SUBSAMPLE)
        test = np.sort(_subsample(candidates, self._test_size(count), classes, rng))
        self._fixed_test = test
        self.test_rows = len(test)
        self.test_blocks = len(blocks_of_test_part(self._test_units.select(test)))
        return test

    def _plan_given_test(self, test: GivenTestPart) -> list[str]:
        """Plan to test every trial on the user's own test part, and return a note that says so.

        This also records which test rows repeat a training sample or share a group with one, so that they can be scored
        apart. The test part does not affect which training rows stay together.
        """
        training_rows, test_rows = len(self._targets), len(test.y)
        is_seen_in_training = np.zeros(test_rows, bool) if test.in_training_group is None else test.in_training_group
        repeats = self._kept_together(test.joint_repeats)
        if repeats is not None:
            repeats, training_repeats = repeats[training_rows:], repeats[:training_rows]
            is_seen_in_training = is_seen_in_training | np.isin(repeats, training_repeats)
        self._test_units = with_repeats(test.groups, repeats) or Units(np.arange(test_rows))
        tested = self._fix_test(np.arange(test_rows), test_rows, self._strata(test.y))
        self.repeated_test_rows = int(is_seen_in_training[tested].sum())
        self._is_new = ~is_seen_in_training if self.repeated_test_rows else None
        subset = "" if self.test_rows == test_rows else f"{self.test_rows:,} of "
        return [f"Every trial tests on {subset}the {test_rows:,} rows of the given test part."]

    def _plan_by_time(self) -> tuple[int, list[str]]:
        """Plan to test every trial on the latest rows. Return the number of training rows, and a note for the user.

        Late rows that repeat an earlier sample are used for neither training nor testing.
        """
        units, row_count = self._units, len(self._units.labels)
        is_late = latest(units, round(self.options.data.test_fraction * row_count))
        is_test = is_late & is_at_home(units, is_late, numpy_stream(0, Stream.SPLIT))
        late_rows, test_rows = int(is_late.sum()), int(is_test.sum())
        training_rows = row_count - late_rows
        if (
            test_rows < _MIN_TEST_ROWS
            or training_rows < MIN_TRAINING_ROWS
            or units.select(~is_late).size < _MIN_TRAINING_UNITS
        ):
            besides = f", besides {late_rows - test_rows} that repeat earlier ones" if late_rows > test_rows else ""
            raise ValueError(
                f"{self._time_key}: with {units.size} different times, data.test_fraction leaves {test_rows} of the "
                f"{row_count} rows for testing{besides}. Testing needs {_MIN_TEST_ROWS} rows, and training needs "
                f"{MIN_TRAINING_ROWS} rows from {_MIN_TRAINING_UNITS} different times. Change data.test_fraction, or "
                f"for a random split, {self._how_to_split_at_random}"
            )
        self._rows_before_test = np.flatnonzero(~is_late)
        self._fix_test(np.flatnonzero(is_test), self._drawn_share * test_rows, self.strata)
        subset = "" if self.test_rows == late_rows else f"{self.test_rows:,} of "
        note = (
            f"Every trial tests on {subset}the latest {late_rows:,} rows, and tunes in time order ({self._time_key})."
        )
        return training_rows, [note]

    def _plan_at_random(self) -> tuple[int, list[str]]:
        """Plan to test each trial on a random choice of units. Return the number of training rows, and any notes.

        With groups or repeats, that number varies between the trials, and its average is returned.
        """
        units, row_count = self._units, len(self._units.labels)
        tested_units = round(self.options.data.test_fraction * units.size)
        training_units = units.size - tested_units
        fewest_training_rows = np.sort(units.row_counts)[:training_units].sum()
        if tested_units < 1 or training_units < _MIN_TRAINING_UNITS or fewest_training_rows < MIN_TRAINING_ROWS:
            raise ValueError(self._too_few_units_message(tested_units))
        self._tested_units = tested_units
        self.overlap = tested_units / training_units * self._unit_share  # small subsamples seldom share rows
        self.test_rows = self._test_size(self._drawn_share * row_count * tested_units / units.size)
        note = f"Each trial tests on {tested_units:,} of the {units.size:,} groups, and tunes by group (data.group)."
        return round(row_count * training_units / units.size), [note] if self.has_groups_or_times else []

    def _too_few_units_message(self, tested_units: int) -> str:
        """Return the message for a ``data.test_fraction`` that leaves too little for testing or for training."""
        units = self._units
        noun = "groups of data.group" if self.has_groups_or_times else units.noun if units.are_repeats else "rows"
        needed_units = f"{_MIN_TRAINING_UNITS} {units.noun} and " if self._has_units else ""
        on_repeats = f". The other rows repeat those samples. {_IF_BY_DESIGN}" if units.are_repeats else ""
        return (
            f"data.test_fraction leaves {tested_units} of the {units.size} {noun} for testing. Testing needs one, and "
            f"training {needed_units}{MIN_TRAINING_ROWS} rows. Change data.test_fraction, or add samples{on_repeats}"
        )

    def rows(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions of the training rows and of the test rows for the trial with this seed.

        If the user gave a test part, the test positions count within that part.
        """
        rng = numpy_stream(seed, Stream.SPLIT)
        if self._rows_before_test is None:
            train, test = random_split(self._units, self._tested_units, self.strata, rng)
        else:
            train = rng.permutation(self._rows_before_test)
        if self._fixed_test is None:
            if not (len(train) and len(test)):
                raise ValueError(
                    f"the groups share so many repeated samples that a split leaves one side empty. {_IF_BY_DESIGN}"
                )
            test = _subsample(test, self._test_size(self._drawn_share * len(test)), self.strata, rng)
        else:
            test = self._fixed_test
        return _subsample(train, round(self._drawn_share * len(train)), self.strata, rng), test

    def units_of(self, rows: np.ndarray) -> Units | None:
        """Return the groups, times or repeats of those rows, or ``None`` if the samples have none."""
        return self._units.select(rows) if self._has_units else None

    def relations(self, train: np.ndarray, test: np.ndarray) -> dict[str, Any]:
        """Return the fields of a ``Split`` that say which of these training and test rows belong together."""
        is_new = None if self._is_new is None else self._is_new[test]
        return {"units": self.units_of(train), "test_units": self._test_units.select(test), "test_is_new": is_new}

    def final_rows(self, seed: int) -> np.ndarray:
        """Return the positions of the rows that the saved model is fitted on: all, or ``data.max_rows`` of them."""
        rows = np.arange(len(self._units.labels))
        return _subsample(rows, round(self._drawn_share * len(rows)), self.strata, numpy_stream(seed, Stream.SUBSAMPLE))

    def check_every_class(self, seeds: Sequence[int], folds: int, needed_by: str) -> None:
        """Raise an error if, for any seed, a class is absent from the test rows or from those that tuning scores.

        ``needed_by`` names the metric that needs every class, for the message.
        """
        classes, test_classes = class_numbers(self._targets), class_numbers(self._test_targets)
        all_classes = np.arange(len(self.class_names or ()))
        for seed in seeds:
            train, test = self.rows(seed)
            if self._units.timed:  # the earliest fold is only trained on, and never scored
                units = self._units.select(train)
                scored_folds = divide(units, min(folds + 1, units.size), numpy_stream(seed))[1:]
                train = train[np.concatenate(scored_folds)]
            for present, is_test in ((test_classes[test], True), (classes[train], False)):
                if len(missing := np.setdiff1d(all_classes, present)):
                    raise ValueError(self._missing_class_message(int(missing[0]), is_test, needed_by))

    def _missing_class_message(self, class_number: int, is_test: bool, needed_by: str) -> str:
        """Return the message for a class that a trial's test part, or else its cross-validation, lacks.

        It gives the size of the class and the remedies, beginning with one that suits this kind of split.
        """
        units, name = self._units, (self.class_names or [])[class_number]
        in_class = class_numbers(self._targets) == class_number
        size = f"{in_class.sum():,} row{'s' * int(in_class.sum() != 1)}"
        if self._has_units and not units.timed:
            size += f" in {units.select(in_class).size:,} {units.noun}"
        remedies = ["merge it with another class or remove it", "choose metric=error"]
        if is_test and self._has_given_test:
            remedies.insert(0, "add samples of it to the test part")
        elif self._drawn_share < 1 or (is_test and self.options.data.max_test_rows):
            remedies.insert(0, "raise data.max_rows" if self._drawn_share < 1 else "raise data.max_test_rows")
        elif units.timed:
            remedies.insert(0, f"{self._how_to_split_at_random}, if the order of the rows does not matter")
        elif self.strata is None:
            remedies.insert(0, "set data.stratify=true")
        elif in_class.sum() > 1:
            remedies.insert(0, "set data.test_fraction=0.5")
        part = "test part" if is_test else "rows that cross-validation scores"
        return (
            f"{needed_by} averages over all classes, but the class {name!r} is missing from the {part} in a trial. It "
            f"has {size}. You can {', or '.join(remedies)}"
        )

    def splits(self, seeds: Sequence[int]) -> pd.DataFrame | None:
        """Return the table for splits.csv: a row for each sample, and "train", "test" or "" for each trial.

        Samples that no trial uses are left out. The result is ``None`` if every trial trains on all samples.
        """
        if self._has_given_test and self._drawn_share == 1:
            return None
        parts = np.full((len(self.sources), len(seeds)), "", "U5")
        for column, seed in zip(parts.T, seeds, strict=True):
            train, test = self.rows(seed)
            column[train] = "train"
            if not self._has_given_test:
                column[test] = "test"
        frame = pd.DataFrame(parts).add_prefix("trial_")
        if (name := self.sources.index.name) is not None:
            frame.insert(0, name, self.sources.index)
        frame.insert(0, "position", self.sources.to_numpy())
        return frame[(parts != "").any(1)]
