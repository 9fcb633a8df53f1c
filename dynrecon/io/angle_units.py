"""The unit of a file's angles, and the rejection of angles that cannot be right."""

import numpy as np

from dynrecon.io import units
from dynrecon.io.raw import RawScan
from dynrecon.scans.geometry import Floats
from dynrecon.scans.scan_validation import convert_to_radians, detect_angle_unit
from dynrecon.utils.errors import InputError, format_option_name

_MIN_DEGREE_SPAN = 20  # a smaller range of angles may be a few rotations in radians
_MAX_DEGREE_SPAN = 730  # of angles that are recognised as degrees by their range alone
_MIN_COARSE_STEP = 0.3  # as radians, about 20 views in a rotation
_MIN_VIEW_COUNT = 16  # to contradict a stated unit
_HALF_TURN_TOLERANCE = 1e-3  # in half turns
_DEGREE_SPAN_TOLERANCE = 0.01  # in half turns; it allows for a fly scan's overrun
_GOLDEN_STEPS = np.pi * np.array([3 - 5**0.5, (5**0.5 - 1) / 2, 5**0.5 - 1])  # in radians
_GOLDEN_STEP_TOLERANCE = 2e-4  # allows for 137.5 degrees


def spans_half_turns(values: Floats, half_turn: float, tolerance: float = _HALF_TURN_TOLERANCE) -> bool:
    """Return whether `values` span a multiple of `half_turn`, with or without the end point."""
    span = np.ptp(values)
    mean_step = span / max(1, len(np.unique(values)) - 1)
    half_turn_counts = np.array([span, span + mean_step]) / half_turn
    nearest_counts = half_turn_counts.round()
    return bool(((nearest_counts >= 1) & (np.abs(half_turn_counts - nearest_counts) < tolerance)).any())


def resolve_angle_unit(angles: Floats, raw: RawScan, user_unit: str | None) -> str:
    """Return "degrees" or "radians": `user_unit`, else the file's unit, else the inferred unit, else the default."""
    if len(angles) > 1 and not np.ptp(angles):
        raise InputError(
            f"All {len(angles)} angles are {angles[0]:g}, so the rotation was not recorded. "
            f"Set {format_option_name('angles')} or {format_option_name('angle_step')}."
        )
    if user_unit:
        return units.normalise_angle_unit(user_unit)
    if raw.angle_unit:
        stated_unit = units.normalise_angle_unit(raw.angle_unit)
        _validate_stated_unit(angles, stated_unit)
        return stated_unit
    if raw.default_angle_unit == "radians":  # the convention for arrays, validated as in `Scan`
        convert_to_radians(angles, np.arange(len(angles), dtype=np.float64), None)
        return "radians"
    unit = _infer_unit(angles)
    if unit is None and np.ptp(angles) >= _MIN_DEGREE_SPAN:
        unit = raw.default_angle_unit or _infer_likely_unit(angles)
    if unit is None:
        raise InputError(
            f"The angles range {_format_range(angles)}, which is ambiguous: they may be degrees or radians. "
            f"Set {format_option_name('angle_unit')}."
        )
    raw.notes.append(f"The angles have no unit. They range {_format_range(angles)}, and are taken as {unit}.")
    return unit


def _format_range(angles: Floats) -> str:
    return f"from {angles.min():g} to {angles.max():g}"


def _validate_stated_unit(angles: Floats, stated_unit: str) -> None:
    inferred_unit = _infer_unit(angles)
    if inferred_unit not in (None, stated_unit) and len(angles) >= _MIN_VIEW_COUNT:
        raise InputError(
            f"The angles are given in {stated_unit}, but they range {_format_range(angles)} and look like "
            f"{inferred_unit}. Set {format_option_name('angle_unit')} to degrees or radians."
        )


def _infer_unit(angles: Floats) -> str | None:
    """Return the unit of `angles` if their range and their step leave little doubt, and otherwise None."""
    span = np.ptp(angles)
    if span <= 2 * np.pi * (1 + _DEGREE_SPAN_TOLERANCE):
        return "radians"
    spans_radian_turns = spans_half_turns(angles, np.pi)
    if span < _MIN_DEGREE_SPAN:
        return "radians" if spans_radian_turns else None
    step = np.median(np.abs(np.diff(angles)))
    step_unit = detect_angle_unit(angles, np.arange(len(angles), dtype=np.float64))
    if step_unit == "radians" and (spans_radian_turns or step > _MIN_COARSE_STEP):
        return "radians"
    if step_unit is None and np.abs(step - _GOLDEN_STEPS).min() < _GOLDEN_STEP_TOLERANCE:
        return "radians"
    if step_unit == "degrees":
        return "degrees"
    if span < _MAX_DEGREE_SPAN and spans_half_turns(angles, 180, _DEGREE_SPAN_TOLERANCE):
        return None if spans_radian_turns else "degrees"
    return "radians" if spans_radian_turns and step < _MIN_COARSE_STEP else None


def _infer_likely_unit(angles: Floats) -> str | None:
    """Return a unit from weaker evidence than `_infer_unit` requires, for a format without a default."""
    if unit := detect_angle_unit(angles, np.arange(len(angles), dtype=np.float64)):
        return unit
    lower_step, upper_step = np.quantile(np.abs(np.diff(angles)), [0.25, 0.75])
    has_steady_coarse_step = _MIN_COARSE_STEP < upper_step < 1.2 * lower_step
    return "degrees" if has_steady_coarse_step and 90 <= np.ptp(angles) < _MAX_DEGREE_SPAN else None
