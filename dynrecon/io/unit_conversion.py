"""Conversion of a raw scan's lengths and times to another unit."""

import numpy as np

from dynrecon.io import units
from dynrecon.io.raw import RawScan
from dynrecon.scans.geometry import Geometry
from dynrecon.utils.errors import InputError, format_option_name

_LENGTH_FIELDS = ("cell_size", "source_origin", "origin_detector", "detector_offset")


def convert_length_unit(raw: RawScan, unit: str | None) -> None:
    """Convert the lengths in `raw` to `unit`. Lengths without a known unit are left as they are."""
    factor = _get_conversion_factor("length_unit", raw.length_unit, unit, units.METRES_PER_UNIT)
    if factor == 1:
        return
    if raw.geometry.get("beam") == "vectors":
        raw.geometry |= Geometry.from_dict(raw.geometry).scale_lengths(factor).to_dict()
    else:
        raw.geometry |= {
            name: np.multiply(value, factor).tolist()
            for name, value in raw.geometry.items()
            if name in _LENGTH_FIELDS and not isinstance(value, str)
        }
    raw.propagation = raw.propagation and raw.propagation * factor
    raw.length_unit = unit


def convert_time_unit(raw: RawScan, unit: str | None) -> None:
    """Convert the times and exposures in `raw` to `unit`. Times without a known unit are left as they are."""
    factor = _get_conversion_factor("time_unit", raw.time_unit, unit, units.SECONDS_PER_UNIT)
    if factor == 1 or raw.times is None:
        return
    raw.times = raw.times * factor
    if "exposure" in raw.exposure_arrays:
        raw.exposure_arrays["exposure"] = raw.exposure_arrays["exposure"] * factor
    raw.time_unit = unit


def _get_conversion_factor(
    option_name: str, source_unit: str | None, target_unit: str | None, size_by_symbol: dict[str, float]
) -> float:
    source_size = size_by_symbol.get(units.get_unit_symbol(source_unit) or "")
    if source_size is None or target_unit is None:
        return 1
    target_size = size_by_symbol.get(units.get_unit_symbol(target_unit) or "")
    if target_size is None:
        raise InputError(
            f"The file's values are in {source_unit}, and cannot be converted to {target_unit!r}. "
            f"Set {format_option_name(option_name)} to one of {', '.join(size_by_symbol)}."
        )
    return source_size / target_size
