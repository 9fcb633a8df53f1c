"""Selection of the number, times and resolution of the frames that are solved for or stored."""

import math

import numpy as np

from dynrecon.problem.size_estimates import get_frame_bytes
from dynrecon.scans.geometry import Floats, Volume
from dynrecon.utils.errors import InputError

MAX_FRAME_COUNT = 100_000  # in one result file or export
_MIN_PAUSE_RATIO = 10  # of a pause between time steps to the median interval between views
_TIME_RANGE_TOLERANCE = 1e-3  # relative to the scan's duration

# Limits on the arrays in a result file, unless the user passes `times`. Time steps are not limited in number.
MAX_STORED_FRAME_COUNT = 100
MAX_STORED_BYTES = 1 << 28

# Limits on the default frame count of `Grid`.
_MIN_GRID_FRAME_COUNT = 8
_MAX_GRID_FRAME_COUNT = {2: 40, 3: 16}  # by ndim
_MAX_GRID_VALUE_COUNT = 100 * 512**2  # over all frames; _MIN_GRID_FRAME_COUNT takes precedence
_REFERENCE_SIZE = 64  # pixels along the longest axis, above which a grid without motion has fewer frames


def get_stored_volume(volume: Volume, frame_count: int = 1) -> Volume:
    """Return `volume`, downsampled if `frame_count` frames exceed `MAX_STORED_BYTES`."""
    downsampling_factor = math.ceil((frame_count * get_frame_bytes(volume) / MAX_STORED_BYTES) ** (1 / volume.ndim))
    return volume if downsampling_factor == 1 else volume.resampled(max(1, max(volume.shape) // downsampling_factor))


def get_stored_times(times: Floats, volume: Volume, view_count: int = 0) -> Floats:
    """Return the times of `select_frame_times`, with as many frames of `volume` as the storage limits allow."""
    frame_bytes = get_frame_bytes(get_stored_volume(volume))
    target_count = int(np.clip(MAX_STORED_BYTES // frame_bytes, 1, MAX_STORED_FRAME_COUNT))
    return select_frame_times(times, view_count, target_count)


def select_frame_times(times: Floats, view_count: int, target_count: int) -> Floats:
    """Return the distinct `times` of a scan of `view_count` views, or about `target_count` if there are more.

    Every time step has a frame, even beyond `target_count`. The others are spaced uniformly within the steps.
    """
    if len(times) <= target_count:
        return times
    steps = _split_into_time_steps(times, view_count)
    spare_count = max(0, target_count - len(steps))
    frame_times = []
    for step_times in steps:
        frame_count = 1 + spare_count * len(step_times) // len(times)
        middle_time = step_times[[len(step_times) // 2]]
        frame_times.append(get_uniform_times(step_times, frame_count) if frame_count > 1 else middle_time)
    return np.concatenate(frame_times)


def _split_into_time_steps(times: Floats, view_count: int) -> list[Floats]:
    """Split the distinct `times` at the pauses. If most views share their time, each time is a step."""
    intervals = np.diff(times)
    view_intervals = np.pad(intervals, (0, max(0, view_count - len(times))))
    median_interval = np.quantile(view_intervals, 0.5, method="lower")
    return np.split(times, 1 + np.flatnonzero(intervals > _MIN_PAUSE_RATIO * median_interval))


def validate_frame_count(name: str, frame_count: int, max_count: int = MAX_FRAME_COUNT) -> None:
    """Raise `InputError` if the argument `name` selects more than `max_count` frames for one file."""
    if frame_count > max_count:
        raise InputError(f"{name} selects {frame_count:,} frames, above the limit of {max_count:,}. Select fewer.")


def validate_time_range(name: str, times: Floats, start_time: float, end_time: float, margin: float = 0.0) -> None:
    """Raise `InputError` if one of `times` is outside a scan's range by more than `margin` and a rounding error.

    A scan with one time has no range, and accepts any.
    """
    tolerance = margin + _TIME_RANGE_TOLERANCE * (end_time - start_time)
    invalid_times = times[(times < start_time - tolerance) | (times > end_time + tolerance)]
    if len(invalid_times) and end_time > start_time:
        raise InputError(
            f"{name}: the time {invalid_times[0]:.15g} is outside the scan, whose times range from {start_time:.15g} "
            f"to {end_time:.15g}. Use the scan's clock and unit of time."
        )


def get_uniform_times(times: Floats, max_count: int) -> Floats:
    """Return min(len(times), max_count) uniformly spaced times from `times[0]` to `times[-1]`."""
    return np.linspace(times[0], times[-1], min(max_count, len(times)))


def subsample_values(values: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` elements of `values`, at uniformly spaced indices from the first to the last."""
    indices = np.linspace(0, len(values) - 1, min(max_count, len(values))).round().astype(int)
    return values[indices]


def get_grid_frame_count(times: Floats, volume: Volume, has_motion: bool = True) -> int:
    """Return the default frame count of `Grid`.

    Without motion to couple them, frames of higher resolution need more views each, so the count is lower.
    """
    resolution_factor = 1 if has_motion else min(1, _REFERENCE_SIZE / max(volume.shape)) ** (1 / 3)
    resolution_limit = round(_MAX_GRID_FRAME_COUNT[volume.ndim] * resolution_factor)
    memory_limit = _MAX_GRID_VALUE_COUNT // math.prod(volume.shape)
    max_count = max(_MIN_GRID_FRAME_COUNT, min(resolution_limit, memory_limit))
    return min(len(np.unique(times)), max_count)
