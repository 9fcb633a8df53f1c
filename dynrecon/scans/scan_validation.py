"""Detection of common input errors: angles in the wrong unit, an outlier in the times, and raw counts."""

import math
from typing import Any

import numpy as np
from scipy.ndimage import median_filter

from dynrecon.scans.geometry import Floats, Geometry, VectorBeam
from dynrecon.scans.pauses import find_pauses
from dynrecon.utils.errors import InputError, format_option_name
from dynrecon.utils.validation import validate_choice

RADIANS_PER_UNIT = {
    **dict.fromkeys(("radians", "radian", "rad"), 1.0),
    **dict.fromkeys(("degrees", "degree", "deg"), math.pi / 180),
}
_GOLDEN_RATIO = (1 + 5**0.5) / 2
# The golden angles and the tiny golden angles of a half and a full rotation, as fractions of a rotation.
_GOLDEN_ANGLE_STEPS = np.array([0.5, 1])[:, None] / (_GOLDEN_RATIO + np.arange(10))
_VIEW_ANGLE_TOLERANCE = 1e-7  # radians
_MIN_DEGREE_SPAN = 90  # of angles that are taken as degrees without a standard step
_ROUND_DEGREE_SPAN = 5  # a range in degrees is usually a multiple of this
_MAX_RADIAN_SPAN = 60  # a smaller range "in degrees" may be up to 9 rotations in radians
_MIN_ROTATION_VIEW_COUNT = 16  # fewer views are not tested for plausibility
_MIN_DISTINCT_STEP = 0.15  # radians; views that are this far apart differ visibly
_MAX_NEIGHBOUR_DIFFERENCE_RATIO = 0.25
_MAX_OUTLIER_GAP = 10  # times the duration of the other views
_MAX_FINAL_STEP_GAP = 1e4  # the same, for a view that may be a time step of its own
_SAMPLE_VIEW_COUNT = 16
_MIN_PROFILE_LENGTH = 8  # cells


def detect_angle_unit(angles: Floats, times: Floats) -> str | None:
    """Return "degrees" or "radians", or None if the unit of `angles` is ambiguous."""
    unique_angles = np.unique(angles)
    if np.ptp(unique_angles) <= 2 * np.pi * (1 + 1e-6):
        return "radians"
    if unit := _detect_unit_from_step(unique_angles):
        return unit
    return "degrees" if _are_wrapped_degrees(angles, times) else None


def _detect_unit_from_step(unique_angles: Floats) -> str | None:
    """Return the unit in which the sorted `unique_angles` lie on a regular grid with a standard step, if any."""
    gaps = np.diff(unique_angles)
    typical_gap = np.quantile(gaps, 0.75, method="lower")
    grid_indices = np.append(0, np.round(gaps / typical_gap).cumsum())
    step = np.ptp(unique_angles) / grid_indices[-1]
    jitter = np.abs(unique_angles - unique_angles[0] - grid_indices * step).max()
    if jitter < 0.1 * step and len(unique_angles) > 2:
        tolerance = (3 * jitter + 1e-7 * np.abs(unique_angles).max()) / grid_indices[-1]
        error_in_degrees = _compute_standard_step_error(step, 360)
        error_in_radians = _compute_standard_step_error(step, 2 * np.pi)
        if min(error_in_degrees, error_in_radians) < tolerance:
            return "degrees" if error_in_degrees < error_in_radians else "radians"
        spans = np.ptp(unique_angles) + np.array([0, step])  # with and without the end point
        span_tolerance = 1e-6 * spans[0]
        if _compute_distance_to_multiple(spans, np.pi) < span_tolerance:
            return "radians"
        is_round = _compute_distance_to_multiple(spans, _ROUND_DEGREE_SPAN) < span_tolerance
        if is_round and _MIN_DEGREE_SPAN <= spans[1] <= 2 * 360 + step:
            return "degrees"
    return None


def _compute_distance_to_multiple(values: Floats, period: float) -> float:
    """Return the smallest distance from any of `values` to a multiple of `period`."""
    return float(np.abs(values - period * np.round(values / period)).min())


def _are_wrapped_degrees(angles: Floats, times: Floats) -> bool:
    """Return whether `angles` are degrees modulo 360, in random or golden order.

    As radians, they would imply several rotations forwards and backwards between consecutive views.
    """
    angle_steps = np.diff(angles[np.argsort(times, kind="stable")])
    has_degree_range = np.abs(angles).max() <= 360 and np.ptp(angles) > 90
    has_large_reversal = angle_steps.min() < -45 and angle_steps.max() > 0
    if not (has_degree_range and has_large_reversal):
        return False
    min_gap = np.diff(np.unique(angles)).min()
    return bool(_compute_standard_step_error(min_gap, 2 * np.pi) > 1e-5 * min_gap)


