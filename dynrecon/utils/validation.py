"""Argument validators. Each raises an `InputError` that names the argument."""

import math
import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dynrecon.utils.errors import InputError


def validate_float(
    name: str, value: Any, *, min_value: float | None = None, greater_than: float | None = None
) -> float:
    """Return `value` as a finite float that is at least `min_value` and greater than `greater_than`."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}.")
    if min_value is not None and value < min_value:
        raise InputError(f"{name} must be at least {min_value:g}, not {value!r}.")
    if greater_than is not None and value <= greater_than:
        raise InputError(f"{name} must be greater than {greater_than:g}, not {value!r}.")
    return float(value)


def validate_integer(name: str, value: Any, *, min_value: int = 1) -> int:
    """Return `value` as an integer of at least `min_value`."""
    if not validate_float(name, value, min_value=min_value).is_integer():
        raise InputError(f"{name} must be an integer, not {value!r}.")
    return int(value)


def validate_choice(name: str, value: Any, choices: Any) -> None:
    """Raise `InputError` unless `value` is one of `choices`."""
    if value not in tuple(choices):
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def validate_type(name: str, value: Any, expected_type: type, description: str) -> None:
    """Raise `InputError` unless `value` is an instance of `expected_type`, which `description` names."""
    if not isinstance(value, expected_type):
        raise InputError(f"{name} must be {description}, not {type(value).__name__}.")


def validate_real_array(name: str, values: Any) -> NDArray[Any]:
    """Return `values` as a NumPy array of real numbers."""
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} must be a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must contain real numbers, not {array.dtype}.")
    return array


def validate_finite_array(name: str, values: Any) -> NDArray[Any]:
    """Return `values` as a NumPy array of finite real numbers."""
    array = validate_real_array(name, values)
    if not np.isfinite(array).all():
        raise InputError(f"{name} contains NaN or infinite values. Remove or correct them.")
    return array


def validate_vector(name: str, values: Any) -> NDArray[np.float64]:
    """Return a read-only, finite float64 copy of a number or a list of numbers."""
    array = np.array(validate_real_array(name, values), dtype=np.float64, ndmin=1)
    if array.ndim != 1:
        raise InputError(f"{name} must be one-dimensional, not of shape {array.shape}.")
    if not np.isfinite(array).all():
        first_index = np.flatnonzero(~np.isfinite(array))[0]
        raise InputError(
            f"{name} contains NaN or infinite values, first at index {first_index}. Remove or correct them."
        )
    array.flags.writeable = False
    return array
