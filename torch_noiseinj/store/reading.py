"""From a file to a record in the current format, telling damage from what a newer release may have written."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from torch_noiseinj._util.schema import unknown_fields
from torch_noiseinj.errors import NewerFormatError
from torch_noiseinj.migrations.runs import RUN_FORMAT, RUN_STEPS, TRIAL_STEPS, Json, migrated
from torch_noiseinj.store.configuration import Config, parse_config
from torch_noiseinj.store.records import RunRecord, TrialRecord

Record = TypeVar("Record", RunRecord, TrialRecord)


def _read(path: Path, kind: type[Record], steps: dict[int, Callable[[Json], Json]]) -> Record | None:
    """Read a record, and bring it to the current format by the migration ``steps``.

    Return ``None`` if the file is missing or damaged. A file that may be from a newer release raises an error instead,
    so that nothing overwrites it.
    """
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > RUN_FORMAT:
            raise NewerFormatError(path, f"format {stored['format']}")
        stored = migrated(stored, steps)
        return kind.model_validate(stored | {"config": _stored_config(path, stored["config"])})
    except NewerFormatError:
        raise
    except pydantic.ValidationError as error:
        if names := unknown_fields(error):
            raise NewerFormatError(path, f"the unknown field {names[0]}") from None
    except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError, AttributeError):
        pass
    return None


def _stored_config(path: Path, tree: dict[str, Any]) -> Config:
    """Validate the keys stored in a file. They were valid when written, so a refusal points to a newer release."""
    try:
        return parse_config(tree, stored=True)
    except ValueError as error:
        raise NewerFormatError(path, f"a setting that this release does not accept ({error})") from None


def is_cut_short(contents: bytes) -> bool:
    """Whether a file looks like a record that a crash cut short: it starts like one, but is not valid JSON."""
    start = b"".join(contents.replace(b"\0", b"").split())  # a crash can also leave zeros
    opening = b'{"format":'
    try:
        json.loads(contents)
    except ValueError:
        return start.startswith(opening) or opening.startswith(start)
    return False


def read_run(path: Path) -> RunRecord | None:
    return _read(path, RunRecord, RUN_STEPS)


def read_trial(path: Path) -> TrialRecord | None:
    return _read(path, TrialRecord, TRIAL_STEPS)
