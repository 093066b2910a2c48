"""How much memory a device could give this process."""

import contextlib
from pathlib import Path

import psutil
import torch

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def _cgroup_limits() -> list[int]:
    """Those of a container or a Slurm job: of this process's group and of all above it, in versions 2 and 1."""
    limits = []
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers in ("", "memory"):
            group, file = Path(name.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
            for each in (group, *group.parents):
                with contextlib.suppress(OSError, ValueError):  # it is hidden, or says "max"
                    limits.append(int((CGROUPS / controllers / each / file).read_text()))
    return limits


def _process_limits() -> list[int]:
    """What is left under limits on the address space and the data, as ``ulimit -v`` or ``prlimit --as`` set them."""
    process = psutil.Process()
    if not hasattr(process, "rlimit"):  # it is only on Linux and FreeBSD
        return []
    used = process.memory_info()
    limits = (process.rlimit(psutil.RLIMIT_AS)[0], used.vms), (process.rlimit(psutil.RLIMIT_DATA)[0], used.data)
    return [max(limit - taken, 0) for limit, taken in limits if limit != psutil.RLIM_INFINITY]


def capacity(device: torch.device) -> int:
    """In bytes. On a GPU, what other processes hold does not count."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return min([psutil.virtual_memory().total, *_cgroup_limits(), *_process_limits()])


def check_memory(size: float, device: torch.device, what: str) -> None:
    """Refuse work of ``size`` bytes before it starts, if the device could never hold it."""
    total = capacity(device)
    if size > 0.9 * total:
        raise MemoryError(
            f"about {size / 1e9:,.1f} GB of memory are needed, but {device} has {total / 1e9:,.1f} GB: {what}"
        )
