"""The validated configuration of a run: the declared keys, and those that the registered augmentations bring."""

import collections
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import pydantic
from pydantic import Field, create_model

from torch_noiseinj._util.checks import MOST_DRAWN_COPIES, check_choice, check_limit, check_number
from torch_noiseinj._util.schema import Model
from torch_noiseinj._util.trees import Tree, flatten, merged, nested
from torch_noiseinj.augment import AUGMENTATIONS, Augmentation
from torch_noiseinj.config.data import SourceOptions
from torch_noiseinj.config.declared import KEYS, error_message, is_under, keys_where
from torch_noiseinj.config.files import default_keys, default_of, defaults
from torch_noiseinj.config.key import Swept
from torch_noiseinj.config.mistyped import unknown_key
from torch_noiseinj.config.points import COPIES_KEYS, SWEPT_KEYS, key_of
from torch_noiseinj.config.run import Diagnostics, Layout, Reporting, Schedule
from torch_noiseinj.config.training import Training, Tuning
from torch_noiseinj.config.types import Tunable, is_dotted_name, names, numbers
from torch_noiseinj.config.user_code import UserCode
from torch_noiseinj.data import SOURCES, Source
from torch_noiseinj.data.synthetic import FUNCTION, built_in_teacher, with_label_noise
from torch_noiseinj.diagnostics import formulations  # noqa: F401 (it registers the values of its key)
from torch_noiseinj.fit import solver_for
from torch_noiseinj.fit.solver import SOLVERS, Solver
from torch_noiseinj.metrics import METRICS

_MOST_TRIALS, _MOST_STEPS = 10**6, 10**9


def level_key(method: str) -> str:
    """The key of a built-in method's strength, such as ``noise.std``."""
    return f"{method}.{AUGMENTATIONS[method].level_name}"


def _strengths(kind: type[Augmentation], *, tunable: bool) -> Any:
    """Return the pydantic field of a list of an augmentation's strengths. If ``tunable``, it may hold ``tuned``."""
    check = numbers(functools.partial(check_number, below=kind.level_bound), tunable=tunable)
    return Annotated[Tunable if tunable else list[float], check] | None, None


def _panel_model() -> Any:
    """Build the model that validates the keys which take lists: the methods, their strengths and the swept keys.

    A field is given to pydantic as (type, default), and every key may be null. Keys with a dot, such as ``noise.std``,
    are collected by their group, and each group becomes a nested model.
    """
    fields: dict[str, Any] = {"methods": (Annotated[list[str], names("methods", "none")] | None, None)}
    groups: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for method, kind in AUGMENTATIONS.items():
        groups[method][kind.level_name] = _strengths(kind, tunable=True)
    for field, key in SWEPT_KEYS.items():
        group, _, name = key_of(field).rpartition(".")
        siblings = groups[group] if group else fields
        siblings[name] = (key.values | None, None)
    for group, keys in groups.items():
        model = create_model(group, __base__=Model, **keys)
        fields[group] = model, model()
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
        """For each panel's name, a dict from dotted keys to their lists of values.

        A key that the top level sets overrules the panel's. A run without panels has one, whose name is empty.
        """
        top = flatten(self.model_dump(exclude={"panels"}))
        shared = {key: value for key, value in top.items() if value is not None}
        panels = {name: flatten(panel.model_dump()) | shared for name, panel in self.panels.items()}
        return panels or {"": top}

    def all_values(self, key: str) -> list[Any]:
        """The values of a swept key in any panel."""
        return list(dict.fromkeys(value for panel in self.by_panel.values() for value in panel[key] or ()))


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

    def levels(self, panel: Tree, method: str) -> list[Any] | None:
        """The strengths of a method in a ``panel``. A custom method replaces a built-in one of its name."""
        custom = self.user_code.entries().get(method)
        return panel[level_key(method)] if custom is None else custom.levels

    def solver_of(self, model: Mapping[str, Any]) -> Solver:
        """Return the solver for a model, which is given by the fields of a point."""
        return solver_for(self.training, model["train_features"])

    def solvers_in(self, panel: Tree) -> list[Solver]:
        """Return the solvers that a ``panel`` of ``Grid.by_panel`` uses."""
        return [solver_for(self.training, trains) for trains in panel["train_features"] or [False]]

    @property
    def source_kind(self) -> type[Source]:
        return SOURCES[self.source.data.name]

    @property
    def is_synthetic(self) -> bool:
        """Whether each trial draws samples of its own, so that a theory can predict the errors."""
        return self.source_kind.is_generated

    def tree(self) -> Tree:
        """The keys as users write them, and as a run stores them.

        The keys of an augmentation are left out if the run does not use it and conf/config.yaml does not name it. So
        the run stays readable where that augmentation is not registered.
        """
        tree = {key: value for group in vars(self).values() for key, value in group.model_dump().items()}
        tree["teacher"] |= self.grid.teacher.model_dump()  # the source has the teacher's name, and the grid its noise
        kept = {*self.grid.all_values("methods"), *filter(_is_in_conf, AUGMENTATIONS)}
        level_names = {kind.level_name for method, kind in AUGMENTATIONS.items() if method in kept}
        for method in AUGMENTATIONS.keys() - kept:
            for top_level_or_panel in (tree, *tree["panels"].values()):
                top_level_or_panel.pop(method, None)
            if AUGMENTATIONS[method].level_name not in level_names:  # no kept method shares its candidates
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


