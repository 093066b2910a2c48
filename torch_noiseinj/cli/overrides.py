"""Command-line overrides: paths that need no quoting, and a folder for each job of a multirun."""

import itertools
import math
import re
from collections.abc import Collection
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override
from hydra.errors import OverrideParseException

from torch_noiseinj._util.hashing import short_hash
from torch_noiseinj.config.declared import keys_where, keys_with
from torch_noiseinj.config.key import Effect

MULTIRUN_FLAGS = ("-m", "--multirun")
JOBLIB = ("parallel", "joblib")  # launchers
_NAMES = keys_where(lambda key: key.text == "name")  # of columns and sheets; they are never interpolated
_TEXT_KEYS = keys_where(lambda key: key.text in ("path", "name", "other"))
_TEXT_LISTS = keys_where(lambda key: key.text == "list")
_FLAGS_WITH_VALUES = {"--cfg", "-c", "--package", "-p", "--info", "-i", "--config-name", "-cn", "--config-path", "-cp"}
_FLAGS_WITH_VALUES |= {"--config-dir", "-cd", "--experimental-rerun"}
# These do not change what a trial measures, so they stay out of the name of a sweep's folder.
_FREE_KEYS = keys_where(lambda key: key.text == "path") | keys_with(Effect.SCHEDULE, Effect.REPORTS, Effect.PLACE)
_CALLBACK = "++hydra.callbacks.noiseinj._target_=torch_noiseinj.cli.launches.Launches"
_LAUNCH_LOGS = "${now:%Y-%m-%d_%H-%M-%S_%f}"


def is_multirun(arguments: Collection[str]) -> bool:
    return not {*MULTIRUN_FLAGS, "hydra.mode=MULTIRUN"}.isdisjoint(arguments)


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _quoted(text: str) -> str:
    """Hydra's quoting doubles only the backslashes that stand before a quote or at the end."""
    return "'" + re.sub(r"(\\*)('|$)", lambda match: 2 * match[1] + (match[2] and "\\'"), text) + "'"


def _as_typed(key: str, value: str, multirun: bool) -> str:
    """The value, quoted so that Hydra leaves its text alone."""
    is_quoted = value.startswith(("'", '"'))
    if key in _NAMES:
        value = re.sub(r"(\\*)\$\{", lambda match: 2 * match[1] + "\\${", value)
    if key in _TEXT_KEYS and value != "null" and not is_quoted:
        return ",".join(map(_quoted, value.split(",") if multirun and value != "," else [value]))
    if key in _TEXT_LISTS and not is_quoted and (value.startswith("[") or not value.isascii()):
        return re.sub(r"""\s*('[^']*'|"[^"]*"|[^\[\],]+)""", lambda match: _item(match[1]), value)
    return value


def _item(text: str) -> str:
    is_understood = text.startswith(("'", '"')) or "${" in text or re.fullmatch(r"[\w .+-]*", text, re.ASCII)
    return text if is_understood else _quoted(text.strip())


def _count(override: Override) -> float:
    """It is infinite where only a sweeper knows."""
    if not override.is_sweep_override():
        return 1
    is_listed = override.is_discrete_sweep() and not isinstance(override.value(), Glob)
    return sum(1 for _ in override.sweep_iterator()) if is_listed else math.inf


def _workers(arguments: list[str], jobs: float) -> list[str]:
    """joblib divides the cores among its workers, so it must not start more of them than there are jobs."""
    uses_joblib = any(f"hydra/launcher={name}" in arguments for name in JOBLIB)
    if not uses_joblib or {"hydra.launcher.n_jobs", "hydra/sweeper"} & set(map(_key, arguments)):
        return []
    from joblib import cpu_count

    return [f"hydra.launcher.n_jobs={min(jobs, cpu_count())}"]


def prepare(arguments: list[str]) -> tuple[list[str], set[str]]:
    """The arguments for Hydra, and the keys that are the same in every job.

    Paths and column names are taken as typed, except that in a multirun a comma still makes a sweep.
    """
    multirun = is_multirun(arguments)
    parser, result, flags, fixed = OverridesParser.create(), [], [], set()
    counts: dict[str, float] = {}  # of the values of each key
    for before, argument in itertools.pairwise(["", *arguments]):
        name, equals, value = argument.partition("=")
        if argument.startswith("-") or before in _FLAGS_WITH_VALUES:
            flags.append(argument)
            continue
        if equals:
            argument = f"{name}={_as_typed(_key(name), value, multirun)}"
            try:
                override = parser.parse_overrides([argument])[0]
            except OverrideParseException:
                raise ValueError(
                    f"cannot parse {argument}. Text with accents, brackets or commas needs quotes that reach the "
                    f"program: \"{name}='some text'\", or in a list \"{name}=['one','two']\""
                ) from None
            counts[_key(name)] = _count(override)
            if override.is_sweep_override():
                fixed.discard(_key(name))  # the last mention of a key counts
            else:
                fixed.add(_key(name))
                if (
                    _key(name) == "out"
                    and multirun
                    and override.value()
                    and "hydra.sweep.dir" not in map(_key, arguments)
                ):
                    logs = Path(str(override.value())).expanduser() / ".launch" / _LAUNCH_LOGS
                    result.append(f"hydra.sweep.dir={_quoted(str(logs))}")
        result.append(argument)
    if multirun:
        result += [*_workers(arguments, math.prod(counts.values())), _CALLBACK]
    return [*result, *flags], fixed  # argparse takes the overrides only in one stretch


def swept_keys(overrides: list[str], fixed: Collection[str]) -> set[str]:
    return set(map(_key, overrides)) - {*fixed, "shard", "out"}


def sweep_folder(overrides: list[str], fixed: Collection[str], out: str | None) -> tuple[Path, str]:
    """The sweep's folder, and the name of the job's folder in it: empty if the jobs are shards of one run."""
    swept = ",".join(each for each in overrides if _key(each) in swept_keys(overrides, fixed))
    name = re.sub(r"[^\w=,.+\[\]-]", "_", swept)[:120]
    shared = sorted(each for each in overrides if _key(each) in set(fixed) - _FREE_KEYS)
    parent = Path(out or f"runs/sweep-{short_hash(shared)}").expanduser()
    return parent, name if name == swept else f"{name}-{short_hash(swept)}"
