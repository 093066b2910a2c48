"""The splits of samples that were given, rather than generated."""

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
from torch_noiseinj.samples.repeats import Comparable, find_repeats

LEAST_TRAINING_ROWS = 5
_IF_BY_DESIGN = "If they repeat by design, set data.repeats=independent"


class OwnTest(NamedTuple):
    """A test part that the user gave."""

    y: Array
    joint_inputs: Comparable  # those of the training samples, followed by its own
    groups: Units | None = None
    in_training_group: np.ndarray | None = None  # for each row, whether the training part has its group too


def _some(rows: np.ndarray, count: int, classes: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    """``count`` of the rows, with each class's share of them."""
    if count >= len(rows):
        return rows
    return rows[random_split(Units(np.arange(len(rows))), count, None if classes is None else classes[rows], rng)[1]]


class Partitioned(Source):
    """A source that splits a fixed set of samples.

    A subclass reads them, sets ``task`` and ``class_names``, and calls ``plan``.
    """

    # The keys that say how to read the samples, and which of them belong together, act through the digest.
    keys: ClassVar[tuple[str, ...]] = (
        *Source.keys,
        *("data.scaling", "data.test_fraction", "data.max_rows", "data.max_test_rows"),
    )
    saves_model = True
    sources: pd.Series  # each row's position among the file's, by what names it there
    class_names: list[str] | None

    def __init__(self, options: SourceOptions) -> None:
        super().__init__(options)
        paths = options.data.path, options.data.test_path
        self.path, self.test_path = (None if path is None else Path(path).expanduser() for path in paths)

    @property
    def _how_to_split_at_random(self) -> str:
        return "set data.split=random" + (" and leave out data.time" if self.options.data.time else "")

    def _strata(self, y: Array) -> np.ndarray | None:
        return class_numbers(y) if self.options.data.stratify and self.task == "classification" else None

    def _find_repeats(self, inputs: Comparable, y: Array) -> np.ndarray | None:
        if self.options.data.repeats == "independent":
            return None
        repeats = find_repeats(inputs, y, self.task == "classification")
        if repeats is not None:
            digest = hashlib.sha256(repeats.astype("<i8").tobytes()).hexdigest()[:8]
            self.repeats_digest += f"-repeats{digest}"
        return repeats

    def plan(self, inputs: Comparable, y: Array, units: Units | None, test: OwnTest | None) -> list[str]:
        """Settle how the samples are split, and return the sentences that tell the user.

        ``units`` are their groups or times, if they have any.
        """
        data, rows = self.options.data, len(y)
        self.outputs, self.strata, self.repeats_digest = y.shape[1], self._strata(y), ""
        self._targets, self._test_targets = y, y if test is None else test.y
        repeats = self._find_repeats(inputs, y)
        units = with_repeats(units, repeats)
        self._has_units, self._units = units is not None, units or Units(np.arange(rows))
        self._test_units = self._units  # of the rows from which the test part is taken
        self._is_new: np.ndarray | None = None  # which of those rows repeat no training sample, if some do
        self.most_repeats = int(self._units.row_counts.max()) if self._units.are_repeats else 1
        self.has_groups_or_times = self._has_units and not self._units.are_repeats
        self._share = min((data.max_rows or rows) / rows, 1.0)
        # The chance that a trial draws at least one row of a unit.
        self._unit_share = float(1 - np.mean((1 - self._share) ** self._units.row_counts))
        self._has_own_test, self._tested_units = test is not None, 0
        self._trainable: np.ndarray | None = None  # if not every row is
        self._fixed_test: np.ndarray | None = None
        if test is not None:
            self.samples, how = rows, self._plan_own_test(test)
        else:
            self.samples, how = self._plan_by_time() if self._units.timed else self._plan_at_random()
        self.rows_per_unit = 1.0 if self._test_units.timed else float(self._test_units.row_counts.mean())
        self.training_share = self._unit_share * (1 - self._tested_units / self._units.size)
        if self._share < 1:
            self.samples = round(self._share * self.samples)
            how.append(f"Each trial draws {self.samples:,} training rows of its own (data.max_rows).")
            if self.samples < LEAST_TRAINING_ROWS:
                raise ValueError(
                    f"data.max_rows leaves {self.samples} rows for training, of {LEAST_TRAINING_ROWS} needed"
                )
        return how if repeats is None else [self._repeats_note(repeats), *how]

    def _repeats_note(self, repeats: np.ndarray) -> str:
        distinct = int(repeats.max()) + 1
        crossing = ""
        if self._units.repeats is not None:
            crossing = (
                "Repeats at a later time are not tested on. "
                if self._units.timed
                else "Where they lie in groups on both sides, those on one side are left out. "
            )
        return (
            f"The {len(repeats):,} rows are only {distinct:,} different samples: the others repeat them, exactly or "
            f"nearly. A sample and its repeats stay on one side of every split. {crossing}{_IF_BY_DESIGN}."
        )

    def _test_count(self, count: float) -> int:
        whole = max(round(count), 2)
        return min(whole, self.options.data.max_test_rows or whole)

    def _fix_test(self, rows: np.ndarray, count: float, classes: np.ndarray | None) -> np.ndarray:
        """Let every trial test on the same ``count`` of the ``rows``, and return those."""
        rng = numpy_stream(0, Stream.SUBSAMPLE)
        self._fixed_test = rows = np.sort(_some(rows, self._test_count(count), classes, rng))
        self.test_rows, self.test_blocks = len(rows), len(blocks_of_test_part(self._test_units.select(rows)))
        return rows

    def _plan_own_test(self, test: OwnTest) -> list[str]:
        """Return what to say of it. The test part has no say in which training rows belong together."""
        training_rows, rows = len(self._targets), len(test.y)
        is_known = np.zeros(rows, bool) if test.in_training_group is None else test.in_training_group
        repeats = self._find_repeats(test.joint_inputs, np.concatenate([self._targets, test.y]))
        if repeats is not None:
            repeats, in_training = repeats[training_rows:], repeats[:training_rows]
            is_known = is_known | np.isin(repeats, in_training)
        self._test_units = with_repeats(test.groups, repeats) or Units(np.arange(rows))
        tested = self._fix_test(np.arange(rows), rows, self._strata(test.y))
        self.repeated_test_rows = int(is_known[tested].sum())
        self._is_new = ~is_known if self.repeated_test_rows else None
        some = "" if self.test_rows == rows else f"{self.test_rows:,} of "
        return [f"Every trial tests on {some}the {rows:,} rows of the given test part."]

    def _plan_by_time(self) -> tuple[int, list[str]]:
        """The number of training rows, and what to say of the split."""
        units, rows = self._units, len(self._units.labels)
        is_late = latest(units, round(self.options.data.test_fraction * rows))
        test = is_late & is_at_home(units, is_late, numpy_stream(0, Stream.SPLIT))
        samples, repeated = rows - int(is_late.sum()), int(is_late.sum() - test.sum())
        if test.sum() < 2 or samples < LEAST_TRAINING_ROWS or units.select(~is_late).size < 2:
            besides = f", besides {repeated} that repeat earlier ones" if repeated else ""
            raise ValueError(
                f"data.time: with {units.size} different times, data.test_fraction leaves {test.sum()} of the {rows} "
                f"rows for testing{besides}. Testing needs 2 rows, and training 2 times and {LEAST_TRAINING_ROWS} "
                f"rows. For a random split, {self._how_to_split_at_random}"
            )
        self._trainable = np.flatnonzero(~is_late)
        self._fix_test(np.flatnonzero(test), self._share * test.sum(), self.strata)
        some = "" if self.test_rows == is_late.sum() else f"{self.test_rows:,} of "
        return samples, [
            f"Every trial tests on {some}the latest {is_late.sum():,} rows, and tunes in time order (data.time)."
        ]

    def _plan_at_random(self) -> tuple[int, list[str]]:
        """The number of training rows, and what to say of the split. With groups or repeats, it is an average."""
        units, rows = self._units, len(self._units.labels)
        self._tested_units = tested = round(self.options.data.test_fraction * units.size)
        grouped, kept = self.has_groups_or_times, units.size - tested
        if tested < 1 or kept < 2 or np.sort(units.row_counts)[:kept].sum() < LEAST_TRAINING_ROWS:
            what = "groups of data.group" if grouped else units.noun if units.are_repeats else "rows"
            raise ValueError(
                f"data.test_fraction leaves {tested} of the {units.size} {what} for testing. Testing needs one, and "
                f"training {f'2 {units.noun} and ' if self._has_units else ''}{LEAST_TRAINING_ROWS} rows"
                + (f". The other rows repeat those samples. {_IF_BY_DESIGN}" if units.are_repeats else "")
            )
        self.overlap = tested / kept * self._unit_share  # trials of a few rows seldom share them
        self.test_rows = self._test_count(self._share * rows * tested / units.size)
        how = f"Each trial tests on {tested:,} of the {units.size:,} groups, and tunes by group (data.group)."
        return round(rows * kept / units.size), [how] if grouped else []

    def rows(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """The positions of the training rows and of the test rows; the latter in the test part, if that is apart."""
        rng = numpy_stream(seed, Stream.SPLIT)
        if self._trainable is None:
            train, test = random_split(self._units, self._tested_units, self.strata, rng)
        else:
            train = rng.permutation(self._trainable)
        if self._fixed_test is None:
            if not (len(train) and len(test)):
                raise ValueError(
                    f"the groups share so many repeated samples that a split leaves one side empty. {_IF_BY_DESIGN}"
                )
            test = _some(test, self._test_count(self._share * len(test)), self.strata, rng)
        else:
            test = self._fixed_test
        return _some(train, round(self._share * len(train)), self.strata, rng), test

    def units_of(self, rows: np.ndarray) -> Units | None:
        return self._units.select(rows) if self._has_units else None

    def relations(self, train: np.ndarray, test: np.ndarray) -> dict[str, Any]:
        """The fields of a ``Split`` that say which of its rows belong together."""
        is_new = None if self._is_new is None else self._is_new[test]
        return {"units": self.units_of(train), "test_units": self._test_units.select(test), "test_is_new": is_new}

    def final_rows(self, seed: int) -> np.ndarray:
        """Those of the saved model."""
        rows = np.arange(len(self._units.labels))
        return _some(rows, round(self._share * len(rows)), self.strata, numpy_stream(seed, Stream.SUBSAMPLE))

    def check_every_class(self, seeds: Sequence[int], folds: int, needed_by: str) -> None:
        classes, test_classes = class_numbers(self._targets), class_numbers(self._test_targets)
        for seed in seeds:
            train, test = self.rows(seed)
            if self._units.timed:  # the earliest fold is only trained on
                units = self._units.select(train)
                train = train[np.concatenate(divide(units, min(folds + 1, units.size), numpy_stream(seed))[1:])]
            for present, is_test in ((test_classes[test], True), (classes[train], False)):
                if len(missing := np.setdiff1d(np.arange(len(self.class_names or ())), present)):
                    raise ValueError(self._missing_class(int(missing[0]), is_test, needed_by))

    def _missing_class(self, number: int, is_test: bool, needed_by: str) -> str:
        """Why a part of a trial lacks that class, and what to do."""
        units, name = self._units, (self.class_names or [])[number]
        in_class = class_numbers(self._targets) == number
        size = f"{in_class.sum():,} row{'s' * int(in_class.sum() != 1)}"
        if self._has_units and not units.timed:
            size += f" in {units.select(in_class).size:,} {units.noun}"
        remedies = ["merge it with another class or remove it", "choose metric=error"]
        if is_test and self._has_own_test:
            remedies.insert(0, "add samples of it to the test part")
        elif self._share < 1 or (is_test and self.options.data.max_test_rows):
            remedies.insert(0, "raise data.max_rows" if self._share < 1 else "raise data.max_test_rows")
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
        if self._has_own_test and self._share == 1:
            return None
        parts = np.full((len(self.sources), len(seeds)), "", "U5")
        for column, seed in zip(parts.T, seeds, strict=True):
            train, test = self.rows(seed)
            column[train] = "train"
            if not self._has_own_test:
                column[test] = "test"
        frame = pd.DataFrame(parts).add_prefix("trial_")
        if (name := self.sources.index.name) is not None:
            frame.insert(0, name, self.sources.index)
        frame.insert(0, "position", self.sources.to_numpy())
        return frame[(parts != "").any(1)]
