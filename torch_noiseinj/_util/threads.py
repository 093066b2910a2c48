"""Dividing the cores among plain threads: for the tiles of a product, slices of the samples and whole trials.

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

from torch_noiseinj._util.memory import capacity

Item = TypeVar("Item")
Result = TypeVar("Result")

_SMALL_BYTES = 2**30  # a task that needs more has products large enough for all cores
_SHARE_OF_MEMORY = 0.25  # that the tasks may take together by their estimate, which is rough
_GPU_WORKERS = 4  # while one task's kernels run, the others make their data and launch theirs
_BLAS_SETTING = threading.Lock()
# A thread of ``_torch_pool`` has ``stops`` here: an event for its own pool and for each pool around that. One of them
# is set once its work is no longer wanted.
_worker = threading.local()


@functools.cache
def _blas() -> ThreadpoolController:
    """Return the controller of the thread counts of the BLAS libraries that are loaded."""
    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def _one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread within this context."""
    if hasattr(_worker, "stops"):  # this is a pool's worker, and whoever made the pool has set the limit already
        yield
    else:
        with _BLAS_SETTING, _blas().limit(limits=1):
            yield


def check_wanted() -> None:
    """Raise ``CancelledError`` in a worker thread whose pool has been stopped, as after Ctrl-C or a failure.

    Long work calls this now and then, since Ctrl-C reaches only the main thread.
    """
    if any(stop.is_set() for stop in getattr(_worker, "stops", ())):
        raise CancelledError


@contextlib.contextmanager
def _torch_pool(workers: int) -> Iterator[ThreadPoolExecutor]:
    """Give a pool of ``workers`` threads, among which torch's own threads are divided evenly.

    Leaving the context stops the work that still runs, at its next ``check_wanted``, and restores torch's setting.
    """
    threads = torch.get_num_threads()
    stop, started = threading.Event(), threading.Barrier(workers)
    stops = (*getattr(_worker, "stops", ()), stop)  # the workers also stop with any pool that this thread works for

    def set_up_worker() -> None:
        _worker.stops = stops
        torch.get_num_threads()  # torch sets a thread up at its first call, which would undo the next line
        torch.set_num_threads(max(1, threads // workers))

    # On leaving, these run in reverse: free the waiting workers, signal the stop, join the pool, and restore torch.
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, threads)
        pool = stack.enter_context(ThreadPoolExecutor(workers, initializer=set_up_worker))
        stack.callback(stop.set)
        stack.callback(started.abort)
        # Any new thread inherits the latest setting. So start all workers now, and then put the full number back.
        list(pool.map(lambda _: started.wait(), range(workers)))
        torch.set_num_threads(threads)
        yield pool


def in_parallel(work: Callable[[Item], Result], items: Sequence[Item], uses_torch: bool = False) -> list[Result]:
    """Return ``work(item)`` for each item, in order, computed on as many threads as torch is set to use.

    Set ``uses_torch`` if the work calls torch, so that each worker gets only its part of torch's threads.
    """
    workers = min(torch.get_num_threads(), len(items))
    with _one_blas_thread():
        if workers <= 1:
            return [work(item) for item in items]
        with _torch_pool(workers) if uses_torch else ThreadPoolExecutor(workers) as pool:
            return list(pool.map(work, items))


def workers_for(device: torch.device, has_user_code: bool, task_bytes: float, tasks: int) -> int:
    """Return how many of the ``tasks``, such as trials, to run at once if each needs about ``task_bytes``.

    Tasks that use a user's own code run one at a time, since it may not be safe in threads.
    """
    if has_user_code or (device.type == "cpu" and task_bytes > _SMALL_BYTES):
        return 1
    most = min(tasks, torch.get_num_threads(), int(_SHARE_OF_MEMORY * capacity(device) / task_bytes))
    return most if device.type == "cpu" else min(most, _GPU_WORKERS)


def side_by_side(work: Callable[[Item], Result], items: Iterable[Item], workers: int) -> Generator[Result, None, None]:
    """Yield ``work(item)`` for each item in the order of finishing, computed on that many threads.

    The next item is taken from ``items`` only when a worker is free. A failure stops the other workers.
    """
    if workers <= 1:
        yield from map(work, items)
        return
    waiting = iter(items)
    # Libraries that change the warning filters in two threads at once can leave them mixed up, so they are restored.
    with warnings.catch_warnings(), _blas().limit(limits=1), _torch_pool(workers) as pool:
        running = {pool.submit(work, item) for item in itertools.islice(waiting, workers)}
        while running:
            finished, running = wait(running, return_when=FIRST_COMPLETED)
            for future in sorted(finished, key=lambda future: future.exception() is not None):  # failures last
                result = future.result()
                running |= {pool.submit(work, item) for item in itertools.islice(waiting, 1)}
                yield result


@contextlib.contextmanager
def meanwhile(work: Callable[[], Result], in_a_thread: bool) -> Iterator[Callable[[], Result]]:
    """Give a function that returns the result of ``work``, which is done only once.

    With ``in_a_thread``, the work runs while the block does, and that function waits for it. Otherwise the work is done
    when it is first asked for.
    """
    if not in_a_thread:
        yield functools.cache(work)
        return
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(work).result
