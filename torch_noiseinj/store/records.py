"""What a run folder stores. docs/outputs.md describes the format."""

import importlib.metadata
import math
import platform
from typing import Annotated, Any, NamedTuple, Self

import torch
from pydantic import Field, FiniteFloat, PlainSerializer, PlainValidator, model_validator

from torch_noiseinj._util.schema import Model
from torch_noiseinj._util.version import __version__
from torch_noiseinj.config.points import Point
from torch_noiseinj.config.quantities import PREDICTED, quantity_of
from torch_noiseinj.diagnostics.trace import Trace
from torch_noiseinj.metrics import Task
from torch_noiseinj.migrations.runs import CROSS_VALIDATION, LABEL_NOISE, RUN_FORMAT
from torch_noiseinj.store.configuration import Config, parse_config

OUTDATED = {
    CROSS_VALIDATION: (
        "an earlier release made its trials, which did not keep repeated samples together, or allow for the tuning in "
        "their cross-validated estimates"
    ),
    LABEL_NOISE: "an earlier release made its trials, which drew the noise on the labels in another way",
}


def _as_config(value: Any) -> Config:
    return value if isinstance(value, Config) else parse_config(value)


StoredConfig = Annotated[Config, PlainValidator(_as_config), PlainSerializer(Config.tree, return_type=dict[str, Any])]


APPROXIMATE = "lbfgs, approximate"  # the solver of a measurement whose infinitely many copies were not exact


class DataRecord(Model):
    """What the reports and later commands need to know of the data source."""

    title: str
    task: Task
    description: list[str]
    settings: dict[str, str | float]  # the source's own keys that HParams shows
    own_size: bool  # the source fixes the number of samples, rather than a key
    overlap: float
    decimals: int | None
    digest: str | None
    location: str | None  # of its file, from the run's folder
    test_location: str | None = None
    training_share: float = 1.0  # the chance that a training row of one trial is one of another
    test_rows: int = 1  # in a trial
    rows_per_unit: float = 1.0  # how many of them a group, or a sample with its repeats, has on average
    test_blocks: int = 0  # of the jackknife over the test rows, if all trials have the same ones
    repeated_test_rows: int = 0  # in a given test part, those that repeat a training sample or share its group
    cautions: list[str] = Field(default_factory=list)


class MetricRecord(Model):
    name: str
    unit: str
    higher_is_better: bool

    @property
    def quantity(self) -> str:
        return quantity_of(self.name)

    @property
    def label(self) -> str:
        return self.name.replace("_", " ")

    def cost(self, score: float) -> float:
        """Lower is better."""
        return -score if self.higher_is_better else score


class Prediction(Model):
    """The theory at one point, or why it says nothing there."""

    scores: dict[str, float] = Field(default_factory=dict)  # in the paper's limit
    finite: dict[str, float] = Field(default_factory=dict)  # at the point's own size
    doubtful: bool = False
    copies_needed: float | None = None
    note: str = ""


class PredictedCurve(Model):
    """The theory on a fine grid, through some of the run's points."""

    points: list[int]
    axis: str
    x: list[float]
    scores: dict[str, list[float]]
    finite: dict[str, list[float]] = Field(default_factory=dict)


class StrengthMap(Model):
    point: Point  # the setting around which it lies
    levels: list[float]
    ridges: list[float]
    errors: list[list[float]]  # (ridges, levels)
    best_level: float
    best_ridge: float
    best_error: float
    samples: float = math.inf  # in training; infinite for the paper's limit


class WinnerMap(Model):
    point: Point
    features_per_sample: list[float]
    samples_per_dim: list[float]
    errors: dict[str, list[list[float]]]  # each method's, tuned, as (samples_per_dim, features_per_sample)
    input_dim: float = math.inf  # which gives each row its number of samples; infinite for the paper's limit


class Predictions(Model):
    points: list[Prediction]  # in the order of the run's points
    curves: list[PredictedCurve]
    strength_maps: list[StrengthMap]
    winner_map: WinnerMap | None
    sampling_distance: float  # what the equivalence check finds for truly Gaussian values


class RunRecord(Model):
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
    # If the record stands for the pooled jobs of a sweep: all their seeds. Such a record is never stored.
    pooled_seeds: tuple[int, ...] = Field(default=(), exclude=True)

    @property
    def metric(self) -> MetricRecord:
        """The one that tunes and ranks."""
        return next(each for each in self.metrics if each.name == self.config.training.metric)


class Candidate(Model):
    """A strength that cross-validation tried, with its ridge tuned."""

    level: FiniteFloat
    estimate: FiniteFloat
    estimate_blocks: list[FiniteFloat]


class Measurement(Model):
    scores: dict[str, FiniteFloat]  # by quantity
    solver: str
    level: FiniteFloat | None = None
    ridge: FiniteFloat | None = None
    estimate: FiniteFloat | None = None  # of the run's metric, by cross-validation: see ``fit.nested``
    estimate_blocks: list[FiniteFloat] = Field(default_factory=list)  # it, without each block of the training rows
    candidates: list[Candidate] = Field(default_factory=list)
    scheme: str | None = None
    distance: FiniteFloat | None = None
    traces: dict[str, Trace] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not self.scores.keys() >= set(PREDICTED):
            raise ValueError(f"a measurement needs {' and '.join(PREDICTED)}")
        return self


class TrialRecord(Model):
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
    baselines: dict[str, dict[str, FiniteFloat]] = Field(default_factory=dict)  # each one's scores


class Results(NamedTuple):
    """For each of the run's points, its measurement in each finished trial."""

    run: RunRecord
    measurements: list[dict[int, Measurement]]
    baselines: dict[str, dict[int, dict[str, float]]]  # each one's scores in each trial

    @property
    def finished(self) -> int:
        """The number of trials that every point has."""
        return min(map(len, self.measurements))


def environment(device: torch.device) -> dict[str, str]:
    libraries = ("torch", "numpy", "scipy", "hydra-core", "tensorboard", "pandas", "scikit-learn")
    return {
        "torch_noiseinj": __version__,
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in libraries},
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"cpu ({platform.machine()})",
    }
