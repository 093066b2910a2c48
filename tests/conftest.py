import functools
import gc
import io
import shutil

import pytest
import threadpoolctl
import torch
from hydra._internal.hydra import Hydra
from PIL import Image

from runs import run
from torch_noiseinj.report.figures import plots
from torch_noiseinj.run.theory_at import Theory
from torch_noiseinj.run.trial import Trials

# The tests run in parallel processes, where thread pools only get in each other's way.
torch.set_num_threads(1)
threadpoolctl.threadpool_limits(1)


def pytest_collection_finish():
    gc.freeze()  # or every collection walks the objects of torch and pandas


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def skip_rendering(request, monkeypatch):
    """Figures are built everywhere, but rendering is slow, so only tests marked ``renders`` do it."""
    if not request.node.get_closest_marker("renders"):
        blank = io.BytesIO()
        Image.new("RGBA", (1, 1)).save(blank, "png")
        monkeypatch.setattr(plots, "rendered", lambda figure, kind: blank.getvalue())


@pytest.fixture(autouse=True)
def compose_once(monkeypatch):
    """Hydra composes each command an extra time to read hydra.mode, which is a third of a tiny run."""
    monkeypatch.setattr(Hydra, "get_mode", lambda *_, **__: None)


_TUNED_POINTS = {}


@pytest.fixture(autouse=True)
def tune_once(monkeypatch):
    """Many tests run the same tiny problem, and the theory's tuning of it is a fifth of such a run."""
    tune = Theory.with_best_values

    def remembered(self, points):
        if self.activations or self.teacher.function is not None:
            return tune(self, points)
        key = self.teacher.name, *points
        if key not in _TUNED_POINTS:
            _TUNED_POINTS[key] = tune(self, points)
        return list(_TUNED_POINTS[key])

    monkeypatch.setattr(Theory, "with_best_values", remembered)


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """Put the folder of a finished run at ``out``. Each command is run only once."""

    @functools.cache
    def made(arguments):
        run(*arguments, out="made")
        return shutil.move("made", tmp_path_factory.mktemp("finished"))

    return lambda *arguments, out="out": shutil.copytree(made(arguments), out)


@pytest.fixture
def measured(monkeypatch):
    """The seeds of the trials that were computed, and their ``points``. After ``stop`` of them comes ``error``."""

    class Log(list):
        stop, error = None, KeyboardInterrupt

    log, measure = Log(), Trials.measure
    log.points = []

    def logged(self, points, seed):
        if len(log) == log.stop:
            log.stop = None
            raise log.error
        log.append(seed)
        log.points += points
        return measure(self, points, seed)

    monkeypatch.setattr(Trials, "measure", logged)
    return log
