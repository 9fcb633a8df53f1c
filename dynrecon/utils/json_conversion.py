"""Conversion of metadata to the types that JSON stores."""

import datetime
import decimal
import enum
import json
import numbers
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from dynrecon.utils.errors import InputError

_MAX_DEPTH = 64  # also terminates the recursion for a container that contains itself


def convert_to_json_types(name: str, value: Any) -> Any:
    """Return a deep copy of `value` that consists of dict, list, str, int, float, bool and None.

    Arrays, tensors and tuples become lists. Paths, dates, UTF-8 bytes and dictionary keys become strings. NaN and
    infinity are preserved, since Python's `json` reads them back. Any other type raises an `InputError` that names
    the entry, such as `name['stage'][2]`.
    """
    return _convert_value(name, value, depth=0)


def _convert_value(name: str, value: Any, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise InputError(f"{name} cannot be stored: it contains itself, or is nested more than {_MAX_DEPTH} deep.")
    match value:
        case None:
            return None
        case enum.Enum():
            return _convert_value(name, value.value, depth + 1)
        case bool() | np.bool_():
            return bool(value)
        case str() | np.datetime64():
            return str(value)
        case np.timedelta64() | np.void() | np.complexfloating():  # tolist() has no faithful JSON type for these
            raise _create_type_error(name, value)
        case numbers.Integral():
            return int(value)
        case numbers.Real() | decimal.Decimal():
            return float(value)
        case bytes():
            return _decode_bytes(name, value)
        case os.PathLike():
            return os.fsdecode(value)
        case datetime.date() | datetime.time():
            return value.isoformat()
        case Mapping():
            return _convert_mapping(name, value, depth)
        case np.ndarray() if value.dtype.kind in "mMV":  # tolist() would turn nanosecond times into integers
            return _convert_value(name, list(value) if value.ndim else value[()], depth + 1)
        case list() | tuple() | range():
            return [_convert_value(f"{name}[{index}]", item, depth + 1) for index, item in enumerate(value)]
        case _ if hasattr(type(value), "tolist"):
            return _convert_value(name, value.tolist(), depth + 1)
    raise _create_type_error(name, value)


def _convert_mapping(name: str, mapping: Mapping[Any, Any], depth: int) -> dict[str, Any]:
    converted: dict[str, Any] = {}
    for key, value in mapping.items():
        string_key = _convert_key(name, key)
        if string_key in converted:
            raise InputError(f"{name} cannot be stored: two of its keys convert to {string_key!r}. Rename one.")
        converted[string_key] = _convert_value(f"{name}[{key!r}]", value, depth + 1)
    return converted


def _convert_key(name: str, key: Any) -> str:
    key_name = f"The key {key!r} of {name}"
    converted = convert_to_json_types(key_name, key)
    if isinstance(converted, list | dict):
        raise InputError(f"{key_name} cannot be stored: its type is {type(key).__name__}. Use a string or a number.")
    return converted if isinstance(converted, str) else json.dumps(converted)


def _decode_bytes(name: str, value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError as error:
        raise InputError(f"{name} cannot be stored: its bytes are not UTF-8. Decode them to a string.") from error


def _create_type_error(name: str, value: Any) -> InputError:
    return InputError(
        f"{name} cannot be stored: its type is {type(value).__name__}. "
        "Use a string, a real number, a boolean, None, a path, a date, or a list, array or dict of those."
    )
