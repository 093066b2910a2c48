"""The roles that the keys of a run give to columns: the target, the groups, what to drop, and so on."""

from typing import NamedTuple

from torch_noiseinj.config.data import DataOptions
from torch_noiseinj.data.columns.problems import Problems
from torch_noiseinj.data.readers.grids import Cells
from torch_noiseinj.data.readers.names import ColumnFinder, listed


class Roles(NamedTuple):
    """The columns that each key names. Each has its name in the table here, however the user spelled it."""

    target: str | None
    group: str | None
    time: str | None
    dropped: set[str]
    categorical: set[str]
    numeric: set[str]
    texts: set[str]


def _find_target(cells: Cells, finder: ColumnFinder, typed_name: str) -> str:
    """Return the name of the column that ``data.target`` means, or raise an error with advice on the header."""
    try:
        return finder.find(typed_name, "data.target")
    except ValueError as error:
        if cells.has_header:
            advice = ". If they look wrong, set data.header, data.delimiter or data.encoding" if cells.delimiter else ""
            raise ValueError(f"{error}{advice}") from None
        raise ValueError(
            f"data.target: the file seems to have no header. Give the target's position, "
            f"from 1 to {len(finder.names)}; or if its first row does hold the names, set data.header=true"
        ) from None


def _contradictions(roles: Roles, for_network: bool) -> list[str]:
    """Return an error message for each way in which the keys give columns roles that cannot go together."""
    target, group, time, dropped, categorical, numeric, texts = roles
    messages = []
    if len(texts) > 1 and for_network:
        messages.append("for a network, data.text takes one column")
    if clashing := texts & {target, group, time, *dropped, *categorical, *numeric}:
        messages.append(
            f"data.text lists {listed(clashing)}, which another data key names too; give each column one role"
        )
    if group is not None and time is not None:
        messages.append(
            "data.group and data.time cannot both be set; for both, split the file yourself and set data.test_path"
        )
    if target is not None and target in (group, time):
        messages.append(
            f"data.{'group' if target == group else 'time'} names the target, {target!r}; choose another column"
        )
    if target in dropped:
        messages.append(f"data.drop lists the target, {target!r}; remove it from that list")
    if both := categorical & numeric:
        messages.append(f"data.categorical and data.numeric both list {listed(both)}; keep each column in one of them")
    return messages


def find_roles(cells: Cells, target: str | None, options: DataOptions, for_network: bool, problems: Problems) -> Roles:
    """Look up the columns that the keys name, such as the target, the group and those to drop.

    A column that cannot be found, and keys that contradict each other, are added to ``problems``.
    """
    finder = ColumnFinder(cells.frame)

    def find(key: str, typed_name: str | None) -> str | None:
        return None if typed_name is None else problems.attempt(finder.find, typed_name, f"data.{key}")

    def find_all(key: str) -> set[str]:
        return {name for typed_name in getattr(options, key) if (name := find(key, typed_name)) is not None}

    roles = Roles(
        None if target is None else problems.attempt(_find_target, cells, finder, target),
        find("group", options.group),
        find("time", options.time),
        *map(find_all, ("drop", "categorical", "numeric", "text")),
    )
    for message in _contradictions(roles, for_network):
        problems.add(message)
    return roles
