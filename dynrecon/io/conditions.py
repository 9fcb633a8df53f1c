"""A table of load, temperature or the like against time, on the time axis of a scan."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dynrecon.io import units
from dynrecon.io.options import ScanOptions
from dynrecon.io.raw import RawScan
from dynrecon.io.table import read_named_columns
from dynrecon.io.table_header import find_unit, infer_role
from dynrecon.io.table_values import SECONDS_PER_DAY, Column
from dynrecon.io.time_stamps import infer_unix_unit
from dynrecon.scans.geometry import Floats
from dynrecon.utils.errors import InputError, format_option_name
from dynrecon.utils.validation import validate_type, validate_vector

_MAX_STORED_ROW_COUNT = 4096  # a longer table is sampled at the scan's times
_OPTION = format_option_name("conditions")


def read_conditions(raw: RawScan, times: Floats, options: ScanOptions) -> dict[str, Any]:
    """Return `Scan.about["conditions"]` for a scan whose views have `times`."""
    if isinstance(options.conditions, str | os.PathLike):
        raw.input_paths.append(Path(options.conditions))
        time_column, columns = read_named_columns(Path(options.conditions), options)
    else:
        time_column, columns = _convert_mapping(options.conditions)
    if not columns:
        raise InputError(f"{_OPTION} has no column of numbers other than the time.")
    row_count = len(next(iter(columns.values())))
    scan_unit = units.get_unit_symbol(options.time_unit or raw.time_unit)
    if time_column is None or (time_column.unit and scan_unit in ("step", "view")):
        row_times = _get_step_times(raw, times, row_count)
    else:
        row_times = _convert_to_scan_times(time_column, raw, times, scan_unit)
    order = np.argsort(row_times, kind="stable")
    row_times = row_times[order]
    stored_times = row_times
    if row_count > _MAX_STORED_ROW_COUNT:
        stored_times = np.unique(times.clip(row_times[0], row_times[-1]))
    stored_columns = {}
    for name, values in columns.items():
        values = values[order]
        is_valid = np.isfinite(values)
        if row_count > _MAX_STORED_ROW_COUNT or not is_valid.all():
            values = np.interp(stored_times, row_times[is_valid], values[is_valid])
        stored_columns[name] = values.tolist()
    return {"times": stored_times.tolist(), "columns": stored_columns}


def _convert_mapping(conditions: Any) -> tuple[Column | None, dict[str, Floats]]:
    validate_type(_OPTION, conditions, Mapping, "the path of a table, or a dict of columns")
    columns = {str(name): validate_vector(f"conditions[{name!r}]", values) for name, values in conditions.items()}
    if len(set(map(len, columns.values()))) > 1:
        raise InputError(f"The columns of {_OPTION} must have equal lengths, not {list(map(len, columns.values()))}.")
    names = [name for is_weak in (False, True) for name in columns if infer_role(name, allow_weak=is_weak) == "time"]
    return Column(columns.pop(names[0]), find_unit(names[0], "time")) if names else None, columns


def _get_step_times(raw: RawScan, times: Floats, row_count: int) -> Floats:
    """Return the time of each row of a table that has one row for each time step, or for each view."""
    step_indices = raw.get_step_indices()
    step_times = times[0] + np.bincount(step_indices, times - times[0]) / np.bincount(step_indices)
    for row_times in step_times, np.unique(times), times:
        if len(row_times) == row_count:
            return row_times
    raise InputError(
        f"{_OPTION} has {row_count} rows, and the scan has {len(step_times)} time step(s) and {len(times)} views. "
        "Give one row for each step, or give both the table a time column and the scan its times."
    )


def _convert_to_scan_times(column: Column, raw: RawScan, times: Floats, scan_unit: str | None) -> Floats:
    """Return the table's times in the unit and from the origin of the scan's `times`."""
    unix_unit = infer_unix_unit(column.values)
    scan_seconds = units.SECONDS_PER_UNIT.get(scan_unit or "")
    table_seconds = units.SECONDS_PER_UNIT.get(column.unit or unix_unit or "")
    row_times = column.values * (table_seconds / scan_seconds if table_seconds and scan_seconds else 1)
    if scan_seconds:
        is_scan_absolute = infer_unix_unit(times * scan_seconds) == "s"
        origin = 0.0 if is_scan_absolute else raw.start_time  # the Unix time at which the scan's time is 0
        if unix_unit and origin is not None:
            row_times = row_times - origin / scan_seconds
        elif column.source == "clock" and not unix_unit and origin is not None:  # times of day
            day_count = np.round((origin + (times.mean() - row_times.mean()) * scan_seconds) / SECONDS_PER_DAY)
            row_times = row_times + (day_count * SECONDS_PER_DAY - origin) / scan_seconds
        elif is_scan_absolute:
            row_times = row_times + times.min()
            raw.notes.append("The times of the conditions are taken as counted from the scan's first view.")
    if row_times.max() < times.min() or row_times.min() > times.max():
        raise InputError(
            f"The times in {_OPTION} range from {row_times.min():.15g} to {row_times.max():.15g}, outside the scan's, "
            f"from {times.min():.15g} to {times.max():.15g}. Use the scan's clock and time zone."
        )
    return row_times
