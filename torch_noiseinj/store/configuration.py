"""The validated configuration of a run: the declared keys, and those that the registered augmentations bring."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import pydantic
from pydantic import Field, create_model

from torch_noiseinj._util.checks import check_choice, check_number
from torch_noiseinj._util.schema import Model, Tree, flatten, merged
from torch_noiseinj.augment import AUGMENTATIONS, Augmentation
from torch_noiseinj.config.data import SourceOptions
from torch_noiseinj.config.declared import is_under, keys_where, unknown_key
from torch_noiseinj.config.files import default_keys, default_of, defaults
from torch_noiseinj.config.points import SWEPT_KEYS
from torch_noiseinj.config.run import Diagnostics, Layout, Reporting, Schedule
from torch_noiseinj.config.training import Training, Tuning
from torch_noiseinj.config.types import Tunable, names, numbers
from torch_noiseinj.config.user_code import UserCode
from torch_noiseinj.data import SOURCES, Source
from torch_noiseinj.diagnostics import formulations  # noqa: F401 (it registers the values of its key)
from torch_noiseinj.fit import SOLVERS
from torch_noiseinj.metrics import METRICS
from torch_noiseinj.teacher import Teacher


def level_key(method: str) -> str:
    """The key of a built-in method's strength, such as ``noise.std``."""
    return f"{method}.{AUGMENTATIONS[method].level_name}"


def _strengths(kind: type[Augmentation], *, tunable: bool) -> Any:
    """Return the pydantic field of a list of an augmentation's strengths. If ``tunable``, it may hold ``tuned``."""
    check = numbers(functools.partial(check_number, below=kind.level_bound), tunable=tunable)
    return Annotated[Tunable if tunable else list[float], check] | None, None


def _panel_model() -> Any:
    """Build the model that validates the keys which take lists: the methods, their strengths and the swept keys."""
    fields: dict[str, Any] = {"methods": (Annotated[list[str], names("methods", "none")] | None, None)}
    for method, kind in AUGMENTATIONS.items():
        group = create_model(kind.__name__, __base__=Model, **{kind.level_name: _strengths(kind, tunable=True)})
        fields[method] = group, group()
    fields |= {name: (key.values | None, None) for name, key in SWEPT_KEYS.items()}
    return create_model("Panel", __base__=Layout, **fields)


_Panel: Any = _panel_model()
_candidates = {kind.level_name: _strengths(kind, tunable=False) for kind in AUGMENTATIONS.values()}
_Training: Any = create_model(
    "Training", __base__=Training, tuning=(create_model("Tuning", __base__=Tuning, **_candidates), ...)
)


class Grid(_Panel):
    """What is compared. A panel fills in the keys that the top level leaves null."""

    panels: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w -]*$")], _Panel]

    @property
    def by_panel(self) -> dict[str, Tree]:
        """For each panel, its lists by their dotted keys. A run without panels has one, named ''."""
        top = flatten(self.model_dump(exclude={"panels"}))
        shared = {key: value for key, value in top.items() if value is not None}
        return {name: flatten(panel.model_dump()) | shared for name, panel in self.panels.items()} or {"": top}

    def all_values(self, key: str) -> list[Any]:
        """The values of a swept key in any panel."""
        return list(dict.fromkeys(value for lists in self.by_panel.values() for value in lists[key] or ()))


@dataclass(frozen=True)
class Config:
    """The validated keys of a run. Users write them flat; here they are grouped by what they concern."""

    grid: Grid
    source: SourceOptions
    training: Training
    diagnostics: Diagnostics
    schedule: Schedule
    reporting: Reporting
    user_code: UserCode

    def levels(self, lists: Tree, method: str) -> list[Any] | None:
        """The strengths of a method in one panel's ``lists``. A custom method replaces a built-in one of its name."""
        custom = self.user_code.entries().get(method)
        return lists[level_key(method)] if custom is None else custom.levels

    @property
    def source_kind(self) -> type[Source]:
        return SOURCES[self.source.data.name]

    @property
    def teacher(self) -> Teacher | None:
        """The rule that makes the labels, if the data is the Gaussian kind that the theory assumes; else ``None``."""
        return self.source_kind.teacher(self.source)

    def tree(self) -> Tree:
        """The keys as users write them, and as a run stores them.

        A run must stay readable without an added augmentation that it does not use, so that one's keys are left out.
        """
        tree = {key: value for group in vars(self).values() for key, value in group.model_dump().items()}
        kept = {*self.grid.all_values("methods"), *filter(_is_in_conf, AUGMENTATIONS)}
        level_names = {kind.level_name for method, kind in AUGMENTATIONS.items() if method in kept}
        for method in AUGMENTATIONS.keys() - kept:
            for lists in (tree, *tree["panels"].values()):
                lists.pop(method, None)
            if AUGMENTATIONS[method].level_name not in level_names:
                tree["tuning"].pop(AUGMENTATIONS[method].level_name, None)
        return tree


