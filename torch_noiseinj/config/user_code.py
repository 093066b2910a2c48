"""The keys that name a user's own code: augmentations, corruptions of the test inputs, and networks."""

import copy
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from torch_noiseinj._util.checks import check_choice, check_number
from torch_noiseinj._util.schema import Model
from torch_noiseinj._util.trees import flatten
from torch_noiseinj.config.key import Effect, Key
from torch_noiseinj.config.types import TUNED, Count, NameList, parse_numbers

SWEEP, TUNE = "_sweep_", "_tune_"
NO_LEVEL = 1.0  # the strength that is recorded for an augmentation that has none
_CODE = Key(effect=Effect.USER_CODE)


class Custom(NamedTuple):
    """One entry of the key ``custom``: how to build a user's augmentation, and which of its arguments varies."""

    recipe: dict[str, Any]  # its ``_target_`` and its other arguments, for Hydra to instantiate
    parameter: str | None  # the argument that varies; a dotted name if it belongs to an inner object
    values: list[float]  # that the parameter takes
    is_tuned: bool  # whether cross-validation chooses among the values, or each is a point of the run

    @classmethod
    def parse(cls, name: str, tree: Mapping[str, Any]) -> Self:
        """Split the keys under ``custom.NAME`` into the constructor's arguments and the one that is swept or tuned."""
        recipe = {key: value for key, value in tree.items() if key not in (SWEEP, TUNE)}
        varied = flatten({key: tree[key] for key in (SWEEP, TUNE) if tree.get(key) is not None})
        if not varied:
            return cls(recipe, parameter=None, values=[NO_LEVEL], is_tuned=False)
        key, values = next(iter(varied.items()))  # such as "_tune_.sigma" and [0.5, 1]
        kind, _, parameter = key.partition(".")
        if len(varied) > 1 or not parameter:
            raise ValueError(f"custom.{name} can vary one parameter, as in +custom.{name}.{TUNE}.sigma=[0.5,1]")
        return cls(recipe, parameter, parse_numbers(f"custom.{name}.{key}", values, check_number), kind == TUNE)

    @property
    def levels(self) -> list[float | str]:
        """The strengths for which the run has points: each of the values, or only ``tuned``."""
        return [TUNED] if self.is_tuned else [*self.values]

    def at(self, level: float) -> dict[str, Any]:
        """Return the ``_target_`` and the arguments that build the augmentation with its parameter set to ``level``."""
        if self.parameter is None:
            return self.recipe
        recipe = copy.deepcopy(self.recipe)
        inner = recipe  # walks down to the dict that holds the parameter
        *outer, name = self.parameter.split(".")
        for key in outer:
            inner = inner.setdefault(key, {})
        inner[name] = int(level) if level.is_integer() else level
        return recipe


class PretrainedOptions(Model):
    """The group ``pretrained``."""

    name: Annotated[Annotated[str, BeforeValidator(str)] | None, Key(effect=Effect.USER_CODE, text="other")]
    image_size: Annotated[Count | None, _CODE]


class UserCode(Model):
    """The keys that name augmentations, corruptions and networks which the package does not have itself."""

    custom: Annotated[dict[Annotated[str, Field(pattern=r"^\w[\w .+=%-]*$")], dict[str, Any]], _CODE]
    corruptions: Annotated[NameList, _CODE]
    network: Annotated[dict[str, Any], _CODE]
    pretrained: PretrainedOptions
    fingerprints: dict[str, str] = {}  # of that code; no user sets them, but a run fills them in

    @model_validator(mode="after")
    def _check_names_and_corruptions(self) -> Self:
        """Refuse a custom method named ``none``, and a corruption that is no entry of ``custom`` with one strength."""
        if "none" in self.custom:
            raise ValueError("custom.none cannot be used, because none is the name of plain ridge; choose another")
        entries = self.entries()
        for name in self.corruptions:
            check_choice("corruption", name, entries)
            if len(entries[name].values) > 1:
                raise ValueError(
                    f"the corruption {name} must have one strength, but has several. Make an entry in custom for each"
                )
        return self

    def entries(self) -> dict[str, Custom]:
        """Return the parsed entries of ``custom``, by their names."""
        return {name: Custom.parse(name, tree) for name, tree in self.custom.items()}
