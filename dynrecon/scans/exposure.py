"""Views that integrate over a range of angle and time, as in a fly scan."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dynrecon.scans.geometry import Floats
from dynrecon.utils.errors import InputError
from dynrecon.utils.validation import validate_vector

_MIN_SAMPLE_COUNT = 2
_MAX_SAMPLE_COUNT = 16
# A rotation is steady if the filtered speeds predict this fraction of the angle steps, within this relative error.
_MIN_STEADY_FRACTION = 0.8
_MAX_RELATIVE_STEP_ERROR = 0.25


class Exposure(NamedTuple):
    """The duration and the angular range of each view, centred on the view's time and angle."""

    durations: Floats
    sweeps: Floats

    @classmethod
    def from_arguments(cls, exposure: Any, sweep: Any, angles: Floats, times: Floats) -> Exposure | None:
        """Return None for instantaneous views. `sweep` defaults to `exposure` times the estimated angular speed."""
        durations = _broadcast_to_views("exposure", 0.0 if exposure is None else exposure, len(times))
        if durations.min() < 0:
            raise InputError(f"exposure must not be negative, but its minimum is {durations.min():g}.")
        if durations.max() > np.ptp(times) > 0:
            raise InputError(
                f"exposure is {durations.max():g}, but the scan's duration is {np.ptp(times):g}. Use the unit of times."
            )
        if sweep is None:
            sweep = durations * _estimate_angular_speeds(angles, times) if durations.any() else 0.0
        sweeps = _broadcast_to_views("sweep", sweep, len(times))
        max_sweep = np.abs(sweeps).max()
        if max_sweep > np.pi:
            raise InputError(f"A view sweeps {max_sweep:g} radians, above pi. Check the units of sweep and exposure.")
        return cls(durations, sweeps) if durations.any() or sweeps.any() else None

    def select_views(self, view_indices: np.ndarray | slice) -> Exposure:
        return Exposure(self.durations[view_indices], self.sweeps[view_indices])

    def get_sample_count(self, resolution: float) -> int:
        """Return the samples per view at which the edge of an image of `resolution` pixels moves a pixel per sample."""
        edge_displacement = np.abs(self.sweeps).max() * resolution / 2
        return min(max(_MIN_SAMPLE_COUNT, math.ceil(edge_displacement)), _MAX_SAMPLE_COUNT)

    def get_exposure_samples(self, angles: Floats, times: Floats, sample_count: int) -> tuple[Floats, Floats]:
        """Return the angles and the times of the midpoint rule, each shaped (views, `sample_count`)."""
        offsets = (np.arange(sample_count) + 0.5) / sample_count - 0.5
        sample_angles = angles[:, None] + np.outer(self.sweeps, offsets)
        sample_times = times[:, None] + np.outer(self.durations, offsets)
        return sample_angles, sample_times


def _broadcast_to_views(name: str, values: Any, view_count: int) -> Floats:
    values = validate_vector(name, values)
    if len(values) not in (1, view_count):
        raise InputError(
            f"{name} has {len(values)} values, but there are {view_count} views. Pass one value, or one per view."
        )
    return np.broadcast_to(values, view_count).copy()


def _estimate_angular_speeds(angles: Floats, times: Floats) -> Floats:
    """Return the angular speed at each view, or raise `InputError` if the rotation is not steady."""
    order = np.argsort(times, kind="stable")
    time_steps = np.diff(times[order])
    angle_steps = np.diff(angles[order])
    if len(angle_steps) and angle_steps.min() < 0 < angle_steps.max():
        angle_steps = np.diff(np.unwrap(angles[order]))
    if len(angle_steps) and time_steps.all():
        # A median filter of width 3 rejects a pause or a rewind.
        padded_speeds = np.pad(angle_steps / time_steps, 2, "reflect")
        speeds = np.median(sliding_window_view(padded_speeds, 3), axis=1)[1:]
        step_errors = np.abs(speeds[:-1] * time_steps - angle_steps)
        if np.mean(step_errors <= _MAX_RELATIVE_STEP_ERROR * np.abs(angle_steps)) >= _MIN_STEADY_FRACTION:
            return speeds[np.argsort(order)]
    raise InputError(
        "exposure is set, but the angles and times show no steady rotation. "
        "Pass sweep, the rotation during one view in radians, or sweep=0 if the stage is stationary during each view."
    )
