"""The keys that say how each point is tuned and fitted."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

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
    """The group ``trainer``, which says how the features are trained, where they are."""

    steps: Count | None
    batch_size: Count
    lr: Annotated[float, checked(positive=True)] | None
    weight_decay: Numbers
    dtype: Literal["float64", "float32"]


class WhatIsTuned(NamedTuple):
    """What is tuned for one method, and how the samples are held out."""

    ridge: bool
    strength: str | None  # the name of the list of strengths that is searched, such as "std"
    folds: int | None  # None where one sample is left out, and where groups or times decide the number


class OnlyIf(NamedTuple):
    """Declares that a key of ``tuning`` has an effect only in some cases. A key without this always has one."""

    applies: Callable[[WhatIsTuned], bool]


_IF_RIDGE_IS_TUNED = OnlyIf(lambda tuned: tuned.ridge)


class Tuning(Model):
    """The group ``tuning``. The augmentations add their lists of strengths to it, such as ``std``."""

    ridge: Annotated[list[float] | Literal["auto"], BeforeValidator(_ridge_candidates), _IF_RIDGE_IS_TUNED]
    extend_ridge: Annotated[bool, _IF_RIDGE_IS_TUNED]
    leave_one_out: Annotated[Literal["auto", "rank_one", "exact"], OnlyIf(lambda tuned: tuned.folds is None)]
    folds: Annotated[int, count_from(2)] | None
    patience: Annotated[Count | None, OnlyIf(lambda tuned: tuned.ridge and tuned.strength is not None)]
    dtype: Literal["float64", "float32"]
    relative_std: Annotated[bool, OnlyIf(lambda tuned: False)]  # it counts among the strengths

    def strengths_in_effect(self, tuned: WhatIsTuned) -> dict[str, Any]:
        """Return the key of the strengths that are searched, with its value; or nothing if the strength is fixed."""
        if tuned.strength is None:
            return {}
        unit = {"tuning.relative_std": True} if self.relative_std and tuned.strength == "std" else {}
        return {f"tuning.{tuned.strength}": getattr(self, tuned.strength)} | unit

    def keys_in_effect(self, tuned: WhatIsTuned) -> dict[str, Any]:
        """Return those of these keys that steer one method's cross-validation, with the values that it uses.

        A key counts unless its field is annotated with an ``OnlyIf`` whose condition does not hold for what is
        ``tuned``.
        """
        keys = self.strengths_in_effect(tuned)
        for name, field in Tuning.model_fields.items():
            if all(note.applies(tuned) for note in field.metadata if isinstance(note, OnlyIf)):
                keys[f"tuning.{name}"] = getattr(self, name)
        return keys | {"tuning.folds": tuned.folds}


class Training(Model):
    """The keys that say how each point is tuned and fitted."""

    metric: Annotated[str, Key(effect=Effect.TUNING, changes_samples=True)]
    class_weight: Annotated[Literal["balanced"] | None, Key(elsewhere="refused")]
    tuning: Annotated[Tuning, Key(effect=Effect.TUNING)]
    solver: Annotated[str, Key(elsewhere="refused")]
    sgd: Annotated[SGD, Key()]  # a group that is named after a solver counts only with that solver
    trainer: Annotated[TrainerOptions, Key(effect=Effect.TUNING)]
    dtype: Annotated[Literal["float64", "float32"], Key()]
