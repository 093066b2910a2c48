"""With ``out`` naming a stored run, the keys that a command does not set come from that run."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from torch_noiseinj._util.instantiation import targets_in, unnamed_targets
from torch_noiseinj._util.printing import warn
from torch_noiseinj._util.schema import Tree, flatten, merged
from torch_noiseinj.config.declared import keys_with
from torch_noiseinj.config.key import Effect
from torch_noiseinj.store.configuration import Config, parse_config
from torch_noiseinj.store.folder import Store
from torch_noiseinj.store.identity import identity


def _without(tree: Mapping[str, Any], keys: Collection[str], prefix: str = "") -> Tree:
    """The tree without those dotted keys and groups."""
    return {
        name: _without(value, keys, f"{prefix}{name}.") if isinstance(value, Mapping) else value
        for name, value in tree.items()
        if prefix + name not in keys
    }


def _spells_out_the_run(tree: Tree, given: Collection[str], stored: Config) -> bool:
    """Whether the command is the stored run's whole command again, rather than a short one that only continues it.

    That is so if it sets some key that matters to the trials, and would be the same run without inheriting anything.
    Such a command also chooses its reports anew, since leaving out ``verdict=true``, say, is then meant.
    """
    try:
        on_its_own = identity(parse_config(tree), None)
    except ValueError:  # it is incomplete without the stored keys
        return False
    return on_its_own == identity(stored, None) and not on_its_own.keys.isdisjoint(given)


def _inheritable(stored: Config, store: Store) -> Tree:
    tree = stored.tree()
    if tree["device"] != "cpu":  # a GPU is a place too: the next machine may have another, or none
        del tree["device"]
    if (run := store.run()) is not None:
        for key, location in (("path", run.data.location), ("test_path", run.data.test_location)):
            path = tree["data"][key]
            if path and location and not Path(path).expanduser().exists():
                moved = store.folder / location  # the command may be run from another folder
                tree["data"][key] = str(moved.resolve()) if moved.exists() else path
    return tree


def _first_run_in(folder: Path) -> tuple[Store, Config] | None:
    """The run in a folder, or else the first one in its subfolders."""
    for path in (folder / "run.json", *sorted(folder.glob("*/run.json"))):
        store = Store(path.parent)
        with contextlib.suppress(ValueError, OSError):
            if path.exists() and (work := store.work()) is not None:
                return store, work.config
    return None


def _warn_of_neighbour(tree: Tree, given_keys: Callable[[], Collection[str]], folder: Path) -> None:
    """A new run inherits nothing, which is easy to miss where it joins the runs of a sweep."""
    if (neighbour := _first_run_in(folder)) is None:
        return
    store, stored = neighbour
    ours, theirs = flatten(parse_config(tree).tree()), flatten(stored.tree())
    unset = (identity(stored, None).keys & ours.keys() & theirs.keys()) - set(given_keys())
    if keys := sorted(key for key in unset if ours[key] != theirs[key]):
        warn(
            f"{tree['out']} is a new run, with the defaults of {', '.join(keys)}, where {store.folder} has other "
            "values. To continue or extend a sweep, give its whole command again"
        )


def resumed(tree: Tree, given_keys: Callable[[], Collection[str]], sweep: Path | None) -> Tree:
    """The keys of a command, of which it set ``given_keys()``, filled in from the run in its ``out``.

    ``sweep`` is the folder of a multirun whose jobs should be alike, but for the keys that they set.
    """
    if tree.get("out") is None:
        return tree
    store = Store(Path(str(tree["out"])).expanduser())
    work = store.work()
    if work is None:
        _warn_of_neighbour(tree, given_keys, sweep or store.folder)
        return tree
    stored, given = work.config, given_keys()
    kept = {*given, *keys_with(Effect.PLACE)}
    if "data.name" in given and tree["data"]["name"] != stored.source.data.name:
        return tree  # nothing of that run fits, and the store will say so
    if "teacher.name" in given and tree["teacher"]["name"] != stored.source.teacher.name:
        kept.add("teacher")
    if _spells_out_the_run(tree, given, stored):
        kept |= keys_with(Effect.REPORTS)
    whole = merged(tree, _without(_inheritable(stored, store), kept))
    if unnamed := unnamed_targets(whole, list(targets_in(tree).values())):
        again = " ".join(f"++{key}={value}" for key, value in unnamed.items())
        raise ValueError(
            f"the run in {store.folder} names code, which is imported only if the command names it too. If you trust "
            f"it, add {again}. noiseinj report needs none of it"
        )
    ratios = stored.grid.features_per_sample
    if "features_per_sample" in given and parse_config(whole).grid.features_per_sample != ratios:
        whole["num_features"] = tree["num_features"]  # or a stored one would silence the new ratios
    print(f"Continuing the run in {store.folder}: the keys that this command does not set come from there.")
    return whole
