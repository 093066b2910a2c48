"""The benchmark's stopwatch."""

import time
from collections.abc import Callable
from typing import Any

import torch


def timed(work: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """Run ``work`` that many times. Return its shortest wall time in seconds, and its last result."""
    times = []
    for _ in range(repeats):
        time.sleep(0.2)  # lets the threads of the previous job go to sleep
        start = time.perf_counter()
        result = work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times), result
