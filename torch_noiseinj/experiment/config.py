"""The configuration of a run, validated. The defaults live in ``conf/``.

Stored runs are read through these models, so a key added later needs a default here that keeps the old
behaviour.
"""

import difflib
import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from torch_noiseinj.activations import ACTIVATIONS
from torch_noiseinj.augment import AUGMENTATIONS, METHODS
from torch_noiseinj.checks import check_choice, check_copies, check_count, check_number, single
from torch_noiseinj.fit.sgd import Options
from torch_noiseinj.formulations import FORMULATIONS
from torch_noiseinj.model import MATRICES
from torch_noiseinj.tables.table import Source
from torch_noiseinj.teacher import Teacher

TUNED = "tuned"
MAX_POINTS = 100_000
# These say where, how long and with which reports a run goes. They do not change what a trial measures.
FREE_KEYS = {"trials", "out", "device", "shard", "shards", "x_axis", "verdict", "maps", "copies_margin", "data.path"}

Axis = Literal["features_per_sample", "samples_per_dim", "copies", "level", "ridge"]


class Model(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, ser_json_inf_nan="strings")


def _expand(name: str, value: Any, whole: bool) -> list[Any]:
    """A number, or the numbers of a grid ``lin:FIRST:LAST:COUNT`` or ``log:FIRST:LAST:COUNT``."""
    if not isinstance(value, str):
        return [value]
    try:
        if ":" not in value:
            return [float(value)]
        kind, first, last, count = value.split(":")
        ends = float(first), float(last)
        if not (1 <= int(count) <= MAX_POINTS and all(map(math.isfinite, ends)) and (kind == "lin" or min(ends) > 0)):
            raise ValueError
        grid = (np.linspace if kind == "lin" else {"log": np.geomspace}[kind])(*ends, int(count))
    except (ValueError, KeyError):
        raise ValueError(
            f"{name} must be a number, a list, or a grid such as lin:0.5:3:6 or log:1e-4:1:9, got {value!r}"
        ) from None
    return [round(point) if whole else float(f"{point:.12g}") for point in grid]


def _listed(name: str, value: Any) -> list[Any]:
    if value is None or value == []:
        raise ValueError(f"{name} needs a value")
    return value if isinstance(value, list) else [value]


def _numbers(check: Callable[[str, Any], float], *, tunable: bool = False, whole: bool = False) -> BeforeValidator:
    def parse(value: Any, info: ValidationInfo) -> list[Any]:
        name, result = str(info.field_name), []
        for item in _listed(name, value):
            result += [item] if tunable and item == TUNED else [check(name, x) for x in _expand(name, item, whole)]
        return list(dict.fromkeys(result))

    return BeforeValidator(parse)


def _names(choices: Iterable[str]) -> BeforeValidator:
    def parse(value: Any, info: ValidationInfo) -> list[str]:
        names = _listed(str(info.field_name), value)
        for name in names:
            check_choice(str(info.field_name), name, choices)
        return list(dict.fromkeys(names))

    return BeforeValidator(parse)


def _whole(name: str, value: Any, least: int = 1) -> int:
    return check_count(name, int(value) if isinstance(value, float) and value.is_integer() else value, least=least)


def _count(least: int) -> BeforeValidator:
    return BeforeValidator(lambda value, info: _whole(str(info.field_name), value, least))


Tunable = list[float | Literal["tuned"]]
Ratios = Annotated[list[float], _numbers(partial(check_number, positive=True))]
Count = Annotated[int, _count(1)]
Index = Annotated[int, _count(0)]
_check_rate = partial(check_number, below=1)


class Noise(Model):
    std: Annotated[Tunable, _numbers(check_number, tunable=True)] | None = None


class Mask(Model):
    rate: Annotated[Tunable, _numbers(_check_rate, tunable=True)] | None = None


class Sweep(Model):
    """The keys that span the points of a run. A panel fills in those that the top level leaves null."""

    methods: Annotated[list[str], _names(METHODS)] | None = None
    noise: Noise = Noise()
    dropout: Mask = Mask()
    inverted_dropout: Mask = Mask()
    input_dropout: Mask = Mask()
    formulation: Annotated[list[str], _names(FORMULATIONS)] | None = None
    activation: Annotated[list[str], _names(ACTIVATIONS)] | None = None
    feature_matrix: Annotated[list[str], _names(MATRICES)] | None = None
    input_dim: Count | None = None
    samples_per_dim: Ratios | None = None
    features_per_sample: Ratios | None = None
    num_features: Annotated[list[int], _numbers(_whole, whole=True)] | None = None
    copies: Annotated[list[float], _numbers(lambda name, x: single(name, check_copies(x)), whole=True)] | None = None
    ridge: Annotated[Tunable, _numbers(check_number, tunable=True)] | None = None
    x_axis: Axis | None = None


