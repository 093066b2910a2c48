"""Waiting for all jobs of a submitit launcher, also when one of them dies.

Hydra's launcher raises at the first job that leaves no result, while the others still run. It does not hand out its
jobs, so they are noted as submitit makes them.
"""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch_noiseinj.cli.overrides import is_multirun


def _has_result(job: Any) -> bool:
    try:
        job.results()  # which waits for it
    except RuntimeError:
        return False
    return True


@contextlib.contextmanager
def _waiting_for_all_jobs() -> Iterator[None]:
    """If a job dies in this block, wait for the others, and then raise a ``ChildProcessError`` that names the dead."""
    import submitit
    from submitit.core.utils import FailedSubmissionError, UncompletedJobError

    launched: list[tuple[Any, list[str]]] = []  # each job with its overrides
    submit = submitit.AutoExecutor.map_array

    def noted(executor: Any, task: Any, overrides: Any, *arguments: Any) -> Any:
        jobs = submit(executor, task, overrides, *arguments)
        launched.extend(zip(jobs, overrides, strict=True))
        return jobs

    try:
        with mock.patch.object(submitit.AutoExecutor, "map_array", noted):
            yield
    except FailedSubmissionError as error:
        raise ChildProcessError(f"Slurm did not take the jobs: {str(error).strip()}") from error
    except UncompletedJobError as error:
        print("A job has died. Waiting for the others ...", file=sys.stderr, flush=True)
        shared = set.intersection(*(set(overrides) for _, overrides in launched))
        lines = [
            f"{' '.join(each for each in overrides if each not in shared) or job.job_id}: see {job.paths.stderr}"
            for job, overrides in launched
            if not _has_result(job)
        ]
        summary = (
            f"{len(lines)} of {len(launched)} jobs died without a result, perhaps for lack of memory or time. The same "
            "command resumes from their finished trials:"
        )
        raise ChildProcessError("\n  ".join([summary, *lines])) from error
    except RuntimeError as error:
        if "srun" not in str(error) or launched:
            raise
        raise ChildProcessError(
            "the Slurm launcher needs Slurm's commands, but srun is not on the PATH. Run this where Slurm is "
            "installed, or try the sweep on this machine with hydra/launcher=local"
        ) from error


@contextlib.contextmanager
def launcher_watch(arguments: list[str]) -> Iterator[None]:
    """The block in which Hydra runs a command. Only a multirun can have jobs that die."""
    has_jobs = is_multirun(arguments) and importlib.util.find_spec("submitit") is not None
    with _waiting_for_all_jobs() if has_jobs else contextlib.nullcontext():
        yield
