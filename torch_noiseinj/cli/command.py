"""The ``noiseinj`` command. It imports torch only once there is work to do, so that help and refusals come at once."""

import contextlib
import gc
import importlib
import os
import re
import sys
import warnings
from collections.abc import Collection
from pathlib import Path

import hydra
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from torch_noiseinj._util.printing import drop_unread_output, forgiving_output
from torch_noiseinj.cli import subcommands
from torch_noiseinj.cli.dead_jobs import waiting_for_all_jobs
from torch_noiseinj.cli.launches import FAILURE, MULTIRUN_FLAGS, SWEEP, Launches
from torch_noiseinj.config.files import CONF
from torch_noiseinj.config.mistyped import refuse_mistyped_keys, unknown_key
from torch_noiseinj.errors import NumericalError, TooLargeForMemoryError

_JOB_MODULE = "torch_noiseinj.cli.job"
_INTERRUPTED = 130  # the exit status by which shells report Ctrl-C


def _import_job_module() -> None:
    """Import the module that runs a job, and with it torch, while the garbage collector is paused.

    The libraries create about a million objects that stay for good. Freezing those spares the collector from walking
    over them, both now and at exit.
    """
    if _JOB_MODULE not in sys.modules:
        gc.disable()
        importlib.import_module(_JOB_MODULE)
        gc.freeze()
        gc.enable()


@forgiving_output()
def run_job(raw: DictConfig, unswept_keys: Collection[str] = ()) -> float:
    """Run one Hydra job with the configuration ``raw``, and return its best score.

    This imports ``cli.job`` only now, and then leaves the work to it. ``unswept_keys`` are the keys that the command
    sets to one value for all jobs.
    """
    _shorten_warnings()  # a launcher may have started another process, in which ``main`` has not run
    _import_job_module()
    return sys.modules[_JOB_MODULE].run_job(raw, unswept_keys)


@forgiving_output()
def _hydra(arguments: list[str]) -> None:
    """Run a command line of overrides through Hydra, as one job or a multirun, and then merge each sweep's results.

    If a job fails, the finished ones are still merged, and the error lists all jobs that failed.
    """
    flags = {argument for argument in arguments if argument.startswith("-")}
    has_only_known_keys = flags.issubset(MULTIRUN_FLAGS)  # any other flag may bring files of the user's
    if has_only_known_keys:
        refuse_mistyped_keys(arguments)
    unswept_keys: set[str] = set()
    if arguments not in (["--help"], ["-h"]):
        from torch_noiseinj.cli import bad_values, overrides  # they load the keys' declarations, which takes a moment

        arguments, unswept_keys = overrides.prepare(arguments)
        if has_only_known_keys and "torch" not in sys.modules:  # with torch, a caller may have registered more choices
            bad_values.refuse_bad_values(arguments)
        _import_job_module()
        from torch_noiseinj.cli.composition import register_configs

        register_configs({path.stem for path in CONF.glob("data/*.yaml")})

    def task(raw: DictConfig) -> float:
        return run_job(raw, unswept_keys)

    sys.argv[1:] = arguments
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, so that ``main`` can word them
    try:
        with waiting_for_all_jobs(arguments):
            hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")(task)()
    except Exception as error:
        if len(failures := Launches.take_notes(FAILURE)) > 1:
            error.add_note("\n  ".join([f"{len(failures)} jobs failed:", *failures]))
        with contextlib.suppress(ValueError, OSError):  # the job's error is the one to show
            _merge_sweeps()
        raise
    _merge_sweeps()


def _merge_sweeps() -> None:
    """Merge the jobs' results in each sweep folder to which the last multirun wrote."""
    for folder in map(Path, Launches.take_notes(SWEEP)):
        from torch_noiseinj.run.merge import merge

        merge([folder], folder)


def _hydra_message(error: Exception) -> str:
    """Return a short message for an error of Hydra's or OmegaConf's.

    For a mistyped key Hydra advises ``+key``, which would only hide the mistake. So that case gets the package's own
    message about unknown keys.
    """
    text = str(error).split("\nConfig search path")[0].strip()
    if match := re.match(r"Could not override '([^'/]+)'", text):
        return unknown_key(match[1])
    if match := re.search(r"Could not find 'teacher/([^']*\.[^']*)'", text):
        return f"to use a function as the teacher, set teacher=function teacher.function={match[1]}"
    return re.sub(r"\n\s+", " ", text.replace("\n\n", "\n"))


def _shorten_warnings() -> None:
    """Make Python print each warning as ``warning: message``, without its file and source line."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"


def _user_message(error: Exception) -> str | None:
    """Return what to tell the user about ``error``, or ``None`` if it looks like a bug and so needs its traceback."""
    if isinstance(error, TooLargeForMemoryError):
        return str(error)
    # On the CPU, torch raises a plain RuntimeError when the memory runs out.
    if isinstance(error, MemoryError) or re.search(r"out of memory|can't allocate memory", str(error)):
        detail = f" ({error})" if str(error) else ""
        return f"the memory ran out{detail}. Lower num_features, or use fewer samples by setting data.max_rows"
    return str(error) if isinstance(error, ValueError | NumericalError | OSError) else None


def main() -> None:
    """Run the ``noiseinj`` command on ``sys.argv``, and exit with a short message for any error that a user can fix.

    Set the environment variable ``NOISEINJ_TRACEBACK`` to see the traceback of such an error of the package's instead.
    """
    _shorten_warnings()
    arguments = sys.argv[1:]
    try:
        if arguments and arguments[0] in subcommands.SUBCOMMANDS:
            subcommands.run_subcommand(arguments)
        else:
            _hydra(arguments)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except BrokenPipeError:  # the output went to a program that has stopped reading, such as ``head``
        pass
    except (HydraException, OmegaConfBaseException) as error:
        sys.exit(f"error: {_hydra_message(error)}")
    except Exception as error:
        if (message := _user_message(error)) is None or os.environ.get("NOISEINJ_TRACEBACK"):
            raise
        sys.exit("\n  ".join([f"error: {message}", *getattr(error, "__notes__", ())]))
    finally:
        drop_unread_output()
