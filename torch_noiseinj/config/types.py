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
MAX_POINTS = 100_000


def _expand(name: str, value: Any, whole: bool) -> list[Any]:
    """A number, or the numbers of a grid ``lin:FIRST:LAST:COUNT`` or ``log:FIRST:LAST:COUNT``."""
    if not isinstance(value, str):
        return [value]
    try:
        if ":" not in value:
            return [float(value)]
        kind, first, last, count = value.split(":")
        ends = float(first), float(last)
        if not (int(count) >= 1 and all(map(math.isfinite, ends)) and (kind == "lin" or min(ends) > 0)):
            raise ValueError
        spaced = np.linspace if kind == "lin" else {"log": np.geomspace}[kind]
    except (ValueError, KeyError):
        raise ValueError(
            f"{name} must be a number, a list, or a grid such as lin:0.5:3:6 or log:1e-4:1:9, got {value!r}"
        ) from None
    if int(count) > MAX_POINTS:
        raise ValueError(f"{name} has a grid of {int(count):,} values, but the limit is {MAX_POINTS:,} points")
    return [round(point) if whole else float(f"{point:.12g}") for point in spaced(*ends, int(count))]


def _listed(name: str, value: Any) -> list[Any]:
    if value is None or value == []:
        raise ValueError(f"{name} needs a value")
    return value if isinstance(value, list) else [value]


def parse_numbers(
    name: str, value: Any, check: Callable[[str, Any], float], tunable: bool = False, whole: bool = False
) -> list[Any]:
    result = []
    for item in _listed(name, value):
        result += [item] if tunable and item == TUNED else [check(name, x) for x in _expand(name, item, whole)]
    return list(dict.fromkeys(result))


def numbers(check: Callable[[str, Any], float], *, tunable: bool = False, whole: bool = False) -> BeforeValidator:
    return BeforeValidator(lambda value, info: parse_numbers(str(info.field_name), value, check, tunable, whole))


def names(key: str, *more: str) -> BeforeValidator:
    """For a list of the ``choices_of`` a key, or of ``more`` names. The validation's context may add to them."""

    def parse(value: Any, info: ValidationInfo) -> list[str]:
        given = _listed(key, value)
        for name in given:
            check_choice(key, name, [*more, *choices_of(key), *(info.context or {}).get(key, ())])
        return list(dict.fromkeys(given))

    return BeforeValidator(parse)


def checked(**bounds: Any) -> AfterValidator:
    """For a single number, with the bounds of ``check_number``."""
    return AfterValidator(lambda value, info: check_number(str(info.field_name), value, **bounds))


def whole_number(name: str, value: Any, least: int = 1) -> int:
    return check_count(name, int(value) if isinstance(value, float) and value.is_integer() else value, least=least)


def count_from(least: int) -> BeforeValidator:
    return BeforeValidator(lambda value, info: whole_number(str(info.field_name), value, least))


Count = Annotated[int, count_from(1)]
Index = Annotated[int, count_from(0)]
Numbers = Annotated[list[float], numbers(check_number)]
Ratios = Annotated[list[float], numbers(partial(check_number, positive=True))]
Tunable = list[float | Literal["tuned"]]
NameList = Annotated[list[str], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
