"""Overrides of an experiment that has panels: each does what it says, or is refused."""

from collections.abc import Iterable

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj._util.trees import Tree, flatten, merged, nested
from torch_noiseinj.store.configuration import Config


def with_own_panel_keys(tree: Tree, typed_keys: Iterable[str]) -> Tree:
    """Let the keys that a command sets for single panels take effect, although the top level would overrule them.

    The top level's value moves into the other panels.
    """
    typed = [tuple(key.split(".", 2)[1:]) for key in typed_keys if key.startswith("panels.") and key.count(".") > 1]
    values = flatten(tree)
    for key in {key for _, key in typed if values.get(key) is not None}:
        others = [panel for panel in tree["panels"] if (panel, key) not in typed]
        tree = merged(tree, nested(key, None), *(nested(f"panels.{panel}.{key}", values[key]) for panel in others))
    return tree


def check_panels(config: Config) -> None:
    """Refuse panels that are the same because a key at the top level overrules what told them apart."""
    top = {key for key, value in flatten(config.grid.model_dump(exclude={"panels"})).items() if value is not None}
    own = {
        name: [key for key, value in flatten(panel.model_dump()).items() if value is not None]
        for name, panel in config.grid.panels.items()
    }
    by_panel = config.grid.by_panel
    for alike in group_by(own, lambda name: repr(by_panel[name])).values():
        if len(alike) > 1 and (overruled := [key for key in own[alike[0]] if key in top]):
            raise ValueError(
                f"the panels {', '.join(alike)} would all be the same, because {overruled[0]} is set for every panel. "
                f"For a run without panels, add panels=null. To change one panel, set panels.{alike[0]}.{overruled[0]}"
            )
