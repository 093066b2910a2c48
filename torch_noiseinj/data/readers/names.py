"""Finding a column by the name that a user typed."""

import difflib
import re
import unicodedata
from collections.abc import Iterable


def fold(name: object) -> str:
    """A column's name without what people do not see or mind: case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).replace("_", " ").casefold().split()).lstrip("\ufeff")


def listed(names: Iterable[str], most: int = 8) -> str:
    names = list(names)
    shown = [repr(name[:30]) for name in names[:most]]
    return ", ".join([*shown, "..."] if len(names) > most else shown)


def by_position(position: int) -> str:
    """The name of a column in a file without a header. Positions count from 1."""
    return f"column {position}"


def as_position(name: str, columns: int) -> int | None:
    return int(name) if name.isascii() and name.isdecimal() and 1 <= int(name) <= columns else None


class Names:
    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._folded: dict[str, list[str]] = {}
        for name in self.names:
            self._folded.setdefault(fold(name), []).append(name)
        for name in self.names:
            if name.startswith("#"):  # NumPy writes its header as a comment
                self._folded.setdefault(fold(name[1:]), [name])
            elif unnamed := re.fullmatch(r"Unnamed: (\d+)", name):  # pandas counts from 0
                self._folded.setdefault(f"unnamed {int(unnamed[1]) + 1}", [name])

    def __contains__(self, name: str) -> bool:
        return fold(name) in self._folded

    def find(self, name: str, option: str, or_position: bool = True) -> str:
        """The column of that name, or else at that position."""
        matches = self._folded.get(fold(name), [])
        if name in matches:
            return name
        if len(matches) > 1:
            raise ValueError(f"{option}: {name!r} could be any of {matches}; give its exact name")
        if matches:
            return matches[0]
        if or_position and (position := as_position(name, len(self.names))):
            return self.names[position - 1]
        close = difflib.get_close_matches(name, self.names, 1)
        advice = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"{option}: there is no column {name!r}.{advice} The columns are {listed(self.names, 12)}")
