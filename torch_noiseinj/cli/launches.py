"""How the command learns which sweeps its jobs wrote to, on whatever hosts they ran.

Only a job knows its ``out`` once that is resolved, and Hydra passes on only the first job's error. So each job leaves
notes in the launcher's folder, which all of them share.
"""

import os
from pathlib import Path
from typing import Any, ClassVar

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

SWEEP, FAILURE = ".noiseinj_sweep", ".noiseinj_failure"


def leave_note(job_folder: Path, kind: str, text: str) -> None:
    (job_folder / kind).write_bytes(os.fsencode(text))


class Launches(Callback):
    _folders: ClassVar[list[Path]] = []

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        self._folders[:] = [Path(str(config.hydra.sweep.dir)).absolute()]

    @classmethod
    def take_notes(cls, kind: str) -> list[str]:
        """Those of the last multirun. Each is given once."""
        notes = [note for folder in cls._folders for note in folder.rglob(kind)]
        texts = sorted({os.fsdecode(note.read_bytes()) for note in notes})
        for note in notes:
            note.unlink()
        return texts
