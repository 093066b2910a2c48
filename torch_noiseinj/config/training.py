"""The keys that say how each point is tuned and fitted."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from torch_noiseinj._util.checks import check_number
from torch_noiseinj._util.schema import Model
from torch_noiseinj.config.key import Effect, Key
from torch_noiseinj.config.types import Count, Numbers, checked, count_from, parse_numbers


def _ridge_candidates(value: Any) -> Any:
    """Validate ``tuning.ridge``, which is ``auto`` or a list or grid of numbers."""
    return value if value == "auto" else parse_numbers("ridge", value, check_number)


class SGD(Model):
    """The group ``sgd``."""

    steps: Count | None
    batch_size: Count
    lr: Annotated[float, checked(positive=True)] | None
    momentum: Annotated[float, checked(below=1)]
    average: bool


class TrainerOptions(Model):
    """The group ``trainer``, which says how points with ``train_features=true`` are trained."""

    steps: Count | None
    batch_size: Count
    lr: Annotated[float, checked(positive=True)] | None
    weight_decay: Numbers
    dtype: Literal["float64", "float32"]


class Tuning(Model):
    """The group ``tuning``. The augmentations add their lists of strengths to it, such as ``std``."""

    ridge: Annotated[list[float] | Literal["auto"], BeforeValidator(_ridge_candidates)]
    extend_ridge: bool
    leave_one_out: Literal["auto", "rank_one", "exact"]
    folds: Annotated[int, count_from(2)] | None
    patience: Count | None
    dtype: Literal["float64", "float32"]


class Training(Model):
    """The keys that say how each point is tuned and fitted."""

    metric: Annotated[str, Key(effect=Effect.TUNING, changes_samples=True)]
    class_weight: Annotated[Literal["balanced"] | None, Key(elsewhere="refused")]
    tuning: Annotated[Tuning, Key(effect=Effect.TUNING)]
    solver: Annotated[str, Key(elsewhere="refused")]
    sgd: Annotated[SGD, Key()]  # a group that is named after a solver counts only with that solver
    trainer: Annotated[TrainerOptions, Key(effect=Effect.TUNING)]
    dtype: Annotated[Literal["float64", "float32"], Key()]
