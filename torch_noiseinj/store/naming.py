"""The folder of a run without ``out``. A run that is there already is found by its records, whatever its name."""

import contextlib
import itertools
from pathlib import Path

from torch_noiseinj._util.hashing import short_hash
from torch_noiseinj.store.folder import Store
from torch_noiseinj.store.identity import Work, identity

RUNS = Path("runs")


def _holds(folder: Path, work: Work) -> bool:
    """Whether the folder holds this very run, in a state in which it can be continued."""
    with contextlib.suppress(ValueError, OSError):  # another run's trouble is not this one's
        store = Store(folder)
        stored = store.work()
        return stored is not None and identity(*stored) == identity(*work) and not store.outdated_by()
    return False


def default_folder(work: Work, runs: Path = RUNS) -> Path:
    """Return the folder under ``runs`` that holds this run already, or else a name for it that no other run has."""
    keys, data = identity(*work), work.config.source.data.name
    preferred = runs / f"{data}-{short_hash(sorted((keys.fixed | keys.listed).items()))}"
    for folder in (preferred, *sorted(runs.glob(f"{data}-{'[0-9a-f]' * 8}*"))):
        if _holds(folder, work):
            return folder
    # The run that had the preferred name may have grown into another.
    names = itertools.chain([preferred], (Path(f"{preferred}-{number}") for number in itertools.count(2)))
    return next(folder for folder in names if Store(folder).work() is None)