class TeacherConfig(Model):
    name: str
    flip_prob: float
    noise_std: float

    def build(self) -> Teacher:
        return Teacher(self.name, flip_prob=self.flip_prob, noise_std=self.noise_std)

    @model_validator(mode="after")
    def _is_valid(self) -> Self:
        self.build()
        return self


class SGD(Model):
    steps: Count | None
    batch_size: Count
    lr: float | None
    momentum: float
    average: bool

    def build(self) -> Options:
        return Options(**self.model_dump())

    @model_validator(mode="after")
    def _is_valid(self) -> Self:
        self.build()
        return self


class Tuning(Model):
    """What ``tuned`` chooses from on a table."""

    std: Annotated[list[float], _numbers(check_number)]
    rate: Annotated[list[float], _numbers(_check_rate)]
    ridge: Annotated[list[float], _numbers(check_number)]
    folds: Annotated[int, _count(2)] | None


class Config(Sweep):
    panels: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w -]*$")], Sweep]
    teacher: TeacherConfig
    data: Source
    tuning: Tuning
    test_samples: Count
    solver: Literal["closed_form", "sgd"]
    sgd: SGD
    trials: Index
    seed: Index
    device: str
    dtype: Literal["float64", "float32"]
    verdict: bool
    copies_margin: float = Field(gt=0, allow_inf_nan=False)
    maps: Annotated[int, _count(0), Field(le=200)]
    equivalence: bool
    learning_curves: bool
    out: Annotated[str, BeforeValidator(str)] | None
    shards: Count
    shard: Index

    @property
    def synthetic(self) -> bool:
        return self.data.name == "synthetic"

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.shard >= self.shards:
            raise ValueError(f"shard={self.shard} must be below shards={self.shards}")
        if self.maps == 1:
            raise ValueError("maps is the number of cells along each side, at least 2; try maps=30")
        if self.data.name != "table" and self.data.path is not None:
            raise ValueError("data.path needs data=table")
        if self.synthetic:
            return self
        synthetic_only = {
            "input_dim": self.input_dim is not None,
            "samples_per_dim": self.samples_per_dim is not None,
            "teacher": self.teacher.build() != Teacher(),
            "formulation": self.formulation != ["augmented"],
            "solver": self.solver != "closed_form",
            "equivalence": self.equivalence,
            "panels": bool(self.panels),
        }
        for key, is_set in synthetic_only.items():
            if is_set:
                raise ValueError(f"{key} can only be changed for data=synthetic, not for data={self.data.name}")
        if self.trials == 0:
            raise ValueError("trials=0 gives the theory alone, which does not apply to a table")
        return self

    def sweeps(self) -> dict[str, dict[str, Any]]:
        """For each panel, its keys by their dotted names. A run without panels has one, named ''."""
        top = flatten(self.model_dump(include=set(Sweep.model_fields)))
        given = {key: value for key, value in top.items() if value is not None}
        return {name: flatten(panel.model_dump()) | given for name, panel in self.panels.items()} or {"": top}

    def identity(self) -> dict[str, Any]:
        """The keys on which the results of a trial depend."""
        return {key: value for key, value in flatten(self.model_dump()).items() if key not in FREE_KEYS}


def level_key(method: str) -> str:
    return f"{method}.{AUGMENTATIONS[method].level_name}"


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def unknown_key(key: str) -> str:
    known = ["experiment"]
    for name, field in Config.model_fields.items():
        known += [name, *(f"{name}.{inner}" for inner in getattr(field.annotation, "model_fields", ()))]
    close = [each for each in known if each.endswith(f".{key}")] or difflib.get_close_matches(key, known, 1)
    return f"unknown key {key}; " + (f"did you mean {close[0]}?" if close else "noiseinj --help lists the keys")


def parse_config(raw: Any) -> Config:
    """Validate a resolved Hydra configuration. The ``ValueError`` names the first key that is wrong."""
    try:
        return Config.model_validate(raw)
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
        key = ".".join(map(str, error["loc"]))
        if error["type"] == "extra_forbidden":
            raise ValueError(unknown_key(key)) from None
        if error["type"] != "value_error":
            given = "" if error["type"] == "missing" else f"={error['input']}"
            raise ValueError(f"{key}{given}: {error['msg']}") from None
        message, (parent, dot, leaf) = str(error["ctx"]["error"]), key.rpartition(".")
        if key in ("teacher", "sgd"):
            raise ValueError(f"{key}.{message}") from None
        raise ValueError(message.replace(leaf, parent + dot + leaf, 1)) from None
