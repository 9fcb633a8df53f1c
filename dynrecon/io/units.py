"""Unit names as files spell them, and conversions between units."""

from datetime import UTC, datetime
from typing import NamedTuple

from dynrecon.scans.scan_validation import RADIANS_PER_UNIT
from dynrecon.utils.errors import InputError, format_option_name

METRES_PER_UNIT = {"m": 1.0, "cm": 1e-2, "mm": 1e-3, "um": 1e-6, "nm": 1e-9}
SECONDS_PER_UNIT = {"h": 3600.0, "min": 60.0, "s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_KEV_PER_UNIT = {"ev": 1e-3, "kev": 1.0, "mev": 1e3, "j": 1 / 1.602176634e-16}
_MAX_UNLABELLED_KEV = 1000  # a larger energy without a unit is in eV
_PREFIX_SYMBOLS = {"": "", "centi": "c", "milli": "m", "micro": "u", "nano": "n"}
_BASE_SYMBOLS = {"metre": "m", "meter": "m", "second": "s"}
_SYMBOLS_BY_NAME = {
    "micron": "um",
    "\N{MICRO SIGN}m": "um",
    "\N{GREEK SMALL LETTER MU}m": "um",
    "\N{MICRO SIGN}s": "us",
    "sec": "s",
    "msec": "ms",
    "\N{GREEK SMALL LETTER MU}s": "us",
    "usec": "us",
    "minute": "min",
    "hour": "h",
    "hr": "h",
    "\N{DEGREE SIGN}": "deg",
} | {
    prefix + base: prefix_symbol + base_symbol
    for prefix, prefix_symbol in _PREFIX_SYMBOLS.items()
    for base, base_symbol in _BASE_SYMBOLS.items()
}


class Quantity(NamedTuple):
    value: float
    unit: str | None


def get_unit_symbol(name: str | None) -> str | None:
    """Return the standard symbol of a unit, or `name` itself if it is unknown."""
    if name is None:
        return None
    lowercase_name = name.lower()
    singular_name = lowercase_name.removesuffix("s")
    return _SYMBOLS_BY_NAME.get(lowercase_name) or _SYMBOLS_BY_NAME.get(singular_name, name)


def normalise_angle_unit(name: str) -> str:
    """Return "degrees" or "radians" for any spelling of either."""
    radians_per_unit = RADIANS_PER_UNIT.get(str(get_unit_symbol(name)).lower())
    if radians_per_unit is None:
        raise InputError(
            f"The angle unit {name!r} is unknown. Set {format_option_name('angle_unit')} to degrees or radians."
        )
    return "radians" if radians_per_unit == 1 else "degrees"


def convert_length(length: Quantity, unit: str | None) -> float:
    """Return `length` in `unit`. If either unit is unknown, the two are assumed to be equal."""
    source_metres = METRES_PER_UNIT.get(get_unit_symbol(length.unit) or "")
    target_metres = METRES_PER_UNIT.get(get_unit_symbol(unit) or "")
    if source_metres and target_metres:
        return length.value * source_metres / target_metres
    return length.value


def select_length_unit(file_unit: str | None, user_unit: str | None) -> str | None:
    """Return the unit in which a reader combines the file's lengths with the user's."""
    return user_unit if get_unit_symbol(user_unit) in METRES_PER_UNIT else file_unit


def convert_to_kev(energy: Quantity | None) -> float | None:
    """Return a photon energy in keV, or None if it is absent, not positive or in an unknown unit."""
    if energy is None or energy.value <= 0:
        return None
    unit = energy.unit or ("keV" if energy.value < _MAX_UNLABELLED_KEV else "eV")
    kev_per_unit = _KEV_PER_UNIT.get(unit.lower())
    return kev_per_unit and energy.value * kev_per_unit


def parse_timestamp(text: str) -> float | None:
    """Return an ISO 8601 date and time as Unix time, or None if it is invalid. The time zone defaults to UTC."""
    try:
        timestamp = datetime.fromisoformat(text)
    except ValueError:
        return None
    if timestamp.tzinfo is None:
        timestamp = timestamp.replace(tzinfo=UTC)
    return timestamp.timestamp()
