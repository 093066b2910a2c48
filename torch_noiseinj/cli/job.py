"""Running one Hydra job: choosing its folder and its GPU, and filling in its keys from a stored run."""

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
from torch_noiseinj._util.trees import Tree, flatten
from torch_noiseinj.cli import overrides
from torch_noiseinj.cli.composition import given_keys
from torch_noiseinj.cli.launches import FAILURE, SWEEP, leave_note
from torch_noiseinj.config.files import CONF
from torch_noiseinj.run.experiment import run
from torch_noiseinj.store.configuration import Config, parse_config
from torch_noiseinj.store.identity import warn_of_keys_without_effect
from torch_noiseinj.store.naming import RUNS
from torch_noiseinj.store.panels import with_own_panel_keys
from torch_noiseinj.store.records import SWEEPER
from torch_noiseinj.store.resume import resumed


def run_job(raw: DictConfig, unswept_keys: Collection[str] = ()) -> float:
    """Run the experiment that the configuration ``raw`` describes, and return its best score, which sweepers use.

    ``unswept_keys`` are the keys that the command sets to one value for all jobs. In a multirun, the other overrides
    name this job's folder.
    """
    tree: Any = OmegaConf.to_container(raw, resolve=True, throw_on_missing=True)
    if not HydraConfig.initialized():
        return run(parse_config(tree))
    job = HydraConfig.get()
    runs_folder = RUNS
    if job.job.chdir and job.mode != RunMode.MULTIRUN:
        # With hydra.job.chdir, a single run writes below the folder that Hydra has changed to, but still reads its
        # inputs from where the command was typed. So fix the paths of the outputs before changing back.
        runs_folder = RUNS.absolute()
        if tree.get("out"):
            tree["out"] = str(Path(str(tree["out"])).expanduser().absolute())
    with contextlib.chdir(job.runtime.cwd if job.job.chdir else "."):
        if job.mode == RunMode.MULTIRUN:
            return _run_in_sweep(tree, job, unswept_keys)
        if job.runtime.choices["hydra/launcher"] != "basic":
            raise ValueError(
                "hydra/launcher works only in a multirun; add -m to the command, or leave the launcher out"
            )
        config = _resumed_config(tree, job, unswept_keys, sweep=None)
        typed_keys = {key for key in unswept_keys if key not in job.runtime.choices and not key.startswith("hydra")}
        warn_of_keys_without_effect(config, sorted(typed_keys & flatten(tree).keys()))
        return run(config, _chosen_files(job), runs_folder)


def _run_in_sweep(tree: Tree, job: HydraConf, unswept_keys: Collection[str]) -> float:
    """Run one job of a multirun in its own folder of the sweep, and return its best score.

    It leaves notes for the main process: where the sweep is, so that it gets merged, and the error if the job fails.
    """
    out = None if tree.get("out") is None else str(tree["out"])
    sweep, job_name = overrides.sweep_folder(list(job.overrides.task), unswept_keys, out)
    try:
        if job_name:
            tree["out"] = str(sweep / job_name)
            leave_note(Path(job.runtime.output_dir), SWEEP, str(sweep))
        config = _resumed_config(tree, job, unswept_keys, sweep if job_name else None)
        uses_joblib = job.runtime.choices["hydra/launcher"] in overrides.JOBLIB_LAUNCHERS
        if uses_joblib and config.schedule.device in ("auto", "cuda"):
            take_gpu(job.job.num)
        if job.job.num == 0:
            _warn_of_search_on_test_part(config, job)
        return run(config, _chosen_files(job))
    except Exception as error:
        label = job_name or job.job.num
        error.add_note(f"in the job {label}")
        with contextlib.suppress(OSError):
            leave_note(Path(job.runtime.output_dir), FAILURE, f"{label}: {error}")
        raise


def _is_search(job: HydraConf) -> bool:
    """Whether a sweeper such as Optuna chooses the jobs, rather than Hydra's basic one."""
    return job.mode == RunMode.MULTIRUN and job.runtime.choices[SWEEPER] != "basic"


def _warn_of_search_on_test_part(config: Config, job: HydraConf) -> None:
    """Warn if a sweeper such as Optuna chooses settings by their test score on real data, which biases that score."""
    if _is_search(job) and not config.is_synthetic and config.reporting.objective == "test":
        warn(
            "with objective=test the sweeper chooses by the test part, so the best score that it finds is too "
            "optimistic. With objective=estimated it chooses by cross-validation"
        )


def _resumed_config(tree: Tree, job: HydraConf, unswept_keys: Collection[str], sweep: Path | None) -> Config:
    """Validate a job's configuration, after taking the keys that its command left out from a run stored in ``out``.

    Nothing is taken over if the user brought a primary configuration file. ``sweep`` is a multirun's folder.
    """
    job_overrides, groups = list(job.overrides.task), set(job.runtime.choices)
    if _uses_packaged_config(job):
        # Jobs that differ in a whole file, such as experiment=a,b, are not expected to resemble each other.
        sweeps_over_files = not groups.isdisjoint(overrides.swept_keys(job_overrides, unswept_keys))
        tree = resumed(tree, lambda: given_keys(job_overrides, groups), None if sweeps_over_files else sweep)
    typed_keys = overrides.swept_keys(job_overrides, unswept_keys=())  # swept or not
    return parse_config(with_own_panel_keys(tree, typed_keys))


def _chosen_files(job: HydraConf) -> dict[str, str]:
    """Return the file that the job chose in each config group, such as {"experiment": "verdict"}.

    ``teacher`` and ``data`` are left out, since their choice shows in their keys. Of Hydra's own groups, only a
    sweeper that searches is kept.
    """
    sweeper = {SWEEPER: str(job.runtime.choices[SWEEPER])} if _is_search(job) else {}
    return sweeper | {
        group: str(name)
        for group, name in job.runtime.choices.items()
        if name and not group.startswith("hydra/") and group not in ("teacher", "data", "registered")
    }


def take_gpu(job_number: int) -> None:
    """Set this process's current GPU by its job's number, so that the jobs on one machine take the GPUs in turn."""
    if torch.cuda.is_available():
        torch.cuda.set_device(job_number % torch.cuda.device_count())


def _uses_packaged_config(job: HydraConf) -> bool:
    """Return whether the job starts from the package's config.yaml, and not from --config-name or --config-path."""
    folders = [Path(source.path) for source in job.runtime.config_sources if source.provider == "main"]
    return job.job.config_name == "config" and folders == [CONF]
