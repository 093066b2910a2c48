"""One job of Hydra's: its folder in a sweep, its GPU, the keys that it inherits, and its run."""

import contextlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from torch_noiseinj._util.printing import warn
from torch_noiseinj._util.schema import Tree
from torch_noiseinj.cli import overrides
from torch_noiseinj.cli.composition import given_keys
from torch_noiseinj.cli.launches import FAILURE, SWEEP, leave_note
from torch_noiseinj.config.files import CONF
from torch_noiseinj.run.experiment import run
from torch_noiseinj.store.configuration import Config, parse_config
from torch_noiseinj.store.naming import RUNS
from torch_noiseinj.store.resume import resumed


def run_job(raw: DictConfig, fixed: Collection[str] = ()) -> float:
    """Return the best score, for sweepers.

    In a multirun, the overrides whose keys are not among the ``fixed`` name the job's own folder.
    """
    tree: Any = OmegaConf.to_container(raw, resolve=True, throw_on_missing=True)
    if not HydraConfig.initialized():
        return run(parse_config(tree))
    job = HydraConfig.get()
    runs = RUNS
    if job.job.chdir and job.mode != RunMode.MULTIRUN:  # it moves what a single run writes, but not what it reads
        runs, tree["out"] = RUNS.absolute(), tree.get("out") and str(Path(str(tree["out"])).expanduser().absolute())
    with contextlib.chdir(job.runtime.cwd if job.job.chdir else "."):
        if job.mode == RunMode.MULTIRUN:
            return _run_in_sweep(tree, job, fixed)
        if job.runtime.choices["hydra/launcher"] != "basic":
            raise ValueError("hydra/launcher works only in a multirun; add -m")
        return run(_config(tree, job, fixed, None), _choices(job), runs)


def _run_in_sweep(tree: Tree, job: HydraConf, fixed: Collection[str]) -> float:
    out = None if tree.get("out") is None else str(tree["out"])
    sweep, name = overrides.sweep_folder(list(job.overrides.task), fixed, out)
    try:
        if name:
            tree["out"] = str(sweep / name)
            leave_note(Path(job.runtime.output_dir), SWEEP, str(sweep))
        config = _config(tree, job, fixed, sweep if name else None)
        if job.runtime.choices["hydra/launcher"] in overrides.JOBLIB and config.schedule.device in ("auto", "cuda"):
            take_gpu(job.job.num)
        is_search = job.runtime.choices["hydra/sweeper"] != "basic"
        if is_search and job.job.num == 0 and config.teacher is None and config.reporting.objective == "test":
            warn("with objective=test the sweeper chooses by the test part, so its best score is too good")
        return run(config, _choices(job))
    except Exception as error:
        error.add_note(f"in the job {name or job.job.num}")
        with contextlib.suppress(OSError):
            leave_note(Path(job.runtime.output_dir), FAILURE, f"{name or job.job.num}: {error}")
        raise


def _config(tree: Tree, job: HydraConf, fixed: Collection[str], sweep: Path | None) -> Config:
    if _has_our_defaults(job):
        given, groups = list(job.overrides.task), set(job.runtime.choices)
        sweeps_files = not groups.isdisjoint(overrides.swept_keys(given, fixed))
        tree = resumed(tree, lambda: given_keys(given, groups), None if sweeps_files else sweep)
    return parse_config(tree)


def _choices(job: HydraConf) -> dict[str, str]:
    """The files that it chose. ``teacher`` and ``data`` show in keys of their own."""
    chosen = {group: name for group, name in job.runtime.choices.items() if not group.startswith("hydra/")}
    return {
        group: str(name) for group, name in chosen.items() if name and group not in ("teacher", "data", "registered")
    }


def take_gpu(job_number: int) -> None:
    """Jobs on one machine take its GPUs in turn."""
    if torch.cuda.is_available():
        torch.cuda.set_device(job_number % torch.cuda.device_count())


def _has_our_defaults(job: HydraConf) -> bool:
    """A user's own primary file, from --config-name or --config-path, sets every key."""
    folders = [Path(source.path) for source in job.runtime.config_sources if source.provider == "main"]
    return job.job.config_name == "config" and folders == [CONF]
