"""The package's own exceptions and warnings. Bad input is a plain ``ValueError``."""

import json
import shlex
from typing import Any, NamedTuple


class Reading(NamedTuple):
    """One way to understand ambiguous data: when it is the right one, and the ``data`` keys that choose it."""

    condition: str  # the start of a sentence, such as "If the same ones will come again"
    keys: dict[str, Any]

    def for_command(self) -> str:
        """Return the keys as they are typed into a shell."""
        overrides = []
        for key, value in self.keys.items():
            is_list = isinstance(value, list)
            text = json.dumps(value, ensure_ascii=False, separators=(",", ":")) if is_list else value
            overrides.append(shlex.quote(f"data.{key}={text}"))
        return " ".join(overrides)

    def for_python(self) -> str:
        """Return the keys as an argument of ``compare``."""
        return f"data={json.dumps(self.keys, ensure_ascii=False)}"


class AmbiguousDataError(ValueError):
    """The data has several readings that give different results, and only the user knows which one is meant."""

    def __init__(self, finding: str, readings: list[Reading], in_python: bool = False) -> None:
        super().__init__(finding, readings, in_python)

    def for_python(self) -> "AmbiguousDataError":
        """Return the same question, with arguments of ``compare`` in place of the command's keys."""
        finding, readings, _ = self.args
        return AmbiguousDataError(finding, readings, True)

    def __str__(self) -> str:
        finding, readings, in_python = self.args
        advice = (
            f"{each.condition}, add {each.for_python() if in_python else each.for_command()}" for each in readings
        )
        return "\n  ".join([finding, *advice])


class NumericalError(RuntimeError):
    """A computation could not reach a trustworthy answer. The message says what to change."""


class NewerFormatError(ValueError):
    """A stored file holds something that this release does not know, so a newer release may have written it.

    Code that repairs or replaces damaged files must not do so for this error. ``where`` names the file, and ``what``
    says what is unknown in it.
    """

    def __init__(self, where: object, what: str) -> None:
        super().__init__(where, what)

    def __str__(self) -> str:
        where, what = self.args
        return (
            f"{where} has {what}, so it may be from a newer torch_noiseinj; upgrade the package to open it. The file "
            "was not changed"
        )


class TooLargeForMemoryError(MemoryError):
    """Work was refused before it began, because it cannot fit in memory. The message says what to lower."""


class NumericalWarning(UserWarning):
    """A computation needed more precision or more steps than it was given."""


class AssumptionWarning(UserWarning):
    """A setting lies outside the assumptions of the theory."""
