"""Finding the runs of a sweep, and the keys in which they differ. Their records tell; a folder's name need not."""

from pathlib import Path
from typing import Any

from torch_noiseinj.augment import AUGMENTATIONS, METHODS
from torch_noiseinj.experiment.config import parse_config
from torch_noiseinj.experiment.folder.identity import Identity, identity
from torch_noiseinj.experiment.folder.outputs import warn
from torch_noiseinj.experiment.folder.resume import PLACE
from torch_noiseinj.experiment.folder.store import Store
from torch_noiseinj.experiment.records import RunRecord
from torch_noiseinj.experiment.run import stored_results
from torch_noiseinj.experiment.sweep.pool import Job, Keys, Sweep
from torch_noiseinj.grouping import group_by
from torch_noiseinj.schema import flatten

_DIGEST = "data.digest"
_OUTDATED = "outdated"  # trials of an earlier procedure are never pooled with today's
_ONLY_WHERE_USED = (*AUGMENTATIONS, "tuning", "fingerprints")  # a run leaves out those of methods that it lacks
_WITHOUT_IDENTITY = ("custom", "network", "pretrained", "metric")  # these act even so
_DATA = ("data", "teacher", "input_dim", "test_samples", "metric")
_SAME_SAMPLES = ("data.scaling", "data.drop", "data.categorical", "data.numeric", "data.text", "data.image_size")


def is_run(folder: Path) -> bool:
    return (folder / "run.json").exists()


def _jobs_in(folder: Path) -> list[Path]:
    """A job that failed has only its lock."""
    return sorted({path.parent for name in ("run.json", ".lock") for path in folder.glob(f"*/{name}")})


def is_one_run(folders: list[Path]) -> bool:
    return len(folders) == 1 and (is_run(folders[0]) or not _jobs_in(folders[0]))


def _is_under(key: str, groups: Any) -> bool:
    return any(key == group or key.startswith(f"{group}.") for group in groups)


def _cell(value: Any) -> Any:
    """A list of one value is that value."""
    if isinstance(value, list):
        return _cell(value[0]) if len(value) == 1 else f"[{','.join(str(_cell(each)) for each in value)}]"
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return int(value)
    return "null" if value is None else value


def _keys(run: RunRecord) -> Keys:
    flat = run.choices | flatten(run.config) | {_DIGEST: run.data.digest, _OUTDATED: run.is_outdated}
    return {key: _cell(value) for key, value in flat.items() if key not in PLACE}


def _differing(jobs: list[Keys]) -> list[str]:
    def count(key: str) -> int:
        return len({keys.get(key) for keys in jobs} - ({None} if _is_under(key, _ONLY_WHERE_USED) else set()))

    return [key for key in dict.fromkeys(key for keys in jobs for key in keys) if count(key) > 1]


def _order(value: Any) -> tuple[float, float, str]:
    """Numbers ascend, and plain ridge is the first method: the others are compared with the first value."""
    if isinstance(value, int | float):
        return 0, value, ""
    return 1, METHODS.index(value) if value in METHODS else len(METHODS), str(value)


def _read(folders: list[Path], skips_own: bool) -> list[Job]:
    jobs = {}
    for folder in folders:
        is_sweep = skips_own or not is_one_run([folder])
        for path in _jobs_in(folder) if is_sweep else [folder]:
            store = Store(path)
            record = store.run() if is_sweep else store.load()
            if record is None:
                if not (path / "jobs.csv").exists():  # a merged result is no job
                    warn(f"{path} has no finished trial, so it is left out")
                continue
            results = stored_results(store, record)
            jobs[path.resolve()] = Job(str(path), _keys(results.run), results)
    if not jobs:
        raise ValueError(f"there is no finished run in {', '.join(map(str, folders)) or 'an empty list of folders'}")
    return list(jobs.values())


def read_sweep(folders: list[Path], skips_own: bool = False) -> Sweep:
    """Each folder is a run or a sweep. With ``skips_own``, one that is both counts as the sweep."""
    jobs = _read(folders, skips_own)
    runs = [job.results.run for job in jobs]
    identities = [identity(parse_config(run.config), run.data.digest) for run in runs]
    listed = {key for each in identities for key in Identity({}, each.lists).keys}
    acting = {*_WITHOUT_IDENTITY, *(key for each in identities for key in each.keys)} - {"seed"}

    differing = _differing([job.keys for job in jobs])
    hashes = [key for key in differing if _is_under(key, (_DIGEST, _OUTDATED, "fingerprints"))]
    swept = [key for key in differing if key not in hashes]
    acting |= {"data"} if _DIGEST in hashes else set()
    effective = [key for key in swept if _is_under(key, acting)]
    variant_keys = [key for key in effective if not _is_under(key, listed)]
    # Other contents under the same keys, as after a file or a network has changed, must not be averaged.
    alike = group_by([job.keys for job in jobs], lambda keys: tuple(map(keys.get, variant_keys))).values()
    unexplained = list(dict.fromkeys(key for group in alike for key in _differing(group) if key in hashes))
    swept, effective, variant_keys = swept + unexplained, effective + unexplained, variant_keys + unexplained

    jobs = [job._replace(keys={key: job.keys.get(key) for key in swept}) for job in jobs]
    jobs.sort(key=lambda job: [_order(value) for value in job.keys.values()])

    def partition(key: str) -> tuple[int, ...]:
        values = [job.keys[key] for job in jobs]
        return tuple(map(values.index, values))

    data_keys = [key for key in variant_keys if _is_under(key, _DATA) and key not in _SAME_SAMPLES]
    return Sweep(jobs, list(group_by(effective, partition).values()), variant_keys, data_keys)
