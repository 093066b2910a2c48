"""The sources whose samples were given, in files or in memory. They differ only in how they load their data set.

A *row* is one sample here. A ``Splitter`` divides the rows for each trial. A *digest* is a hash that identifies the
data, so that a stored run can tell whether it still has the same samples.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd
import torch

from torch_noiseinj._util.checks import Array
from torch_noiseinj._util.streams import Stream, numpy_stream
from torch_noiseinj.config.data import DataOptions, SourceOptions
from torch_noiseinj.data.dataset import MIN_SAMPLES, Dataset, Preprocessing, digest_of
from torch_noiseinj.data.loading import load_arrays, load_bundled_table, load_table
from torch_noiseinj.data.related_rows import ask_if_rows_are_related
from torch_noiseinj.data.source import AllRows, Size, Source, Split, register
from torch_noiseinj.data.splits import (
    IF_BY_DESIGN,
    MIN_TRAINING_ROWS,
    AtRandom,
    ByTestPart,
    ByTime,
    Splitter,
    first_rows,
)
from torch_noiseinj.data.target import class_numbers
from torch_noiseinj.samples.interpolation import has_interpolated_rows
from torch_noiseinj.samples.partitions import Units, blocks_of_test_part, divide, with_repeats
from torch_noiseinj.samples.repeats import Comparable, Repeats, find_repeats
from torch_noiseinj.samples.streamed import Rows

_KEPT_ROWS, _LABEL_NOISE = (Stream.SUBSAMPLE, 1), (Stream.TRAIN, 1)  # their random streams
_TRAINS_ON_INTERPOLATED_ROWS = (
    "many training rows lie exactly between two others, as SMOTE makes them. The test scores hold, but "
    "cross-validation is misled, and so are the tuning and the recommendation. Use the original rows with "
    "class_weight=balanced instead"
)
_REPEATS_IN_TRIALS = (
    "A trial reads only the samples that it draws. If a training sample repeats one of its test samples, that "
    "training sample is left out."
)


def _in_order_of_time(dataset: Dataset) -> Dataset:
    """Return the data set as ``data.split=ordered`` reads it: each row is later than the one before it.

    If the data set already has times, from dates that order its rows, it is returned as it is. If the rows are sorted
    by class, a row's time is its relative place within its class. Otherwise the last rows, which are tested on, would
    be of a class that the model has never seen.
    """
    if dataset.units is not None:
        if dataset.units.timed:
            return dataset
        raise ValueError("data.split=ordered cannot be combined with groups; leave out one of the two")
    times, notes = pd.Series(range(len(dataset.target.y))), []
    if dataset.target.is_sorted_by_class:
        times = times.groupby(dataset.target.class_numbers).rank(pct=True)
        notes = ["The rows are sorted by class, so the last rows of each class count as the latest."]
    units, description = Units.of(times, timed=True), [*dataset.description, *notes]
    return replace(dataset, units=units, digest=f"{dataset.digest}-ordered", description=description)


def _digest_of_repeats(labels: np.ndarray | None) -> str:
    """Return what the rows' ``labels`` of repeats add to the digest of the data, since they change the splits."""
    return "" if labels is None else "-repeats" + digest_of([labels.astype("<i8")])[:8]


def _search_for_repeats(dataset: Dataset) -> tuple[Repeats, Repeats, list[str]]:
    """Search for repeated samples, and for interpolated ones, which lie exactly between two others.

    Return the repeats among the training samples, the repeats among the training and the given test samples together,
    and a list of warnings. Interpolated rows raise an error if they could be tested on, and give a warning if they are
    only trained on.
    """
    test, y, classifies = dataset.test, dataset.target.y, dataset.target.classes is not None
    training = dataset.inputs.comparable()
    training_and_test = training if test is None else dataset.inputs.comparable(test.inputs)
    first_testable_row = 0 if test is None else len(y)
    if has_interpolated_rows(training_and_test.numbers, first_row=first_testable_row):
        raise ValueError(
            f"many {'rows' if test is None else 'test rows'} lie exactly between two other rows, as SMOTE makes them. "
            "They give away each other's targets, so the error would be far too low. Use the data from before that "
            "step, and for unequal classes set class_weight=balanced. If the rows were really measured so, set "
            "data.repeats=independent"
        )
    repeats = find_repeats(training, y, classifies)
    if test is None:
        return repeats, Repeats(), []
    cautions = [_TRAINS_ON_INTERPOLATED_ROWS] if has_interpolated_rows(training.numbers) else []
    return repeats, find_repeats(training_and_test, np.concatenate([y, test.y]), classifies), cautions


