"""How much memory a device could give this process, and handing back what it no longer uses."""

import contextlib
import ctypes
import platform
from pathlib import Path

import psutil
import torch

from torch_noiseinj.errors import TooLargeForMemoryError

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")  # lists the control groups that this process belongs to
_USABLE_SHARE = 0.9  # of a device's capacity; larger work is refused
_MOST_UNTRIMMED_BYTES = 2**27


def _cgroup_limits() -> list[int]:
    """Return the memory limits, in bytes, of this process's Linux control group and of all the groups above it.

    Containers and Slurm jobs are limited in this way. Both version 1 and version 2 of cgroups are read.
    """
    if not MEMBERSHIP.exists():
        return []
    limits = []
    for line in MEMBERSHIP.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers not in ("", "memory"):  # version 2 names no controller
            continue
        limit_file = "memory.limit_in_bytes" if controllers else "memory.max"
        own_group = Path(name.lstrip("/"))
        for group in (own_group, *own_group.parents):
            with contextlib.suppress(OSError, ValueError):  # the file is hidden, or says "max" for no limit
                limits.append(int((CGROUPS / controllers / group / limit_file).read_text()))
    return limits


def _process_limits() -> list[int]:
    """Return the bytes that are left under this process's limits on its address space and on its data.

    Commands such as ``ulimit -v`` set these limits. The list is empty if there are none.
    """
    process = psutil.Process()
    if not hasattr(process, "rlimit"):  # psutil has it only on Linux and FreeBSD
        return []
    usage = process.memory_info()
    limits_and_usage = (
        (process.rlimit(psutil.RLIMIT_AS)[0], usage.vms),
        (process.rlimit(psutil.RLIMIT_DATA)[0], usage.data),
    )
    return [max(limit - used, 0) for limit, used in limits_and_usage if limit != psutil.RLIM_INFINITY]


def capacity(device: torch.device) -> int:
    """Return the most bytes that this process could use on ``device``.

    On a GPU, that is the free memory plus what torch has already reserved. On the CPU, it is the machine's total
    memory, or the limit of the container, job or process if that is lower.
    """
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return min([psutil.virtual_memory().total, *_cgroup_limits(), *_process_limits()])


def check_memory(size: float, device: torch.device, advice: str) -> None:
    """Refuse work of ``size`` bytes before it starts, if ``device`` could never hold it.

    ``advice`` ends the message, and says what the user can change.
    """
    total = capacity(device)
    if size > _USABLE_SHARE * total:
        raise TooLargeForMemoryError(
            f"about {size / 1e9:,.1f} GB of memory are needed, but {device} has {total / 1e9:,.1f} GB: {advice}"
        )


class HeapTrimmer:
    """Hands freed memory back to the system, whenever it is called after the process has grown by some amount.

    A pass over large inputs frees each block of them, and keeps a small result. With glibc's allocator, those results
    lie between the freed blocks, which it then can neither reuse for aligned tensors nor return. The process would
    grow as if it held all the inputs.
    """

    def __init__(self) -> None:
        self._least_resident_bytes = 0  # since the last trim

    def __call__(self) -> None:
        """Trim the heap if the process's memory has grown far above its lowest value since the last trim."""
        process = psutil.Process()
        resident_bytes = process.memory_info().rss
        self._least_resident_bytes = min(self._least_resident_bytes, resident_bytes)
        if resident_bytes > self._least_resident_bytes + _MOST_UNTRIMMED_BYTES and platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
            self._least_resident_bytes = process.memory_info().rss


trim_heap = HeapTrimmer()
