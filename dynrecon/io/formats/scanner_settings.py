"""The text files that scanners write: settings of the form key=value, and tables with a row for each image."""

import configparser
import math
import re
from pathlib import Path
from typing import Any

from dynrecon.utils.decoder_errors import convert_decoder_errors
from dynrecon.utils.errors import InputError

_MAX_TEXT_BYTES = 1 << 27
_MAX_QUOTED_VALUE_LENGTH = 40  # in error messages
_TABLE_HEADER_PATTERN = re.compile(r"angle|rotpos|time\(s\)", re.IGNORECASE)
_CELL_PATTERN = re.compile(r'\d{4}-\d\d-\d\d [\d:.]+|[^\s;"]+')  # a date and its time of day are one cell


def describe_cone_beam(cell_size: Any, source_origin: float, source_detector: float) -> dict[str, Any]:
    """Return `RawScan.geometry` for distances that are both measured from the source."""
    origin_detector = source_detector - source_origin
    return {"beam": "cone", "cell_size": cell_size, "source_origin": source_origin, "origin_detector": origin_detector}


def read_lines(path: Path) -> list[str]:
    """Return the stripped lines. Scanners write Windows code pages, whose non-ASCII characters are not needed."""
    with convert_decoder_errors(path, "text"):
        is_too_large = path.stat().st_size > _MAX_TEXT_BYTES
        text = "" if is_too_large else path.read_text("utf-8-sig", errors="replace")
    if is_too_large:
        raise InputError(f"{path} is above the limit of {_MAX_TEXT_BYTES >> 20} MiB for a scanner's text file.")
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 or ASCII text. Save it in UTF-8.")
    return [line.strip() for line in text.split("\n")]


def parse_number(text: str, name: str, path: Path) -> float:
    """Parse a finite number, with a decimal point or comma. `name` identifies it in the error message."""
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise InputError(f"{name} in {path} must be a number, not {text[:_MAX_QUOTED_VALUE_LENGTH]!r}.")
    return value


class Settings:
    """An INI file. A key is written as "Section/Key", or as "Key" to search all sections. Case is ignored."""

    def __init__(self, path: Path) -> None:
        self.path = path
        parser = configparser.RawConfigParser(delimiters="=", strict=False, allow_unnamed_section=True)
        lines = [line for line in read_lines(path) if line.startswith("[") or line.find("=") > 0]
        with convert_decoder_errors(path, "an INI file"):
            parser.read_file(lines, path.name)
        self._values: dict[str, str] = {}
        for section in parser.sections():
            for key, value in parser.items(section):
                self._values[key] = self._values[f"{section}/{key}".lower()] = value.strip('" ')

    def get_text(self, key: str) -> str:
        """Return the value of `key`, which is empty if the file has none."""
        return self._values.get(key.lower(), "")

    def get_number(self, key: str, default: float | None = None) -> float:
        """Return the value of `key`, which is required unless there is a `default`."""
        if text := self.get_text(key):
            return parse_number(text, key, self.path)
        if default is None:
            raise InputError(f"{self.path} has no value for {key}.")
        return default

    def get_positive_number(self, key: str) -> float:
        value = self.get_number(key)
        if value <= 0:
            raise InputError(f"{key} in {self.path} must be positive, not {value:g}.")
        return value

    def get_count(self, key: str) -> int:
        count = int(self.get_positive_number(key))
        if not self.get_text(key).isdigit():
            raise InputError(f"{key} in {self.path} must be an integer, not {self.get_text(key)!r}.")
        return count

    def get_distances(self, axis_key: str, detector_key: str) -> tuple[float, float]:
        """Return the distances from the source to the rotation axis and to the detector."""
        source_origin = self.get_positive_number(axis_key)
        source_detector = self.get_positive_number(detector_key)
        if source_detector < source_origin:
            raise InputError(
                f"{detector_key} in {self.path} is {source_detector:g}, less than {axis_key} ({source_origin:g})."
            )
        return source_origin, source_detector


def read_image_table(path: Path, image_count: int) -> tuple[list[str], list[list[str]]]:
    """Return the column names, and the rows of images 1 to `image_count`. A row starts with its image's number."""
    names: list[str] = []
    row_by_number: dict[int, list[str]] = {}
    for line in read_lines(path):
        cells = _CELL_PATTERN.findall(line)
        if cells and cells[0].removesuffix(":").isdecimal():
            row_by_number[int(cells[0].removesuffix(":"))] = cells  # a repeated image replaces the earlier one
        elif not names and _TABLE_HEADER_PATTERN.search(line):
            names = cells
            row_by_number.clear()  # the numbers above the header are settings
    column_count = max(2, len(row_by_number.get(1, ())))
    for number in range(1, image_count + 1):
        if len(row_by_number.get(number, ())) != column_count:
            raise InputError(
                f"{path} has no row of {column_count} values, separated by tabs or spaces, for image {number} of "
                f"{image_count}. Correct the file, or move it away to use the nominal angles."
            )
    return names, [row_by_number[number] for number in range(1, image_count + 1)]
