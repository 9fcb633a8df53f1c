"""A scan's attached table of conditions, such as load or temperature, at the times of frames."""

import math

import numpy as np

from dynrecon.result import Result
from dynrecon.scans.geometry import Floats


def interpolate_conditions(result: Result, times: Floats) -> dict[str, Floats]:
    """Return each condition at `times`, by name. It is linear between its values, and NaN outside their times."""
    table = result.settings.get("scan", {}).get("conditions") or {"columns": {}}
    conditions = {}
    for name, column in table["columns"].items():
        values = np.array(column, dtype=float)
        has_value = np.isfinite(values)
        conditions[name] = np.full(len(times), np.nan)
        if has_value.any():
            conditions[name] = np.interp(times, np.array(table["times"])[has_value], values[has_value], np.nan, np.nan)
    return conditions


def format_condition(value: float, digit_count: int) -> str:
    """Format `value` with `digit_count` significant digits, and NaN as an empty string."""
    return "" if math.isnan(value) else f"{value:.{digit_count}g}"
