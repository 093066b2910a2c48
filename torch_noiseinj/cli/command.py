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
from torch_noiseinj.cli import overrides, subcommands
from torch_noiseinj.cli.dead_jobs import launcher_watch
from torch_noiseinj.cli.launches import FAILURE, SWEEP, Launches
from torch_noiseinj.config.declared import refuse_mistyped_keys, unknown_key
from torch_noiseinj.config.files import CONF
from torch_noiseinj.errors import NumericalError

_JOB = "torch_noiseinj.cli.job"


def _load() -> None:
    """The libraries make a million objects that stay, which the collector need not walk over, now or at the exit."""
    if _JOB not in sys.modules:
        gc.disable()
        importlib.import_module(_JOB)
        gc.freeze()
        gc.enable()


@forgiving_output()
def run_job(raw: DictConfig, fixed: Collection[str] = ()) -> float:
    """The Hydra task; see ``cli.job``."""
    _plain_warnings()  # a launcher may have started another process
    _load()
    return sys.modules[_JOB].run_job(raw, fixed)


@forgiving_output()
def _hydra(arguments: list[str]) -> None:
    asks_for_help = arguments in (["--help"], ["-h"])
    arguments, fixed = overrides.prepare(arguments)
    if all(each in overrides.MULTIRUN_FLAGS for each in arguments if each.startswith("-")):
        refuse_mistyped_keys(arguments)  # another flag may bring the user's own files
    if not asks_for_help:
        _load()
        from torch_noiseinj.cli.composition import register_configs

        register_configs({path.stem for path in CONF.glob("data/*.yaml")})

    def task(raw: DictConfig) -> float:
        return run_job(raw, fixed)

    sys.argv[1:] = arguments
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise, so that the message is ours to word
    try:
        with launcher_watch(arguments):
            hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")(task)()
    except Exception as error:
        if len(failures := Launches.take_notes(FAILURE)) > 1:
            error.add_note("\n  ".join([f"{len(failures)} jobs failed:", *failures]))
        with contextlib.suppress(ValueError, OSError):  # the job's error is the one to show
            _merge_sweeps()
        raise
    _merge_sweeps()


def _merge_sweeps() -> None:
    for folder in map(Path, Launches.take_notes(SWEEP)):
        from torch_noiseinj.run.merge import merge

        merge([folder], folder)


def _hydra_message(error: Exception) -> str:
    """Hydra advises ``+key`` for a mistyped key, which would only hide the mistake."""
    text = str(error).split("\nConfig search path")[0].strip()
    if key := re.match(r"Could not override '([^'/]+)'", text):
        return unknown_key(key[1])
    return re.sub(r"\n\s+", " ", text.replace("\n\n", "\n"))


def _plain_warnings() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"


def _is_out_of_memory(error: Exception) -> bool:
    """On the CPU, torch raises a plain ``RuntimeError`` for that."""
    return isinstance(error, MemoryError) or bool(re.search(r"out of memory|can't allocate memory", str(error)))


def _message(error: Exception) -> str | None:
    """What to tell the user; ``None`` for an error that is a fault of the program, and so needs its traceback."""
    if isinstance(error, MemoryError) and "are needed" in str(error):
        return str(error)
    if _is_out_of_memory(error):
        return f"the memory ran out{f' ({error})' if str(error) else ''}. Lower num_features, or set data.max_rows"
    return str(error) if isinstance(error, ValueError | NumericalError | OSError) else None


def main() -> None:
    _plain_warnings()
    arguments = sys.argv[1:]
    try:
        (subcommands.run_subcommand if arguments and arguments[0] in subcommands.NAMES else _hydra)(arguments)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader has seen enough
        pass
    except (HydraException, OmegaConfBaseException) as error:
        sys.exit(f"error: {_hydra_message(error)}")
    except Exception as error:
        if (message := _message(error)) is None or os.environ.get("NOISEINJ_TRACEBACK"):
            raise
        sys.exit("\n  ".join([f"error: {message}", *getattr(error, "__notes__", ())]))
    finally:
        drop_unread_output()
