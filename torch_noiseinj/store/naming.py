"""The folder of a run without ``out``. A run that is there already is found by its records, whatever its name."""

import contextlib
import itertools
from pathlib import Path

from torch_noiseinj._util.hashing import short_hash
from torch_noiseinj.store.folder import Store
from torch_noiseinj.store.identity import RunDefinition

RUNS = Path("runs")


def _holds(folder: Path, definition: RunDefinition) -> bool:
    """Whether the folder holds this very run, in a state in which it can be continued."""
    with contextlib.suppress(ValueError, OSError):  # another run's trouble is not this one's
        store = Store(folder)
        stored = store.definition()
        return stored is not None and stored.identity == definition.identity and not store.outdated_by()
    return False


def default_folder(definition: RunDefinition, runs: Path = RUNS) -> Path:
    """Return the folder under ``runs`` that holds this run already, or else a name for it that no other run has.

    A new name is that of the data source with a hash of the run's identity, such as ``table-3fa2c901``. If that is
    taken, a number is appended.
    """
    keys, data = definition.identity, definition.config.source.data.name
    preferred = runs / f"{data}-{short_hash(sorted((keys.fixed | keys.listed).items()))}"
    any_hash = "[0-9a-f]" * 8
    for folder in (preferred, *sorted(runs.glob(f"{data}-{any_hash}*"))):
        if _holds(folder, definition):
            return folder
    # The run that had the preferred name may have grown into another.
    names = itertools.chain([preferred], (Path(f"{preferred}-{number}") for number in itertools.count(2)))
    return next(folder for folder in names if Store(folder).definition() is None)
