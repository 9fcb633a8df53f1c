"""Conversion of the options of `dynrecon export` that apply to only some formats to arguments of `export`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dynrecon.cli.option_parsing import read_array
from dynrecon.io.points import read_points
from dynrecon.output.export_formats import SUFFIXES_BY_OPTION, validate_format_options
from dynrecon.output.frames import get_unit_names
from dynrecon.result import Result
from dynrecon.utils.errors import InputError


def read_table_options(
    result: Result, points_path: Path | None, labels_path: Path | None, label_names: list[str] | None
) -> dict[str, Any]:
    """Return the arguments `points`, `labels` and `names` for --points, --labels and --label-name."""
    options: dict[str, Any] = {}
    if (labels := read_array("--labels", labels_path)) is not None:
        options["labels"] = np.array(labels, copy=None, ndmin=result.volume.ndim)  # a TIFF of one slice has no z axis
    if label_names:
        if labels_path is None:
            raise InputError("--label-name goes with --labels.")
        options["names"] = dict(map(_parse_label_name, label_names))
    if points_path is not None:
        length_unit, _ = get_unit_names(result)
        options["points"], options["names"] = read_points(points_path, result.volume.ndim, length_unit)
    return options


def _parse_label_name(text: str) -> tuple[int, str]:
    match = re.fullmatch(r"\s*(\d{1,18})\s*=(.*)", text, re.DOTALL)
    if match is None:
        raise InputError(f"--label-name is a label's value and its name, such as 2=pore, not {text!r}.")
    return int(match[1]), match[2].strip()


def distribute_options(options: Mapping[str, Any], suffixes: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return the `options` that each of `suffixes` accepts. Raise `InputError` if none accepts one that is set."""
    options_by_suffix: dict[str, dict[str, Any]] = {suffix: {} for suffix in suffixes}
    for name, value in options.items():
        if value is not None:
            accepting_suffixes = [suffix for suffix in suffixes if suffix in SUFFIXES_BY_OPTION[name]]
            for suffix in accepting_suffixes or suffixes:
                options_by_suffix[suffix][name] = value
    for suffix, suffix_options in options_by_suffix.items():
        validate_format_options(suffix, suffix_options)
    return options_by_suffix
