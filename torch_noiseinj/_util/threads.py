"""Dividing the cores among plain threads: for the tiles of a product, shares of the samples and whole trials.

BLAS's own threads keep spinning after a call, and would slow down every torch operation that follows. So BLAS gets one
thread wherever these run.
"""

import contextlib
import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, ThreadPoolExecutor, wait
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

_BLAS_SETTING = threading.Lock()
_worker = threading.local()  # in a thread of ``_torch_pool``, one of its ``stops`` is set once the work is not wanted


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def _one_blas_thread() -> Iterator[None]:
    if hasattr(_worker, "stops"):  # whoever made the pool has seen to it
        yield
    else:
        with _BLAS_SETTING, _blas().limit(limits=1):
            yield


def check_wanted() -> None:
    """Long work calls this now and then, since Ctrl-C reaches only the main thread."""
    if any(stop.is_set() for stop in getattr(_worker, "stops", ())):
        raise CancelledError


@contextlib.contextmanager
def _torch_pool(workers: int) -> Iterator[ThreadPoolExecutor]:
    """Each worker has its share of torch's threads. Leaving the context ends the work that still runs."""
    threads, stop, started = torch.get_num_threads(), threading.Event(), threading.Barrier(workers)
    stops = (*getattr(_worker, "stops", ()), stop)

    def start() -> None:
        _worker.stops = stops
        torch.get_num_threads()  # a thread's first call would overwrite the setting
        torch.set_num_threads(max(1, threads // workers))

    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, threads)
        pool = stack.enter_context(ThreadPoolExecutor(workers, initializer=start))
        stack.callback(stop.set)
        stack.callback(started.abort)
        list(pool.map(lambda _: started.wait(), range(workers)))
        torch.set_num_threads(threads)  # the last setting is also that of any thread that starts from now on
        yield pool


def in_parallel(work: Callable[[Item], Result], items: Sequence[Item], uses_torch: bool = False) -> list[Result]:
    """On as many threads as torch is set to use."""
    workers = min(torch.get_num_threads(), len(items))
    with _one_blas_thread():
        if workers <= 1:
            return [work(item) for item in items]
        with _torch_pool(workers) if uses_torch else ThreadPoolExecutor(workers) as pool:
            return list(pool.map(work, items))


def side_by_side(work: Callable[[Item], Result], items: Iterable[Item], workers: int) -> Generator[Result, None, None]:
    """The results as they finish. A worker takes an item when it is free."""
    if workers <= 1:
        yield from map(work, items)
        return
    waiting = iter(items)
    # Libraries in two threads can leave the warnings' filters mixed up.
    with warnings.catch_warnings(), _blas().limit(limits=1), _torch_pool(workers) as pool:
        running = {pool.submit(work, item) for item in itertools.islice(waiting, workers)}
        while running:
            finished, running = wait(running, return_when=FIRST_COMPLETED)
            for future in sorted(finished, key=lambda future: future.exception() is not None):  # failures last
                result = future.result()
                running |= {pool.submit(work, item) for item in itertools.islice(waiting, 1)}
                yield result
