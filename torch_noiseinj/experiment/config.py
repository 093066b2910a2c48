"""The configuration of a run: flat keys outside, groups by concern inside. The defaults live in ``conf/``.

Stored runs are read through these models. So a key that is added later needs a default here, and that default must
keep the behaviour that runs had without the key.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field, create_model, model_validator

from torch_noiseinj.activations import ACTIVATIONS
from torch_noiseinj.augment import AUGMENTATIONS, METHODS, Augmentation
from torch_noiseinj.checks import check_choice, check_copies, check_number, single
from torch_noiseinj.data import SOURCES, Source
from torch_noiseinj.data.options import SourceOptions
from torch_noiseinj.experiment.keys import unknown_key
from torch_noiseinj.experiment.own_keys import OwnKeys
from torch_noiseinj.features.maps import FEATURE_MAPS, MATRICES, RandomLayer
from torch_noiseinj.fit.sgd import Options
from torch_noiseinj.formulations import FORMULATIONS
from torch_noiseinj.losses import LOSSES, SQUARED
from torch_noiseinj.metrics import ERROR, METRICS
from torch_noiseinj.schema import Count, Index, Model, count_from, flatten, names, numbers, parse_numbers, whole_number
from torch_noiseinj.teacher import Teacher

Axis = Literal["features_per_sample", "samples_per_dim", "copies", "level", "ridge"]
Tunable = list[float | Literal["tuned"]]
Ratios = Annotated[list[float], numbers(partial(check_number, positive=True))]
_FIRST_METHODS = ("noise", "dropout", "inverted_dropout", "input_dropout")  # every run stores their keys
Sweeps = dict[str, dict[str, Any]]


def _model(name: str, fields: dict[str, Any]) -> Any:
    return create_model(name, __base__=Model, **fields)


def _level_group(kind: type[Augmentation]) -> tuple[Any, Any]:
    levels = Annotated[Tunable, numbers(partial(check_number, below=kind.level_bound), tunable=True)]
    group = _model(kind.__name__, {kind.level_name: (levels | None, None)})
    return group, group()


def _candidate_list(kind: type[Augmentation]) -> tuple[Any, Any]:
    return Annotated[list[float], numbers(partial(check_number, below=kind.level_bound))] | None, None


# Each augmentation brings the keys <method>.<level_name> and tuning.<level_name>.
_Levels: Any = _model("Levels", {method: _level_group(kind) for method, kind in AUGMENTATIONS.items()})
_Candidates: Any = _model("Candidates", {kind.level_name: _candidate_list(kind) for kind in AUGMENTATIONS.values()})


def level_key(method: str) -> str:
    return f"{method}.{AUGMENTATIONS[method].level_name}"


class Sweep(_Levels):
    """The keys that span the points of a run. A panel fills in those that the top level leaves null."""

    methods: Annotated[list[str], names(METHODS)] | None = None
    features: Annotated[list[str], names(FEATURE_MAPS)] | None = None
    loss: Annotated[list[str], names(LOSSES)] | None = None
    formulation: Annotated[list[str], names(FORMULATIONS)] | None = None
    activation: Annotated[list[str], names(ACTIVATIONS)] | None = None
    feature_matrix: Annotated[list[str], names(MATRICES)] | None = None
    bias_std: Annotated[list[float], numbers(check_number)] | None = None
    input_dim: Count | None = None
    samples_per_dim: Ratios | None = None
    features_per_sample: Ratios | None = None
    num_features: Annotated[list[int], numbers(whole_number, whole=True)] | None = None
    copies: Annotated[list[float], numbers(lambda name, x: single(name, check_copies(x)), whole=True)] | None = None
    ridge: Annotated[Tunable, numbers(check_number, tunable=True)] | None = None
    test_std: Annotated[list[float], numbers(check_number)] | None = None
    x_axis: Axis | None = None


class Grid(Sweep):
    """What is compared."""

    features: Annotated[list[str], names(FEATURE_MAPS)] | None = Field([RandomLayer.name])
    loss: Annotated[list[str], names(LOSSES)] | None = Field([SQUARED.name])
    bias_std: Annotated[list[float], numbers(check_number)] | None = Field([0.0])
    test_std: Annotated[list[float], numbers(check_number)] | None = Field([0.0])
    panels: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w -]*$")], Sweep]

    def sweeps(self) -> Sweeps:
        """For each panel, its keys by their dotted names. A run without panels has one, named ''."""
        top = flatten(self.model_dump(exclude={"panels"}))
        given = {key: value for key, value in top.items() if value is not None}
        return {name: flatten(panel.model_dump()) | given for name, panel in self.panels.items()} or {"": top}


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


def _ridge_candidates(value: Any) -> Any:
    return value if value == "auto" else parse_numbers("ridge", value, check_number)


class Tuning(_Candidates):
    """What cross-validation chooses from."""

    ridge: Annotated[list[float] | Literal["auto"], BeforeValidator(_ridge_candidates)]
    extend_ridge: bool = False
    leave_one_out: Literal["auto", "rank_one", "exact"] = "exact"
    folds: Annotated[int, count_from(2)] | None
    patience: Count | None = None
    dtype: Literal["float64", "float32"] = "float64"


class Training(Model):
    """How each point is selected and fitted."""

    metric: str = ERROR
    class_weight: Literal["balanced"] | None = None
    tuning: Tuning
    solver: Literal["closed_form", "sgd"]
    sgd: SGD
    dtype: Literal["float64", "float32"]

    @model_validator(mode="after")
    def _is_valid(self) -> Self:
        check_choice("metric", self.metric, dict.fromkeys(name for each in METRICS.values() for name in each))
        return self


class Diagnostics(Model):
    """What a trial measures besides the scores."""

    equivalence: bool
    learning_curves: bool
    curve_trials: Count | None = None
    baselines: bool = False


class Schedule(Model):
    """Which trials are done, and where."""

    trials: Index
    seed: Index
    device: str
    out: Annotated[str, BeforeValidator(str)] | None
    shards: Count
    shard: Index

    @model_validator(mode="after")
    def _is_valid(self) -> Self:
        if self.shard >= self.shards:
            raise ValueError(f"shard={self.shard} must be below shards={self.shards}")
        return self


class Reporting(Model):
    verdict: bool
    copies_margin: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None
    maps: Annotated[int, count_from(0), Field(le=200)]
    style: Literal["screen", "paper"] = "screen"
    objective: Literal["test", "estimated"] = "test"

    @model_validator(mode="after")
    def _is_valid(self) -> Self:
        if self.maps == 1:
            raise ValueError("maps is the number of cells along each side, at least 2; try maps=30")
        return self


@dataclass(frozen=True)
class Config:
    grid: Grid
    source: SourceOptions
    training: Training
    diagnostics: Diagnostics
    schedule: Schedule
    reporting: Reporting
    own: OwnKeys

    def levels(self, sweep: dict[str, Any], method: str) -> list[Any] | None:
        """The strengths of a method's points. A custom method takes the place of a built-in one of its name."""
        custom = self.own.entries().get(method)
        return sweep[level_key(method)] if custom is None else custom.levels

    @property
    def source_kind(self) -> type[Source]:
        return SOURCES[self.source.data.name]

    @property
    def teacher(self) -> Teacher | None:
        """The teacher, if the data is what the theory assumes."""
        return self.source_kind.teacher(self.source)

    def tree(self, **options: Any) -> dict[str, Any]:
        """The keys as users write them, and as a run stores them. ``options`` go to pydantic's ``model_dump``."""
        tree = {key: value for group in vars(self).values() for key, value in group.model_dump(**options).items()}
        # A run must stay readable without an added augmentation that it does not use.
        used = {
            *_FIRST_METHODS,
            *(method for sweep in self.grid.sweeps().values() for method in sweep["methods"] or ()),
        }
        level_names = {kind.level_name for method, kind in AUGMENTATIONS.items() if method in used}
        for method in AUGMENTATIONS.keys() - used:
            for sweep in (tree, *tree["panels"].values()):
                sweep.pop(method, None)
            if AUGMENTATIONS[method].level_name not in level_names:
                tree["tuning"].pop(AUGMENTATIONS[method].level_name, None)
        return tree


