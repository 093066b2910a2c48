"""With ``out`` naming a stored run, the keys that a command does not set come from that run."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from torch_noiseinj.augment import AUGMENTATIONS
from torch_noiseinj.experiment.config import Config, Reporting, level_key, parse_config
from torch_noiseinj.experiment.folder.identity import identity
from torch_noiseinj.experiment.folder.store import Store

Tree = dict[str, Any]

_PLACE = {"out", "shard", "shards"}  # these belong to one process, not to the run
_REPORTS = {"x_axis", *Reporting.model_fields}


def _merged(own: Mapping[str, Any], stored: Mapping[str, Any], given: Collection[str], prefix: str = "") -> Tree:
    tree = dict(own)
    for key, value in stored.items():
        if prefix + key in given:
            continue
        if isinstance(value, Mapping) and isinstance(own.get(key), Mapping):
            value = _merged(own[key], value, given, f"{prefix}{key}.")
        tree[key] = value
    return tree


def _restates(tree: Tree, given: Collection[str], stored: Config) -> bool:
    """Whether the command spells out the stored run, and would be that run without inheriting anything."""
    with contextlib.suppress(ValueError):
        own = identity(parse_config(tree), None)
        return own == identity(stored, None) and any(key in own.shared or key in own.lists for key in given)
    return False


def _inheritable(stored: Config, store: Store) -> Tree:
    tree = stored.tree()
    if tree["device"] != "cpu":  # a GPU is a place too: the next machine may have another, or none
        del tree["device"]
    for method, kind in AUGMENTATIONS.items():  # a method that the run has never heard of keeps its defaults
        if all(sweep[level_key(method)] is None for sweep in stored.grid.sweeps().values()):
            del tree[method]
        if getattr(stored.training.tuning, kind.level_name) is None:
            tree["tuning"].pop(kind.level_name, None)
    path, run = tree["data"]["path"], store.run()
    if path and not Path(path).expanduser().exists() and run is not None and run.data.location:
        moved = store.folder / run.data.location  # the command may be run from another folder
        tree["data"]["path"] = str(moved.resolve()) if moved.exists() else path
    return tree


def resumed(tree: Tree, given_keys: Callable[[], Collection[str]]) -> Tree:
    """The keys of a command, of which it set ``given_keys()``, filled in from the run in its ``out``."""
    if tree.get("out") is None:
        return tree
    store = Store(Path(str(tree["out"])).expanduser())
    work = store.work()
    if work is None:
        return tree
    stored, given = work.config, given_keys()
    kept = {*given, *_PLACE}
    if "data.name" in given and tree["data"]["name"] != stored.source.data.name:
        return tree  # nothing of that run fits, and the store will say so
    if "teacher.name" in given and tree["teacher"]["name"] != stored.source.teacher.name:
        kept.add("teacher")
    if _restates(tree, given, stored):
        kept |= _REPORTS
    merged = _merged(tree, _inheritable(stored, store), kept)
    ratios = stored.grid.features_per_sample
    if "features_per_sample" in given and parse_config(merged).grid.features_per_sample != ratios:
        merged["num_features"] = tree["num_features"]  # or a stored one would silence the new ratios
    print(f"Continuing the run in {store.folder}: the keys that this command does not set come from there.")
    return merged
