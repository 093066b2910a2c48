"""What a data source gives: the training and the test part for a seed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import pandas as pd
from torch import Tensor

from torch_noiseinj.config.data import SourceOptions
from torch_noiseinj.data.dataset import Preprocessing
from torch_noiseinj.metrics import Task
from torch_noiseinj.samples.batches import Form
from torch_noiseinj.samples.partitions import Units
from torch_noiseinj.teacher import Teacher

DEFAULT_WIDTH = 500


class Size(NamedTuple):
    inputs: int
    samples: int  # for training
    samples_per_dim: float


class Split(NamedTuple):
    """On the CPU, so that every device sees the same data. y is (samples, outputs), with classes as ±1."""

    x: Tensor
    y: Tensor
    x_test: Tensor
    y_test: Tensor
    direction: Tensor | None = None  # the teacher's vector
    units: Units | None = None  # the groups, times or repeats of the training rows
    test_units: Units | None = None  # those of the test rows, or single rows; None if each trial generates its own
    test_is_new: np.ndarray | None = None  # if some test rows repeat training samples: which do not


class AllRows(NamedTuple):
    """Every sample, for fitting the saved model."""

    x: Tensor
    y: Tensor
    classes: list[Any] | None
    preprocessing: Preprocessing  # which has made ``x``
    units: Units | None = None


class Source:
    """Base class. A subclass sets ``name``, ``task``, ``inputs`` and ``samples``, and defines ``split``."""

    name: ClassVar[str]
    # Of the keys that only some sources can honour, those that this one does.
    keys: ClassVar[tuple[str, ...]] = ("class_weight", "learning_curves", "baselines")
    intercept: ClassVar[bool] = True
    default_width: ClassVar[int | None] = DEFAULT_WIDTH
    decimals: ClassVar[int | None] = None  # of an error, beyond which it is rounding; None if labels have any size
    saves_model: ClassVar[bool] = False

    task: Task
    inputs: int
    samples: int
    form: Form | None = None  # of a sample, if it is more than a row of numbers
    is_wide = False  # too many columns for the baselines and the learning curves
    is_sparse = False
    outputs = 1  # columns of y
    spread = 1.0  # the standard deviation of the inputs, in the unit of noise
    overlap = 0.0  # test rows per training row, if the splits share their rows
    training_share = 1.0  # the chance that a training row of one trial is one of another
    test_blocks: int = 0  # of the jackknife over the test rows, if every trial has the same ones
    repeated_test_rows = 0  # in a given test part, those that repeat a training sample or share its group
    rows_per_unit = 1.0  # in the test part, the mean size of a group, or of a sample with its repeats
    most_repeats = 1  # rows of the most repeated sample
    has_groups_or_times = False
    digest: str | None = None  # of contents that the keys alone do not fix
    path: Path | None = None
    test_path: Path | None = None
    description: Sequence[str] = ()

    def __init__(self, options: SourceOptions) -> None:
        self.options = options
        self.test_rows = options.test_samples

    @classmethod
    def teacher(cls, options: SourceOptions) -> Teacher | None:
        """Returning one claims standard Gaussian inputs with its labels, which is what the theory needs."""
        return None

    @classmethod
    def title(cls, options: SourceOptions) -> str:
        return f"data={cls.name}"

    def sizes(self, input_dim: int | None, samples_per_dim: list[float] | None) -> list[Size]:
        return [Size(self.inputs, self.samples, self.samples / self.inputs)]

    def split(self, seed: int, size: Size) -> Split:
        raise NotImplementedError

    def cautions(self) -> list[str]:
        """What looks like a mistake in the samples, but may be meant."""
        return []

    def check_every_class(self, seeds: Sequence[int], folds: int, needed_by: str) -> None:
        """Refuse splits whose test part, or whose cross-validation in so many ``folds``, would lack a class."""

    def splits(self, seeds: Sequence[int]) -> pd.DataFrame | None:
        """The part that each of a file's rows is in, for each seed."""
        return None

    def all_rows(self, seed: int) -> AllRows:
        """Needed with ``saves_model``."""
        raise NotImplementedError


Kind = TypeVar("Kind", bound=type[Source])

SOURCES: dict[str, type[Source]] = {}


def register(kind: Kind) -> Kind:
    SOURCES[kind.name] = kind
    return kind