def _compute_standard_step_error(step: float, full_rotation: float) -> float:
    """Return the distance from `step` to the nearest golden angle or integer fraction of `full_rotation`."""
    views_per_rotation = max(1, round(full_rotation / step))
    standard_steps = full_rotation * np.append(_GOLDEN_ANGLE_STEPS, 1 / views_per_rotation)
    return float(np.abs(step - standard_steps).min())


def convert_to_radians(angles: Floats, times: Floats, unit: str | None) -> Floats:
    """Convert `angles` from `unit` to radians. If `unit` is None, raise `InputError` for apparent degrees."""
    if unit is not None:
        validate_choice("angle_unit", unit, RADIANS_PER_UNIT)
        angles = angles * RADIANS_PER_UNIT[unit]
        angles.flags.writeable = False
    elif detect_angle_unit(angles, times) == "degrees":
        raise _create_degrees_error(angles)
    return angles


def _create_degrees_error(angles: Floats) -> InputError:
    return InputError(
        f"The angles range from {angles.min():g} to {angles.max():g}, and look like degrees rather than radians. "
        f"Set {format_option_name('angle_unit')} to degrees or radians."
    )


def validate_rotation(projections: Any, angles: Floats, times: Floats, unit: str | None) -> None:
    """Raise `InputError` if `angles`, before conversion from `unit`, are implausible for a rotation."""
    if len(angles) < _MIN_ROTATION_VIEW_COUNT or RADIANS_PER_UNIT.get(unit or "") == 1:
        return
    span = np.ptp(angles)
    if span == 0:
        raise InputError(
            f"All {len(angles)} angles are {angles[0]:g}, so the scan has no rotation. Pass the angle of each view. "
            'If the scanner did not rotate, set angle_unit="radians".'
        )
    if unit and span < _MAX_RADIAN_SPAN and detect_angle_unit(angles, times) == "radians":
        raise InputError(
            f"angle_unit is {unit!r}, but the angles range from {angles.min():g} to {angles.max():g}, and look like "
            'radians. Set angle_unit="radians". If they are degrees, pass np.radians(angles).'
        )
    is_ambiguous = not unit and span >= _MIN_DEGREE_SPAN and detect_angle_unit(angles, times) is None
    if is_ambiguous and _do_projections_imply_degrees(projections, angles):
        raise _create_degrees_error(angles)