class Given(Source):
    """Base class of the sources that split a user's ``Dataset``. A subclass sets ``name`` and defines ``load``."""

    # Keys that say how to read the samples are not listed: their effect shows in the samples' digest.
    keys: ClassVar[tuple[str, ...]] = (
        *Source.keys,
        *("data.scaling", "data.test_fraction", "data.max_rows", "data.max_test_rows"),
        *("data.group", "data.time", "train_samples", "shots", "label_noise"),
    )
    saves_model = True

    def __init__(self, options: SourceOptions, dataset: Dataset | None = None) -> None:
        """Load the data set, unless ``dataset`` gives one that is already in memory, and plan its splits."""
        dataset, data = dataset or self.load(options), options.data
        super().__init__(options.with_default_scaling(dataset.scaling))
        self.dataset = dataset = _in_order_of_time(dataset) if data.split == "ordered" else dataset
        self.path, self.test_path = (Path(path).expanduser() if path else None for path in (data.path, data.test_path))
        inputs = dataset.inputs
        y, classes = dataset.target
        self.task = "regression" if classes is None else "classification"
        self.can_cross_validate = len(y) >= max(MIN_SAMPLES, 2 * len(classes or ()))
        self.inputs, self.outputs, self.classes = inputs.width, y.shape[1], len(classes or [None])
        self.form = inputs.form
        self.is_wide = inputs.is_wide
        self.spread = dataset.spread
        self.has_groups_or_times = dataset.units is not None
        # If the samples are never all read, repeats can be sought only among those that each trial draws.
        self._seeks_repeats_in_trials = data.repeats != "independent" and dataset.is_read_in_part
        self._rows_by_seed: dict[tuple[int, int | None], tuple[np.ndarray, np.ndarray]] = {}
        self._plan_splits(dataset, data)
        self._set_sizes(self.splitter)
        self.design_kind = inputs.design_kind(self.samples)
        self.description = [*self.description, *self._subsampling_notes()]

    def _plan_splits(self, dataset: Dataset, data: DataOptions) -> None:
        """Search for repeats, choose the ``splitter``, and record both in the ``digest`` and the ``description``.

        ``repeats`` has a label for each training sample, which that sample shares with its repeats. ``joint_repeats``
        has the same for the training samples followed by a given test part. Each is ``None`` if there are no repeats.
        """
        found, found_jointly, cautions = Repeats(), Repeats(), list[str]()
        seeks_repeats_now = data.repeats != "independent" and not dataset.is_read_in_part
        if seeks_repeats_now:
            found, found_jointly, cautions = _search_for_repeats(dataset)
        ask_if_rows_are_related(dataset, found if seeks_repeats_now else None, data)
        repeats, joint_repeats = found.kept_together(data.repeats), found_jointly.kept_together(data.repeats)
        if dataset.test is not None:
            self.splitter: Splitter = ByTestPart(dataset, repeats, joint_repeats, data)
        elif dataset.units is not None and dataset.units.timed:
            self.splitter = ByTime(dataset, repeats, data)
        else:
            self.splitter = AtRandom(dataset, repeats, data)
        self._cautions = [*dataset.cautions, *cautions]
        self.digest = dataset.digest + _digest_of_repeats(repeats) + _digest_of_repeats(joint_repeats)
        if self._seeks_repeats_in_trials:
            self.digest += "-repeats-in-trials"
        repeats_notes = [] if repeats is None else [self.splitter.repeats_note(int(repeats.max()) + 1)]
        self.description = [*dataset.description, *repeats_notes, *self.splitter.notes]

    def _set_sizes(self, splitter: Splitter) -> None:
        """Set the attributes of a ``Source`` that say how large a trial's parts are, and how much the trials share.

        The statistics need the latter, because trials that share samples are not independent. Of ``units.size`` units,
        a trial tests on ``tested_units``. Of the other units' rows it trains on the share ``drawn_share``, which is 1
        unless ``data.max_rows`` is set. ``Source`` explains each attribute.
        """
        units, tested_units = splitter.units, splitter.tested_units
        self.samples, self.test_rows = round(splitter.drawn_share * splitter.training_rows), splitter.test_rows
        self.model_rows = round(splitter.drawn_share * splitter.row_count)
        if splitter.drawn_share < 1 and self.samples < MIN_TRAINING_ROWS:
            raise ValueError(
                f"data.max_rows leaves {self.samples} rows for training, but at least {MIN_TRAINING_ROWS} are needed. "
                "Raise data.max_rows"
            )
        # A trial misses all m rows of a unit with the chance (1 - drawn_share)^m.
        chance_unit_is_drawn = float(1 - np.mean((1 - splitter.drawn_share) ** units.row_counts))
        self.test_train_ratio = tested_units / (units.size - tested_units) * chance_unit_is_drawn
        self.training_share = chance_unit_is_drawn * (1 - tested_units / units.size)
        self.most_repeats = int(units.row_counts.max()) if units.are_repeats else 1
        self.rows_per_unit = 1.0 if splitter.test_units.timed else float(splitter.test_units.row_counts.mean())
        if splitter.fixed_test is not None:  # all trials have the same test rows
            self.test_blocks = len(blocks_of_test_part(splitter.test_units.select(splitter.fixed_test)))
        if splitter.is_seen is not None:  # it marks the test rows that repeat a training sample or share its group
            self.repeated_test_rows = int(splitter.is_seen[splitter.fixed_test].sum())

    def _subsampling_notes(self) -> list[str]:
        """Return the sentences that say how a trial draws only some of the samples, if it does."""
        if self.splitter.drawn_share == 1:
            return []
        note = f"Each trial draws {self.samples:,} training rows of its own, besides its test rows (data.max_rows)."
        return [note, _REPEATS_IN_TRIALS] if self._seeks_repeats_in_trials else [note]

    @staticmethod
    def load(options: SourceOptions) -> Dataset:
        """Read the data set that the options name."""
        raise NotImplementedError

    def _repeats_among(self, drawn: Comparable, y: Array) -> np.ndarray | None:
        """Return a label for each of the samples that one trial has ``drawn``, which it shares with its repeats."""
        return find_repeats(drawn, y, self.task == "classification").kept_together(self.options.data.repeats)

    def cautions(self) -> list[str]:
        """Return the data set's warnings, and one more if a given test part has only a single class."""
        cautions, test, classes = list(self._cautions), self.dataset.test, self.dataset.target.classes
        if test is not None and classes and len(present := set(class_numbers(test.y))) == 1:
            label = classes[present.pop()]
            cautions.append(
                f"every test target is {label}. If that stands in for unknown labels, the scores mean nothing: "
                "do not give this test set, and the run will split the training samples"
            )
        return cautions

    def rows(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions of the training rows and of the test rows for the trial with this seed.

        Usually the splitter has already kept repeats together. If the samples are too many to be all read, repeats are
        sought here, among the trial's own rows, and the training rows that repeat a test row are left out.
        """
        rng, shots = numpy_stream(seed, Stream.SPLIT), self.settings["shots"]
        train, test = self.splitter.rows(rng) if shots is None else self.splitter.few_shot_rows(shots, rng)
        if not self._seeks_repeats_in_trials:
            return train, test
        if (seed, shots) not in self._rows_by_seed:  # the search reads the samples from disk, so it is done only once
            dataset = self.dataset
            drawn = dataset.inputs.take(train).comparable(dataset.tested.inputs.take(test))
            y = np.concatenate([dataset.target.y[train], dataset.tested.y[test]])
            if (repeats := self._repeats_among(drawn, y)) is not None:
                train_labels, test_labels = np.split(repeats, [len(train)])
                train = train[~np.isin(train_labels, test_labels)]
            if len(train) < MIN_TRAINING_ROWS:
                raise ValueError(
                    f"nearly all training samples of a trial repeat one of its test samples. {IF_BY_DESIGN}"
                )
            self._rows_by_seed[seed, shots] = train, test
        return self._rows_by_seed[seed, shots]

    def units_of(self, rows: np.ndarray) -> Units | None:
        """Return the groups, times or repeats of those training rows, or ``None`` if the samples have none."""
        units = self.splitter.units.select(rows) if self.splitter.has_units else None
        if not self._seeks_repeats_in_trials:
            return units
        drawn, y = self.dataset.inputs.take(rows).comparable(), self.dataset.target.y[rows]
        return with_repeats(units, self._repeats_among(drawn, y))

    def _learn_and_encode(self, rows: np.ndarray) -> tuple[Preprocessing, Rows, torch.Tensor]:
        """Learn the preprocessing from the samples at ``rows``, and return it with their encoded x and y."""
        inputs = self.dataset.inputs.take(rows)
        preprocessing = inputs.learn(self.dataset.scaling)
        return preprocessing, preprocessing.encode(inputs), torch.from_numpy(self.dataset.target.y[rows])

    def check_settings(self) -> None:
        """Refuse more training samples than a trial has, too few to tune on, or a share of wrong labels above 1."""
        count, classes = self.settings["train_samples"], self.dataset.target.classes
        fewest = max(MIN_TRAINING_ROWS, len(classes or ()))
        if self.settings["shots"] is not None:
            self.rows(seed=0)  # which refuses a class with too few samples
            count = None
        if count is not None and count > self.samples:
            raise ValueError(f"train_samples={count} is more than the {self.samples:,} training rows of a trial")
        if count is not None and count < fewest:
            raise ValueError(f"train_samples={count} is too few to train and tune on; this data needs {fewest} or more")
        if classes and self.settings["label_noise"] > 1:
            raise ValueError("label_noise is the share of training labels that get another class, so it is at most 1")

    def split(self, seed: int, size: Size) -> Split:
        """Split the samples for this seed, and encode both parts with the statistics of the training part.

        The keys ``train_samples`` and ``label_noise`` shrink the training part and corrupt its labels. If some rows of
        a given test part repeat training samples, ``test_is_new`` marks the others.
        """
        train, test = self.rows(seed)
        splitter, tested = self.splitter, self.dataset.tested  # ``tested`` is a given test part, or else all samples
        if (count := self.settings["train_samples"]) is not None and self.settings["shots"] is None:
            train = first_rows(train, count, splitter.strata, numpy_stream(seed, *_KEPT_ROWS))
        preprocessing, x, y = self._learn_and_encode(train)
        if noise := self.settings["label_noise"]:
            rng = numpy_stream(seed, *_LABEL_NOISE)
            y = torch.from_numpy(self.dataset.target.of_rows(train).with_label_noise(noise, rng))
        x_test, y_test = preprocessing.encode(tested.inputs.take(test)), torch.from_numpy(tested.y[test])
        units, test_units = self.units_of(train), splitter.test_units.select(test)
        is_new = ~splitter.is_seen[test] if splitter.is_seen is not None and self.repeated_test_rows else None
        blocks = None if splitter.shared_blocks is None else splitter.shared_blocks[test]
        return Split(x, y, x_test, y_test, units=units, test_units=test_units, test_is_new=is_new, shared_blocks=blocks)

    def check_every_class(self, seeds: Sequence[int], folds: int, needed_by: str) -> None:
        """Raise an error if, for any seed, a class is absent from the test rows or from those that tuning scores.

        ``needed_by`` names the metric that needs every class, for the message.
        """
        classes, test_classes = class_numbers(self.dataset.target.y), class_numbers(self.dataset.tested.y)
        all_classes = np.arange(len(self.dataset.target.classes or ()))
        for seed in seeds:
            train, test = self.rows(seed)
            if self.splitter.units.timed:  # the earliest fold is only trained on, and never scored
                units = self.splitter.units.select(train)
                _, *scored_folds = divide(units, min(folds + 1, units.size), numpy_stream(seed))
                train = train[np.concatenate(scored_folds)]
            if len(missing := np.setdiff1d(all_classes, test_classes[test])):
                raise self.splitter.missing_class_error(int(missing[0]), is_test=True, needed_by=needed_by)
            if len(missing := np.setdiff1d(all_classes, classes[train])):
                raise self.splitter.missing_class_error(int(missing[0]), is_test=False, needed_by=needed_by)

    def splits(self, seeds: Sequence[int]) -> pd.DataFrame | None:
        """Return the table for splits.csv: a row for each sample, and "train", "test" or "" for each trial.

        The first columns give the sample's position in what the user gave, and its line, row or file name there.
        Samples that no trial uses are left out. The result is ``None`` if every trial trains on all samples.
        """
        sources, has_test_part = self.dataset.sources, self.dataset.test is not None
        if has_test_part and self.splitter.drawn_share == 1 and self.settings["shots"] is None:
            return None
        parts = np.full((len(sources), len(seeds)), "", dtype="U5")
        for trial, (train, test) in enumerate(map(self.rows, seeds)):
            parts[train, trial] = "train"
            if not has_test_part:
                parts[test, trial] = "test"
        frame = pd.DataFrame(parts).add_prefix("trial_")
        if sources.index.name is not None:
            frame.insert(0, sources.index.name, sources.index)
        frame.insert(0, "position", sources.to_numpy())
        return frame[(parts != "").any(1)]

    def all_rows(self, seed: int) -> AllRows:
        """Return the samples that the saved model is fitted on: all, or ``data.max_rows`` of them."""
        rows = self.splitter.drawn(np.arange(self.splitter.row_count), numpy_stream(seed, Stream.SUBSAMPLE))
        preprocessing, x, y = self._learn_and_encode(rows)
        return AllRows(x, y, self.dataset.target.classes, preprocessing, self.units_of(rows))


@register
class Table(Given):
    """The rows of a table, in a file or a data frame."""

    name = "table"
    keys = (*Given.keys, "data.path", "data.test_path", "data.text")
    load = staticmethod(load_table)


class _BundledTable(Given):
    """A table that comes with scikit-learn."""

    load = staticmethod(load_bundled_table)


@register
class Digits(_BundledTable):
    name = "digits"


@register
class BreastCancer(_BundledTable):
    name = "breast_cancer"


@register
class Diabetes(_BundledTable):
    name = "diabetes"


@register
class Arrays(Given):
    """Samples that are arrays of one shape, or texts."""

    name = "arrays"
    keys = (*Given.keys, "data.path", "data.test_path")
    load = staticmethod(load_arrays)


@register
class Images(Arrays):
    """Samples as (channels, height, width), with pixels in [0, 1]."""

    name = "images"
    keys = (*Arrays.keys, "data.image_size")
