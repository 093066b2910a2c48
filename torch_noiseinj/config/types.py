"""The types of keys: counts, lists of names, and lists and grids of numbers."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BeforeValidator, ValidationInfo

from torch_noiseinj._util.checks import check_choice, check_count, check_number
from torch_noiseinj.config.choices import choices_of

TUNED = "tuned"
IMPORT_ADVICE = ", or give a function's dotted name, such as torch.nn.functional.mish"
MAX_POINTS = 100_000  # in one run; a larger grid is refused before it is built


def _expand(name: str, value: Any, whole: bool) -> list[Any]:
    """Return the numbers that one item of the key ``name`` stands for, rounded if they must be ``whole``.

    The item is a number, or a grid ``lin:FIRST:LAST:COUNT`` or ``log:FIRST:LAST:COUNT``.
    """
    if not isinstance(value, str):
        return [value]
    try:
        if ":" not in value:
            return [float(value)]
        kind, first, last, count = value.split(":")
        ends = float(first), float(last)
        has_valid_ends = all(map(math.isfinite, ends)) and (kind == "lin" or min(ends) > 0)
        if int(count) < 1 or not has_valid_ends:
            raise ValueError  # which gets its message below
        spaced: Any = {"lin": np.linspace, "log": np.geomspace}[kind]
    except (ValueError, KeyError):
        raise ValueError(
            f"{name} must be a number, a list, or a grid such as lin:0.5:3:6 or log:1e-4:1:9, got {value!r}"
        ) from None
    if int(count) > MAX_POINTS:
        raise ValueError(f"{name} has a grid of {int(count):,} values, but the limit is {MAX_POINTS:,} points")
    return [round(point) if whole else float(f"{point:.12g}") for point in spaced(*ends, int(count))]


def _listed(name: str, value: Any) -> list[Any]:
    """Return a key's value as a list, which must not be empty."""
    if value is None or value == []:
        raise ValueError(f"{name} needs a value")
    return value if isinstance(value, list) else [value]


def parse_numbers(
    name: str, value: Any, check: Callable[[str, Any], float], tunable: bool = False, whole: bool = False
) -> list[Any]:
    """Return the distinct numbers that a key's value stands for, each passed through ``check``.

    The value is a number, a grid, or a list of those. If ``tunable``, it may also hold the word ``tuned``.
    """
    result: list[Any] = []
    for item in _listed(name, value):
        is_tuned = tunable and item == TUNED
        result += [TUNED] if is_tuned else [check(name, number) for number in _expand(name, item, whole)]
    return list(dict.fromkeys(result))


def numbers(check: Callable[[str, Any], float], *, tunable: bool = False, whole: bool = False) -> BeforeValidator:
    """Return a pydantic validator that turns a key's value into a list of numbers, by ``parse_numbers``."""
    return BeforeValidator(lambda value, info: parse_numbers(str(info.field_name), value, check, tunable, whole))


def is_dotted_name(name: Any) -> bool:
    """Whether a key's value names a function to import, such as ``torch.tanh``, rather than a built-in choice."""
    return isinstance(name, str) and "." in name


def names(key: str, *more: str, importable: bool = False) -> BeforeValidator:
    """Return a pydantic validator for a key that takes one name or a list of them.

    Valid names are those registered for the key, the ``more`` ones, and those under the key in pydantic's context, by
    which ``parse_config`` passes the user's own methods. If ``importable``, any dotted name is valid too, such as
    ``torch.tanh``. It is not imported here.
    """

    def parse(value: Any, info: ValidationInfo) -> list[str]:
        chosen = _listed(key, value)
        advice = IMPORT_ADVICE if importable else ""
        for name in chosen:
            if not (importable and is_dotted_name(name)):
                check_choice(key, name, [*more, *choices_of(key), *(info.context or {}).get(key, ())], advice)
        return list(dict.fromkeys(chosen))

    return BeforeValidator(parse)


def _truth_values(value: Any, info: ValidationInfo) -> list[bool]:
    """Validate a key that takes ``true``, ``false`` or a list of both. False comes first."""
    values = _listed(str(info.field_name), value)
    if not all(isinstance(item, bool) for item in values):
        raise ValueError(f"{info.field_name} must be true, false or [false,true], got {value!r}")
    return sorted(set(values))


def _layer_names(value: Any) -> list[str]:
    """Validate the key ``layer``. The layers of a ``Sequential`` are named by numbers."""
    values = _listed("layer", value)
    if any(isinstance(item, bool) or not isinstance(item, str | int) or item == "" for item in values):
        raise ValueError(f"layer must be a name or a list of names, as in 'layer=[0,blocks.*.mlp]', got {value!r}")
    return list(dict.fromkeys(map(str, values)))


def checked(**bounds: Any) -> AfterValidator:
    """Return a pydantic validator for a single number, which must lie within the ``bounds`` of ``check_number``."""
    return AfterValidator(lambda value, info: check_number(str(info.field_name), value, **bounds))


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """Check that a key's value is a whole number of at least ``least``, and return it. ``1e3`` counts as whole."""
    return check_count(name, int(value) if isinstance(value, float) and value.is_integer() else value, least=least)


def count_from(least: int) -> BeforeValidator:
    """Return a pydantic validator for a whole number of at least ``least``."""
    return BeforeValidator(lambda value, info: whole_number(str(info.field_name), value, least))


Count = Annotated[int, count_from(1)]
Index = Annotated[int, count_from(0)]
Numbers = Annotated[list[float], numbers(check_number)]
Ratios = Annotated[list[float], numbers(partial(check_number, positive=True))]
Switches = Annotated[list[bool], BeforeValidator(_truth_values)]
LayerNames = Annotated[list[str], BeforeValidator(_layer_names)]
Tunable = list[float | Literal["tuned"]]
NameList = Annotated[list[str], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
