"""Preparing the command line for Hydra, so that paths need no quotes, and naming the folders of a multirun."""

import itertools
import math
import re
from collections.abc import Collection
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override
from hydra.errors import OverrideParseException

from torch_noiseinj._util.hashing import short_hash
from torch_noiseinj.cli.launches import is_multirun
from torch_noiseinj.config.declared import keys_where, keys_with
from torch_noiseinj.config.key import Effect

JOBLIB_LAUNCHERS = ("parallel", "joblib")
# Hydra's flags after which the next argument is the flag's value, and no override.
_FLAGS_WITH_VALUES = {"--cfg", "-c", "--package", "-p", "--info", "-i", "--config-name", "-cn", "--config-path", "-cp"}
_FLAGS_WITH_VALUES |= {"--config-dir", "-cd", "--experimental-rerun"}

_NAME_KEYS = keys_where(lambda key: key.text == "name")  # they name columns or sheets, in which ${ is plain text
_TEXT_KEYS = keys_where(lambda key: key.text in ("path", "name", "other"))
_TEXT_LIST_KEYS = keys_where(lambda key: key.text == "list")
_PATTERN_KEYS = keys_where(lambda key: key.text == "patterns")
_LIST_ITEM = re.compile(r"""\s*('[^']*'|"[^"]*"|[^\[\],]+)""")  # quoted, or up to the next comma or bracket

# These keys do not change what a trial measures, so they do not affect the name of a sweep's folder.
_UNNAMED_KEYS = keys_where(lambda key: key.text == "path") | keys_with(Effect.SCHEDULE, Effect.REPORTS, Effect.PLACE)
_LONGEST_FOLDER_NAME = 120  # characters, before a hash is appended
_ADD_CALLBACKS = (
    "++hydra.callbacks.noiseinj._target_=torch_noiseinj.cli.launches.Launches",
    "++hydra.callbacks.noiseinj_questions._target_=torch_noiseinj.cli.questions.AskBeforeSweep",
)
_LAUNCH_TIME = "${now:%Y-%m-%d_%H-%M-%S_%f}"  # which Hydra resolves


def _key_of(override: str) -> str:
    """Return the key of an override such as ``+key=value``, without Hydra's prefixes."""
    return override.partition("=")[0].lstrip("+~")


def _quoted(text: str) -> str:
    """Put ``text`` into single quotes, escaped so that Hydra reads exactly that text.

    In Hydra's grammar, only the backslashes before a quote or at the end must be doubled.
    """
    escaped = re.sub(r"(\\+)(?='|$)", r"\1\1", text).replace("'", "\\'")
    return f"'{escaped}'"


def _quoted_list_item(item: str) -> str:
    """Quote one item of a list of texts, unless it is quoted already, is an interpolation, or is plain ASCII words."""
    hydra_can_read_it = item.startswith(("'", '"')) or "${" in item or re.fullmatch(r"[\w .+-]*", item, re.ASCII)
    return item if hydra_can_read_it else _quoted(item.strip())


def _escaped_value(key: str, value: str, multirun: bool) -> str:
    """Return an override's ``value``, quoted so that Hydra takes it as typed if ``key`` holds a path, name or text.

    In a multirun a comma still separates the values of a sweep. The values of other keys are returned unchanged.
    """
    if key in _NAME_KEYS:
        # A backslash keeps ${ from starting an interpolation. Any backslashes before it must then be doubled.
        value = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    if value.startswith(("'", '"')):
        return value
    if key in _TEXT_KEYS and value != "null":
        is_sweep = multirun and value != ","  # a lone comma is itself the value, as for a delimiter
        return ",".join(map(_quoted, value.split(",") if is_sweep else [value]))
    if key in _PATTERN_KEYS and value != "null" and "${" not in value:  # the layer 1.10 is not the number 1.1
        return _LIST_ITEM.sub(lambda match: _quoted(match[1].strip("'\" ")), value)
    if key in _TEXT_LIST_KEYS and (value.startswith("[") or not value.isascii()):
        return _LIST_ITEM.sub(lambda match: _quoted_list_item(match[1]), value)
    return value


def _parsed(parser: OverridesParser, argument: str) -> Override:
    """Parse one ``key=value`` argument. If Hydra's grammar refuses it, raise a ``ValueError`` that explains quoting."""
    try:
        return parser.parse_overrides([argument])[0]
    except OverrideParseException:
        name = argument.partition("=")[0]
        raise ValueError(
            f"cannot parse {argument}. Text with accents, brackets or commas needs inner quotes that the shell does "
            f"not remove: \"{name}='some text'\", or in a list \"{name}=['one','two']\""
        ) from None


def _value_count(override: Override) -> float:
    """Return how many values an override sweeps over: 1 for a plain one, and infinity for an interval or a glob."""
    if not override.is_sweep_override():
        return 1
    is_listed = override.is_discrete_sweep() and not isinstance(override.value(), Glob)
    return sum(1 for _ in override.sweep_iterator()) if is_listed else math.inf


