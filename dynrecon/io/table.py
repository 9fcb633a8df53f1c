"""Text tables of angles and times: the role of each column, and its values."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dynrecon.io.angle_units import spans_half_turns
from dynrecon.io.options import ScanOptions
from dynrecon.io.stack import MAX_VIEW_COUNT
from dynrecon.io.table_header import ROLE_PATTERNS, infer_role, is_date_name
from dynrecon.io.table_layout import Row, is_value_cell, split_table
from dynrecon.io.table_values import NUMBER_PATTERN, Column, parse_column, parse_number
from dynrecon.scans.geometry import Floats
from dynrecon.utils.decoder_errors import convert_decoder_errors
from dynrecon.utils.errors import InputError, format_option_name
from dynrecon.utils.validation import validate_choice

_MAX_TABLE_BYTES = 1 << 27
_MAX_PREAMBLE_LINE_COUNT = 1 << 10  # in addition to `MAX_VIEW_COUNT` rows
_MAX_LINE_LENGTH = 1 << 24


@dataclass(frozen=True)
class Table:
    columns: dict[str, Column]  # by role: "angle", "time", or both
    text_columns: list[list[str]]  # the columns without values, such as file names


def read_table(path: Path, expected_role: str, options: ScanOptions) -> Table:
    """Return the columns that the header or `options` identify. A single unnamed column has `expected_role`."""
    header, rows = _read_rows(path, options)
    cell_columns = [list(cells) for cells in zip(*(row.cells for row in rows), strict=True)]
    value_indices = [index for index, cells in enumerate(cell_columns) if any(map(is_value_cell, cells))]

    user_roles = options.table_columns if expected_role == "angle" else None
    index_by_role = _parse_roles(user_roles, len(cell_columns)) if user_roles else _infer_roles(path, header, rows)
    has_positional_roles = expected_role not in index_by_role
    if has_positional_roles:
        unassigned_indices = [index for index in value_indices if index not in index_by_role.values()]
        max_count = 2 if expected_role == "angle" and not header else 1
        if not 0 < len(unassigned_indices) <= max_count:
            cause = f"its {len(cell_columns)} columns have no header that names the {expected_role}"
            raise _create_ambiguous_columns_error(path, cause)
        index_by_role |= dict(zip((expected_role, "time"), unassigned_indices, strict=False))

    validate_decimal_marks(path, rows, list(index_by_role.values()), options.decimal)
    columns = {role: _parse_role_column(path, header, rows, index, role) for role, index in index_by_role.items()}
    if has_positional_roles and not header and len(columns) == 2:
        _validate_column_order(path, columns["angle"].values, columns["time"].values)
    return Table(columns, [cells for index, cells in enumerate(cell_columns) if index not in value_indices])


def read_named_columns(path: Path, options: ScanOptions) -> tuple[Column | None, dict[str, Floats]]:
    """Return the time column, if there is one, and the other columns of numbers by name. An empty cell is NaN."""
    header, rows = _read_rows(path, options)
    if not header:
        raise InputError(f"{path} has no header. Name its columns in a line such as 'time (s),load (N)'.")
    time_index = _infer_roles(path, header, rows, roles=("time",)).get("time")
    number_indices = [
        index
        for index, name in enumerate(header)
        if index != time_index and not is_date_name(name)
        if 2 * sum(is_value_cell(row.cells[index]) for row in rows) > sum(bool(row.cells[index]) for row in rows)
    ]
    validate_decimal_marks(
        path, rows, [*number_indices, *([] if time_index is None else [time_index])], options.decimal
    )
    columns = {}
    for index in number_indices:
        name = header[index] if header[index] and header[index] not in columns else f"{header[index]} {index + 1}"
        is_filled = [row.cells[index].lower() not in ("", "nan") for row in rows]
        filled_rows = list(itertools.compress(rows, is_filled))
        columns[name] = np.full(len(rows), np.nan)
        columns[name][is_filled] = _parse_role_column(path, header, filled_rows, index, f"value of {name!r}").values
    return None if time_index is None else _parse_role_column(path, header, rows, time_index, "time"), columns


def _read_rows(path: Path, options: ScanOptions) -> tuple[list[str], list[Row]]:
    validate_choice(format_option_name("decimal"), options.decimal, (None, "point", "comma"))
    return split_table(path, read_lines(path), options.decimal)


def read_lines(path: Path) -> list[str]:
    """Return the lines of a UTF-8 table that is within the limits on its size."""
    with convert_decoder_errors(path, "text"):
        byte_count = path.stat().st_size
    if byte_count > _MAX_TABLE_BYTES:
        raise InputError(f"{path} has {byte_count:,} bytes, above the table limit of {_MAX_TABLE_BYTES >> 20} MiB.")
    with convert_decoder_errors(path, "text"):
        text = path.read_text("utf-8-sig", errors="replace")
    if match := re.search("[\0\N{REPLACEMENT CHARACTER}]", text):
        line_number = text.count("\n", 0, match.start()) + 1
        raise InputError(f"{path} is not UTF-8 text, from line {line_number}. Save it as CSV in UTF-8.")
    line_count = text.count("\n")
    if line_count > MAX_VIEW_COUNT + _MAX_PREAMBLE_LINE_COUNT:
        raise InputError(f"{path} has {line_count:,} lines, above the limit of {MAX_VIEW_COUNT:,} rows.")
    lines = text.replace("\N{MINUS SIGN}", "-").split("\n")
    if max(map(len, lines)) > _MAX_LINE_LENGTH:
        raise InputError(f"{path} has a line above the limit of {_MAX_LINE_LENGTH:,} characters.")
    return lines


def _infer_roles(
    path: Path, header: list[str], rows: list[Row], roles: tuple[str, ...] = tuple(ROLE_PATTERNS)
) -> dict[str, int]:
    """Return the column index of each of `roles` that `header` names."""
    index_by_role = {}
    for role in roles:
        indices = [index for index, name in enumerate(header) if infer_role(name) == role]
        if role == "time" and len(rows) > 1:
            indices = [index for index in indices if not _is_setting(rows, index)]
        indices = [index for index in indices if infer_role(header[index], allow_weak=False)] or indices
        if len(indices) > 1:
            names = ", ".join(repr(header[index]) for index in indices)
            raise _create_ambiguous_columns_error(path, f"several of the columns {names} have the same role")
        if indices:
            index_by_role[role] = indices[0]
    return index_by_role


def _is_setting(rows: list[Row], column_index: int) -> bool:
    """Return whether a column is empty, or repeats one number other than 0, as an exposure time does."""
    first_cell = rows[0].cells[column_index]
    is_constant = all(row.cells[column_index] == first_cell for row in rows)
    return is_constant and (not first_cell or bool(parse_number(first_cell)))


def _parse_role_column(path: Path, header: list[str], rows: list[Row], column_index: int, role: str) -> Column:
    """Parse one column. A time of day is combined with a column of dates, unless all rows have the same date."""
    cells = [row.cells[column_index] for row in rows]
    date_indices = [index for index, name in enumerate(header) if is_date_name(name) and index != column_index]
    if role == "time" and date_indices and re.match(r"\d+:", cells[0]):
        dates = [row.cells[date_indices[0]] for row in rows]
        if len(set(dates)) > 1 or re.match(r"\d{4}-", dates[0]):
            cells = [f"{date} {cell}" for date, cell in zip(dates, cells, strict=True)]
    return parse_column(path, rows, cells, header[column_index] if header else "", role)


def _parse_roles(table_columns: str, column_count: int) -> dict[str, int]:
    """Return the column index of each role in a string such as "skip,time,angle"."""
    roles = [role.strip() for role in table_columns.split(",")]
    has_unknown_roles = bool(set(roles) - {*ROLE_PATTERNS, "skip"})
    if len(roles) != column_count or roles.count("angle") != 1 or roles.count("time") > 1 or has_unknown_roles:
        raise InputError(
            f"{format_option_name('table_columns')} must name each of {column_count} columns as angle, time or skip, "
            f"with one angle and at most one time, but it is {table_columns!r}."
        )
    return {role: index for index, role in enumerate(roles) if role in ROLE_PATTERNS}


def _create_ambiguous_columns_error(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path} is ambiguous: {cause}. Add a header, or set {format_option_name('table_columns')}, as in angle,time."
    )


def _validate_column_order(path: Path, first_column: Floats, second_column: Floats) -> None:
    """Reject a table without a header whose order may be (time, angle) or (index, angle), not (angle, time)."""
    is_first_index = first_column[0] in (0, 1) and (np.diff(first_column) == 1).all()
    is_only_first_sorted = (np.diff(first_column) >= 0).all() and (np.diff(second_column) < 0).any()
    may_first_be_angles = spans_half_turns(first_column, 180) or spans_half_turns(first_column, np.pi)
    may_second_be_angles = spans_half_turns(second_column, 180) or spans_half_turns(second_column, np.pi)
    if (
        is_only_first_sorted
        or (is_first_index and may_second_be_angles)
        or (not may_first_be_angles and (is_first_index or may_second_be_angles))
    ):
        raise _create_ambiguous_columns_error(path, "it has no header, and the angles may be in its second column")


def validate_decimal_marks(path: Path, rows: list[Row], column_indices: list[int], decimal: str | None) -> None:
    """Reject numbers in which a point or a comma may be a thousands separator."""
    line_number_by_mark: dict[str, int] = {}
    for row, index, mark in itertools.product(rows, column_indices, ".,"):
        if mark in row.cells[index] and NUMBER_PATTERN.fullmatch(row.cells[index]):
            line_number_by_mark.setdefault(mark, row.line_number)
    if decimal is not None:
        separator = "," if decimal == "point" else "."
    else:
        separator = "," if len(line_number_by_mark) > 1 else ""
        for index in column_indices:
            for previous_row, row in itertools.pairwise(rows):
                cell = row.cells[index]
                if re.fullmatch(r"\d{3}", previous_row.cells[index]) and re.fullmatch(r"1[.,]\d{3}", cell):
                    separator = cell[1]  # as in 999 followed by 1,000
                    line_number_by_mark[separator] = row.line_number
    if separator in line_number_by_mark:
        raise InputError(
            f"{path} is ambiguous: line {line_number_by_mark[separator]} has {separator!r} in a number, but that is "
            "not the decimal mark elsewhere. Use one decimal mark, and no thousands separator."
        )
