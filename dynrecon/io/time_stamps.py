"""Repair of a clock's time stamps: unwritten values, a missing unit, wrap-around and a coarse resolution."""

import numpy as np
from numpy.typing import NDArray

from dynrecon.io import units
from dynrecon.io.raw import RawScan
from dynrecon.scans.geometry import Floats
from dynrecon.utils.errors import InputError, format_option_name

_UNIX_TIME_RANGE = (3e8, 4.3e9)  # seconds: 1979 to 2106, which includes stamps from the EPICS epoch of 1990
_MAX_UNIX_SPREAD = 2e-3  # the interquartile range of a scan's Unix times, relative to their median: about 40 days
_MAX_UNIX_DEVIATION = 0.1  # of a written Unix time from the median, relative to the median
_MAX_UNIX_VIEW_INTERVAL = 3600  # seconds
_MIN_FILL_VALUE = 1e19  # above any 64-bit count
_MIN_ORIGIN_DISTANCE = 10  # from 0 to the other stamps, relative to their range, at which 0 is a fill value
_MIN_SHUFFLED_FRACTION = 0.1  # of the consecutive stamps that decrease, if the views are not in acquisition order
_MIN_SHUFFLED_COUNT = 3
_COUNTER_PERIODS = (2.0**15, 2.0**16, 2.0**24, 2.0**31, 2.0**32)
_CLOCK_PERIODS = (60.0, 3600.0, 43200.0, 86400.0)  # seconds
_MIN_TIME_STEP_SPAN = np.radians(150)  # views of one stamp that span this angle are a time step


def infer_unix_unit(stamps: Floats) -> str | None:
    """Return the unit in which the positive `stamps` are Unix times, or None if there is none."""
    stamps = stamps[(stamps > 0) & (stamps < _MIN_FILL_VALUE)]
    if not len(stamps):
        return None
    lower_quartile, median, upper_quartile = np.quantile(stamps, [0.25, 0.5, 0.75], method="nearest")
    if upper_quartile - lower_quartile > _MAX_UNIX_SPREAD * median:
        return None
    for unit in "s", "ms", "us", "ns":
        seconds_per_unit = units.SECONDS_PER_UNIT[unit]
        is_in_range = _UNIX_TIME_RANGE[0] < median * seconds_per_unit < _UNIX_TIME_RANGE[1]
        interval = (upper_quartile - lower_quartile) * seconds_per_unit / (len(stamps) / 2)
        if is_in_range and interval < _MAX_UNIX_VIEW_INTERVAL:
            return unit
    return None


def find_unwritten_stamps(stamps: Floats) -> NDArray[np.bool_]:
    """Return the mask of the `stamps` that are fill values, such as NaN or 0."""
    is_unwritten = ~(np.abs(stamps) < _MIN_FILL_VALUE)
    positive_stamps = stamps[(stamps > 0) & ~is_unwritten]
    if infer_unix_unit(stamps):
        return is_unwritten | (np.abs(stamps / np.median(positive_stamps) - 1) > _MAX_UNIX_DEVIATION)
    is_fill_value = (stamps == 0) | (stamps == -1)
    is_increasing = len(positive_stamps) > 1 and (np.diff(positive_stamps) > 0).all()
    if is_increasing and positive_stamps[0] > _MIN_ORIGIN_DISTANCE * np.ptp(positive_stamps):
        return is_unwritten | is_fill_value
    follows_positive_stamp = np.logical_or.accumulate(stamps > 0)
    return is_unwritten | (is_fill_value & follows_positive_stamp)


