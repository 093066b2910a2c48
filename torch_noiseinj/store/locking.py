"""The lock by which processes that share a folder take turns to write to it."""

import contextlib
import errno
import sys
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

LOCK_FILE = ".lock"
QUIET_SECONDS = 3  # how long a process waits for the lock before it tells the user why nothing happens
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait until no other process writes to the folder, and keep the others out until the block ends.

    It is a lock of the operating system, which frees it if its holder dies. A mere lock file would stay behind.
    """
    lock = FileLock(folder / LOCK_FILE, fallback_to_soft=False)
    try:
        try:
            lock.acquire(timeout=QUIET_SECONDS)
        except Timeout:
            print(f"Waiting for another process that is writing to {folder} ...", file=sys.stderr, flush=True)
            lock.acquire()
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        raise OSError(
            f"the file system of {folder} has no flock, without which jobs could overwrite each other's trials. "
            "Choose an out on another file system, or mount this one with locks (Lustre: -o flock; NFS: without nolock)"
        ) from error
    try:
        yield
    finally:
        lock.release()
