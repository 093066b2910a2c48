"""What a run folder stores. docs/outputs.md describes the format."""

import importlib.metadata
import math
import platform
from typing import Any, NamedTuple, Self

import torch
from pydantic import Field, FiniteFloat, model_validator

import torch_noiseinj
from torch_noiseinj.augment import AUGMENTATIONS
from torch_noiseinj.metrics import ERROR, Task
from torch_noiseinj.schema import Model

FORMAT = 3
OUTDATED = (
    "an earlier release made its trials, which did not keep repeated samples together, or allow for the tuning in "
    "their cross-validated estimates"
)


def quantity_of(metric: str) -> str:
    """A quantity is the name of a score: in the records, in results.csv and in TensorBoard."""
    return f"test_{metric}"


def without_block(quantity: str, block: int) -> str:
    """The name of a score on all test rows but one block of them."""
    return f"{quantity}/{block}"


def without_repeats(quantity: str) -> str:
    """The name of a score on those rows of a given test part that repeat no training sample."""
    return f"{quantity}_without_repeats"


def on_clean(quantity: str) -> str:
    """The name of a score on clean test inputs, at a point whose own are corrupted."""
    return f"clean_{quantity}"


TRAIN_ERROR = "train_error"
TEST_ERROR = quantity_of(ERROR)
PREDICTED = (TEST_ERROR, TRAIN_ERROR)  # what the theory speaks of, and every measurement has
APPROXIMATE = "lbfgs, approximate"  # the solver of a measurement whose infinitely many copies were not exact
CONSTANT = "constant"  # the baseline that any useful model beats
BASELINE_NAMES = (CONSTANT, "linear", "boosting")


class Condition(NamedTuple):
    """What happens to the test inputs."""

    test_std: float = 0.0
    corruption: str = ""

    @property
    def is_corrupted(self) -> bool:
        return bool(self.test_std or self.corruption)

    def key(self, baseline: str) -> str:
        """Under which a trial stores a baseline's scores."""
        return f"{baseline}/{self.corruption}/{self.test_std!r}" if self.is_corrupted else baseline


class Setup(NamedTuple):
    """What decides whether the theory covers a point on Gaussian data."""

    features: str
    bias_std: float
    loss: str
    method: str
    has_own_code: bool = False


class Point(Model):
    """One setting. A level or a ridge is ``None`` where each trial chooses its own by cross-validation."""

    panel: str
    method: str
    level: float | None
    formulation: str
    features: str = "random"
    activation: str | None  # None, like feature_matrix, where the features have none
    feature_matrix: str | None
    bias_std: float = 0.0
    loss: str = "squared"
    input_dim: int
    samples_per_dim: float
    features_per_sample: float
    samples: int
    num_features: int
    copies: float
    ridge: float | None
    level_tuned: bool
    ridge_tuned: bool
    fixed_width: bool  # num_features was given, rather than features_per_sample
    test_std: float = 0.0
    corruption: str = ""
    parameter: str | None = None  # of a custom method, the one that is its level; "" if it has none
    plain_at_zero: bool = True  # whether level 0 changes nothing
    note: str = ""

    @property
    def setup(self) -> Setup:
        has_own_code = self.parameter is not None or bool(self.corruption)
        return Setup(self.features, self.bias_std, self.loss, self.method, has_own_code)

    @property
    def condition(self) -> Condition:
        return Condition(self.test_std, self.corruption)

    @property
    def level_name(self) -> str:
        """Empty for a method without a strength."""
        if self.parameter is not None or self.method == "none":
            return self.parameter or ""
        return AUGMENTATIONS[self.method].level_name

    @property
    def tuned(self) -> bool:
        return self.level_tuned or self.ridge_tuned

    def as_asked(self) -> Self:
        """Without what the theory's tuning has filled in."""
        level = None if self.level_tuned else self.level
        ridge = None if self.ridge_tuned else self.ridge
        return self.model_copy(update={"level": level, "ridge": ridge, "note": ""})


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
    format: int = FORMAT
    config: dict[str, Any]
    environment: dict[str, str]
    data: DataRecord
    metrics: list[MetricRecord]
    points: list[Point]
    choices: dict[str, str] = Field(default_factory=dict)  # the overlay files of its first command, such as experiment
    judged_finite: bool = False  # by the prediction at its own size; a run from format 1 keeps the paper's limit
    folds: int | None = None  # of the cross-validation; None for leaving one out, and for the default by group or time
    is_outdated: bool = False  # today's code would compute its trials differently, so it cannot grow
    predictions: Predictions | None  # None until they are made; format 1 stored none

    def setting(self, key: str) -> Any:
        """The value of a dotted key."""
        value = self.config
        for part in key.split("."):
            value = value[part]
        return value

    @property
    def metric(self) -> MetricRecord:
        """The one that tunes and ranks."""
        return next(each for each in self.metrics if each.name == self.setting("metric"))


class Trace(Model):
    """A curve that one trial measured and predicted."""

    x: list[FiniteFloat]
    measured: list[FiniteFloat]
    predicted: list[float]
    closed_form: FiniteFloat | None = None
    tails: FiniteFloat | None = None  # of a learning curve: see ``theory.covariances.Readouts``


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
    format: int = FORMAT
    index: int
    config: dict[str, Any]
    environment: dict[str, str]
    earlier_environments: list[dict[str, str]] = Field(default_factory=list)  # of measurements from before the run grew
    digest: str | None
    folds: int | None = None  # as in the run's record
    is_outdated: bool = False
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
        "torch_noiseinj": torch_noiseinj.__version__,
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in libraries},
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"cpu ({platform.machine()})",
    }
