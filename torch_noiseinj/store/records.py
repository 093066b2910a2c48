"""What a run folder stores, and how its files are read. docs/reference/outputs.md describes the format."""

import importlib.metadata
import json
import math
import platform
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import torch
from pydantic import Field, FiniteFloat, PlainSerializer, PlainValidator, ValidationError, model_validator

from torch_noiseinj._util.schema import Model, unknown_fields
from torch_noiseinj._util.version import __version__
from torch_noiseinj.config.points import Point
from torch_noiseinj.config.quantities import PREDICTED, quantity_of
from torch_noiseinj.diagnostics.trace import Trace
from torch_noiseinj.errors import NewerFormatError
from torch_noiseinj.metrics import Task
from torch_noiseinj.migrations.runs import (
    CALIBRATION,
    CROSS_VALIDATION,
    LABEL_NOISE,
    RUN_FORMAT,
    RUN_STEPS,
    TRIAL_STEPS,
    TUNING,
    migrated,
)
from torch_noiseinj.store.configuration import Config, parse_config

# For each change in how trials are computed: why a run from before it cannot grow, as messages say it.
OUTDATED = {
    CROSS_VALIDATION: (
        "an earlier release made its trials, which did not keep repeated samples together, or allow for the tuning in "
        "their cross-validated estimates"
    ),
    TUNING: "an earlier release made its trials, which tuned or drew their learning curves in another way",
    CALIBRATION: "an earlier release made its trials, which tuned and cross-validated classifiers by another score",
    LABEL_NOISE: "an earlier release made its trials, which drew the noise on the labels in another way",
}


def _as_config(value: Any) -> Config:
    """Validate the keys that a file stores. A ``Config`` passes as it is."""
    return value if isinstance(value, Config) else parse_config(value, stored=True)


# A ``Config`` that is written to a file as the tree of its keys.
StoredConfig = Annotated[Config, PlainValidator(_as_config), PlainSerializer(Config.tree, return_type=dict[str, Any])]

# The solver that a measurement names if the loss over its infinitely many copies was only approximated.
APPROXIMATE = "lbfgs, approximate"
SWEEPER = "hydra/sweeper"  # among a run's choices, if a search made it


class DataRecord(Model):
    """What the reports and later commands need to know of the data source."""

    title: str
    task: Task
    description: list[str]  # the lines that tell the user how the data was read
    settings: dict[str, str | float]  # the source's own keys that HParams shows
    own_size: bool  # whether the source fixes the number of samples, rather than a key
    overlap: float  # test rows for each training row, where trials split the same samples; else 0
    decimals: int | None  # to which errors are rounded, so that rounding noise is not reported
    digest: str | None  # a hash of the given samples; None for generated ones
    location: str | None  # the path of the data, relative to the run's folder
    test_location: str | None = None  # the same for a test part that was given
    training_share: float = 1.0  # the chance that a training row of one trial is a training row of another too
    training_rows: int = 0  # of given samples, in one trial, before train_samples leaves any out; 0 if unknown
    model_rows: int = 0  # that the saved model trains on; 0 if unknown
    classes: int = 1  # their number; 1 for regression
    test_rows: int = 1  # in one trial
    rows_per_unit: float = 1.0  # how many test rows a group, or a sample with its repeats, has on average
    test_blocks: int = 0  # the number of blocks in the jackknife over the test rows, if all trials have the same rows
    repeated_test_rows: int = 0  # in a given test part, those that repeat a training sample or share its group
    cautions: list[str] = Field(default_factory=list)

    @property
    def is_real(self) -> bool:
        """Whether the samples are a data set of a fixed size, and not synthetic ones at the sizes that a run lists."""
        return self.own_size


class MetricRecord(Model):
    """What the reports need to know of a metric, so that they work even where it is not registered."""

    name: str
    unit: str
    higher_is_better: bool

    @property
    def quantity(self) -> str:
        """The name under which its test score is stored, such as ``test_error``."""
        return quantity_of(self.name)

    @property
    def label(self) -> str:
        return self.name.replace("_", " ")

    def cost(self, score: float) -> float:
        """Return the score with a sign that makes lower values better, whichever way the metric points."""
        return -score if self.higher_is_better else score


