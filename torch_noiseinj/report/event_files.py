"""Keeping TensorBoard's event files up to date, with one file for each of its runs.

Its default loader holds every file open, and its other loader stalls if the file that it reads is deleted. So a report
appends to a run's file: a purge of what came before, the run's summaries, and a seal with their checksum.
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

_PURGE_STEP = -(10**9)
_OWN_FILES = "events.out.tfevents.0" + "[0-9]" * 9  # other writers put the time there, which starts with 1

Summaries = list[tuple[int, Summary]]  # with their steps


def _record(event: Event) -> bytes:
    """As TensorBoard's own writer frames it, whose checksum in pure Python would take most of a report's time."""

    def checked(part: bytes) -> bytes:
        crc = google_crc32c.value(part)
        return part + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    data = event.SerializeToString()
    return checked(struct.pack("<Q", len(data))) + checked(data)


def _seal(checksum: str) -> bytes:
    return _record(Event(wall_time=2e9, log_message={"message": checksum}))


def _sealed_with(path: Path) -> str | None:
    """The checksum at the end of a file; ``None`` if a kill cut it short, or it is from a release without seals."""
    size = len(_seal("0" * 8))
    with open(path, "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - size))
        tail = file.read()
    checksum = tail[-12:-4].decode("ascii", "replace")
    return checksum if tail == _seal(checksum) else None


def _update(folder: Path, summaries: Summaries) -> None:
    checksum = f"{google_crc32c.value(b''.join(b'%d' % n + each.SerializeToString() for n, each in summaries)):08x}"
    files, now = sorted(folder.glob(_OWN_FILES)), time.time()
    stored = _sealed_with(files[-1]) if files else None
    if stored == checksum:
        return
    events = (
        Event(wall_time=now, file_version="brain.Event:2"),
        Event(wall_time=now, step=_PURGE_STEP, session_log=SessionLog(status=SessionLog.START)),
        *(Event(wall_time=now, step=step, summary=each) for step, each in summaries),
    )
    contents = b"".join(map(_record, events)) + _seal(checksum)
    if stored is not None:
        with open(files[-1], "ab") as file:
            file.write(contents)
        return
    # TensorBoard reads files in the order of their names, and clocks differ between hosts.
    write_atomically(folder / f"events.out.tfevents.{int(files[-1].suffix[1:]) + 1 if files else 1:010d}", contents)
    for path in files[:-1]:  # a loader may still be reading the last
        path.unlink()


def write_runs(folder: Path, runs: dict[str, Summaries]) -> None:
    for path in list(folder.rglob(_OWN_FILES)):
        if path.parent.relative_to(folder).as_posix() not in runs:  # a run that this report no longer has
            path.unlink()
            with contextlib.suppress(OSError):
                path.parent.rmdir()
    for name, summaries in runs.items():
        _update(folder / name, summaries)
