"""The values in a column of a text table: numbers, dates and times of day."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dynrecon.io import units
from dynrecon.io.raw import TimeSource
from dynrecon.io.table_header import find_unit
from dynrecon.io.table_layout import Row
from dynrecon.scans.geometry import Floats
from dynrecon.utils.errors import InputError

SECONDS_PER_DAY = 86400
NUMBER_PATTERN = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_MAX_QUOTED_CELL_LENGTH = 40  # in error messages
_SERIAL_DATE_RANGE = (36526, 54789)  # the years 2000 to 2049, in the days of a spreadsheet
_MAX_SERIAL_DATE_INTERVAL = 0.25  # days between rows
_CLOCK_PATTERN = re.compile(
    r"(?P<hours>\d+):(?P<minutes>[0-5]\d)(:(?P<seconds>\d\d([.,]\d+)?))?\s*((?P<half>[ap])\.?m\.?)?", re.IGNORECASE
)
_DATE_PATTERN = re.compile(r"(\d{1,4})([-/.])(\d\d?)\2(\d{1,4}),?[T ]\s*(\d.*)")


class Column(NamedTuple):
    values: Floats
    unit: str | None
    source: TimeSource = "table"


def parse_number(cell: str) -> float | None:
    return float(cell.replace(",", ".")) if NUMBER_PATTERN.fullmatch(cell) else None


def parse_column(path: Path, rows: list[Row], cells: list[str], column_name: str, role: str) -> Column:
    """Parse the `cells` of `rows`, which must all have the format of the middle one."""
    middle_cell = cells[len(cells) // 2]

    def parse_cells(parse_cell: Callable[[str], float | None]) -> Floats:
        values = list(map(parse_cell, cells))
        if None not in values:
            return np.array(values)
        index = values.index(None)
        time_hint = ", or a time such as 2024-05-13 10:00:00.5, all in one format" if role == "time" else ""
        raise InputError(
            f"Line {rows[index].line_number} of {path} has {cells[index][:_MAX_QUOTED_CELL_LENGTH]!r} as its {role}. "
            f"Write a number with no unit and no thousands separator{time_hint}."
        )

    if role == "time" and _DATE_PATTERN.fullmatch(middle_cell):
        is_day_first = _is_day_first(cells)
        if is_day_first is None and not re.match(r"\d{4}", middle_cell):
            raise InputError(
                f"Line {rows[0].line_number} of {path} has {cells[0][:_MAX_QUOTED_CELL_LENGTH]!r} as its time, in "
                "which the day and the month are ambiguous. Write the dates as in 2024-05-13."
            )
        return Column(parse_cells(lambda cell: _parse_date_and_time(cell, is_day_first)), "s", "clock")
    if role == "time" and _parse_time_of_day(middle_cell) is not None:
        has_half = not middle_cell[-1].isdecimal()
        seconds = parse_cells(lambda cell: _parse_time_of_day(cell) if has_half != cell[-1:].isdecimal() else None)
        return Column(_unwrap_times_of_day(seconds, has_half), "s", "clock")
    column = Column(parse_cells(parse_number), find_unit(column_name, role))
    if role == "time" and column.unit is None and _may_be_serial_dates(column.values):
        raise InputError(
            f"{path} is ambiguous: the time {cells[0]} on line {rows[0].line_number} may be a spreadsheet's date, "
            "counted in days. Format the column as in 2024-05-13 10:00:00.5, or name its unit, as in 'time (s)'."
        )
    return column


def _may_be_serial_dates(values: Floats) -> bool:
    is_in_range = _SERIAL_DATE_RANGE[0] < values.min() and values.max() < _SERIAL_DATE_RANGE[1]
    return bool(is_in_range and np.ptp(values) < _MAX_SERIAL_DATE_INTERVAL * (len(values) - 1))


def _parse_time_of_day(cell: str, *, requires_seconds: bool = True) -> float | None:
    """Convert hh:mm:ss, with or without AM or PM, to seconds. Two fields alone may also be mm:ss."""
    match = _CLOCK_PATTERN.fullmatch(cell)
    if match is None or (requires_seconds and not match["seconds"] and not match["half"]):
        return None
    hours = int(match["hours"])
    if match["half"]:
        if hours > 12:
            return None
        hours = hours % 12 + (12 if match["half"].lower() == "p" else 0)
    return 3600 * hours + 60 * int(match["minutes"]) + float((match["seconds"] or "0").replace(",", "."))


def _unwrap_times_of_day(seconds: Floats, has_half: bool) -> Floats:
    """Continue `seconds` past midnight. Hours from 1 to 12 without AM or PM also wrap at 1 o'clock."""
    is_12_hour_clock = not has_half and seconds.min() >= 3600 and seconds.max() < 13 * 3600
    period = SECONDS_PER_DAY / 2 if is_12_hour_clock else SECONDS_PER_DAY
    wrap_counts = np.cumsum(np.diff(seconds, prepend=seconds[0]) < -period / 2)
    return seconds + period * wrap_counts


def _is_day_first(cells: list[str]) -> bool | None:
    """Return whether dates that end with the year start with the day, or None if both orders are valid."""
    for match in filter(None, map(_DATE_PATTERN.fullmatch, cells)):
        if match[2] == "." or int(match[1]) > 12:
            return True
        if int(match[3]) > 12:
            return False
    return None


def _parse_date_and_time(cell: str, is_day_first: bool | None) -> float | None:
    """Return `cell` as Unix time, or None if it is invalid or ambiguous."""
    match = _DATE_PATTERN.fullmatch(cell)
    if match is None:
        return None
    year, _, month, day, time_text = match.groups()
    if len(year) != 4:
        if is_day_first is None or len(day) != 4:
            return None
        year, month, day = (day, month, year) if is_day_first else (day, year, month)
    date_text = f"{year}-{month:0>2}-{day:0>2}"
    seconds = _parse_time_of_day(time_text, requires_seconds=False)
    if seconds is None:  # it may have a time zone
        return units.parse_timestamp(f"{date_text}T{time_text}")
    midnight = units.parse_timestamp(date_text)
    return None if midnight is None or seconds >= SECONDS_PER_DAY + 1 else midnight + seconds