def _check_names(config: Config) -> None:
    """Refuse a data source, a solver or a metric that does not exist."""
    check_choice("data.name", config.source.data.name, SOURCES)
    check_choice("solver", config.training.solver, SOLVERS)
    metric_names = dict.fromkeys(name for of_task in METRICS.values() for name in of_task)
    check_choice("metric", config.training.metric, metric_names)


def _check_teacher(config: Config) -> None:
    """Refuse a teacher that does not exist, or noise on its labels that does not suit it. Nothing is imported."""
    name, function = config.source.teacher.name, config.source.teacher.function
    if name == FUNCTION and not is_dotted_name(function):
        raise ValueError("teacher=function needs the function's dotted name, as in teacher.function=torch.tanh")
    if name != FUNCTION and function is not None:
        raise ValueError(f"teacher.function is used only with teacher=function, not with teacher={name}")
    if name != FUNCTION:
        for flip_prob in config.grid.all_values("teacher.flip_prob"):
            for noise_std in config.grid.all_values("teacher.noise_std"):
                with_label_noise(built_in_teacher(name), flip_prob, noise_std)  # raises if the noise does not suit


def keys_of_other_sources(config: Config) -> set[str]:
    """Return the keys that must keep their defaults, because only other data sources than this run's honour them."""
    refused = keys_where(lambda key: key.elsewhere == "refused")
    return {name for name in refused if not is_under(name, config.source_kind.keys)}


def _check_source_keys(config: Config) -> None:
    """Refuse a key that the data source cannot honour, unless it has the value of a run that does not set it."""
    values, default_values = flatten(config.tree()), flatten(default_keys("table"))

    def has_default(key: str) -> bool:
        """Whether the key has its default, which a swept key holds as a list of one value."""
        return key in default_values and values[key] in (default_values[key], [default_values[key]])

    for name in sorted(keys_of_other_sources(config)):  # each is a key, or a whole group of keys
        if not all(has_default(key) for key in values if is_under(key, [name])):
            able = " or ".join(f"data={source}" for source, kind in SOURCES.items() if is_under(name, kind.keys))
            advice = f". Instead, {KEYS[name].instead}" if KEYS[name].instead else ""
            raise ValueError(f"{name} can only be changed for {able}, not for data={config.source.data.name}{advice}")


def _check_limits(config: Config) -> None:
    """Refuse counts that are far above any real use, with which the run would never end."""
    check_limit("trials", config.schedule.trials, _MOST_TRIALS)
    for key, steps in (("sgd.steps", config.training.sgd.steps), ("trainer.steps", config.training.trainer.steps)):
        check_limit(key, steps or 0, _MOST_STEPS)
    if config.schedule.trials:  # the theory alone takes any number of copies
        for key in COPIES_KEYS:
            for copies in config.grid.all_values(key):
                check_limit(key, copies, MOST_DRAWN_COPIES)


def _check_networks(config: Config) -> None:
    """Refuse a network that is named but would go unused, because ``features`` does not ask for it."""
    networks = {"pretrained": config.user_code.pretrained.name, "network": config.user_code.network.get("_target_")}
    for name, value in networks.items():
        if value and name not in config.grid.all_values("features"):
            raise ValueError(f"the network {value} is used only with features={name}; set that, or leave it out")


def _without_panels(tree: Tree) -> Tree:
    """Return the keys of a run with ``panels=null``.

    An experiment with panels sets keys to null at the top level, so that its panels can fill them in. Those keys get
    their defaults back.
    """
    if tree["data"]["name"] in ("synthetic", "mixture"):  # only such a run can have had panels
        for key, value in flatten(tree).items():
            if value is None and _is_in_conf(key) and key != "panels":
                tree = merged(tree, nested(key, default_of(key)))
    return tree | {"panels": {}}


def _keys_of(group: Any, tree: Tree) -> Tree:
    """Return those of a run's keys that one of the groups in ``Config`` validates.

    The keys under ``teacher`` are divided: the grid takes those that can be lists, and the source the others.
    """
    keys = {key: tree[key] for key in group.model_fields if key in tree}
    if isinstance(teacher := keys.get("teacher"), Mapping):
        swept = {name for name in teacher if isinstance(KEYS.get(f"teacher.{name}"), Swept)}
        own_names = swept if group is Grid else teacher.keys() - swept
        keys["teacher"] = {name: value for name, value in teacher.items() if name in own_names}
    return keys


def parse_config(keys: Mapping[str, Any], *, stored: bool = False) -> Config:
    """Validate the keys of a run, with the defaults of those that it lacks. An error names the first wrong one.

    Set ``stored`` for the keys of a stored run. Those skip the checks against today's defaults and limits, which may
    have changed since.
    """
    tree = merged(defaults(), keys)
    if tree["panels"] is None:
        tree = _without_panels(tree)
    for key in tree:
        if not any(key in group.model_fields for group in _GROUPS.values()):
            raise ValueError(unknown_key(key))
    # The key ``methods`` accepts the names of the user's own methods too, which pydantic's context passes to it.
    custom_methods = list(tree["custom"]) if isinstance(tree["custom"], Mapping) else []
    groups = {}  # the validated fields of ``Config``, each of which is a pydantic model of some of the keys
    for name, group in _GROUPS.items():
        try:
            groups[name] = group.model_validate(_keys_of(group, tree), context={"methods": custom_methods})
        except pydantic.ValidationError as errors:
            raise ValueError(error_message(errors)) from None
    config = Config(**groups)
    _check_names(config)
    if not stored:
        _check_source_keys(config)
        _check_limits(config)
    if config.is_synthetic:
        _check_teacher(config)
    _check_networks(config)
    return config
