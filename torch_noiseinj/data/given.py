"""The sources whose samples were given, in files or in memory. They differ only in how they load their data set."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
import pandas as pd
import torch

from torch_noiseinj._util.checks import Array
from torch_noiseinj._util.streams import Stream, numpy_stream
from torch_noiseinj.config.data import SourceOptions
from torch_noiseinj.data.dataset import MIN_SAMPLES, Dataset, Inputs, Preprocessing
from torch_noiseinj.data.loading import load_arrays, load_bundled_table, load_table
from torch_noiseinj.data.related_rows import ask_if_rows_are_related
from torch_noiseinj.data.source import AllRows, Size, Split, register
from torch_noiseinj.data.splits import MIN_TRAINING_ROWS, GivenTestPart, Partitioned
from torch_noiseinj.data.target import class_numbers
from torch_noiseinj.data.training_part import first_rows, with_noisy_values, with_wrong_classes
from torch_noiseinj.samples.interpolation import has_interpolated_rows
from torch_noiseinj.samples.partitions import Units, with_repeats
from torch_noiseinj.samples.repeats import Comparable, Repeats, find_repeats
from torch_noiseinj.samples.streamed import Rows

_KEPT_ROWS, _LABEL_NOISE = (Stream.SUBSAMPLE, 1), (Stream.TRAIN, 1)  # their random streams


def _in_order_of_time(dataset: Dataset) -> Dataset:
    """Return the data set as ``data.split=ordered`` reads it: each row is later than the one before it.

    Dates that order the rows take precedence. In data that is sorted by class, each class has a time of its own, since
    the last rows would otherwise be of a class that the model has never seen.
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