def repair_time_stamps(raw: RawScan, angles: Floats, user_unit: str | None) -> None:
    """Repair `raw.times`, one for each of `angles`, or set it to None if it holds no more than the views' order."""
    if raw.times is None or raw.time_source == "saved":
        return
    unix_unit = infer_unix_unit(raw.times)
    if raw.time_source == "array" and not unix_unit:
        return
    is_clock = raw.time_source == "clock" or unix_unit is not None
    resolution = _find_float32_resolution(raw.times)
    stamps = _restore_order(raw.times, raw.time_unit or user_unit or unix_unit, raw.notes)
    raw.times = _spread_equal_stamps(stamps, angles, resolution, raw.notes) if is_clock else stamps
    if raw.times is None:
        if unix_unit:
            raw.start_time = stamps.min() * units.SECONDS_PER_UNIT[unix_unit]
        return
    stated_unit = units.get_unit_symbol(raw.time_unit)
    if unix_unit and (stated_unit is None or (stated_unit == "s" != unix_unit and raw.times.min() > 1e11)):
        raw.times = raw.times * units.SECONDS_PER_UNIT[unix_unit]
        raw.time_unit = "s"
        if unix_unit != "s":
            raw.notes.append(f"The time stamps are taken as Unix time in {unix_unit}, and converted to seconds.")
    elif is_clock and stated_unit is None and user_unit is None:
        raw.notes.append(f"The time stamps have no unit. To name it, set {format_option_name('time_unit')}.")


def _restore_order(stamps: Floats, unit: str | None, notes: list[str]) -> Floats:
    """Return `stamps` without fill values and wrap-around, or raise `InputError` if they jump back."""
    if _is_regular_permutation(stamps):
        return stamps
    is_valid = ~find_unwritten_stamps(stamps)
    valid_indices = np.flatnonzero(is_valid)
    if 2 * len(valid_indices) < len(stamps):
        raise _create_stamp_error(f"{np.count_nonzero(~is_valid)} of {len(stamps)} time stamps were never written")
    decrease_count = np.count_nonzero(np.diff(stamps[valid_indices]) < 0)
    if decrease_count >= max(_MIN_SHUFFLED_COUNT, _MIN_SHUFFLED_FRACTION * len(stamps)):
        is_valid |= (stamps == 0) & (infer_unix_unit(stamps) is None)  # the first view may be anywhere
        if not is_valid.all():
            raise _create_stamp_error(f"The time stamp of view {np.argmin(is_valid)} was never written")
        notes.append("The time stamps do not increase, so the views are taken as stored out of acquisition order.")
        return stamps
    values = _unwrap_stamps(stamps[valid_indices], valid_indices, unit, notes)
    is_inlier = ~_find_isolated_outliers(values)
    values = values[is_inlier]
    valid_indices = valid_indices[is_inlier]
    if len(jump_indices := np.flatnonzero(np.diff(values) < 0)):
        index = jump_indices[0]
        raise _create_stamp_error(
            f"The time stamps jump back from {values[index]:.15g} to {values[index + 1]:.15g} at view "
            f"{valid_indices[index + 1]}"
        )
    invalid_indices = np.setdiff1d(np.arange(len(stamps)), valid_indices)
    if not len(invalid_indices):
        return values
    notes.append(
        f"Time stamps that are unwritten or out of order are interpolated: {len(invalid_indices)}, the first at view "
        f"{invalid_indices[0]}."
    )
    view_indices = np.arange(len(stamps))
    extrapolated_counts = view_indices - view_indices.clip(valid_indices[0], valid_indices[-1])
    return np.interp(view_indices, valid_indices, values) + extrapolated_counts * _get_interval(values, valid_indices)


def _create_stamp_error(cause: str) -> InputError:
    return InputError(
        f"{cause}. Correct the time stamps, or replace them with {format_option_name('time_step')} or with an array "
        f"or a .npy file as {format_option_name('times')}."
    )


def _get_interval(values: Floats, view_indices: NDArray[np.intp]) -> float:
    """Return the median time between consecutive views."""
    return float(np.median(np.diff(values) / np.diff(view_indices))) if len(values) > 1 else 0.0


def _is_regular_permutation(stamps: Floats) -> bool:
    """Return whether `stamps` are evenly spaced once sorted, as those of views that were sorted by angle are."""
    if len(stamps) < 2 or not np.isfinite(stamps).all():
        return False
    intervals = np.diff(np.sort(stamps))
    return bool(intervals.max() < 2 * intervals.min())


