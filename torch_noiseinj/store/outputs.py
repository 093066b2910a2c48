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

# For each file's name, the hashes of what a run may have left there: the new contents, and those that they replace.
Ledger = dict[str, list[str]]


def _hash(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:32]


def fallback_name(name: str) -> str:
    """Return the name that a file gets if its own is taken, such as ``results.new.csv`` for ``results.csv``."""
    stem, _, suffix = name.rpartition(".")
    return f"{stem}.new.{suffix}"


def not_from_a_run(folder: Path, name: str) -> ValueError:
    """Return the error that refuses to start a run which would overwrite someone else's file."""
    return ValueError(f"out={folder} has a {name} that is not from a run; move it, or choose another out")


class Outputs:
    """Writes and removes the files that are made from a run's records. The folder's lock must be held for that."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _contents(self, name: str) -> bytes | None:
        """Return the bytes of a file in the folder, or ``None`` if it is missing or cannot be read."""
        with contextlib.suppress(OSError):
            return (self.folder / name).read_bytes()
        return None

    def _ledger(self) -> Ledger | None:
        """Return the folder's ledger, or ``None`` if it is missing or damaged. One of a newer release is refused."""
        try:
            stored = json.loads(self._contents(_LEDGER) or b"")
            if stored["format"] <= RUN_FORMAT:
                return dict(stored["files"])
        except (ValueError, KeyError, TypeError):
            return None
        raise NewerFormatError(self.folder / _LEDGER, f"format {stored['format']}")

    def _save_ledger(self, ledger: Ledger) -> None:
        write_atomically(self.folder / _LEDGER, json.dumps({"format": RUN_FORMAT, "files": ledger}, indent=1))

    def check_free(self, names: Iterable[str], *, has_records: bool) -> None:
        """Refuse to start a run if any of the ``names`` is someone else's file, or the model of a newer release."""
        was_a_run = has_records or self._ledger() is not None  # a ledger stays when the records are removed
        for name in names:
            if (self.folder / name).exists() and not was_a_run:
                raise not_from_a_run(self.folder, name)
            if name == MODEL:
                try:
                    load_model(self.folder / name)
                except NewerFormatError:
                    raise
                except (ValueError, OSError):  # a model that is missing or damaged is no reason to refuse
                    continue

    def start_ledger(self) -> None:
        """Create an empty ledger if there is none. Files that are there already are not in it, and so stay."""
        if self._ledger() is None:
            self._save_ledger({})

    def unchanged(self) -> dict[str, str]:
        """Return the files that are still exactly as a run wrote them: their hashes, by their names."""
        ledger, hashes = self._ledger() or {}, {}
        for path in self.folder.iterdir():
            if path.name in ledger and not path.is_symlink() and (contents := self._contents(path.name)) is not None:
                hashes[path.name] = _hash(contents)
        return {name: digest for name, digest in hashes.items() if digest in ledger[name]}

    def write(self, files: Mapping[str, bytes]) -> dict[str, Path]:
        """Write the files, and return the path that each went to.

        A file that the user has changed, or that cannot be replaced, stays. The new one then gets a name like
        ``results.new.csv``, with a warning.
        """
        unchanged, written = self.unchanged(), {}
        self._enter_in_ledger(files, unchanged)
        for name, contents in files.items():
            path, problem = self.folder / name, self._try_to_write(name, contents, unchanged)
            if problem is None:
                written[name] = path
            elif self._try_to_write(fallback_name(name), contents, unchanged) is None:
                written[name] = self.folder / fallback_name(name)
                warn(
                    f"{path} {problem}, so it was left as it is. The new file is {fallback_name(name)}. If you "
                    "move or delete the old one, the next report uses the usual name again"
                )
            else:
                warn(f"{path} {problem}, so it was left as it is, and is not up to date")
        return written

    def _enter_in_ledger(self, files: Mapping[str, bytes], unchanged: Mapping[str, str]) -> None:
        """Enter files into the ledger before they are written, so that a kill leaves no file that the ledger lacks.

        Each file is entered under its own name and under its fallback name, since it may go to either. An entry lists
        the hash of what a run wrote there before, and then that of the new contents. ``unchanged`` has the hashes of
        the files that are still as a run wrote them.
        """
        ledger = {name: hashes for name, hashes in (self._ledger() or {}).items() if (self.folder / name).exists()}
        for name, contents in files.items():
            for target in (name, fallback_name(name)):
                # A changed file keeps its first hashes, so that it counts as unchanged again if the user restores it.
                earlier = [unchanged[target]] if target in unchanged else ledger.get(target, [])[:2]
                ledger[target] = [*earlier, _hash(contents)]
        self._save_ledger(ledger)

    def _try_to_write(self, name: str, contents: bytes, unchanged: Mapping[str, str]) -> str | None:
        """Write a file unless that would destroy something. Return ``None``, or else why it was not written."""
        path = self.folder / name
        if (path.exists() or path.is_symlink()) and name not in unchanged and self._contents(name) != contents:
            return "may hold changes of yours" if self._contents(name) is not None else "cannot be read"
        try:
            write_atomically(path, contents)
        except OSError as error:
            if error.errno in _DISK_FULL:  # another name would not help
                raise
            return f"cannot be replaced ({error.strerror}; is it open in another program?)"
        return None

    def remove(self, names: Iterable[str]) -> None:
        """Remove those of the named files that are still exactly as a run wrote them."""
        for name in self.unchanged().keys() & set(names):
            try:
                (self.folder / name).unlink()
            except OSError:
                warn(f"{self.folder / name} is out of date, but cannot be removed. Delete it yourself, or ignore it")
