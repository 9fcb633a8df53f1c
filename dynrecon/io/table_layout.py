"""The layout of a text table: its delimiter, its header and its data rows."""

import csv
import itertools
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from dynrecon.io.table_header import infer_role, is_unit_row
from dynrecon.utils.decoder_errors import convert_decoder_errors
from dynrecon.utils.errors import InputError, format_option_name

_COMMENT_PATTERN = re.compile(r'[ "]*(%|#(?![A-Z/0]+[!?]|N/A))')  # excludes spreadsheet errors such as #REF!
_DATA_LINE_PATTERN = re.compile(r'[\s,;|"]*[-+(]?[.,]?\d|[^\s,;|]*\d[^\s,;|]*[\s,;|"]+[-+]?\.?\d')  # or after a name
_DELIMITER_SAMPLE_LINE_COUNT = 50
_MAX_WORDS_PER_NAME = 4
_MAX_MEAN_WORDS_PER_UNKNOWN_NAME = 2
_MAX_QUOTED_LINE_LENGTH = 60  # in error messages


class Row(NamedTuple):
    line_number: int  # from 1
    cells: list[str]


def is_value_cell(cell: str) -> bool:
    """Return whether `cell` starts like a number and is not a file name. Such a cell is never skipped as text."""
    return bool(re.match(r"[-+(]?[.,]?\d", cell)) and not re.search(r"\.[a-zA-Z]{3,4}$", cell)


