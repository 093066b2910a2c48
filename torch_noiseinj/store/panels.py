"""Overrides of an experiment that has panels: each does what it says, or is refused."""

import re
from collections.abc import Iterable

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj._util.trees import Tree, flatten, merged, nested
from torch_noiseinj.store.configuration import Config


def with_own_panel_keys(tree: Tree, typed_keys: Iterable[str]) -> Tree:
    """Let the keys that a command sets for single panels take effect, although the top level would overrule them.

    For a typed key such as ``panels.a.ridge``, the top level's ``ridge`` becomes null, and its value moves into all the
    other panels.
    """
    # As pairs of a panel's name and a key:
    typed = [match.groups() for key in typed_keys if (match := re.fullmatch(r"panels\.(.*?)\.(.*)", key))]
    top_level = flatten(tree)
    for key in {key for _, key in typed if top_level.get(key) is not None}:
        other_panels = [panel for panel in tree["panels"] if (panel, key) not in typed]
        moved_values = [nested(f"panels.{panel}.{key}", top_level[key]) for panel in other_panels]
        tree = merged(tree, nested(key, None), *moved_values)
    return tree


def _keys_with_values(tree: Tree) -> list[str]:
    return [key for key, value in flatten(tree).items() if value is not None]


def check_panels(config: Config) -> None:
    """Refuse panels that are the same because a key at the top level overrules what told them apart."""
    top_level_keys = _keys_with_values(config.grid.model_dump(exclude={"panels"}))
    own_keys = {name: _keys_with_values(panel.model_dump()) for name, panel in config.grid.panels.items()}
    by_panel = config.grid.by_panel
    for alike in group_by(own_keys, lambda name: repr(by_panel[name])).values():
        if len(alike) > 1 and (overruled := [key for key in own_keys[alike[0]] if key in top_level_keys]):
            raise ValueError(
                f"the panels {', '.join(alike)} would all be the same, because {overruled[0]} is set for every panel. "
                f"For a run without panels, add panels=null. To change one panel, set panels.{alike[0]}.{overruled[0]}"
            )
