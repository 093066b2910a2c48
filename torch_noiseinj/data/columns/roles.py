"""The roles that the keys of a run give to columns: the target, the groups, what to drop, and so on."""

from typing import NamedTuple

from torch_noiseinj.config.data import DataOptions
from torch_noiseinj.data.columns.problems import Problems
from torch_noiseinj.data.readers.grids import Cells
from torch_noiseinj.data.readers.names import Names, listed


class Roles(NamedTuple):
    """Each column is called by its name in the table, however the user spelled it."""

    target: str | None
    group: str | None
    time: str | None
    dropped: set[str]
    categorical: set[str]
    numeric: set[str]
    texts: set[str]


def _find_target(cells: Cells, names: Names, asked: str) -> str:
    try:
        return names.find(asked, "data.target")
    except ValueError as error:
        if cells.has_header:
            advice = ". If they look wrong, set data.header, data.delimiter or data.encoding" if cells.delimiter else ""
            raise ValueError(f"{error}{advice}") from None
        raise ValueError(
            f"data.target: the file seems to have no header. Give the target's position, "
            f"from 1 to {len(names.names)}; or if its first row does hold the names, set data.header=true"
        ) from None


def _contradictions(roles: Roles, for_network: bool) -> list[str]:
    target, group, time, dropped, categorical, numeric, texts = roles
    messages = []
    if len(texts) > 1 and for_network:
        messages.append("for a network, data.text takes one column")
    if clashing := texts & {target, group, time, *dropped, *categorical, *numeric}:
        messages.append(f"data.text lists {listed(clashing)}, which another data key names too")
    if group is not None and time is not None:
        messages.append("data.group and data.time cannot both be set; for both, split the file: data.test_path")
    if target is not None and target in (group, time):
        messages.append(f"data.{'group' if target == group else 'time'} names the target, {target!r}")
    if target in dropped:
        messages.append(f"data.drop lists the target, {target!r}")
    if both := categorical & numeric:
        messages.append(f"data.categorical and data.numeric both list {listed(both)}")
    return messages


def find_roles(cells: Cells, target: str | None, options: DataOptions, for_network: bool, problems: Problems) -> Roles:
    """A column that cannot be found, and keys that contradict each other, are added to the ``problems``."""
    names = Names(cells.frame)

    def find(key: str, asked: str | None) -> str | None:
        return None if asked is None else problems.attempt(names.find, asked, f"data.{key}")

    def find_all(key: str) -> set[str]:
        return {name for asked in getattr(options, key) if (name := find(key, asked)) is not None}

    roles = Roles(
        None if target is None else problems.attempt(_find_target, cells, names, target),
        find("group", options.group),
        find("time", options.time),
        *map(find_all, ("drop", "categorical", "numeric", "text")),
    )
    for message in _contradictions(roles, for_network):
        problems.add(message)
    return roles
