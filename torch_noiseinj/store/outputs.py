"""The files that are made from a run's records: its reports, its splits and its model.

Only a file that a run wrote, and that nobody has changed since, is ever replaced or removed. A ledger in the folder
keeps their hashes.
"""

import contextlib
import errno
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from torch_noiseinj._util.files import write_atomically
from torch_noiseinj._util.printing import warn
from torch_noiseinj.data.model_file import MODEL
from torch_noiseinj.data.saved_model import load_model
from torch_noiseinj.errors import NewerFormatError
from torch_noiseinj.migrations.runs import RUN_FORMAT

SPLITS = "splits.csv"
_LEDGER = ".written.json"
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)

Ledger = dict[str, list[str]]  # each name's hashes: two while a file is being replaced


def _hash(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:32]


def stand_in(name: str) -> str:
    """Where a file goes whose own name is taken."""
    stem, _, suffix = name.rpartition(".")
    return f"{stem}.new.{suffix}"


def not_from_a_run(folder: Path, name: str) -> ValueError:
    return ValueError(f"out={folder} has a {name} that is not from a run; move it, or choose another out")


class Outputs:
    """The folder's lock must be held while these are written."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _contents(self, name: str) -> bytes | None:
        with contextlib.suppress(OSError):
            return (self.folder / name).read_bytes()
        return None

    def _ledger(self) -> Ledger | None:
        try:
            stored = json.loads(self._contents(_LEDGER) or b"")
            if stored["format"] <= RUN_FORMAT:
                return dict(stored["files"])
        except (ValueError, KeyError, TypeError):
            return None
        raise NewerFormatError(self.folder / _LEDGER, f"format {stored['format']}")

    def _save(self, ledger: Ledger) -> None:
        write_atomically(self.folder / _LEDGER, json.dumps({"format": RUN_FORMAT, "files": ledger}, indent=1))

    def check_free(self, names: Iterable[str], *, has_records: bool) -> None:
        """Before any work: refuse to start a run among someone else's files, or over a newer release's model."""
        was_a_run = has_records or self._ledger() is not None  # a ledger stays when the records are removed
        for name in names:
            if (self.folder / name).exists() and not was_a_run:
                raise not_from_a_run(self.folder, name)
            if name == MODEL:
                try:
                    load_model(self.folder / name)
                except NewerFormatError:
                    raise
                except (ValueError, OSError):
                    continue

    def start_ledger(self) -> None:
        """Files that are there before the ledger are not known to be a run's own, and so are never replaced."""
        if self._ledger() is None:
            self._save({})

    def own(self) -> dict[str, str]:
        """The files that are as a run wrote them, with their hashes."""
        ledger, found = self._ledger() or {}, {}
        for path in self.folder.iterdir():
            if path.name in ledger and not path.is_symlink() and (contents := self._contents(path.name)) is not None:
                found[path.name] = _hash(contents)
        return {name: digest for name, digest in found.items() if digest in ledger[name]}

    def write(self, files: Mapping[str, bytes]) -> dict[str, Path]:
        """Write each file, under its stand-in's name if its own cannot be used. Return where they went."""
        own, written = self.own(), {}
        ledger = {name: hashes for name, hashes in (self._ledger() or {}).items() if (self.folder / name).exists()}
        for name, contents in files.items():
            for each in (name, stand_in(name)):
                ledger[each] = [*([own[each]] if each in own else ledger.get(each, [])[:2]), _hash(contents)]
        self._save(ledger)  # first, so that a kill leaves no file that the ledger does not know
        for name, contents in files.items():
            problem = self._try(name, contents, own)
            if problem is None:
                written[name] = self.folder / name
            elif self._try(stand_in(name), contents, own) is None:
                written[name] = self.folder / stand_in(name)
                warn(f"{self.folder / name} {problem}, so it was left as it is. The current one is {stand_in(name)}")
            else:
                warn(f"{self.folder / name} {problem}, so it was left as it is, and is not up to date")
        return written

    def _try(self, name: str, contents: bytes, own: Mapping[str, str]) -> str | None:
        """Write a file, or say why not."""
        path = self.folder / name
        if (path.exists() or path.is_symlink()) and name not in own and self._contents(name) != contents:
            return "is not as this run wrote it" if self._contents(name) is not None else "cannot be read"
        try:
            write_atomically(path, contents)
        except OSError as error:
            if error.errno in _DISK_FULL:  # another name would not help
                raise
            return f"cannot be replaced ({error.strerror}; is it open in another program?)"
        return None

    def remove(self, names: Iterable[str]) -> None:
        """Remove those of ``names`` that are a run's own."""
        for name in self.own().keys() & set(names):
            try:
                (self.folder / name).unlink()
            except OSError:
                warn(f"{self.folder / name} is out of date, but cannot be removed")
