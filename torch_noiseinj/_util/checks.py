"""Validation of arguments, so that every entry point refuses bad input in the same words.

Each check raises a ``ValueError`` that calls the argument by the ``name`` that is passed. This module needs no torch.
"""

import math
import numbers
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Value = TypeVar("Value")

_LARGEST_COUNT = 1e18  # a little below the limit of a 64-bit integer, and far beyond any memory
MOST_DRAWN_COPIES = 10**6  # of one sample; their mean is then within a thousandth of its limit


def check_choice(name: str, value: Any, choices: Iterable[str], advice: str = "") -> None:
    """Raise a ``ValueError`` that lists the ``choices`` and any ``advice``, unless ``value`` is one of them."""
    choices = list(choices)
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(choices)}{advice}")


def _as_float_array(name: str, value: Any) -> Array:
    """Convert a number, a list, an array or a tensor to a float64 array. Booleans and text are refused."""
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    if array.dtype.kind not in "iuf":
        raise ValueError(f"{name} must be a number, got {value!r}")
    return array.astype(np.float64)


def check_range(name: str, value: Any, *, positive: bool = False, below: float = math.inf) -> Array:
    """Return ``value`` as a float64 array, after checking that every entry lies in [0, ``below``).

    With ``positive``, 0 is refused too.
    """
    array = _as_float_array(name, value)
    valid = (array > 0 if positive else array >= 0) & (array < below)
    if not valid.all():
        lower = "above 0" if positive else "at least 0"
        upper = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(f"{name} must be {lower} and {upper}, got {array[~valid].flat[0]:g}")
    return array


def check_copies(value: Any, name: str = "copies") -> Array:
    """Return one or several numbers of copies as a float64 array. Each must be a positive whole number or infinity."""
    array = _as_float_array(name, value)
    valid = (array >= 1) & (array == np.floor(array))
    if not valid.all():
        raise ValueError(f"{name} must be a whole number from 1 up, or inf, got {array[~valid].flat[0]:g}")
    return array


def check_limit(name: str, count: float, limit: int) -> float:
    """Return a ``count`` of things to do, after refusing one above the ``limit``. Infinity has formulas of its own."""
    if limit < count < math.inf:
        advice = "; for infinitely many, use inf" if name.endswith("copies") else ""
        raise ValueError(f"{name}={count:.15g} is above the limit of {limit:,}{advice}")
    return count


def check_drawn_copies(value: Any) -> float:
    """Return one number of copies that a fit is to draw: a positive whole number within the limit, or infinity."""
    return check_limit("copies", single("copies", check_copies(value)), MOST_DRAWN_COPIES)


def single(name: str, array: Array | float) -> float:
    """Return a scalar, or an array without dimensions, as a float. A list of numbers is refused."""
    if np.ndim(array) != 0:
        raise ValueError(f"{name} must be a single number here, but got a list of {np.size(array)}")
    return float(array)


def check_number(name: str, value: Any, *, positive: bool = False, below: float = math.inf) -> float:
    """Return ``value`` as one float, which must lie in [0, ``below``). With ``positive``, 0 is refused too."""
    return single(name, check_range(name, value, positive=positive, below=below))


def number_list(name: str, value: Any) -> list[float]:
    """Return a number, or a non-empty flat list of numbers, as a list of floats. All must be finite and at least 0."""
    values = check_range(name, value)
    if values.ndim > 1 or not values.size:
        raise ValueError(f"{name} must be a number or a list of numbers, got {value!r}")
    return values.ravel().tolist()


def check_probability(name: str, value: Any) -> float:
    """Return ``value`` as a float, which must lie in [0, 1]."""
    if (probability := check_number(name, value)) > 1:
        raise ValueError(f"{name} must be from 0 to 1, got {probability:g}")
    return probability


def check_count(name: str, value: Any, *, least: int = 1) -> int:
    """Return ``value`` as an int. It must have an integer type, and be no smaller than ``least``."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number from {least} up, got {value!r}")
    return int(value)


def required(name: str, value: Value | None) -> Value:
    """Return ``value``, or raise a ``ValueError`` if it is ``None``."""
    if value is None:
        raise ValueError(f"{name} needs a value")
    return value


def count_from_ratio(name: str, ratio: float, base: int, unit: str) -> int:
    """Return ``ratio * base`` rounded to a whole number, and refuse a result of zero or an absurdly large one.

    For the message, ``name`` is the setting that holds the ratio, and ``unit`` is what is counted, such as "samples".
    """
    count = ratio * base
    if not 0.5 < count < _LARGEST_COUNT:
        problem = f"rounds to zero; raise {name}" if count <= 0.5 else f"cannot fit in memory; lower {name}"
        raise ValueError(f"{name}={ratio:g} gives {count:.2g} {unit}, which {problem}")
    return round(count)
