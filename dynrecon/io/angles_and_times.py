"""The angle and the time of each view, from the file, a table or the options."""

import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from dynrecon.io.angle_units import resolve_angle_unit
from dynrecon.io.formats import arrays
from dynrecon.io.options import ScanOptions, parse_index_range
from dynrecon.io.raw import RawScan
from dynrecon.io.stack import FrameStack
from dynrecon.io.table import Table, read_table
from dynrecon.io.table_values import Column
from dynrecon.io.time_stamps import repair_time_stamps
from dynrecon.io.unit_conversion import convert_time_unit
from dynrecon.scans.geometry import Floats
from dynrecon.scans.scan_validation import RADIANS_PER_UNIT
from dynrecon.utils.errors import InputError, format_option_name
from dynrecon.utils.lazy_array import Indices
from dynrecon.utils.validation import validate_float, validate_integer, validate_real_array, validate_vector

_MIN_STEP_DEGREES = 170  # a multi-page file that covers less is a part of a scan
_MAX_MISSING_FRACTION = 0.1  # of the files in a numbered series
_REPEAT_TOLERANCE = 1e-4  # relative to the range of the values, divided by the square root of their count


def resolve_angles_and_times(raw: RawScan, options: ScanOptions) -> tuple[Floats, Floats]:
    """Return the angles in radians and the times of all projections in the file."""
    _apply_tables(raw, options)
    if options.angle_step is not None:
        _apply_angle_step(raw, validate_float(format_option_name("angle_step"), options.angle_step))
    angles = _convert_angles(raw, options)
    times = _resolve_times(raw, options, angles)
    return -angles if options.reverse else angles, times


def resolve_step_metadata(step: RawScan, options: ScanOptions) -> None:
    """Convert the angles of one scan of a series to radians, and repair its stamps, unless `options` replace them."""
    angles = np.zeros(len(step.frames))
    if options.angles is None and options.angle_step is None:
        _apply_tables(step, copy.replace(options, times=None))
        angles = _convert_angles(step, options)
        step.angles = angles
        step.angle_unit = "radians"
        step.has_validated_angles = True
        step.table_path = None
    if options.times is not None or options.time_step is not None or options.static:
        step.times = None
    _repair_times(step, options, angles)


def _apply_tables(raw: RawScan, options: ScanOptions) -> None:
    """Replace the angles and times in `raw` with those of the tables or arrays in `options`."""
    angle_source = options.angles
    if angle_source is None and options.angle_step is None and raw.table_path:
        angle_source = raw.table_path
        raw.notes.append(f"The angles are taken from {raw.table_path.name}.")
    if angle_source is not None:
        columns = _read_columns("angle", angle_source, raw, options)
        angles = columns["angle"].values
        _set_angles(raw, angles, columns["angle"].unit)
        if len(angles) == len(raw.frames) and _has_large_gaps(raw):
            raw.acquisition_indices = None  # the files' numbers are no counter, but times of day or the like
        raw.default_angle_unit = None if _is_text_file(angle_source) else "radians"
        _split_files_into_steps(raw, lambda view_counts: (view_counts == len(angles)).all())
        if "time" in columns and raw.get_step_indices().any() and len(angles) < len(raw.frames):
            raw.notes.append("The table's times are not used, because it lists the views of one time step only.")
        elif "time" in columns:
            _set_times(raw, columns["time"])
    if options.times is not None:
        _set_times(raw, _read_columns("time", options.times, raw, options)["time"])


def _set_angles(raw: RawScan, angles: Floats, unit: str | None) -> None:
    raw.angles = angles
    raw.angle_unit = unit
    raw.has_assumed_angles = False
    raw.has_validated_angles = False


def _set_times(raw: RawScan, column: Column) -> None:
    raw.times, raw.time_unit, raw.time_source = column
    raw.start_time = None


def _split_files_into_steps(raw: RawScan, are_whole_scans: Callable[[Indices], Any]) -> None:
    """Take each of several multi-page files as a time step, if `are_whole_scans` accepts their view counts."""
    view_counts = np.array(raw.file_view_counts, np.intp)
    if len(view_counts) > 1 and view_counts.min() > 1 and are_whole_scans(view_counts):
        raw.step_indices = np.repeat(np.arange(len(view_counts)), view_counts)
        raw.notes.append(f"Each of the {len(view_counts)} files is taken as one time step, whose angles start again.")


def _has_large_gaps(raw: RawScan) -> bool:
    return raw.get_acquisition_indices()[-1] >= (1 + _MAX_MISSING_FRACTION) * len(raw.frames)


def _apply_angle_step(raw: RawScan, angle_step: float) -> None:
    """Set angles that start at 0 in each time step, and that skip the views whose files are missing."""
    _split_files_into_steps(raw, lambda view_counts: abs(angle_step) * view_counts.min() >= _MIN_STEP_DEGREES)
    acquisition_indices = raw.get_acquisition_indices()
    if _has_large_gaps(raw):
        gap_index = np.argmax(acquisition_indices != np.arange(len(raw.frames)))
        raise InputError(
            f"The files' numbers have gaps, the first at index {gap_index}, so "
            f"{format_option_name('angle_step')} is ambiguous. Restore the files, or set "
            f"{format_option_name('angles')}."
        )
    step_indices = raw.get_step_indices()
    start_indices = acquisition_indices[np.searchsorted(step_indices, step_indices)]
    _set_angles(raw, (acquisition_indices - start_indices) * angle_step, "degrees")


