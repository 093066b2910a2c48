"""What a data source gives: the training and the test part for a seed."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
import pandas as pd
from torch import Tensor

from torch_noiseinj.config.data import SourceOptions
from torch_noiseinj.config.points import DATA_KEYS, default_value
from torch_noiseinj.data.dataset import Preprocessing
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.metrics import Task
from torch_noiseinj.samples.batches import Form
from torch_noiseinj.samples.partitions import Units
from torch_noiseinj.samples.streamed import Rows
from torch_noiseinj.teacher import Teacher

DEFAULT_WIDTH = 500  # the number of features, unless num_features is set


class Size(NamedTuple):
    """The size of the data in a trial."""

    inputs: int  # the number of input columns
    samples: int  # the number of training samples
    samples_per_dim: float


class Split(NamedTuple):
    """The training and the test part of one trial.

    The tensors are on the CPU, so that every device sees the same data. y is (samples, outputs), with classes as ±1.
    """

    x: Rows
    y: Tensor
    x_test: Rows
    y_test: Tensor
    direction: Tensor | None = None  # the teacher's vector
    units: Units | None = None  # the groups, times or repeats of the training rows
    test_units: Units | None = None  # those of the test rows, or single rows; None if each trial generates its own
    test_is_new: np.ndarray | None = None  # if some test rows repeat training samples: which do not
    shared_blocks: np.ndarray | None = None  # for each test row, a jackknife block that it has in every trial


class AllRows(NamedTuple):
    """Every sample, for fitting the saved model."""

    x: Rows
    y: Tensor
    classes: list[Any] | None
    preprocessing: Preprocessing  # which has made ``x``
    units: Units | None = None


class Source:
    """Base class of the data sources, each of which gives a training and a test part for a seed.

    A subclass sets ``name``, ``task``, ``inputs`` and ``samples``, and defines ``split``. The other attributes describe
    the data to the rest of a run, and their defaults suit generated data.
    """

    name: ClassVar[str]  # what selects it on the command line, as in data=table
    # Of the keys that only some sources can honour, those that this one does.
    keys: ClassVar[tuple[str, ...]] = ("class_weight", "learning_curves", "baselines")
    intercept: ClassVar[bool] = True  # whether the readout gets an intercept
    default_width: ClassVar[int | None] = DEFAULT_WIDTH  # the number of features, unless num_features is set
    # Digits of an error beyond this many decimals are rounding. None if the targets may have any size.
    decimals: ClassVar[int | None] = None
    is_generated: ClassVar[bool] = False  # whether it is a ``Generated``, which has at least the sampled theory
    has_teacher: ClassVar[bool] = False  # whether it is the Gaussian data with a teacher, which has a closed form
    saves_model: ClassVar[bool] = False  # whether a run saves a model, which needs ``all_rows``

    task: Task
    inputs: int  # the number of input columns
    samples: int  # the number of training samples in a trial
    form: Form | None = None  # of a sample, if it is more than a row of numbers
    is_wide = False  # too many columns for boosting
    runs_user_code = False  # in making its samples
    fingerprint: str | None = None  # of that code
    design_kind: type[Design] = Design  # which its training samples need: are they dense, sparse or on disk?
    clean_teacher: Teacher | None = None  # of Gaussian data that the theory describes, without its label noise
    outputs = 1  # columns of y
    classes = 1  # their number; 1 for regression
    model_rows = 0  # the number of ``all_rows``
    spread = 1.0  # the standard deviation of the inputs, on the scale on which noise is added
    test_train_ratio = 0.0  # test rows per training row, if the splits share their rows
    training_share = 1.0  # the chance that a training row of one trial is also trained on in another
    test_blocks: int = 0  # if all trials share their test rows, the number of blocks in the jackknife over them
    repeated_test_rows = 0  # how many rows of a given test part repeat a training sample or share its group
    rows_per_unit = 1.0  # in the test part, the mean size of a group, or of a sample with its repeats
    most_repeats = 1  # the number of rows of the most repeated sample
    has_groups_or_times = False
    can_cross_validate = True  # which takes some samples, and two of a class
    digest: str | None = None  # a hash of the samples, if the keys alone do not determine them
    path: Path | None = None
    test_path: Path | None = None
    description: Sequence[str] = ()  # sentences that tell the user how the data was understood

    def __init__(self, options: SourceOptions) -> None:
        self.options = options
        self.test_rows = options.test_samples
        self.settings: dict[str, Any] = {name: default_value(name) for name in (*DATA_KEYS, "train_samples", "shots")}

    def at(self, settings: Mapping[str, Any]) -> Self:
        """Return this source with a point's ``data_settings``, such as its label noise. The samples are not copied."""
        varied = copy.copy(self)
        varied.settings = {**self.settings, **settings}
        return varied

    def check_settings(self) -> None:
        """Raise ``ValueError`` if the ``settings`` do not suit this data."""

    @classmethod
    def title(cls, options: SourceOptions) -> str:
        """Return a short description of the data, for the titles of reports."""
        return f"data={cls.name}"

    def sizes(self, input_dim: int | None, samples_per_dim: list[float] | None) -> list[Size]:
        """Return the sizes at which to run. By default there is only the source's own, whatever the arguments."""
        return [Size(self.inputs, self.samples, self.samples / self.inputs)]

    def split(self, seed: int, size: Size) -> Split:
        """Return the training and the test part of the trial with this seed."""
        raise NotImplementedError

    def second_split(self, seed: int, size: Size) -> Split:
        """Return the trial's split with another training part. A source with the key ``bias_variance`` defines this."""
        raise NotImplementedError

    def cautions(self) -> list[str]:
        """Return a warning for each thing in the samples that looks like a mistake, but may be meant."""
        return []

    def check_every_class(self, seeds: Sequence[int], folds: int, needed_by: str) -> None:
        """Raise if a trial's test part or its cross-validation would lack a class, as ``needed_by`` forbids.

        This default does nothing. A source that splits a fixed set of samples overrides it.
        """

    def splits(self, seeds: Sequence[int]) -> pd.DataFrame | None:
        """Return a table of the part that each sample is in for each seed, or ``None`` if there is none to show."""
        return None

    def all_rows(self, seed: int) -> AllRows:
        """Return the samples that the saved model is fitted on. A source with ``saves_model`` must define this."""
        raise NotImplementedError


SourceClass = TypeVar("SourceClass", bound=type[Source])

SOURCES: dict[str, type[Source]] = {}


def register(source_class: SourceClass) -> SourceClass:
    """Make a source available as ``data=NAME``. Use it as a class decorator."""
    SOURCES[source_class.name] = source_class
    return source_class
