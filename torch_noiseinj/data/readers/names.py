"""Finding a column by the name that a user typed, and naming things in messages."""

import contextlib
import difflib
import re
import unicodedata
from collections.abc import Iterable, Iterator

_SHOWN_CHARACTERS = 30  # of a name in a message
_SHOWN_COLUMNS = 12  # in the message for a column that does not exist


def normalize_name(name: object) -> str:
    """Return a column's name in the form in which names are compared.

    That form ignores case, Unicode variants, a byte-order mark, and whether words are joined by spaces or underscores.
    """
    return " ".join(unicodedata.normalize("NFKC", str(name)).replace("_", " ").casefold().split()).lstrip("\ufeff")


def listed(names: Iterable[str], most: int = 8) -> str:
    """Quote the first ``most`` names and join them with commas, for a message. Long names are cut short."""
    names = list(names)
    shown = [repr(name[:_SHOWN_CHARACTERS]) for name in names[:most]]
    return ", ".join([*shown, "..."] if len(names) > most else shown)


@contextlib.contextmanager
def errors_about(subject: str) -> Iterator[None]:
    """Begin the message of any ``ValueError`` in the block with its ``subject``, such as "the test part"."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{subject}: {error}") from None


def positional_name(position: int) -> str:
    """Return the name of a column in a file without a header. Positions count from 1."""
    return f"column {position}"


def as_position(name: str, columns: int) -> int | None:
    """Return ``name`` as a position from 1 to ``columns``, or ``None`` if it is not such a number."""
    return int(name) if name.isascii() and name.isdecimal() and 1 <= int(name) <= columns else None


class ColumnFinder:
    """Looks up the columns of a table by names that may differ in case and spacing."""

    def __init__(self, names: Iterable[str]) -> None:
        """Index the columns by their normalised names, and add second names for those that NumPy and pandas write.

        The column "# age" is also found as "age". The column "Unnamed: 0" is also found as "unnamed 1", which is this
        package's name for a first column without a name.
        """
        self.names = list(names)
        self._by_normal_name: dict[str, list[str]] = {}
        for name in self.names:
            self._by_normal_name.setdefault(normalize_name(name), []).append(name)
        for name in self.names:
            if name.startswith("#"):  # NumPy writes its header as a comment
                self._by_normal_name.setdefault(normalize_name(name[1:]), [name])
            elif unnamed := re.fullmatch(r"Unnamed: (\d+)", name):  # pandas counts from 0
                self._by_normal_name.setdefault(f"unnamed {int(unnamed[1]) + 1}", [name])

    def __contains__(self, name: str) -> bool:
        return normalize_name(name) in self._by_normal_name

    def find(self, name: str, asked_by: str, or_position: bool = True) -> str:
        """Return the table's own name for the column that ``name`` means, or raise an error that lists the columns.

        With ``or_position``, a ``name`` that matches no column may be a position from 1. ``asked_by`` begins the error
        message, and is usually the key that gave the name.
        """
        matches = self._by_normal_name.get(normalize_name(name), [])
        if name in matches:
            return name
        if len(matches) > 1:
            raise ValueError(f"{asked_by}: {name!r} could be any of {matches}; give its exact name")
        if matches:
            return matches[0]
        if or_position and (position := as_position(name, len(self.names))):
            return self.names[position - 1]
        close = difflib.get_close_matches(name, self.names, 1)
        advice = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(
            f"{asked_by}: there is no column {name!r}.{advice} The columns are {listed(self.names, _SHOWN_COLUMNS)}"
        )
