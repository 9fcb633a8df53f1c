"""Validation of `Scan.about`, which is stored as JSON in scan files and result files."""

import re
from collections.abc import Mapping
from typing import Any

from dynrecon.utils.errors import InputError
from dynrecon.utils.json_conversion import convert_to_json_types
from dynrecon.utils.validation import validate_type


def validate_about(about: Any) -> dict[str, Any]:
    """Return a copy of `about` in JSON types, and check the entries that dynrecon reads."""
    validate_type("about", about, Mapping, "a dict")
    about = convert_to_json_types("about", about)
    for key in "length_unit", "time_unit":
        unit = about.get(key)
        # Units are also HDF5 attributes, which cannot contain NUL or surrogate characters.
        if unit is not None and not (isinstance(unit, str) and re.fullmatch("[^\\0\\ud800-\\udfff]*", unit)):
            raise InputError(f"about[{key!r}] must be a printable string or None, not {unit!r}.")
    validate_type("about['path']", about.get("path", ""), str, "a string or a path")
    if isinstance(about.get("notes"), str):
        about["notes"] = [about["notes"]]
    validate_type("about['notes']", about.get("notes", []), list, "a string or a list")
    validate_type("about['previous_loads']", about.get("previous_loads", []), list, "a list")
    return about
