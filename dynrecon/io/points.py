"""A text table of points to track: a column for each axis, and optionally a column of names."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dynrecon.io import units
from dynrecon.io.table import read_lines, validate_decimal_marks
from dynrecon.io.table_layout import Row, is_value_cell, split_table
from dynrecon.io.table_values import parse_column
from dynrecon.scans.geometry import Floats
from dynrecon.utils.errors import InputError

# As in "x", "X [mm]", "x_um" or "position x (mm)". A row of units may repeat the unit.
_COORDINATE_PATTERN = re.compile(
    r"((pos|position|centroid|centre|center)[\s_]?)?(?P<axis>[xyz])"
    r"([\s_/(\[]+(in )?(?P<unit>\w+)\s*[)\]]?( (?P=unit))?)?",
    re.IGNORECASE,
)
_NAME_COLUMN_NAMES = ("name", "label", "id", "point")  # in order of precedence


class PointTable(NamedTuple):
    points: Floats  # (count, d), along the image's axes
    names: list[str] | None


def read_points(path: Path, ndim: int, length_unit: str | None) -> PointTable:
    """Return the points in `length_unit`. A header is required, because both orders of the axes are common."""
    # With decimal="point" a comma is a delimiter unless the table has another, in which case it is a decimal mark.
    header, rows = split_table(path, read_lines(path), decimal="point", find_role=_COORDINATE_PATTERN.fullmatch)
    matches = {index: match for index, name in enumerate(header) if (match := _COORDINATE_PATTERN.fullmatch(name))}
    indices = sorted(matches, key=lambda index: matches[index]["axis"].lower(), reverse=True)
    axis_names = list("zyx"[-ndim:])
    if [matches[index]["axis"].lower() for index in indices] != axis_names:
        actual = f"its columns are {', '.join(map(repr, header))}" if header else "it has no header"
        raise InputError(
            f"{path} needs one column for each axis of the {ndim}D result, but {actual}. "
            f"Start it with a line such as name,{','.join(reversed(axis_names))}."
        )
    validate_decimal_marks(path, rows, indices, None)
    columns = [_parse_coordinates(path, rows, index, matches[index], length_unit) for index in indices]
    name_index = _find_name_column(header, rows)
    return PointTable(np.stack(columns, -1), None if name_index is None else [row.cells[name_index] for row in rows])


def _parse_coordinates(path: Path, rows: list[Row], index: int, match: re.Match[str], unit: str | None) -> Floats:
    column_unit = units.get_unit_symbol(match["unit"] and match["unit"].lower())
    if column_unit not in (None, (unit or "").lower()) and not {column_unit, unit} <= units.METRES_PER_UNIT.keys():
        raise InputError(
            f"Cannot convert the column {match.string!r} of {path} to the result's unit of length, which is "
            f"{unit or 'not named'}. Give lengths in that unit, under {match['axis']!r}."
        )
    values = parse_column(path, rows, [row.cells[index] for row in rows], "", f"{match['axis']} coordinate").values
    return values * units.convert_length(units.Quantity(1.0, column_unit), unit)


def _find_name_column(header: list[str], rows: list[Row]) -> int | None:
    """Return the index of the column that the header identifies as names, or else of the first column of text."""
    column_names = [name.lower() for name in header]
    indices = [column_names.index(name) for name in _NAME_COLUMN_NAMES if name in column_names]
    indices += [index for index, cell in enumerate(rows[0].cells) if cell and not is_value_cell(cell)]
    return next(iter(indices), None)
