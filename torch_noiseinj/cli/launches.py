"""How the main process learns which sweeps its jobs wrote to, and which jobs failed, on whatever hosts they ran.

Only a job knows its resolved ``out``, and Hydra passes on only the first job's error. So each job leaves small files,
called notes, below the launcher's folder, which all jobs share.
"""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

# The kinds of notes, which are also the names of their files.
SWEEP = ".noiseinj_sweep"  # holds the folder of the sweep that the job wrote to
FAILURE = ".noiseinj_failure"  # holds the job's name and its error
MULTIRUN_FLAGS = ("-m", "--multirun")


def is_multirun(arguments: Collection[str]) -> bool:
    """Return whether the command line ``arguments`` ask Hydra for a multirun."""
    return not {*MULTIRUN_FLAGS, "hydra.mode=MULTIRUN"}.isdisjoint(arguments)


def leave_note(job_folder: Path, kind: str, text: str) -> None:
    """Write ``text`` to the file named ``kind`` in a job's Hydra folder, for the main process to collect afterwards."""
    (job_folder / kind).write_bytes(os.fsencode(text))


class Launches(Callback):
    """A Hydra callback that remembers the folder of the latest multirun, so that its jobs' notes can be collected."""

    _folders: ClassVar[list[Path]] = []

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        """Remember the folder of the multirun that is starting, in place of any earlier one."""
        self._folders[:] = [Path(str(config.hydra.sweep.dir)).absolute()]

    @classmethod
    def take_notes(cls, kind: str) -> list[str]:
        """Read and delete the notes of one ``kind`` that the latest multirun's jobs left. Return their texts.

        The texts are sorted, and each appears once.
        """
        notes = [note for folder in cls._folders for note in folder.rglob(kind)]
        texts = sorted({os.fsdecode(note.read_bytes()) for note in notes})
        for note in notes:
            note.unlink()
        return texts