def _joblib_worker_overrides(arguments: list[str], jobs: float) -> list[str]:
    """Return the override that gives joblib no more workers than there are ``jobs``, cores, or GPUs that they use.

    joblib divides the cores among its workers, so idle workers would waste them. The list is empty if the command does
    not use joblib, sets the number itself, or chooses a sweeper.
    """
    uses_joblib = any(f"hydra/launcher={name}" in arguments for name in JOBLIB_LAUNCHERS)
    if not uses_joblib or {"hydra.launcher.n_jobs", "hydra/sweeper"} & set(map(_key_of, arguments)):
        return []
    from joblib import cpu_count

    workers = min(jobs, cpu_count())
    if "device=cpu" not in arguments:  # each process would take memory on the card, and wait for the others
        import torch

        if gpus := torch.cuda.device_count():  # which does not start CUDA
            names_one_gpu = any(argument.startswith("device=cuda:") and "," not in argument for argument in arguments)
            workers = min(workers, 1 if names_one_gpu else gpus)
    return [f"hydra.launcher.n_jobs={workers}"]


def _launch_log_overrides(out: Override, arguments: list[str]) -> list[str]:
    """Return the override that puts the launcher's logs of a multirun into ``.launch`` in its ``out`` folder.

    The list is empty if ``out`` is not one folder, or if the command sets ``hydra.sweep.dir`` itself.
    """
    if out.is_sweep_override() or not out.value() or "hydra.sweep.dir" in map(_key_of, arguments):
        return []
    logs = Path(str(out.value())).expanduser() / ".launch" / _LAUNCH_TIME
    return [f"hydra.sweep.dir={_quoted(str(logs))}"]


def _split_off_flags(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Divide a command line into its overrides, and its flags together with their values."""
    overrides: list[str] = []
    flags: list[str] = []
    for previous, argument in itertools.pairwise(["", *arguments]):
        is_flag = argument.startswith("-") or previous in _FLAGS_WITH_VALUES
        destination = flags if is_flag else overrides
        destination.append(argument)
    return overrides, flags


def _with_panels_replaceable(argument: str) -> str:
    """Rewrite an override of ``panels`` that Hydra would otherwise ignore or refuse. Any other is returned as it is."""
    if argument in ("panels={}", "~panels"):  # Hydra would merge the first with an experiment's panels
        return "panels=null"
    if argument.startswith("panels."):  # so that a panel can get a key which it does not have yet
        return f"++{argument}"
    return argument


def prepare(arguments: list[str]) -> tuple[list[str], set[str]]:
    """Rewrite a command line for Hydra. Return the new arguments, and the overridden keys that are not swept.

    Paths and column names are quoted, so that they are taken as typed. A multirun also gets overrides for the folder of
    its logs, for the number of joblib's workers, and for the callbacks that check its data and collect its jobs' notes.
    """
    multirun = is_multirun(arguments)
    overrides, flags = _split_off_flags(arguments)
    parser = OverridesParser.create()
    prepared: list[str] = []
    last_overrides: dict[str, Override] = {}  # by key; the last mention of a key is the one that counts
    for argument in map(_with_panels_replaceable, overrides):
        name, equals, value = argument.partition("=")
        if equals:
            key = _key_of(name)
            argument = f"{name}={_escaped_value(key, value, multirun)}"
            last_overrides[key] = _parsed(parser, argument)
            if key == "out" and multirun:
                prepared += _launch_log_overrides(last_overrides[key], arguments)
        prepared.append(argument)
    if multirun:
        jobs = math.prod(map(_value_count, last_overrides.values()))
        prepared += [*_joblib_worker_overrides(arguments, jobs), *_ADD_CALLBACKS]
    unswept_keys = {key for key, override in last_overrides.items() if not override.is_sweep_override()}
    return [*prepared, *flags], unswept_keys  # argparse needs the overrides together, with no flag between them


def swept_keys(overrides: list[str], unswept_keys: Collection[str]) -> set[str]:
    """Return the keys in which a multirun's jobs differ: those of ``overrides`` that are not ``unswept_keys``.

    ``shard`` and ``out`` never count, since they only say which trials a job does, and where it writes.
    """
    return set(map(_key_of, overrides)) - {*unswept_keys, "shard", "out"}


def sweep_folder(overrides: list[str], unswept_keys: Collection[str], out: str | None) -> tuple[Path, str]:
    """Return the folder of a sweep, and the name of the subfolder for the job that has these ``overrides``.

    The sweep's folder is ``out``, or else is named by a hash of the overrides that all jobs share. The job's name is
    made of its swept overrides. It is empty if there are none, as when the jobs are shards of one run.
    """
    swept, naming_keys = swept_keys(overrides, unswept_keys), set(unswept_keys) - _UNNAMED_KEYS
    shared_overrides = sorted(override for override in overrides if _key_of(override) in naming_keys)
    folder = Path(out or f"runs/sweep-{short_hash(shared_overrides)}").expanduser()
    full_name = ",".join(override for override in overrides if _key_of(override) in swept)
    safe_name = re.sub(r"[^\w=,.+\[\]-]", "_", full_name)[:_LONGEST_FOLDER_NAME]
    if safe_name != full_name:  # two jobs could now have the same name
        safe_name += f"-{short_hash(full_name)}"
    return folder, safe_name
