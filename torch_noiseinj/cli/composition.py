"""Telling Hydra about the registered augmentations and data sources, and asking it which keys a job has set."""

from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from torch_noiseinj._util.trees import flatten
from torch_noiseinj.config.files import augmentation_defaults
from torch_noiseinj.data import SOURCES

# A primary configuration without any defaults. Composing it shows which keys the chosen files set by themselves.
_OVERLAYS_ALONE = "overlays_alone"


def register_configs(sources_with_files: set[str]) -> None:
    """Add configurations to Hydra's store for the augmentations and data sources that are registered in code.

    Each augmentation gets its keys. Each data source gets a choice ``data=NAME`` with the defaults of a table, unless
    it is among ``sources_with_files``, which have their own file in conf/data.
    """
    store = ConfigStore.instance()
    store.store(group="registered", name="keys", node=augmentation_defaults(), package="_global_")
    for name in SOURCES.keys() - sources_with_files:
        store.store(group="data", name=name, node={"defaults": ["table", "_self_"], "name": name})
    groups = [{"teacher": None}, {"data": None}, {"experiment": None}]
    store.store(name=_OVERLAYS_ALONE, node={"defaults": [*groups, "_self_"]})


def given_keys(overrides: list[str], groups: set[str]) -> set[str]:
    """Return the dotted keys that the command line's ``overrides`` set, directly or by choosing a file.

    ``groups`` are Hydra's config groups, whose overrides choose a file. ``teacher=NAME`` and ``data=NAME`` count as
    setting just the name, since the rest of their files are defaults. Any other file, such as an experiment's, counts
    as setting all its keys.
    """
    keys: set[str] = set()
    overlays = []
    for override in OverridesParser.create().parse_overrides(overrides):
        key, value = override.key_or_group, override.value()
        if key not in groups:
            keys |= flatten({key: value}).keys()
        elif key == "teacher" or (key == "data" and value in SOURCES):
            keys.add(f"{key}.name")
        elif not override.is_delete():
            overlays.append(str(override.input_line))
    if overlays:
        tree: Any = OmegaConf.to_container(hydra.compose(_OVERLAYS_ALONE, overlays))
        keys |= flatten(tree).keys()
    return keys
