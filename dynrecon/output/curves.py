"""The report's plots against time: the curves of regions beside the conditions, and the histogram of the events."""

import math
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dynrecon.measurements.regions import RegionCurves
from dynrecon.models.findings import MATERIAL_THRESHOLD
from dynrecon.output.colour_scale import ColourScale
from dynrecon.output.conditions import interpolate_conditions
from dynrecon.output.frames import get_unit_names
from dynrecon.output.overlay import append_unit, format_attenuation_label
from dynrecon.output.panels import PLAIN_TEXT
from dynrecon.output.quantities import get_quantity
from dynrecon.problem.frame_selection import subsample_values
from dynrecon.result import Result
from dynrecon.scans.geometry import Floats, Volume

MAX_CURVE_COUNT = 200  # regions in a plot
MAX_CONDITION_COUNT = 9
_MAX_LEGEND_SIZE = 10  # the length of matplotlib's colour cycle
_MAX_CONDITION_TIME_COUNT = 2000
_COLUMN_COUNT = 3
_WIDTH_INCHES = 11
_ROW_INCHES = 2.8
_BIN_COUNT = 50
_MIN_RELATIVE_RANGE = 0.02
_MAX_CYCLES_PER_INTERVAL = 0.25  # of a repeated motion, above which a line between the points would mislead
_SIZE_NAMES = {2: "area", 3: "volume"}  # by ndim


class _Plot(NamedTuple):
    label: str
    values: Floats  # (regions, times)
    min_range: float  # of the vertical axis, so that noise does not look like a trend


def label_sample(result: Result, time: float, volume: Volume) -> np.ndarray:
    """Return a mask of the sample with its pores: the pixels that have material on both sides, along every axis."""
    is_material = abs(result.image(time, volume)[0]) > MATERIAL_THRESHOLD * result.units.attenuation
    is_enclosed = np.ones_like(is_material)
    for axis in range(volume.ndim):
        is_enclosed &= np.logical_or.accumulate(is_material, axis)
        is_enclosed &= np.flip(np.logical_or.accumulate(np.flip(is_material, axis), axis), axis)
    return is_enclosed


def plot_curves(result: Result, curves: RegionCurves, has_motion: bool) -> Figure:
    """Plot `curves` and the scan's conditions against time. Without motion, a region is fixed in space."""
    condition_times = subsample_values(result.times, _MAX_CONDITION_TIME_COUNT)
    conditions = list(interpolate_conditions(result, condition_times).items())[:MAX_CONDITION_COUNT]
    attenuation_range = _MIN_RELATIVE_RANGE * result.units.attenuation
    plots = [_Plot(f"mean {format_attenuation_label(result)}", curves.mean_attenuation, attenuation_range)]
    if has_motion:
        shifts = np.linalg.norm(curves.centroid - curves.centroid[:, :1], axis=-1)
        plots += [
            _Plot(f"{_SIZE_NAMES[result.volume.ndim]} ratio", curves.volume_ratio, _MIN_RELATIVE_RANGE),
            _Plot(
                append_unit("centroid shift", get_quantity("displacement"), result), shifts, result.volume.pixel_size
            ),
        ]
    is_shown = curves.is_valid if has_motion else True
    max_interval = abs(np.diff(curves.times)).max(initial=0)
    is_aliased = (result.findings.cycle_rate or 0) * max_interval > _MAX_CYCLES_PER_INTERVAL

    plot_count = len(plots) + len(conditions)
    row_count = math.ceil(plot_count / _COLUMN_COUNT)
    figure = Figure(figsize=(_WIDTH_INCHES, _ROW_INCHES * row_count), layout="constrained")
    axes_list = [
        figure.add_subplot(row_count, min(plot_count, _COLUMN_COUNT), 1 + index) for index in range(plot_count)
    ]
    for axes, plot in zip(axes_list, plots, strict=False):
        values = subsample_values(np.where(is_shown, plot.values, np.nan), MAX_CURVE_COUNT)
        lines = axes.plot(curves.times, values.T, "." if is_aliased else ".-")
        low = max(0, plot.values[0, 0] - plot.min_range / 2)
        axes.update_datalim([(0, low), (0, low + plot.min_range)], updatex=False)
        _label_axes(axes, result, plot.label)
    for axes, (name, values) in zip(axes_list[len(plots) :], conditions, strict=True):
        axes.plot(condition_times, values, color="black")
        _label_axes(axes, result, name)
    if 1 < len(curves.labels) <= _MAX_LEGEND_SIZE:
        figure.legend(lines, map(str, curves.labels), title="label", loc="outside right upper")
    return figure


def plot_change_histogram(result: Result, change_times: Floats, pixel_size: float, scale: ColourScale) -> Figure:
    """Plot the volume that changes in each interval of time, in the colours of `scale`."""
    time_range = result.units.start, result.units.start + result.units.duration
    counts, edges = np.histogram(change_times[np.isfinite(change_times)].clip(*time_range), _BIN_COUNT, time_range)
    colours = scale.colour_map(scale.normalise((edges[:-1] + edges[1:]) / 2))
    figure = Figure(figsize=(_WIDTH_INCHES, _ROW_INCHES), layout="constrained")
    axes = figure.subplots()
    axes.bar(edges[:-1], counts * pixel_size**change_times.ndim, np.diff(edges), align="edge", color=colours)
    exponent = "³" if change_times.ndim == 3 else "²"
    length_unit, _ = get_unit_names(result)
    _label_axes(axes, result, f"{_SIZE_NAMES[change_times.ndim]} that changes ({length_unit or 'units'}{exponent})")
    return figure


def _label_axes(axes: Axes, result: Result, label: str) -> None:
    axes.update_datalim([(time, 0) for time in result.times[[0, -1]]], updatey=False)
    axes.set_xlabel(append_unit("time", get_quantity("change_times"), result), **PLAIN_TEXT)
    axes.set_ylabel(label, **PLAIN_TEXT)
