import functools
import gc
import io
import operator
import shutil
import sys
from collections.abc import Mapping
from types import ModuleType

import pytest
import threadpoolctl
import torch
from hydra._internal.hydra import Hydra
from PIL import Image

from runs import run
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.report.figures import plots
from torch_noiseinj.run.theory_at import Theory
from torch_noiseinj.run.trial import Trials
from torch_noiseinj.teacher import Teacher

# The tests run in parallel processes, where thread pools only get in each other's way.
torch.set_num_threads(1)
threadpoolctl.threadpool_limits(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that is marked ``quick_cases(n)``, all but n evenly spread cases are slow."""
    marked = [item for item in items if item.get_closest_marker("quick_cases")]
    for cases in group_by(marked, lambda item: item.function).values():
        (count,) = cases[0].get_closest_marker("quick_cases").args
        quick = {position * len(cases) // count for position in range(count)}
        for position, item in enumerate(cases):
            if position not in quick:
                item.add_marker(pytest.mark.slow)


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


# The theory, and the modules from which it takes anything that can change a number.
_TUNING_CODE = (
    "theory",
    "run.theory_at",
    "activations",
    "augment",
    "teacher",
    "_util",
    "data.synthetic",
    "store.coverage",
)
_ADDED_BY_PYTHON = "__warningregistry__", "__slotnames__", "__annotations__"
_TUNING_MODULES = [
    module
    for name, module in sys.modules.items()
    if name.startswith(tuple(f"torch_noiseinj.{part}" for part in _TUNING_CODE))
]


def tuning_code():
    """Every object that those modules name, and those in their classes and dicts. A patch replaces or adds one."""
    objects = []
    for module in _TUNING_MODULES:
        for name, value in vars(module).items():
            if not name.startswith("__") and not isinstance(value, ModuleType):  # a package gains modules on import
                objects.append(value)
                members = vars(value) if isinstance(value, type) else value
                if isinstance(members, Mapping):
                    objects += [member for key, member in members.items() if key not in _ADDED_BY_PYTHON]
    return objects


_UNPATCHED_CODE = tuning_code()
_TUNED_POINTS = {}


@pytest.fixture(autouse=True)
def tune_once(request, monkeypatch):
    """Many tests run the same tiny problem, and the theory's tuning of it is a fifth of such a run.

    So they share the result. But the tests of the theory never do, and neither does a test that has patched any code
    on which the tuning depends: it does not get a shared result, and does not leave one.
    """
    if request.path.parent.name == "theory":
        return
    tune = Theory.with_best_values

    def remembered(self, points):
        code = tuning_code()
        is_patched = len(code) != len(unpatched) or any(map(operator.is_not, code, unpatched))
        has_own_functions = self.activations or type(self.teacher) is not Teacher or self.teacher.function
        if is_patched or has_own_functions:
            return tune(self, points)
        key = self.teacher, *points
        if key not in _TUNED_POINTS:
            _TUNED_POINTS[key] = tune(self, points)
        return list(_TUNED_POINTS[key])

    monkeypatch.setattr(Theory, "with_best_values", remembered)
    unpatched = [remembered if each is tune else each for each in _UNPATCHED_CODE]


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
