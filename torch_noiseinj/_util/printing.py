"""Printing that cannot end a run, whatever the encoding of the output, and even if its reader has gone."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

_HYDRAS_PREFACE = "Error executing job"  # it prints this before it passes a job's error on


class _Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        if not text.startswith(_HYDRAS_PREFACE):
            with contextlib.suppress(OSError):
                self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()


@contextlib.contextmanager
def forgiving_output() -> Iterator[None]:
    output: Any = sys.stdout and _Forgiving(sys.stdout)
    errors: Any = sys.stderr and _Forgiving(sys.stderr)
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        yield


def drop_unread_output() -> None:
    """At the exit Python would complain of what is left for a closed pipe."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)
