"""The names that pickles of earlier releases hold, and where those things are now.

A pickle names each class by its module. For every module that is gone, a stand-in is put among the loaded modules. It
imports nothing until a pickle asks it for a name.
"""

import importlib
import sys
import types
from typing import Any

_PACKAGE = "torch_noiseinj"
_RECORD = "migrations.pickles.PickledRecord"
_MODEL = "data.saved_model.SavedModel"

# For each module that is gone, the present place of each name that pickles look for in it.
MOVED: dict[str, dict[str, str]] = {
    "tables": {},
    "tables.saved": {"TableModel": _MODEL, "Metadata": _RECORD},
    "tables.encoding": {"Column": _RECORD},
    "comparison": {"compare": "run.comparison.compare"},
    "result": {"load_run": "run.result.load_run"},
    "model_file": {"load_model": "data.saved_model.load_model"},
    "equivalence": {name: f"diagnostics.equivalence.{name}" for name in ("Equivalence", "check_equivalence")},
    "formulations": {name: f"diagnostics.formulations.{name}" for name in ("penalty_matrix", "smoothed_activation")},
    "arrays": {},
    "arrays.saved": {"ArrayModel": _MODEL},
    "features.pretrained": {
        "ImageEncoder": "migrations.encoders.PickledImageEncoder",
        "TextEncoder": "migrations.encoders.PickledTextEncoder",
    },
}


class PickledRecord:
    """Stands in for a pydantic model of format 1, and keeps its ``fields``."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.fields = state["__dict__"]


class _MovedModule(types.ModuleType):
    """Stands in for a module that is gone, and fetches each name that is asked of it from its present place."""

    def __getattr__(self, name: str) -> Any:
        place = MOVED[self.__name__.removeprefix(f"{_PACKAGE}.")].get(name)
        if place is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, name = place.rpartition(".")
        return getattr(importlib.import_module(f"{_PACKAGE}.{module}"), name)


def register_moved_modules() -> None:
    """Put a stand-in for every module that is gone among the loaded modules, so that old pickles find it."""
    for name in MOVED:
        sys.modules.setdefault(f"{_PACKAGE}.{name}", _MovedModule(f"{_PACKAGE}.{name}"))
