"""Refusing a value that is surely wrong, before the seconds that it takes to import torch.

Whatever passes here is still validated with the whole configuration, later on.
"""

import difflib
import functools
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import pydantic
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import QuotedString

from torch_noiseinj._util.checks import check_choice, check_number
from torch_noiseinj._util.schema import Model
from torch_noiseinj.config.choices import BUILT_IN
from torch_noiseinj.config.declared import declared_type, error_message
from torch_noiseinj.config.types import IMPORT_ADVICE, Tunable, is_dotted_name, numbers

_SIMILAR = 0.8  # difflib's ratio from which one name counts as a slip for another, as "noize" for "noise"


def _is_slip_for(name: str, choice: str) -> bool:
    """Whether ``name`` is probably a mistyped ``choice``: it has the same letters, or is nearly the same text."""
    name = name.lower()
    return sorted(name) == sorted(choice) or difflib.SequenceMatcher(None, name, choice).ratio() >= _SIMILAR


def _check_names(key: str, names: Any) -> None:
    """Refuse a name that is a slip for one of the key's built-in choices.

    Any other unknown name passes, because a module that is not imported yet may register it.
    """
    choices = BUILT_IN[key]
    for name in names if isinstance(names, list) else [names]:
        if isinstance(name, str) and not is_dotted_name(name) and any(_is_slip_for(name, each) for each in choices):
            check_choice(key, name, choices, IMPORT_ADVICE if key == "activation" else "")


def _type_of(key: str) -> Any:
    """Return the type of a key that is declared without torch, or of a built-in method's strength; else ``None``."""
    group, _, name = key.rpartition(".")
    if group in BUILT_IN["methods"] and name in ("std", "rate"):
        check = functools.partial(check_number, below=1 if name == "rate" else float("inf"))
        return Annotated[Tunable, numbers(check, tunable=True)]
    return declared_type(key)


def _check_type(key: str, value: Any) -> None:
    """Refuse a value that the key's declared type refuses."""
    group, dot, name = key.rpartition(".")
    if (annotation := _type_of(key)) is not None:
        fields: dict[str, Any] = {name: (annotation, ...)}
        try:
            pydantic.create_model("OneKey", __base__=Model, **fields).model_validate({name: value})
        except pydantic.ValidationError as errors:
            raise ValueError(error_message(errors, group + dot)) from None


def _is_literal(value: Any) -> bool:
    """Whether Hydra hands on a parsed value as it is, without resolving or merging it."""
    if isinstance(value, list):
        return all(map(_is_literal, value))
    return value is not None and not isinstance(value, dict | QuotedString) and "${" not in str(value)


def _literal_values(arguments: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Yield each key with the value that the command gives it last. Sweeps are left to their jobs."""
    overrides = OverridesParser.create().parse_overrides([argument for argument in arguments if "=" in argument])
    last_overrides = {override.key_or_group: override for override in overrides}
    for key, override in last_overrides.items():
        if not (override.is_sweep_override() or override.is_delete()) and _is_literal(value := override.value()):
            yield key, value


def refuse_bad_values(arguments: Sequence[str]) -> None:
    """Raise ``ValueError`` for the first of a command's values that no configuration could accept."""
    # A user's method may have any name. It can come from the command, an experiment, or the run stored in ``out``.
    may_have_own_methods = any(
        argument.lstrip("+").startswith(("custom", "experiment", "out=")) for argument in arguments
    )
    for key, value in _literal_values(arguments):
        if key not in BUILT_IN:
            _check_type(key, value)
        elif not (key == "methods" and may_have_own_methods):
            _check_names(key, value)