def _do_projections_imply_degrees(projections: Any, angles: Floats) -> bool:
    """Return whether views of adjacent `angles` are far more alike than views that coincide if `angles` are radians."""
    order = np.argsort(angles)
    squared_differences = np.zeros(2)  # from the adjacent view and from the coinciding one
    for rank in np.linspace(0, len(order) - 2, _SAMPLE_VIEW_COUNT // 2).astype(int):
        view_index, adjacent_index = order[rank : rank + 2].tolist()
        distances = np.abs(np.angle(np.exp(1j * (angles - angles[view_index]))))
        distances[view_index] = np.inf
        wrapped_index = int(distances.argmin())
        if distances[adjacent_index] > max(_MIN_DISTINCT_STEP, 3 * distances[wrapped_index]):
            views = np.array([projections[index] for index in (view_index, adjacent_index, wrapped_index)], np.float64)
            differences = views[1:] - views[0]
            odd_parts = differences - differences[..., ::-1]  # a centred, symmetric change has none
            squared_differences += np.square(odd_parts).reshape(2, -1).sum(1)
    return bool(squared_differences[0] < _MAX_NEIGHBOUR_DIFFERENCE_RATIO**2 * squared_differences[1])


def validate_times(times: Floats) -> None:
    """Raise `InputError` if one view's time is far from all the others. A time step, or the last view, may be."""
    if len(times) < _MIN_ROTATION_VIEW_COUNT:
        return
    for view_index in int(times.argmin()), int(times.argmax()):
        other_times = np.sort(np.delete(times, view_index))
        gap = np.abs(other_times - times[view_index]).min()
        is_late_last_view = view_index == len(times) - 1 and times[view_index] > other_times[-1]
        may_be_time_step = is_late_last_view or (view_index in (0, len(times) - 1) and find_pauses(other_times).any())
        duration = np.ptp(other_times) or (gap if is_late_last_view else 0)
        if gap > (_MAX_FINAL_STEP_GAP if may_be_time_step else _MAX_OUTLIER_GAP) * duration:
            raise InputError(
                f"The time stamp of view {view_index} is {times[view_index]:.10g}, but all other times are between "
                f"{other_times[0]:.10g} and {other_times[-1]:.10g}. Correct that time stamp, or omit the view."
            )


def validate_angles(angles: Floats, times: Floats, unit: str | None, geometry: Geometry) -> Floats:
    """Return `angles` in radians. For a `VectorBeam` of several views, each angle must be in `geometry.angles`."""
    if not (isinstance(geometry, VectorBeam) and len(geometry.angles) > 1):
        return convert_to_radians(angles, times, unit or None)
    angles = convert_to_radians(angles, times, unit or "radians")
    nearest_angles = geometry.angles[geometry.find_nearest_views(angles)]
    if np.abs(nearest_angles - angles).max() > _VIEW_ANGLE_TOLERANCE:
        raise InputError("A VectorBeam identifies each view by its angle. Pass angles from geometry.angles.")
    return angles


def _estimate_profile_noise(profile: Floats) -> float:
    """Return the median absolute second difference of `profile`."""
    return np.median(np.abs(np.diff(profile, 2)))


def has_open_beam_at_edges(profile: Floats, has_gain_pattern: bool = False) -> bool:
    """Return whether the mean projection `profile` is flat at both ends and higher between, as for a sample in air.

    A sample that is wider than the detector gives a slope at the ends, at least that of a parabola.
    `has_gain_pattern` allows for the cells' gain variation in a profile without flat-field correction.
    """
    cell_count = len(profile)
    if cell_count < _MIN_PROFILE_LENGTH:
        return False
    smoothed = median_filter(profile, 2 * (cell_count // 128) + 1, mode="mirror")
    noise = _estimate_profile_noise(profile)
    central_mean = smoothed[cell_count // 4 : -(cell_count // 4)].mean()
    min_edge_width = 3 if cell_count > 40 else 2
    for edge_width in {max(min_edge_width, cell_count // divisor) for divisor in (40, 16)}:
        edges = [smoothed[:edge_width], smoothed[-edge_width:]]
        contrast = central_mean - max(edge.mean() for edge in edges)
        edge_variation = np.mean([np.ptp(edge) for edge in edges])
        max_variation = 2.5 * contrast * (edge_width - 1) / cell_count + 1.5 * noise * has_gain_pattern
        if edge_variation < max_variation and contrast > 4 * noise:
            return True
    return False


def validate_line_integrals(projections: Any, weights: Any) -> None:
    """Raise `InputError` if `projections` are bright at the edges and dark in the centre, at any scale and dtype."""
    view_indices = np.unique(np.linspace(0, projections.shape[0] - 1, _SAMPLE_VIEW_COUNT).astype(int))
    column_count = projections.shape[-1]
    column_sums = np.zeros(column_count)
    ray_counts = np.zeros(column_count)
    for view_index in view_indices.tolist():
        values = np.asarray(projections[view_index], np.float64).reshape(-1, column_count)
        if weights is None:
            is_valid = np.ones(values.shape, bool)
        else:
            is_valid = np.asarray(weights[view_index]).reshape(-1, column_count) > 0
        column_sums += (values * is_valid).sum(0)
        ray_counts += is_valid.sum(0)
    profile = column_sums[ray_counts > 0] / ray_counts[ray_counts > 0]
    if len(profile) and profile.min() >= 0 and has_open_beam_at_edges(-profile, has_gain_pattern=True):
        raise create_raw_counts_error()


def is_brightest_at_edges(profile: Floats) -> bool:
    """Return whether the mean projection `profile` resembles counts, even for a sample wider than the detector."""
    if len(profile) < _MIN_PROFILE_LENGTH or profile.min() < 0:
        return False
    edge_width = len(profile) // 8
    edge_mean = min(profile[:edge_width].mean(), profile[-edge_width:].mean())
    contrast = edge_mean - profile[2 * edge_width : -2 * edge_width].mean()
    return bool(contrast > max(4 * _estimate_profile_noise(profile), 0.01 * profile.max()))


def create_raw_counts_error() -> InputError:
    """Return the error for projections that appear to be raw counts."""
    return InputError(
        "The projections are bright at the edges and dark in the centre, like raw counts rather than line "
        f"integrals. Pass -log(I / I0), or read the file with {format_option_name('flats')} or "
        f"{format_option_name('counts')}. If they are line integrals, set {format_option_name('line_integrals')}."
    )