_GROUPS: dict[str, Any] = Config.__annotations__ | {"training": _Training}


def _is_in_conf(key: str) -> bool:
    """Whether conf/config.yaml gives the key a default."""
    try:
        default_of(key)
    except KeyError:
        return False
    return True


def _message(errors: pydantic.ValidationError) -> str:
    """Word the first of pydantic's errors as a message that names the key by its whole dotted name."""
    error = errors.errors()[0]
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        return unknown_key(key)
    if error["type"] != "value_error":
        value = "" if error["type"] == "missing" else f"={error['input']}"
        return f"{key}{value}: {error['msg']}"
    return str(error["ctx"]["error"]).replace(key.rpartition(".")[2], key, 1)


def _check_names(config: Config) -> None:
    """Refuse a data source, a solver, a metric or a teacher that does not exist."""
    check_choice("data.name", config.source.data.name, SOURCES)
    check_choice("solver", config.training.solver, SOLVERS)
    check_choice(
        "metric", config.training.metric, dict.fromkeys(name for of_task in METRICS.values() for name in of_task)
    )
    try:
        Teacher(**config.source.teacher.model_dump())
    except ValueError as error:
        raise ValueError(f"teacher.{error}") from None


def keys_of_other_sources(config: Config) -> set[str]:
    """Return the keys that must keep their defaults, because only other data sources than this run's honour them."""
    return keys_where(lambda key: key.elsewhere == "refused") - set(config.source_kind.keys)


def _check_source_keys(config: Config) -> None:
    """Refuse a key that the data source cannot honour, unless it has the value of a run that does not set it."""
    values, unset = flatten(config.tree()), flatten(default_keys("table"))
    for name in sorted(keys_of_other_sources(config)):
        in_group = {key: value for key, value in values.items() if is_under(key, [name])}
        if any(key not in unset or value not in (unset[key], [unset[key]]) for key, value in in_group.items()):
            able = " or ".join(f"data={source}" for source, kind in SOURCES.items() if name in kind.keys)
            raise ValueError(f"{name} can only be changed for {able}, not for data={config.source.data.name}")


def _check_networks(config: Config) -> None:
    """Refuse a network that is named but would go unused, because ``features`` does not ask for it."""
    networks = {"pretrained": config.user_code.pretrained.name, "network": config.user_code.network.get("_target_")}
    for name, value in networks.items():
        if value and name not in config.grid.all_values("features"):
            raise ValueError(f"the network {value} is used only with features={name}; set that, or leave it out")


def parse_config(keys: Mapping[str, Any], *, stored: bool = False) -> Config:
    """Validate the keys of a run, with the defaults of those that it lacks. An error names the first wrong one.

    ``stored`` keys are not compared with today's defaults, which may have changed since they were stored.
    """
    tree, groups = merged(defaults(), keys), {}
    for key in tree:
        if not any(key in group.model_fields for group in _GROUPS.values()):
            raise ValueError(unknown_key(key))
    context = {"methods": list(tree["custom"]) if isinstance(tree["custom"], Mapping) else []}
    for name, group in _GROUPS.items():
        try:
            groups[name] = group.model_validate(
                {key: tree[key] for key in group.model_fields if key in tree}, context=context
            )
        except pydantic.ValidationError as errors:
            raise ValueError(_message(errors)) from None
    config = Config(**groups)
    _check_names(config)
    if not stored:
        _check_source_keys(config)
    _check_networks(config)
    return config
