"""The defaults of the keys, read from ``conf/`` without Hydra, which a caller may be using for itself."""

import functools
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from torch_noiseinj._util.checks import check_choice
from torch_noiseinj._util.trees import Tree, merged
from torch_noiseinj.config.choices import choices_of

_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


@functools.cache
def _read(name: str) -> Tree:
    """Return the keys in the file ``conf/NAME.yaml``, without Hydra's own settings."""
    tree: Any = OmegaConf.to_container(OmegaConf.load(CONF / f"{name}.yaml"))
    return {key: value for key, value in tree.items() if key != "hydra"}


def _without_hydras_list(name: str) -> Tree:
    """Return the keys in ``conf/NAME.yaml``, without the list ``defaults``, by which Hydra includes other files."""
    return {key: value for key, value in _read(name).items() if key != "defaults"}


def augmentation_defaults() -> Tree:
    """The defaults of the keys that each registered augmentation brings, for where the files do not name it."""
    kinds = choices_of("methods")
    strengths: Tree = {method: {kind.level_name: "tuned"} for method, kind in kinds.items()}
    return strengths | {"tuning": {kind.level_name: list(kind.candidates) or None for kind in kinds.values()}}


def defaults() -> Tree:
    """The keys of a run that sets none."""
    groups = {"teacher": _read("teacher/sign"), "data": _read("data/synthetic")}
    return merged(augmentation_defaults(), _without_hydras_list("config"), groups)


def default_of(key: str) -> Any:
    """Return the default of a dotted key, from conf/config.yaml or the default teacher's file."""
    tree = {"teacher": _read("teacher/sign")} if key.startswith("teacher.") else _read("config")
    return functools.reduce(lambda group, name: group[name], key.split("."), tree)


def _overlay(group: str, name: str, keeps_data: bool = False) -> Tree:
    """Return the keys that ``conf/GROUP/NAME.yaml`` sets, with those of the files that it includes.

    It may include files of its own group by their names, and others as in ``override /data: images``. With
    ``keeps_data``, its choice of the data is left out.
    """
    bases = []
    for base in _read(f"{group}/{name}").get("defaults", ()):
        if isinstance(base, str):
            bases.append({} if base == "_self_" else _overlay(group, base, keeps_data))
        elif "override /teacher" in base:
            bases.append({"teacher": _read(f"teacher/{base['override /teacher']}")})
        elif not keeps_data:
            bases.append(_overlay("data", base["override /data"]))
    return merged(*bases, _without_hydras_list(f"{group}/{name}"))


def default_keys(data: str) -> Tree:
    """The keys as ``noiseinj data=DATA`` has them, for ``table``, ``arrays`` or ``images``."""
    return merged(defaults(), _overlay("data", data))


def experiment_keys(name: str, keeps_data: bool) -> Tree:
    """The keys that ``experiment=NAME`` sets. With ``keeps_data``, the kind of the data is not among them."""
    check_choice("experiment", name, sorted(path.stem for path in CONF.glob("experiment/*.yaml")))
    return _overlay("experiment", name, keeps_data)