class Given(Partitioned):
    """Base class of the sources that split a user's ``Dataset``. A subclass sets ``name`` and defines ``load``."""

    keys: ClassVar[tuple[str, ...]] = (*Partitioned.keys, "data.group", "data.time", "train_samples", "label_noise")

    def __init__(self, options: SourceOptions, dataset: Dataset | None = None) -> None:
        """Load the data set, unless ``dataset`` gives one that is already in memory, and plan its splits."""
        dataset = dataset or self.load(options)
        super().__init__(options.with_default_scaling(dataset.scaling))
        self.dataset = dataset = _in_order_of_time(dataset) if options.data.split == "ordered" else dataset
        inputs, test = dataset.inputs, dataset.test
        y, classes = dataset.target
        self.task = "regression" if classes is None else "classification"
        self.class_names = None if classes is None else list(map(str, classes))
        self.can_cross_validate = len(y) >= max(MIN_SAMPLES, 2 * len(classes or ()))
        self.inputs = inputs.width
        self.form = inputs.form
        self.is_sparse = inputs.is_sparse
        self.is_wide = inputs.is_wide
        self.spread = dataset.spread
        self.sources = dataset.sources
        self._seeks_repeats_in_trials = options.data.repeats != "independent" and dataset.is_read_in_part
        self._rows_by_seed: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._cautions = list(dataset.cautions)
        repeats = joint_repeats = None
        if options.data.repeats != "independent" and not dataset.is_read_in_part:
            repeats, joint_repeats = self._search_for_repeats()
        ask_if_rows_are_related(dataset, repeats, options.data)
        test_part = test and GivenTestPart(test.y, joint_repeats, test.groups, test.in_training_group)
        split_notes = self.plan(repeats, y, dataset.units, test_part)
        if self._seeks_repeats_in_trials:
            self.repeats_digest = "-repeats-in-trials"
            split_notes.append(
                "A trial reads only the samples that it draws. If a training sample repeats one of its test samples, "
                "that training sample is left out."
            )
        self.is_streamed = inputs.stays_on_disk(self.samples)
        self.digest = dataset.digest + self.repeats_digest
        self.description = [*dataset.description, *split_notes]

    @staticmethod
    def load(options: SourceOptions) -> Dataset:
        """Read the data set that the options name."""
        raise NotImplementedError

    def _search_for_repeats(self) -> tuple[Repeats, Repeats | None]:
        """Return the repeats among the training samples, and among those followed by any given test part.

        Interpolated rows are refused if they could be tested on. If they are only trained on, they get a caution.
        """
        dataset, test, classifies = self.dataset, self.dataset.test, self.task == "classification"
        training, y = dataset.inputs.comparable(), dataset.target.y
        joint = training if test is None else dataset.inputs.comparable(test.inputs)
        if has_interpolated_rows(joint.numbers, first_row=0 if test is None else len(y)):
            raise ValueError(
                f"many {'rows' if test is None else 'test rows'} lie exactly between two other rows, as SMOTE makes "
                "them. They give away each other's targets, so the error would be far too low. Use the data from "
                "before that step, and for unequal classes set class_weight=balanced. If the rows were really measured "
                "so, set data.repeats=independent"
            )
        if test is None:
            return find_repeats(training, y, classifies), None
        if has_interpolated_rows(training.numbers):
            self._cautions.append(
                "many training rows lie exactly between two others, as SMOTE makes them. The test scores hold, but "
                "cross-validation is misled, and so are the tuning and the recommendation. Use the original rows with "
                "class_weight=balanced instead"
            )
        return find_repeats(training, y, classifies), find_repeats(joint, np.concatenate([y, test.y]), classifies)

    def _repeats_among(self, drawn: Comparable, y: Array) -> np.ndarray | None:
        """Return a label for each of the samples that one trial has ``drawn``, which it shares with its repeats."""
        return find_repeats(drawn, y, self.task == "classification").kept_together(self.options.data.repeats)

    def cautions(self) -> list[str]:
        """Return the data set's warnings, and one more if a given test part has only a single class."""
        cautions, test = list(self._cautions), self.dataset.test
        if test is not None and self.class_names and len(present := set(class_numbers(test.y))) == 1:
            label = self.class_names[present.pop()]
            cautions.append(
                f"every test target is {label}. If that stands in for unknown labels, the scores mean nothing: "
                "do not give this test set, and the run will split the training samples"
            )
        return cautions

    @property
    def _test_part(self) -> tuple[Inputs, Array]:
        """The inputs and the targets among which the positions of test rows count."""
        dataset = self.dataset
        return (dataset.inputs, dataset.target.y) if dataset.test is None else (dataset.test.inputs, dataset.test.y)

    def rows(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a trial's rows. If repeats are sought only now, leave out the training rows that repeat a test row."""
        if not self._seeks_repeats_in_trials:
            return super().rows(seed)
        if seed not in self._rows_by_seed:
            (train, test), (test_inputs, y_test) = super().rows(seed), self._test_part
            drawn = self.dataset.inputs.take(train).comparable(test_inputs.take(test))
            y = np.concatenate([self.dataset.target.y[train], y_test[test]])
            if (repeats := self._repeats_among(drawn, y)) is not None:
                train = train[~np.isin(repeats[: len(train)], repeats[len(train) :])]
            if len(train) < MIN_TRAINING_ROWS:
                raise ValueError(
                    "nearly all training samples of a trial repeat one of its test samples. If future samples will "
                    "repeat these too, set data.repeats=independent"
                )
            self._rows_by_seed[seed] = train, test
        return self._rows_by_seed[seed]

    def units_of(self, rows: np.ndarray) -> Units | None:
        if not self._seeks_repeats_in_trials:
            return super().units_of(rows)
        drawn, y = self.dataset.inputs.take(rows).comparable(), self.dataset.target.y[rows]
        return with_repeats(super().units_of(rows), self._repeats_among(drawn, y))

    def _learn_and_encode(self, rows: np.ndarray) -> tuple[Preprocessing, Rows, torch.Tensor]:
        """Learn the preprocessing from the samples at ``rows``, and return it with their encoded x and y."""
        inputs = self.dataset.inputs.take(rows)
        preprocessing = inputs.learn(self.dataset.scaling)
        return preprocessing, preprocessing.encode(inputs), torch.from_numpy(self.dataset.target.y[rows])

    def check_settings(self) -> None:
        """Refuse more training samples than a trial has, too few to tune on, or a share of wrong labels above 1."""
        count, fewest = self.settings["train_samples"], max(MIN_TRAINING_ROWS, len(self.class_names or ()))
        if count is not None and count > self.samples:
            raise ValueError(f"train_samples={count} is more than the {self.samples:,} training rows of a trial")
        if count is not None and count < fewest:
            raise ValueError(f"train_samples={count} is too few to train and tune on; this data needs {fewest} or more")
        if self.class_names and self.settings["label_noise"] > 1:
            raise ValueError("label_noise is the share of training labels that get another class, so it is at most 1")

    def _with_label_noise(self, y: Array, rng: np.random.Generator) -> Array:
        """Return the training targets ``y`` with the noise that ``label_noise`` asks for."""
        if self.class_names is None:
            return with_noisy_values(y, self.settings["label_noise"], rng)
        return with_wrong_classes(y, self.settings["label_noise"], len(self.class_names), rng)

    def split(self, seed: int, size: Size) -> Split:
        """Split the samples for this seed, and encode both parts with the statistics of the training part."""
        train, test = self.rows(seed)
        if (count := self.settings["train_samples"]) is not None:
            train = first_rows(train, count, self.strata, numpy_stream(seed, *_KEPT_ROWS))
        preprocessing, x, y = self._learn_and_encode(train)
        if self.settings["label_noise"]:
            y = torch.from_numpy(self._with_label_noise(y.numpy(), numpy_stream(seed, *_LABEL_NOISE)))
        test_inputs, y_test = self._test_part
        x_test = preprocessing.encode(test_inputs.take(test))
        return Split(x, y, x_test, torch.from_numpy(y_test[test]), **self.relations(train, test))

    def all_rows(self, seed: int) -> AllRows:
        rows = self.final_rows(seed)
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