class PointPrediction(Model):
    """The theory at one point, or why it says nothing there."""

    scores: dict[str, float] = Field(default_factory=dict)  # in the paper's limit
    finite: dict[str, float] = Field(default_factory=dict)  # at the point's own size
    doubtful: bool = False  # whether the error depends so much on the problem's size that the prediction may be off
    copies_needed: float | None = None  # to come close to the error of infinitely many copies
    best_possible: float | None = None  # the lowest test error that any method can reach on this data, if it is known
    note: str = ""
    is_sampled: bool = False  # whether it comes from a pool of samples. Then ``scores`` are those of ``finite`` too

    @property
    def kind(self) -> str | None:
        """Which theory gave the prediction, if there is one."""
        return ("sampled" if self.is_sampled else "closed_form") if self.finite else None


class PredictedCurve(Model):
    """The theory on a fine grid, through some of the run's points."""

    points: list[int]  # their positions among the run's points
    axis: str  # the field of a point that varies along the curve
    x: list[float]
    scores: dict[str, list[float]]
    finite: dict[str, list[float]] = Field(default_factory=dict)
    best_possible: list[float] = Field(default_factory=list)  # as in a point's prediction, at each x


class StrengthMap(Model):
    """One method's predicted test error on a grid of strengths and ridges, and where it is lowest."""

    point: Point  # the setting around which it lies
    levels: list[float]
    ridges: list[float]
    errors: list[list[float]]  # (ridges, levels)
    best_level: float
    best_ridge: float
    best_error: float
    samples: float = math.inf  # in training; infinite for the paper's limit


class WinnerMap(Model):
    """Each tuned method's predicted test error on a grid over two numeric keys."""

    point: Point  # which gives all other settings
    x_axis: str  # a field of a point
    y_axis: str
    x: list[float]
    y: list[float]
    errors: dict[str, list[list[float | None]]]  # by method, as (y, x); None where the theory does not hold
    input_dim: float = math.inf  # which gives each cell its number of samples; infinite for the paper's limit


class TunedPrediction(Model):
    """What the theory expects of a method once its strength and its ridge are tuned."""

    point: Point  # with the tuned values
    test_error: float


class Predictions(Model):
    """Everything that the theory says about a run."""

    points: list[PointPrediction]  # in the order of the run's points
    curves: list[PredictedCurve]
    strength_maps: list[StrengthMap]
    winner_map: WinnerMap | None
    sampling_distance: float  # what the equivalence check finds for truly Gaussian values
    tuned: list[TunedPrediction] = Field(default_factory=list)  # if the ridge is fixed: each method, on one problem


class Candidate(Model):
    """A strength that cross-validation tried, with its ridge tuned."""

    level: FiniteFloat
    estimate: FiniteFloat
    estimate_blocks: list[FiniteFloat]


class Measurement(Model):
    """What one trial, or the cross-validation on all rows, measured at one point."""

    scores: dict[str, FiniteFloat]  # by quantity, such as test_error
    solver: str
    # The strength and the ridge that were used. The fields from here to ``scheme`` need a cross-validation.
    level: FiniteFloat | None = None
    ridge: FiniteFloat | None = None
    estimate: FiniteFloat | None = None  # of the run's metric, with an allowance for the tuning
    estimate_blocks: list[FiniteFloat] = Field(default_factory=list)  # the same without each block of training rows
    # The cost by which tuning chooses, on all rows and then without each block; and the same for a constant.
    costs: list[FiniteFloat] = Field(default_factory=list)
    constant_costs: list[FiniteFloat] = Field(default_factory=list)
    # Of frozen features in a run that has trained ones too: their costs on the part on which those are validated.
    validation_part_costs: list[FiniteFloat] = Field(default_factory=list)
    candidates: list[Candidate] = Field(default_factory=list)
    scheme: str | None = None  # the kind of cross-validation, in words
    distance: FiniteFloat | None = None  # of the model's outputs from Gaussian ones, with equivalence=true
    traces: dict[str, Trace] = Field(default_factory=dict)  # curves, such as the error over the steps of SGD


