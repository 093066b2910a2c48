"""Reading a sweep's data before its jobs start, so that a question about it is asked once, and not in every job."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from torch_noiseinj.errors import AmbiguousDataError
from torch_noiseinj.store.configuration import parse_config

_KEYS_THAT_CHOOSE_DATA = ("data", "experiment", "features")


def _commands_with_different_data(overrides: list[str]) -> Iterator[list[str]]:
    """Return the overrides of one job for each way in which the sweep reads data. Other keys get their first value."""
    alternatives = []  # for each override, the texts ``key=value`` that are to be tried
    for override in OverridesParser.create().parse_overrides(overrides):
        if not override.is_sweep_override():
            alternatives.append([str(override.input_line)])
        elif override.is_discrete_sweep() and not isinstance(override.value(), Glob):
            values = [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
            chooses_data = override.key_or_group.partition(".")[0] in _KEYS_THAT_CHOOSE_DATA
            alternatives.append(values if chooses_data else values[:1])
    return map(list, itertools.product(*alternatives))


def _read_data(config_name: str, overrides: list[str]) -> None:
    """Read the data of the job with these ``overrides``, which raises ``AmbiguousDataError`` if it is ambiguous.

    This is skipped if ``out`` holds stored runs, whose keys may settle the ambiguity.
    """
    tree: Any = OmegaConf.to_container(hydra.compose(config_name, overrides), resolve=True)
    config = parse_config(tree)
    out = config.schedule.out
    continues_runs = out is not None and any(Path(out).expanduser().rglob("run.json"))
    if not (config.is_synthetic or continues_runs):
        config.source_kind(config.source)  # making the data source reads the data


class AskBeforeSweep(Callback):
    """A Hydra callback that ends the command if the data of some job raises a question."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        """Read each of the sweep's data sets once, and exit with the message if one can be read in several ways."""
        for overrides in _commands_with_different_data(list(config.hydra.overrides.task)):
            with contextlib.suppress(Exception):  # any other error is left to its job, so that the others still run
                try:
                    _read_data(config.hydra.job.config_name, overrides)
                except AmbiguousDataError as question:
                    sys.exit(f"error: {question}")  # Hydra would turn an ordinary exception into a warning