def _unwrap_stamps(values: Floats, view_indices: NDArray[np.intp], unit: str | None, notes: list[str]) -> Floats:
    """Add the period of a counter or a clock after each point at which `values` fall by that period."""
    seconds_per_unit = units.SECONDS_PER_UNIT.get(units.get_unit_symbol(unit) or "s", 1)
    periods = np.array([*_COUNTER_PERIODS, *(period / seconds_per_unit for period in _CLOCK_PERIODS)])
    intervals = np.diff(values)
    max_interval = intervals.max(initial=0)
    corrections = np.zeros(len(values))
    for index in np.flatnonzero(intervals < 0):
        unwrapped_intervals = intervals[index] + periods
        is_plausible = (unwrapped_intervals >= 0) & (unwrapped_intervals <= np.minimum(3 * max_interval, periods / 4))
        if is_plausible.any():
            corrections[index + 1] = periods[is_plausible][0]
    if corrections.any():
        index = np.flatnonzero(corrections)[0]
        notes.append(
            f"The time stamps wrap by {corrections[index]:.15g} at view {view_indices[index]}, and are unwrapped."
        )
    return values + corrections.cumsum()


def _find_isolated_outliers(values: Floats) -> NDArray[np.bool_]:
    """Return the mask of the `values` that are out of order between neighbours that are in order."""
    previous_values = np.append(-np.inf, values[:-1])
    next_values = np.append(values[1:], np.inf)
    return (previous_values <= next_values) & ((values < previous_values) | (values > next_values))


def _find_float32_resolution(stamps: Floats) -> float:
    """Return the spacing of float32 at the largest of `stamps`, or 0 if they have more precision than float32."""
    stamps = stamps[np.abs(stamps) < _MIN_FILL_VALUE]
    if (stamps.astype(np.float32) != stamps).any():
        return 0.0
    return float(np.spacing(np.float32(stamps.max(initial=0))))


def _spread_equal_stamps(stamps: Floats, angles: Floats, float32_resolution: float, notes: list[str]) -> Floats | None:
    """Space the views that share one tick of the clock evenly. Return None if the ticks give no rate of views."""
    if (np.diff(stamps) < 0).any():
        return stamps
    ticks, start_indices, view_counts = np.unique(stamps, return_index=True, return_counts=True)
    if len(ticks) == len(stamps):
        return stamps
    gaps = np.diff(ticks)
    resolution = float(gaps.min(initial=np.inf))
    is_rounded = float32_resolution >= 1 and (len(ticks) == 1 or resolution <= 8 * float32_resolution)
    angle_spans = np.maximum.reduceat(angles, start_indices) - np.minimum.reduceat(angles, start_indices)
    if is_rounded:
        resolution = float32_resolution
    elif np.median(angle_spans) >= _MIN_TIME_STEP_SPAN and not _is_second_tick(gaps, view_counts):
        return stamps

    is_adjacent = gaps < 1.5 * resolution
    has_previous_tick = np.append(False, is_adjacent)
    has_next_tick = np.append(is_adjacent, False)
    is_full = has_previous_tick & has_next_tick
    if not is_full.any() and is_adjacent.all():
        notes.append(
            f"The time stamps are not used: they have only {len(ticks)} distinct values for {len(stamps)} views."
        )
        return None
    full_view_count = view_counts[is_full].mean() if is_full.any() else view_counts.max()
    intervals = resolution / np.where(is_full, view_counts, np.maximum(view_counts, full_view_count))
    start_times = ticks + (has_next_tick & ~has_previous_tick) * (resolution - view_counts * intervals)
    indices_in_tick = np.arange(len(stamps)) - np.repeat(start_indices, view_counts)
    notes.append(
        f"The time stamps have a resolution of {resolution:g}, so up to {view_counts.max()} views share one. "
        "Those views are spaced evenly."
    )
    return np.repeat(start_times, view_counts) + indices_in_tick * np.repeat(intervals, view_counts)


def _is_second_tick(gaps: Floats, view_counts: NDArray[np.intp]) -> bool:
    """Return whether the stamps advance by 1 and cover unequal numbers of views, unlike deliberate time steps."""
    return bool(len(gaps) and np.median(gaps) == 1 and np.ptp(view_counts) > 0)
