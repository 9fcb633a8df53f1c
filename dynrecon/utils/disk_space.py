"""Checking the free disk space before a file is written."""

import math
import shutil
from pathlib import Path

from dynrecon.utils.errors import InputError

_BYTE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def format_byte_count(byte_count: float) -> str:
    """Format `byte_count` in binary units, with one decimal if the value is below 10."""
    exponent = min(len(_BYTE_UNITS) - 1, int(math.log(max(byte_count, 1), 1024)))
    value = byte_count / 1024**exponent
    decimal_count = 0 if value >= 10 else 1
    return f"{value:.{decimal_count}f} {_BYTE_UNITS[exponent]}"


def check_disk_space(path: Path, required_bytes: float) -> None:
    """Raise `InputError` if the file system of `path` has less than `required_bytes` free."""
    free_bytes = shutil.disk_usage(path.resolve().parent).free
    if required_bytes > free_bytes:
        raise InputError(
            f"Cannot write {path}: it needs about {format_byte_count(required_bytes)}, and the disk has "
            f"{format_byte_count(free_bytes)} free. Request fewer frames or pixels, or free disk space."
        )
