"""One time axis for the scans of a series."""

import itertools

import numpy as np

from dynrecon.io import units
from dynrecon.io.options import ScanOptions
from dynrecon.io.raw import RawScan
from dynrecon.io.time_stamps import infer_unix_unit
from dynrecon.io.unit_conversion import convert_time_unit
from dynrecon.scans.geometry import Floats
from dynrecon.utils.errors import InputError, format_option_name


def align_step_times(steps: dict[str, RawScan], options: ScanOptions, notes: list[str]) -> dict[str, RawScan]:
    """Put the times of all `steps` on one axis, or remove them all. Return the steps in the order of time."""
    raws = list(steps.values())
    if options.times is not None or options.time_step is not None or options.static:
        return steps
    for step in raws:
        if step.time_unit in ("view", "step"):  # a saved scan that had no stamps
            step.times = None
    time_units = {units.get_unit_symbol(step.time_unit) for step in raws}
    if len(time_units) > 1 or all(step.start_time for step in raws):
        for step in raws:
            convert_time_unit(step, "s")
    start_times = [_get_start_time(step) for step in raws]
    has_start_times = None not in start_times and len(set(start_times)) == len(raws)
    has_stamps = all(step.times is not None for step in raws) and len({_get_unit(step) for step in raws}) == 1
    if has_stamps:
        is_absolute = [infer_unix_unit(_get_times(step)) is not None for step in raws]
        if all(is_absolute) or (not any(is_absolute) and not _find_overlap(steps)):
            return _sort_steps(steps, notes)
    if has_start_times:
        for step, start_time in zip(raws, start_times, strict=True):
            if step.times is None or _get_unit(step) != "s":
                step.times = np.full(len(step.frames), start_time)
            elif not infer_unix_unit(step.times):
                step.times = step.times + (start_time or 0)
            step.time_unit = "s"
        notes.append("Each step starts at the time that its file records.")
        return _sort_steps(steps, notes)
    if has_stamps and all(np.ptp(_get_times(step)) > 0 for step in raws):
        _join_without_pauses(raws)
        notes.append(
            "The steps' time stamps have no common origin, so each step is taken to follow the one before without a "
            f"pause. To give each step's time, set {format_option_name('times')}."
        )
        return steps
    for step in raws:
        step.times = None
    notes.append(
        f"The files have no common time stamps, so the {len(steps)} steps follow in natural order of their "
        f"numbers, or in the order of the list: from {next(iter(steps))} to {next(reversed(steps))}."
    )
    return steps


def _get_times(step: RawScan) -> Floats:
    return np.asarray(step.times)


def _get_unit(step: RawScan) -> str | None:
    return units.get_unit_symbol(step.time_unit)


def _get_start_time(step: RawScan) -> float | None:
    """Return the time of the first view of `step` in seconds, if the file gives it."""
    if step.times is not None and (unix_unit := infer_unix_unit(_get_times(step))):
        return float(_get_times(step).min()) * units.SECONDS_PER_UNIT[unix_unit]
    return step.start_time


def _find_overlap(steps: dict[str, RawScan]) -> tuple[str, str] | None:
    """Return the names of two steps whose ranges of time overlap, or None."""
    ranges = sorted((_get_times(step).min(), _get_times(step).max(), name) for name, step in steps.items())
    for (start, stop, name), (next_start, _, next_name) in itertools.pairwise(ranges):
        if next_start < stop or next_start == start:
            return name, next_name
    return None


def _sort_steps(steps: dict[str, RawScan], notes: list[str]) -> dict[str, RawScan]:
    if names := _find_overlap(steps):
        raise InputError(
            f"The steps do not fit together: {names[0]} and {names[1]} overlap in time. Remove one if it is a copy, "
            f"or set {format_option_name('times')} or {format_option_name('time_step')}."
        )
    sorted_steps = dict(sorted(steps.items(), key=lambda item: _get_times(item[1]).min()))
    if list(sorted_steps) != list(steps):
        notes.append(f"The steps are sorted by their time stamps, so the first is {next(iter(sorted_steps))}.")
    return sorted_steps


def _join_without_pauses(steps: list[RawScan]) -> None:
    for previous_step, step in itertools.pairwise(steps):
        previous_times = np.unique(_get_times(previous_step))
        start_time = previous_times[-1] + np.median(np.diff(previous_times))
        step.times = _get_times(step) - _get_times(step).min() + start_time