class _RecordFile(Model):
    """Base class of the records that fill a file. Each has a ``format`` and a ``config``."""

    migration_steps: ClassVar[dict[int, Any]]  # by the format from which each leads on

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Read a record, and bring it to the current format. Return ``None`` if the file is missing or damaged.

        A file that may be from a newer release raises an error instead, so that nothing overwrites it.
        """
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] > RUN_FORMAT:
                raise NewerFormatError(path, f"format {stored['format']}")
            stored = migrated(stored, cls.migration_steps)
            return cls.model_validate(stored | {"config": _stored_config(path, stored["config"])})
        except NewerFormatError:
            raise
        except ValidationError as error:
            if names := unknown_fields(error):
                raise NewerFormatError(path, f"the unknown field {names[0]}") from None
        except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError, AttributeError):
            pass
        return None


class RunRecord(_RecordFile):
    """The contents of ``run.json``: what was asked for, on which data, and what the theory predicts."""

    migration_steps = RUN_STEPS

    format: int = RUN_FORMAT
    config: StoredConfig
    environment: dict[str, str]
    data: DataRecord
    metrics: list[MetricRecord]
    points: list[Point]
    choices: dict[str, str] = Field(default_factory=dict)  # the overlay files of its first command, such as experiment
    folds: int | None = None  # of the cross-validation; None for leaving one out, and for the default by group or time
    outdated_by: str | None = None  # the change in OUTDATED after which it cannot grow
    predictions: Predictions | None  # None until they are made; format 1 stored none
    # For each point, by the seed: its cross-validation on all rows, which follows the last trial on given data.
    all_rows: list[dict[int, Measurement]] = Field(default_factory=list)
    # If the record stands for the pooled jobs of a sweep: all their seeds. Such a record is never stored.
    pooled_seeds: tuple[int, ...] = Field(default=(), exclude=True)

    @property
    def name(self) -> str | None:
        """What the reports call the data: the key ``name``, or else its file's name. Synthetic data has no default."""
        data = self.config.source.data
        default = None if self.config.is_synthetic else (Path(data.path or "").name or data.name)
        return self.config.reporting.name or default

    @property
    def metric(self) -> MetricRecord:
        """The metric by which the run tunes and ranks the methods."""
        return next(metric for metric in self.metrics if metric.name == self.config.training.metric)


class TrialRecord(_RecordFile):
    """The contents of a trial's file. It repeats the run's keys, so that a lost ``run.json`` can be made again."""

    migration_steps = TRIAL_STEPS

    format: int = RUN_FORMAT
    index: int
    config: StoredConfig
    environment: dict[str, str]
    earlier_environments: list[dict[str, str]] = Field(default_factory=list)  # of measurements from before the run grew
    digest: str | None
    folds: int | None = None  # as in the run's record
    outdated_by: str | None = None
    points: list[Point] | None  # None in format 1, whose trials relied on the order in run.json
    measurements: list[Measurement]  # in the order of the points
    baselines: dict[str, dict[str, FiniteFloat]] = Field(default_factory=dict)  # each baseline's scores, by its name

    @model_validator(mode="after")
    def _has_both_errors(self) -> Self:
        if not all(measurement.scores.keys() >= set(PREDICTED) for measurement in self.measurements):
            raise ValueError(f"a trial's measurement needs {' and '.join(PREDICTED)}")
        return self


class Results(NamedTuple):
    """A run with all that its finished trials have measured."""

    run: RunRecord
    measurements: list[dict[int, Measurement]]  # for each of the run's points, by the trial's number
    baselines: dict[str, dict[int, dict[str, float]]]  # scores, by the baseline's name and the trial's number

    @property
    def finished(self) -> int:
        """The number of trials that every point has."""
        return min(map(len, self.measurements))


def environment(device: torch.device) -> dict[str, str]:
    """Return the versions of Python and of the main libraries, and the name of the device, to store with results."""
    libraries = ("torch", "numpy", "scipy", "hydra-core", "tensorboard", "pandas", "scikit-learn")
    return {
        "torch_noiseinj": __version__,
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in libraries},
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"cpu ({platform.machine()})",
    }


def _stored_config(path: Path, tree: dict[str, Any]) -> Config:
    """Validate the keys stored in a file. They were valid when written, so a refusal points to a newer release."""
    try:
        return parse_config(tree, stored=True)
    except ValueError as error:
        raise NewerFormatError(path, f"a setting that this release does not accept ({error})") from None


def is_cut_short(contents: bytes) -> bool:
    """Whether a file looks like a record that a crash cut short: it starts like one, but is not valid JSON."""
    start = b"".join(contents.replace(b"\0", b"").split())  # a crash can also leave zeros
    opening = b'{"format":'
    try:
        json.loads(contents)
    except ValueError:
        return start.startswith(opening) or opening.startswith(start)
    return False