def _convert_angles(raw: RawScan, options: ScanOptions) -> Floats:
    """Return the angle of each view in radians."""
    if raw.angles is None:
        option_names = ["angles", "angle_step", "angles_path"] if "NeXus" in raw.format else ["angles", "angle_step"]
        alternatives = " or ".join(map(format_option_name, option_names))
        raise InputError(f"The {len(raw.frames)} images have no angles. Set {alternatives}.")
    angles = validate_vector("angles", _expand_to_views("angles", raw.angles, raw))
    if raw.has_validated_angles:
        return angles
    return angles * RADIANS_PER_UNIT[resolve_angle_unit(angles, raw, options.angle_unit)]


def _is_text_file(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() != ".npy"


def _read_columns(role: str, source: Any, raw: RawScan, options: ScanOptions) -> dict[str, Column]:
    """Return the projections' rows of `source`: a text table, a .npy file or an array."""
    row_indices: Any = None
    if isinstance(source, str | os.PathLike):
        raw.input_paths.append(Path(source))
    if _is_text_file(source):
        table = read_table(Path(source), role, options)
        columns = table.columns
        row_indices = _match_rows_to_files(table, raw)
    else:
        array = arrays.map_npy(Path(source)) if isinstance(source, str | os.PathLike) else source
        columns = {role: Column(validate_vector(f"{role}s", array), None, "array")}
    if row_indices is None:
        row_indices = parse_index_range("table_rows", options.table_rows, len(columns[role].values), allow_step=True)
    return {name: column._replace(values=column.values[row_indices]) for name, column in columns.items()}


def _match_rows_to_files(table: Table, raw: RawScan) -> list[int] | None:
    """Return the row index of each frame if a column lists all the frames' file names, and otherwise None."""
    if len(raw.file_names) != len(raw.frames):
        return None
    for cells in table.text_columns:
        row_index_by_name = {Path(cell.replace("\\", "/")).name: index for index, cell in enumerate(cells)}
        if len(row_index_by_name) == len(cells) and row_index_by_name.keys() >= set(raw.file_names):
            return [row_index_by_name[name] for name in raw.file_names]
    return None


def _expand_to_views(name: str, values: Any, raw: RawScan) -> Floats:
    """Return one value for each view. Angles may cover a single time step, and times may have one value per step."""
    values = np.ravel(validate_real_array(name, values)).astype(np.float64)
    view_count = len(raw.frames)
    acquisition_indices = raw.get_acquisition_indices()
    step_indices = raw.get_step_indices()
    step_view_counts = np.bincount(step_indices)
    if len(values) == view_count:
        return values
    if len(values) == acquisition_indices[-1] + 1:
        return values[acquisition_indices]
    if name == "angles" and (step_view_counts == len(values)).all():
        return np.tile(values, len(step_view_counts))
    if name == "times" and len(values) == len(step_view_counts) > 1:
        return values[step_indices]
    error_hint = _get_count_mismatch_hint(values, raw.frames)
    raise InputError(f"There are {len(values)} {name} but {view_count} images. {error_hint}")


def _get_count_mismatch_hint(values: Floats, frames: FrameStack) -> str:
    if len(values) in frames.shape[1:]:
        option = format_option_name("axes")
        return f"The frames have shape {frames.shape}: if the views are along another axis, set {option}."
    if len(values) < len(frames):
        return "Provide one value for each projection."
    option = format_option_name("table_rows")
    tolerance = _REPEAT_TOLERANCE * np.ptp(values) / len(values) ** 0.5
    change_indices = np.flatnonzero(np.abs(np.diff(values)) > tolerance)
    if len(change_indices):
        start = change_indices[0]
        stop = change_indices[-1] + 2
        if stop - start == len(frames):
            return f"The repeated values at the ends may be flats and darks: if so, set {option} to {start}:{stop}."
    return f"Check for missing images. If the values include flats and darks, select the projections with {option}."


def _repair_times(raw: RawScan, options: ScanOptions, angles: Floats) -> None:
    """Give `raw` a valid time for each view, or none."""
    if raw.times is None:
        return
    is_per_step = np.size(raw.times) == raw.get_step_indices()[-1] + 1
    raw.times = _expand_to_views("times", raw.times, raw)
    if not is_per_step:
        repair_time_stamps(raw, angles, options.time_unit)


def _resolve_times(raw: RawScan, options: ScanOptions, angles: Floats) -> Floats:
    view_count = len(raw.frames)
    if options.static:
        return np.zeros(view_count)
    step_indices = raw.get_step_indices()
    has_steps = bool(step_indices.any())
    if options.views_per_step is not None:
        views_per_step = validate_integer(format_option_name("views_per_step"), options.views_per_step)
        step_indices = raw.get_acquisition_indices() // views_per_step
        has_steps = views_per_step > 1
    elif not has_steps:
        step_indices = raw.get_acquisition_indices()
    if options.time_step is not None:
        raw.time_unit = None
        time_step = validate_float(format_option_name("time_step"), options.time_step, greater_than=0)
        return step_indices.astype(np.float64) * time_step
    _repair_times(raw, options, angles)
    if raw.times is None:
        raw.time_unit = "step" if has_steps else "view"
        raw.notes.append(
            f"There are no time stamps, so time is the order of acquisition, counted in {raw.time_unit}s. "
            f"For a sample that does not change, set {format_option_name('static')}."
        )
        return step_indices.astype(np.float64)
    convert_time_unit(raw, options.time_unit)
    times = validate_vector("times", raw.times)
    if options.views_per_step is None:
        return times
    mean_elapsed_times = np.bincount(step_indices, times - times[0]) / np.bincount(step_indices).clip(1)
    return times[0] + mean_elapsed_times[step_indices]
