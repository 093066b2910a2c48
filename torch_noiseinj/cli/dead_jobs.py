"""Waiting for all jobs of a submitit launcher, even when one of them dies.

Hydra's launcher raises at the first job that leaves no result, while the others still run. It does not expose its jobs,
so they are recorded here as submitit creates them.
"""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch_noiseinj.cli.launches import is_multirun


def _has_result(job: Any) -> bool:
    """Wait for a submitit ``job`` to end, and return whether it left a result."""
    try:
        job.results()  # this blocks until the job has ended
    except RuntimeError:
        return False
    return True


def _report_of_dead_jobs(launched: list[tuple[Any, list[str]]]) -> str:
    """Wait for all ``launched`` jobs, each listed with its overrides, and return a message about those that died.

    It names each dead job by the overrides that set it apart from the others, and gives the path of its log.
    """
    shared = set.intersection(*(set(overrides) for _, overrides in launched))
    lines = []
    for job, overrides in launched:
        if not _has_result(job):
            name = " ".join(override for override in overrides if override not in shared) or job.job_id
            lines.append(f"{name}: see {job.paths.stderr}")
    summary = (
        f"{len(lines)} of {len(launched)} jobs died without a result, perhaps for lack of memory or time. Run the same "
        "command again to resume from their finished trials. The dead jobs and their logs are:"
    )
    return "\n  ".join([summary, *lines])


@contextlib.contextmanager
def waiting_for_all_jobs(arguments: list[str]) -> Iterator[None]:
    """Turn the failures of submitit in this block into a ``ChildProcessError`` with a plain message.

    If a job dies, this first waits for the other jobs, and then names all the dead ones. It also explains a refused
    submission, and a machine without Slurm. It does nothing unless the command line ``arguments`` ask for a multirun
    and submitit is installed.
    """
    if not is_multirun(arguments) or importlib.util.find_spec("submitit") is None:
        yield
        return
    import submitit
    from submitit.core.utils import FailedSubmissionError, UncompletedJobError

    launched: list[tuple[Any, list[str]]] = []  # each job with its overrides
    submit = submitit.AutoExecutor.map_array

    def submit_and_record(executor: Any, task: Any, overrides: Any, *more: Any) -> Any:
        """Submit jobs as submitit's ``map_array`` does, and record each with its overrides in ``launched``."""
        jobs = submit(executor, task, overrides, *more)
        launched.extend(zip(jobs, overrides, strict=True))
        return jobs

    try:
        with mock.patch.object(submitit.AutoExecutor, "map_array", submit_and_record):
            yield
    except FailedSubmissionError as error:
        raise ChildProcessError(f"Slurm did not take the jobs that were submitted: {str(error).strip()}") from error
    except UncompletedJobError as error:
        print("A job has died. Waiting for the other jobs to finish ...", file=sys.stderr, flush=True)
        raise ChildProcessError(_report_of_dead_jobs(launched)) from error
    except RuntimeError as error:
        if "srun" not in str(error) or launched:
            raise
        raise ChildProcessError(
            "the Slurm launcher needs Slurm's commands, but srun is not on the PATH. Run this where Slurm is "
            "installed, or try the sweep on this machine with hydra/launcher=local"
        ) from error
