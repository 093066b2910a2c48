"""Printing that cannot end a run, even if the output's encoding lacks a character or its pipe is closed."""

import contextlib
import contextvars
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

# Hydra prints a line that begins like this before it re-raises a job's error, which the command reports itself.
_HYDRA_ERROR_PREFACE = "Error executing job"
_IS_VERBOSE = contextvars.ContextVar("is_verbose", default=True)


class _ForgivingStream:
    """A wrapper of a text stream that escapes the characters which the stream cannot encode, and ignores I/O errors."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        """Write ``text``, escaping what cannot be encoded, and ignoring I/O errors. Drop Hydra's error preface."""
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        if not text.startswith(_HYDRA_ERROR_PREFACE):
            with contextlib.suppress(OSError):
                self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        """Flush the stream, and ignore an I/O error such as a closed pipe."""
        with contextlib.suppress(OSError):
            self._stream.flush()


@contextlib.contextmanager
def forgiving_output() -> Iterator[None]:
    """Wrap standard output and standard error in this block, so that printing to them cannot raise.

    Characters that their encoding lacks are escaped, and a closed pipe is ignored.
    """
    output: Any = sys.stdout and _ForgivingStream(sys.stdout)
    errors: Any = sys.stderr and _ForgivingStream(sys.stderr)
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        yield


def drop_unread_output() -> None:
    """Flush standard output and standard error, and redirect either to the null device if its pipe is closed.

    Otherwise Python would print an error at exit, when it flushes what is left.
    """
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextlib.contextmanager
def verbosity(verbose: bool) -> Iterator[None]:
    """Decide whether ``say`` and the progress bar print anything in this block."""
    token = _IS_VERBOSE.set(verbose)
    try:
        yield
    finally:
        _IS_VERBOSE.reset(token)


def is_verbose() -> bool:
    return _IS_VERBOSE.get()


def say(text: str) -> None:
    """Tell the user what a run does or has found, unless they asked for silence."""
    if is_verbose():
        print(text)


def warn(message: str) -> None:
    """Print a warning to standard error. If the user asked for silence, issue it as a Python warning instead."""
    if is_verbose():
        print(f"warning: {message}", file=sys.stderr)
    else:
        warnings.warn(message, stacklevel=2)
