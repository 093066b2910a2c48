"""Keeping TensorBoard's event files up to date, with one file for each of its runs.

TensorBoard's default loader holds every file open, and its other loader stalls if the file that it reads is deleted. So
a report appends to a run's file: an event that purges what came before, the run's summaries, and a *seal*, which is a
last event with their checksum.
"""

import contextlib
import os
import struct
import time
from pathlib import Path

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary

from torch_noiseinj._util.files import write_atomically

_PURGE_STEP = -(10**9)  # TensorBoard forgets everything from this step on, and steps can be negative
_OWN_FILES = "events.out.tfevents.0" + "[0-9]" * 9  # other writers put the time there, which starts with 1
_CRC_MASK = 0xA282EAD8  # the TFRecord format adds this to each rotated checksum
_CRC_BYTES = 4
_CHECKSUM_DIGITS = 8
_SEAL_TIME = 2e9  # a fixed time, so that the same checksum always gives the same seal

Summaries = list[tuple[int, Summary]]  # with their steps


def _with_crc(part: bytes) -> bytes:
    """Return the bytes followed by their checksum, as the TFRecord format has it."""
    crc = google_crc32c.value(part)
    return part + struct.pack("<I", ((crc >> 15 | crc << 17) + _CRC_MASK) % 2**32)


def _framed(event: Event) -> bytes:
    """Return an event as it stands in an event file: its length and its contents, each with a checksum.

    TensorBoard's own writer does the same, but its checksum in pure Python would take most of a report's time.
    """
    contents = event.SerializeToString()
    return _with_crc(struct.pack("<Q", len(contents))) + _with_crc(contents)


def _seal(checksum: str) -> bytes:
    """Return the event that ends each report in a file, and that holds the checksum of the report's summaries."""
    return _framed(Event(wall_time=_SEAL_TIME, log_message={"message": checksum}))


def _stored_checksum(path: Path) -> str | None:
    """Return the checksum in the seal at the end of an event file.

    Return ``None`` if there is no seal, because a kill cut the file short or an earlier release wrote it.
    """
    seal_size = len(_seal("0" * _CHECKSUM_DIGITS))
    with open(path, "rb") as file:
        file_size = file.seek(0, os.SEEK_END)
        file.seek(max(0, file_size - seal_size))
        tail = file.read()
    checksum = tail[-_CRC_BYTES - _CHECKSUM_DIGITS : -_CRC_BYTES].decode("ascii", "replace")
    return checksum if tail == _seal(checksum) else None


def _checksum(summaries: Summaries) -> str:
    """Return a checksum of the summaries and their steps, as hexadecimal digits."""
    contents = b"".join(b"%d" % step + summary.SerializeToString() for step, summary in summaries)
    return f"{google_crc32c.value(contents):0{_CHECKSUM_DIGITS}x}"


def _replacement_events(summaries: Summaries) -> bytes:
    """Return the events that make TensorBoard forget what a run showed so far, and show these summaries instead."""
    now = time.time()
    events = (
        Event(wall_time=now, file_version="brain.Event:2"),
        Event(wall_time=now, step=_PURGE_STEP, session_log=SessionLog(status=SessionLog.START)),
        *(Event(wall_time=now, step=step, summary=summary) for step, summary in summaries),
    )
    return b"".join(map(_framed, events))


def _update_run(folder: Path, summaries: Summaries) -> None:
    """Make the TensorBoard run in ``folder`` show these summaries, unless it already does.

    They are appended to the run's newest file if that ends with a seal, the event that holds the last report's
    checksum. A file without a seal may have been cut short, so they then go into a new file.
    """
    checksum, files = _checksum(summaries), sorted(folder.glob(_OWN_FILES))
    stored_checksum = _stored_checksum(files[-1]) if files else None
    if stored_checksum == checksum:
        return
    contents = _replacement_events(summaries) + _seal(checksum)
    if stored_checksum is not None:
        with open(files[-1], "ab") as file:
            file.write(contents)
        return
    # Files are numbered, not dated: TensorBoard reads them in order of name, and clocks differ between hosts.
    number = int(files[-1].suffix[1:]) + 1 if files else 1
    write_atomically(folder / f"events.out.tfevents.{number:010d}", contents)
    for path in files[:-1]:  # a loader may still be reading the last
        path.unlink()


def write_runs(folder: Path, runs: dict[str, Summaries]) -> None:
    """Make ``folder`` hold exactly these TensorBoard runs, given by name. Other writers' event files are left alone."""
    for path in list(folder.rglob(_OWN_FILES)):
        if path.parent.relative_to(folder).as_posix() not in runs:
            path.unlink()
            with contextlib.suppress(OSError):
                path.parent.rmdir()
    for name, summaries in runs.items():
        _update_run(folder / name, summaries)
