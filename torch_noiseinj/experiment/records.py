"""What a run folder stores. docs/outputs.md describes the format."""

import importlib.metadata
import platform
from typing import NamedTuple

import torch

import torch_noiseinj
from torch_noiseinj.augment import Augmentation, check_augmentation, make_augmentation
from torch_noiseinj.experiment.config import Config, Model

FORMAT = 1


class Point(Model):
    """One setting. On a table a tuned level or ridge is ``None``, because each trial chooses its own."""

    panel: str
    method: str
    level: float | None
    formulation: str
    activation: str
    feature_matrix: str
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
    note: str = ""

    @property
    def augmentation(self) -> Augmentation | None:
        return check_augmentation(make_augmentation(self.method, self.level))


class TableRecord(Model):
    digest: str
    classifies: bool
    test_rows: int
    description: list[str]


class RunRecord(Model):
    format: int = FORMAT
    config: Config
    environment: dict[str, str]
    table: TableRecord | None
    points: list[Point]


class Trace(Model):
    """A curve that one trial measured and predicted."""

    x: list[float]
    measured: list[float]
    predicted: list[float]
    closed_form: float | None = None


class Measurement(Model):
    train_error: float
    test_error: float
    solver: str
    level: float | None = None
    ridge: float | None = None
    estimated_error: float | None = None
    scheme: str | None = None
    distance: float | None = None
    traces: dict[str, Trace] = {}  # noqa: RUF012 (pydantic copies defaults)


class TrialRecord(Model):
    format: int = FORMAT
    index: int
    config: Config
    environment: dict[str, str]
    table_digest: str | None
    measurements: list[Measurement]  # in the order of the run's points


class Results(NamedTuple):
    run: RunRecord
    trials: list[TrialRecord]


def environment(device: torch.device) -> dict[str, str]:
    libraries = ("torch", "numpy", "scipy", "hydra-core", "tensorboard", "pandas", "scikit-learn")
    return {
        "torch_noiseinj": torch_noiseinj.__version__,
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in libraries},
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"cpu ({platform.machine()})",
    }
