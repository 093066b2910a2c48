"""Gathering what is wrong with a table, so that one refusal names all of it."""

from collections.abc import Callable
from typing import TypeVar

_MAX_SHOWN = 12  # problems in one error message

Value = TypeVar("Value")


class Problems:
    """Collects the error messages of several checks, to raise them together."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def attempt(self, function: Callable[..., Value], *arguments: object) -> Value | None:
        """Return ``function(*arguments)``. If that raises a ``ValueError``, keep its message and return ``None``."""
        try:
            return function(*arguments)
        except ValueError as error:
            self.messages.append(str(error))
            return None

    def raise_if_any(self) -> None:
        """Raise one ``ValueError`` that lists the problems so far, if there are any."""
        if len(self.messages) == 1:
            raise ValueError(self.messages[0])
        if self.messages:
            lines = [f"the table has {len(self.messages)} problems:", *self.messages[:_MAX_SHOWN]]
            if len(self.messages) > _MAX_SHOWN:
                lines.append(f"and {len(self.messages) - _MAX_SHOWN} more")
            raise ValueError("\n- ".join(lines))