def split_table(
    path: Path, lines: list[str], decimal: str | None, find_role: Callable[[str], object] = infer_role
) -> tuple[list[str], list[Row]]:
    """Return the column names (empty without a header) and the data rows, which all have the same length.

    `find_role` returns None unless a name is one that the caller expects in the header.
    """
    nonempty_lines = {number: line for number, line in enumerate(lines, 1) if line.strip(' \t,;"')}
    content_lines = {number: line for number, line in nonempty_lines.items() if not _COMMENT_PATTERN.match(line)}
    # The layout is detected at the end of the file, which contains no preamble.
    data_lines = [line for line in content_lines.values() if _DATA_LINE_PATTERN.match(line)]
    sample_lines = data_lines or list(content_lines.values())
    sample_lines = sample_lines[len(sample_lines) // 2 :][-_DELIMITER_SAMPLE_LINE_COUNT:]
    delimiter = _detect_delimiter(sample_lines, decimal)
    rows = [Row(number, _split_cells(path, line, delimiter)) for number, line in content_lines.items()]
    sample_rows = [_split_cells(path, line, delimiter) for line in sample_lines]
    value_masks = [tuple(map(is_value_cell, cells)) for cells in sample_rows or [[]]]
    value_masks = list(filter(any, value_masks)) or [tuple(map(is_value_cell, row.cells)) for row in rows]
    value_mask = list(statistics.mode(list(filter(any, value_masks)) or [()]))  # the cells of a data row with values
    if not value_mask:
        raise InputError(f"{path} contains no rows of numbers.")
    column_count = len(value_mask)
    field_count = max([column_count, *(len(_split_fields(path, line, delimiter)) for line in sample_lines)])

    # A few rows of a preamble may look like data, so the header is sought down to the middle of such rows.
    data_line_numbers = [row.line_number for row in rows if _is_data_row(row.cells, value_mask)]
    data_line_numbers = data_line_numbers or [rows[-1].line_number]
    data_start = data_line_numbers[0]
    data_rows = set(data_line_numbers)
    preamble = [
        Row(number, _split_names(path, line.lstrip("#% "), delimiter))
        for number, line in nonempty_lines.items()
        if number < data_line_numbers[len(data_line_numbers) // 2] and number not in data_rows
    ]
    header = []
    if header_row := _find_header(preamble, data_start, column_count, field_count, find_role):
        header = header_row.cells
        # A malformed row directly below the header is data, so that it is reported and not skipped.
        rows_below = (row for row in rows if row.line_number > header_row.line_number)
        data_start = next((row.line_number for row in rows_below if any(map(is_value_cell, row.cells))), data_start)
    elif titles := [row for row in preamble if row.line_number < data_start]:
        header = _find_single_column_header(titles[-1], delimiter)
    rows = [row for row in rows if row.line_number >= data_start]

    if delimiter == "," and decimal is None and len(header) < 2 and _may_have_decimal_commas(rows):
        if len(header) == 1:
            return split_table(path, lines, "comma", find_role)
        example_row = next(row for row in rows if len(row.cells) == 2)
        raise InputError(
            f"{path} is ambiguous: {','.join(example_row.cells)!r} on line {example_row.line_number} may be one "
            f"number or two. Set {format_option_name('decimal')} to comma or point."
        )
    if len(rows) == 1 and len(rows[0].cells) > max(2, len(header)):  # all values are on one line
        return [], [Row(rows[0].line_number, [cell]) for cell in rows[0].cells]
    if delimiter is not None and len(header) >= column_count:  # the last columns may be empty in any row
        column_count = len(header)
        rows = [Row(number, cells + [""] * (column_count - len(cells))) for number, cells in rows]
    for line_number, cells in rows:
        if len(cells) != column_count:
            raise InputError(
                f"Line {line_number} of {path}, {lines[line_number - 1][:_MAX_QUOTED_LINE_LENGTH]!r}, has "
                f"{len(cells)} values, but other lines have {column_count}. Complete or remove it."
            )
    return header[:column_count] if len(header) >= column_count else [], rows


def _detect_delimiter(sample_lines: list[str], decimal: str | None) -> str | None:
    """Return the delimiter of the majority of `sample_lines`, or None for whitespace."""
    unquoted_lines = [re.sub(r'"[^"]*"', "x", line) for line in sample_lines]
    for delimiter in ";\t|":
        if 2 * sum(delimiter in line for line in unquoted_lines) > len(sample_lines):
            return delimiter
    spaced_line_count = sum(bool(re.search(r"\d +[-+]?\d+(,|$)", line)) for line in unquoted_lines)
    is_space_delimited = 2 * spaced_line_count > len(sample_lines)
    if decimal != "comma" and not is_space_delimited and any("," in line for line in unquoted_lines):
        return ","
    return "," if any('"' in line for line in sample_lines) else None


def _split_fields(path: Path, line: str, delimiter: str | None) -> list[str]:
    """Split `line` at `delimiter`. A date and its time of day stay in one field."""
    if delimiter is None:
        line = re.sub(r"(\d+[-/.]\d+[-/.]\d+) +(?=\d+:)", r"\1T", line)
        return re.sub(r"(?i)(?<=\d)\s+(?=[ap]\.?m\b)", "", line).split()
    with convert_decoder_errors(path, "a text table"):
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _split_cells(path: Path, line: str, delimiter: str | None) -> list[str]:
    """Return the stripped fields of `line`, without trailing empty fields."""
    cells = [field.strip() for field in _split_fields(path, line, delimiter)]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _split_names(path: Path, line: str, delimiter: str | None) -> list[str]:
    """Return the cells of a possible header. With a whitespace delimiter, a unit in brackets stays with its name."""
    if delimiter is None:
        return re.findall(r"[^\s(\[]+(?:\s*[(\[][^)\]]*[)\]])?", line)
    return _split_cells(path, line, delimiter)


def _find_header(
    preamble: list[Row], data_start: int, column_count: int, field_count: int, find_role: Callable[[str], object]
) -> Row | None:
    """Return the last row of `preamble` that can be a header. A row of units is merged with the names above it.

    A header may name more than `column_count` columns, if the last are empty. `field_count` includes the empty fields.
    """

    def can_be_header(row: Row) -> bool:
        if len(row.cells) < column_count or any(map(is_value_cell, row.cells)):
            return False
        roles = {find_role(name) for name in row.cells[:column_count] if len(name.split()) <= _MAX_WORDS_PER_NAME}
        is_regular = row.line_number < data_start and len(row.cells) <= field_count
        return is_regular or (bool(roles - {None}) and (column_count > 1 or len(row.cells) == 1))

    candidates = list(filter(can_be_header, preamble))
    if not candidates:
        return None
    line_number, names = candidates[-1]
    if len(candidates) > 1 and is_unit_row(names):
        name_pairs = itertools.zip_longest(candidates[-2].cells, names, fillvalue="")
        names = [f"{name} {unit}".strip() for name, unit in name_pairs]
    is_last_row = not any(line_number < row.line_number < data_start for row in preamble)
    word_counts = [len(name.split()) for name in names]
    has_short_names = sum(word_counts) <= _MAX_MEAN_WORDS_PER_UNKNOWN_NAME * len(names)
    has_role = any(
        find_role(name) for name, count in zip(names, word_counts, strict=True) if count <= _MAX_WORDS_PER_NAME
    )
    return Row(line_number, names) if (is_last_row and has_short_names) or has_role else None


def _find_single_column_header(row: Row, delimiter: str | None) -> list[str]:
    """Return `row` as a header of one name if it names an angle, as "Rotation angle (deg)" does, and otherwise []."""
    if len(row.cells) != 1 and delimiter is not None:
        return []
    name = " ".join(row.cells)
    is_header = infer_role(name) == "angle" and len(name.split()) <= _MAX_WORDS_PER_NAME and not re.search(r"\d", name)
    return [name] if is_header else []


def _is_data_row(cells: list[str], value_mask: list[bool]) -> bool:
    """Return whether `cells` has a value wherever `value_mask` is true, and in every cell beyond its end."""
    padded_mask = [*value_mask, *[True] * len(cells)]
    expected_value_cells = [cell for cell, is_value in zip(cells, padded_mask, strict=False) if is_value]
    return bool(expected_value_cells) and all(map(is_value_cell, expected_value_cells))


def _may_have_decimal_commas(rows: list[Row]) -> bool:
    """Return whether each comma-delimited row can also be read as one number with a decimal comma."""
    has_pairs = any(len(row.cells) == 2 for row in rows)
    return has_pairs and all(re.fullmatch(r"[-+]?\d+(,\d+([eE][-+]?\d+)?)?", ",".join(row.cells)) for row in rows)