_GROUPS: dict[str, Any] = dict(Config.__annotations__)


def known_keys() -> list[str]:
    keys = []
    for group in _GROUPS.values():
        for name, field in group.model_fields.items():
            keys += [name, *(f"{name}.{inner}" for inner in getattr(field.annotation, "model_fields", ()))]
    return keys


def _message(errors: pydantic.ValidationError) -> str:
    error = errors.errors()[0]
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        return unknown_key(key, known_keys())
    if error["type"] != "value_error":
        given = "" if error["type"] == "missing" else f"={error['input']}"
        return f"{key}{given}: {error['msg']}"
    message = str(error["ctx"]["error"])
    if not key:
        return message
    if key in ("teacher", "sgd"):
        return f"{key}.{message}"
    return message.replace(key.rpartition(".")[2], key, 1)


def _check_source_keys(config: Config) -> None:
    """Refuse a key that the data source cannot honour."""
    is_set = {
        "data.path": config.source.data.path is not None,
        "data.test_path": config.source.data.test_path is not None,
        "data.group": config.source.data.group is not None,
        "data.time": config.source.data.time is not None,
        "data.text": bool(config.source.data.text),
        "data.max_rows": config.source.data.max_rows is not None,
        "data.max_test_rows": config.source.data.max_test_rows is not None,
        "data.image_size": config.source.data.image_size is not None,
        "input_dim": config.grid.input_dim is not None,
        "samples_per_dim": config.grid.samples_per_dim is not None,
        "teacher": config.source.teacher.build() != Teacher(),
        "class_weight": config.training.class_weight is not None,
        "formulation": config.grid.formulation != ["augmented"],
        "solver": config.training.solver != "closed_form",
        "equivalence": config.diagnostics.equivalence,
        "panels": bool(config.grid.panels),
    }
    for key in is_set:
        if is_set[key] and key not in config.source_kind.keys:
            able = " or ".join(f"data={name}" for name, kind in SOURCES.items() if key in kind.keys)
            raise ValueError(f"{key} can only be changed for {able}, not for data={config.source.data.name}")


def _check_own_keys(config: Config) -> None:
    """Refuse a network that would silently go unused."""
    features = {name for sweep in config.grid.sweeps().values() for name in sweep["features"] or ()}
    given = {"pretrained": config.own.pretrained.name, "network": config.own.network.get("_target_")}
    for name, value in given.items():
        if value and name not in features:
            raise ValueError(f"{value} is used only with features={name}")


def parse_config(tree: Mapping[str, Any]) -> Config:
    """Validate the keys of a run. The ``ValueError`` names the first one that is wrong."""
    for key in tree:
        if not any(key in group.model_fields for group in _GROUPS.values()):
            raise ValueError(unknown_key(key, known_keys()))
    groups, custom = {}, tree.get("custom")
    context = {"methods": list(custom) if isinstance(custom, Mapping) else []}
    for name, group in _GROUPS.items():
        try:
            groups[name] = group.model_validate(
                {key: tree[key] for key in group.model_fields if key in tree}, context=context
            )
        except pydantic.ValidationError as errors:
            raise ValueError(_message(errors)) from None
    config = Config(**groups)
    check_choice("data.name", config.source.data.name, SOURCES)
    _check_source_keys(config)
    _check_own_keys(config)
    return config
