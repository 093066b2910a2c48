"""Validation of arguments, so that every entry point refuses bad input in the same words. It needs no torch."""

import math
import numbers
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Value = TypeVar("Value")


def check_choice(name: str, value: Any, choices: Iterable[str]) -> None:
    choices = list(choices)
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")


def _floats(name: str, value: Any) -> Array:
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    if array.dtype.kind not in "iuf":
        raise ValueError(f"{name} must be a number, got {value!r}")
    return array.astype(np.float64)


def check_range(name: str, value: Any, *, positive: bool = False, below: float = math.inf) -> Array:
    """Return ``value`` as an array whose entries are at least 0 (above 0 if ``positive``) and ``below``."""
    array = _floats(name, value)
    valid = (array > 0 if positive else array >= 0) & (array < below)
    if not valid.all():
        lower = "above 0" if positive else "at least 0"
        upper = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(f"{name} must be {lower} and {upper}, got {array[~valid].flat[0]:g}")
    return array


def check_copies(value: Any, name: str = "copies") -> Array:
    array = _floats(name, value)
    valid = (array >= 1) & (array == np.floor(array))
    if not valid.all():
        raise ValueError(f"{name} must be a whole number from 1 up, or inf, got {array[~valid].flat[0]:g}")
    return array


def single(name: str, array: Array | float) -> float:
    if np.ndim(array) != 0:
        raise ValueError(f"{name} must be a single number here, got {np.size(array)} of them")
    return float(array)


def check_number(name: str, value: Any, *, positive: bool = False, below: float = math.inf) -> float:
    return single(name, check_range(name, value, positive=positive, below=below))


def number_list(name: str, value: Any) -> list[float]:
    values = check_range(name, value)
    if values.ndim > 1 or not values.size:
        raise ValueError(f"{name} must be a number or a list of numbers, got {value!r}")
    return values.ravel().tolist()


def check_probability(name: str, value: Any) -> float:
    if (probability := check_number(name, value)) > 1:
        raise ValueError(f"{name} must be from 0 to 1, got {probability:g}")
    return probability


def check_count(name: str, value: Any, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number from {least} up, got {value!r}")
    return int(value)


def required(name: str, value: Value | None) -> Value:
    if value is None:
        raise ValueError(f"{name} needs a value")
    return value


def count_from_ratio(name: str, ratio: float, base: int, unit: str) -> int:
    if not 0.5 < ratio * base < 1e18:
        problem = "rounds to zero" if ratio * base <= 0.5 else "cannot fit in memory"
        raise ValueError(f"{name}={ratio:g} gives {ratio * base:.2g} {unit}, which {problem}")
    return round(ratio * base)
