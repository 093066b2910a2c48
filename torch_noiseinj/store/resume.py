"""With ``out`` naming a stored run, the keys that a command does not set come from that run."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch_noiseinj._util.instantiation import targets_in, unnamed_targets
from torch_noiseinj._util.printing import warn
from torch_noiseinj._util.trees import Tree, flatten, merged
from torch_noiseinj.config.declared import keys_with
from torch_noiseinj.config.files import default_keys
from torch_noiseinj.config.key import Effect
from torch_noiseinj.config.types import is_dotted_name
from torch_noiseinj.store.configuration import Config, keys_of_other_sources, parse_config
from torch_noiseinj.store.folder import Store
from torch_noiseinj.store.identity import identity


def _without(tree: Mapping[str, Any], keys: Collection[str], prefix: str = "") -> Tree:
    """Return a copy of a nested configuration without those dotted keys and groups."""
    return {
        name: _without(value, keys, f"{prefix}{name}.") if isinstance(value, Mapping) else value
        for name, value in tree.items()
        if prefix + name not in keys
    }


def _parsed_with_stored_scaling(tree: Tree, stored: Config) -> Config:
    """Validate a command's keys. A scaling that it leaves to the data is taken to come out as in the ``stored`` run."""
    config = parse_config(tree)
    return replace(config, source=config.source.with_default_scaling(stored.source.data.scaling))


def _is_whole_command(tree: Tree, set_keys: Collection[str], stored: Config) -> bool:
    """Whether a command is the stored run's whole command again, rather than a short one that only continues it.

    A whole command sets some key that matters to the trials, and gives the stored run without inheriting any key. It
    also chooses its reports anew, since leaving out ``verdict=true``, say, is then meant. ``tree`` has all keys of the
    command, and ``set_keys`` names those that the user typed.
    """
    try:
        on_its_own = identity(_parsed_with_stored_scaling(tree, stored), digest=None)
    except ValueError:  # it is incomplete without the stored keys
        return False
    return on_its_own == identity(stored, digest=None) and not on_its_own.keys.isdisjoint(set_keys)


def _inheritable(stored: Config, store: Store) -> Tree:
    """Return the stored keys as a command inherits them: without a GPU's name, and with paths that work from here.

    Keys that the run's data has no use for get today's defaults, since any other value of them is refused.
    """
    tree = merged(default_keys("table"), _without(stored.tree(), keys_of_other_sources(stored)))
    if tree["device"] != "cpu":  # a GPU is a place too: the next machine may have another, or none
        del tree["device"]
    if (run := store.run()) is not None:
        for key, location in (("path", run.data.location), ("test_path", run.data.test_location)):
            path = tree["data"][key]  # as it was typed, while ``location`` is relative to the run's folder
            if path and location and not Path(path).expanduser().exists():
                moved = store.folder / location  # the command may be run from another folder
                tree["data"][key] = str(moved.resolve()) if moved.exists() else path
    return tree


def _first_run_in(folder: Path) -> tuple[Store, Config] | None:
    """Return the run in a folder, or else the first one in its subfolders, with its configuration."""
    for path in (folder / "run.json", *sorted(folder.glob("*/run.json"))):
        store = Store(path.parent)
        with contextlib.suppress(ValueError, OSError):
            if path.exists() and (definition := store.definition()) is not None:
                return store, definition.config
    return None


def _warn_of_neighbour(tree: Tree, given_keys: Callable[[], Collection[str]], folder: Path) -> None:
    """Warn if a new run takes the defaults of keys that the first stored run in ``folder`` has set otherwise.

    A new run inherits nothing, which is easy to miss where it joins the runs of a sweep. ``tree`` has all keys of the
    new run, and ``given_keys`` returns the names of those that its command sets.
    """
    if (neighbour := _first_run_in(folder)) is None:
        return
    store, stored = neighbour
    ours, theirs = flatten(_parsed_with_stored_scaling(tree, stored).tree()), flatten(stored.tree())
    unset = (identity(stored, digest=None).keys & ours.keys() & theirs.keys()) - set(given_keys())
    if keys := sorted(key for key in unset if ours[key] != theirs[key]):
        warn(
            f"{tree['out']} is a new run, with the defaults of {', '.join(keys)}, since the command leaves them out. "
            f"The run in {store.folder} has other values. To continue or extend a sweep, give its whole command again"
        )


def _functions_in(tree: Tree) -> dict[str, list[str]]:
    """Return the values of the keys that can name a function to import: the activations and the teacher's function."""
    functions = {}
    for key, value in flatten(tree).items():
        if key == "teacher.function" or key.rpartition(".")[2] == "activation":  # at the top level or in a panel
            names = value if isinstance(value, list) else [value]
            functions[key] = [str(name) for name in names]
    return functions


def _refuse_unnamed_code(command: Tree, completed: Tree, folder: Path) -> None:
    """Raise if the ``completed`` keys would import code that only the stored run names, and not the ``command``.

    ``completed`` is the command with the keys that it inherits. Code is named by a ``_target_``, or by the dotted name
    of an activation or a teacher. The message lists the overrides that would allow it.
    """
    unnamed = unnamed_targets(completed, list(targets_in(command).values()))
    named_functions = {name for names in _functions_in(command).values() for name in names}
    for key, names in _functions_in(completed).items():
        if any(is_dotted_name(name) and name not in named_functions for name in names):
            unnamed[key] = names[0] if len(names) == 1 else f"'[{','.join(names)}]'"
    if unnamed:
        overrides = " ".join(f"++{key}={value}" for key, value in unnamed.items())
        raise ValueError(
            f"the run in {folder} names code, which for safety is imported only if the command names it too. If you "
            f"trust it, add {overrides}. To only see the results, use noiseinj report, which imports none of it"
        )


def resumed(tree: Tree, given_keys: Callable[[], Collection[str]], sweep: Path | None) -> Tree:
    """Return a command's keys, with those that it does not set itself taken from the run stored in its ``out``.

    Args:
        tree: All keys of the command, defaults included.
        given_keys: Returns the names of those keys that the command sets itself.
        sweep: The folder of the multirun that the command is a job of, if any.
    """
    if tree.get("out") is None:
        return tree
    store = Store(Path(str(tree["out"])).expanduser())
    definition = store.definition()
    if definition is None:
        _warn_of_neighbour(tree, given_keys, sweep or store.folder)
        return tree
    stored, set_keys = definition.config, given_keys()
    if "data.name" in set_keys and tree["data"]["name"] != stored.source.data.name:
        return tree  # nothing of that run fits, and the store will say so

    not_inherited = {*set_keys, *keys_with(Effect.PLACE)}
    if "teacher.name" in set_keys and tree["teacher"]["name"] != stored.source.teacher.name:
        not_inherited.add("teacher")
    if _is_whole_command(tree, set_keys, stored):
        not_inherited |= keys_with(Effect.REPORTS)
    completed = merged(tree, _without(_inheritable(stored, store), not_inherited))
    _refuse_unnamed_code(tree, completed, store.folder)
    stored_ratios = stored.grid.features_per_sample
    if "features_per_sample" in set_keys and parse_config(completed).grid.features_per_sample != stored_ratios:
        completed["num_features"] = tree["num_features"]  # a stored width would take precedence over the new ratios
    print(f"Continuing the run in {store.folder}: the keys that this command does not set come from there.")
    return completed
