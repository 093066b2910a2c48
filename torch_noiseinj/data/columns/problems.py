"""Gathering what is wrong with a table, so that one refusal names all of it."""

from collections.abc import Callable
from typing import TypeVar

_MOST_SHOWN = 12

Value = TypeVar("Value")


class Problems:
    def __init__(self) -> None:
        self.messages: list[str] = []

    def add(self, message: str) -> None:
        self.messages.append(message)

    def attempt(self, work: Callable[..., Value], *arguments: object) -> Value | None:
        """The result of the work; or ``None`` if it raises a ``ValueError``, whose message is kept."""
        try:
            return work(*arguments)
        except ValueError as error:
            self.add(str(error))
            return None

    def check(self) -> None:
        """Raise all problems so far as one error."""
        if len(self.messages) == 1:
            raise ValueError(self.messages[0])
        if self.messages:
            lines = [f"the table has {len(self.messages)} problems:", *self.messages[:_MOST_SHOWN]]
            if len(self.messages) > _MOST_SHOWN:
                lines.append(f"and {len(self.messages) - _MOST_SHOWN} more")
            raise ValueError("\n- ".join(lines))
