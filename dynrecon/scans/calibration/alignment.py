"""Removal of a stage's jitter and drift from the views."""

import numpy as np

from dynrecon.scans.calibration.drift import estimate_axis_drift
from dynrecon.scans.calibration.jitter import estimate_jitter
from dynrecon.scans.calibration.resampling import LineShifts, resample_views
from dynrecon.scans.calibration.view_sample import Views, ViewSample, get_sample_view_count, read_views, sample_views
from dynrecon.scans.geometry import Floats

_DIRECTION_NAMES = {-1: "horizontally", -2: "vertically"}
_MIN_SCREENING_VIEW_COUNT = 32
_SCREENING_FRACTION = 0.25  # of the views in a sample


def align_views(views: Views, sample: ViewSample, is_series: bool) -> tuple[Views, list[str]]:
    """Return the aligned views, and a description of each movement of the stage. A series is not tested for drift."""
    shifts_by_axis = _estimate_scan_jitter(views, sample)
    descriptions = [
        f"jitters {_DIRECTION_NAMES[axis]} by {shifts.std():.2g} cells (RMS)" for axis, shifts in shifts_by_axis.items()
    ]
    if not is_series:
        if shifts_by_axis:
            sample = sample_views(_shift_views(views, shifts_by_axis))
        if (drift := estimate_axis_drift(sample, views.angles)) is not None:
            shifts_by_axis[-1] = shifts_by_axis.get(-1, 0) + drift
            descriptions.append(f"drifts horizontally by {np.ptp(drift):.2g} cells")
    return _shift_views(views, shifts_by_axis) if shifts_by_axis else views, descriptions


def _estimate_scan_jitter(views: Views, sample: ViewSample) -> dict[int, Floats]:
    """Return the shifts of all views. The rest of a large scan is read only if a run of views in its middle jitters."""
    view_count = len(views.angles)
    view_indices = np.arange(view_count)
    if len(sample.view_indices) < view_count:
        run_size = max(_MIN_SCREENING_VIEW_COUNT, int(_SCREENING_FRACTION * get_sample_view_count(views.geometry)))
        run_indices = view_indices[max(0, view_count - run_size) // 2 :][:run_size]
        if not estimate_jitter(read_views(views, run_indices, max_bin_count=1)):
            return {}
        sample = read_views(views, view_indices, max_bin_count=1)
    return {
        axis: np.interp(view_indices, sample.view_indices, shifts) for axis, shifts in estimate_jitter(sample).items()
    }


def _shift_views(views: Views, shifts_by_axis: dict[int, Floats]) -> Views:
    shape = (-1, *[1] * (views.geometry.ndim - 1))
    operations = [LineShifts(axis, shifts.reshape(shape)) for axis, shifts in shifts_by_axis.items()]
    projections, weights = resample_views(views.projections, views.weights, operations)
    return views._replace(projections=projections, weights=weights)
