"""The data set that every way in leads to: a file, a folder, a data frame, a tensor, a ``Dataset`` or a list of texts.

Its inputs are either a table (``tables.py``) or an array (``arrays.py``). Everything after that is written once: the
classes, the scaling, the splits and the saved model.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from torch import Tensor

from torch_noiseinj._util.checks import Array
from torch_noiseinj._util.schema import Model
from torch_noiseinj.config.data import SourceOptions
from torch_noiseinj.data.target import Target
from torch_noiseinj.features import FEATURE_MAPS, Frozen, Identity
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.samples.batches import Form
from torch_noiseinj.samples.partitions import Units
from torch_noiseinj.samples.repeats import Comparable
from torch_noiseinj.samples.streamed import Rows

_DIGEST_LENGTH = 16  # how many hexadecimal digits of a hash identify the contents of a data set
MIN_SAMPLES = 10  # that a run needs in order to split them, or to cross-validate
_MAX_BATCH_ENTRIES = 2**22  # the most input values of new samples that go through a feature map at once
_MAX_BATCH_ROWS = 4096  # the most samples that do, however few values each has


def fewest_samples(has_test: bool) -> int:
    """Return how many training samples a run needs. With a given test part, they need not be split."""
    return 2 if has_test else MIN_SAMPLES


def digest_of(pieces: Iterable[str | np.ndarray]) -> str:
    """Return a short hash of some texts and arrays. Stored runs resume by it, so what goes in must never change."""
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece.encode() if isinstance(piece, str) else np.ascontiguousarray(piece).data)
    return digest.hexdigest()[:_DIGEST_LENGTH]


def is_network(features: str) -> bool:
    """Return whether that value of the key ``features`` is a network, the user's own or a pretrained one."""
    return issubclass(FEATURE_MAPS[features], Frozen)


def is_for_network(options: SourceOptions) -> bool:
    return any(map(is_network, options.features))


def is_for_linear_model(options: SourceOptions) -> bool:
    """Return whether the run only fits linear models of the inputs, which alone can take sparse rows."""
    return options.features == [Identity.name]


class NewSamples(NamedTuple):
    """Samples that a saved model has read and encoded, in order to predict for them."""

    parts: Iterable[Tensor]  # consecutive rows, as many at a time as were read together
    shown: pd.DataFrame | None = None  # the columns that stand beside the predictions, such as the files' names

    def batches(self) -> Iterator[Tensor]:
        """Yield the rows in batches that are small enough for a feature map. Sparse rows need not be divided."""
        for rows in self.parts:
            batch_size = min(_MAX_BATCH_ROWS, max(1, _MAX_BATCH_ENTRIES // rows.shape[1]))
            yield from [rows] if rows.is_sparse else rows.split(batch_size)


class Preprocessing(Model, ABC):
    """How inputs become rows of numbers. It is learnt from training samples alone, and saved with a model."""

    @abstractmethod
    def encode(self, inputs: Any) -> Rows:
        """Encode a data set's ``Inputs`` as a matrix with one row for each sample."""

    @abstractmethod
    def read(self, x: Any, keep: Sequence[str], options: Mapping[str, Any], may_be_sparse: bool) -> NewSamples:
        """Read and encode new samples, given in any form that ``predict`` takes."""


class Inputs(ABC):
    """The inputs of some samples, as they were read. Nothing has been learnt from them yet."""

    form: Form | None  # in which a user's code sees a sample; None for a plain row of numbers

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of columns once they are encoded."""

    @property
    def is_wide(self) -> bool:
        """Whether they have too many columns for boosting and the learning curves."""
        return False

    def design_kind(self, samples: int) -> type[Design]:
        """Return the kind of design that so many of these samples need once they are encoded."""
        return Design

    @abstractmethod
    def take(self, rows: np.ndarray) -> "Inputs":
        """Return the inputs of the samples at those positions."""

    @abstractmethod
    def without(self, names: Sequence[str]) -> Self:
        """Return these inputs without some columns of numbers. Those of a matrix are "column 1", "column 2", ..."""

    @abstractmethod
    def learn(self, scaling: str) -> Preprocessing:
        """Learn the preprocessing from these samples. ``scaling`` is the key ``data.scaling``."""

    @abstractmethod
    def comparable(self, following: Any = None) -> Comparable:
        """Return these samples, and then any ``following`` ones, in the form that the search for repeats takes."""


class HeldOutPart(NamedTuple):
    """A test part that the user gave. It does not influence how the training samples are read."""

    inputs: Any  # of the same kind as the training part's
    y: Array
    groups: Units | None = None
    in_training_group: np.ndarray | None = None  # for each sample, whether the training part has its group too
    notes: Sequence[str] = ()  # sentences that tell the user how it was read


@dataclass(frozen=True)
class Dataset:
    """The user's samples, read and checked, but not yet split or scaled."""

    inputs: Inputs
    target: Target
    units: Units | None  # the samples' groups or times
    test: HeldOutPart | None
    sources: pd.Series  # each sample's position in what the user gave, by the line, row or file that names it there
    scaling: str  # the key ``data.scaling``, or what suits these inputs if that is null
    digest: str  # identifies the contents, whatever file they came from
    description: list[str]  # what was understood, in sentences for the user
    cautions: Sequence[str] = ()  # what looks like a mistake, but may be meant
    spread: float = 1.0  # the standard deviation of the encoded inputs, on the scale on which noise is added
    is_read_in_part: bool = False  # whether only the samples that a trial uses are ever read
    # The columns by which rows may be related, though nothing is certain enough to split by them. The first have a
    # label for each sample, and the second a time.
    possible_groups: Mapping[str, np.ndarray] = field(default_factory=dict)
    unordered_dates: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    def tested(self) -> HeldOutPart:
        """The samples from which the trials take their test rows: the given test part, or else the only ones."""
        return self.test or HeldOutPart(self.inputs, self.target.y)
