"""Figures for publication: any quantity over the image, on three orthogonal slices of a 3D result."""

import copy
import math
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from dynrecon.output import panels
from dynrecon.output.arrow_field import MAX_ARROW_COUNT
from dynrecon.output.colour_scale import OVERLAY_OPACITY, create_grey_scale, validate_range
from dynrecon.output.frames import format_time_label
from dynrecon.output.overlay import Overlay, format_attenuation_label, render_masked
from dynrecon.output.quantities import FrameRequest, Quantity, TimeDependence, resolve_reference_time
from dynrecon.output.slices import SliceStack, create_slice_stacks, format_slice_labels
from dynrecon.output.summary import plot_summary
from dynrecon.problem.frame_selection import subsample_values
from dynrecon.result import Result
from dynrecon.scans.geometry import Floats, Volume
from dynrecon.utils.errors import InputError
from dynrecon.utils.validation import validate_float

_MAX_TIME_COUNT = 12
_MAX_IMAGE_SIZE = 2048
_MAX_COLUMN_COUNT = 4  # of a 2D figure
_DOTS_PER_INCH = 200


class _Panel(NamedTuple):
    axes: Axes
    stack: SliceStack
    request: FrameRequest


def plot_result(
    result: Result,
    quantity: str | None = None,
    *,
    times: ArrayLike | None = None,
    volume: Volume | None = None,
    component: str | int | None = None,
    reference_time: float | None = None,
    gauge_length: float | None = None,
    grey_range: ArrayLike | None = None,
    colour_range: ArrayLike | None = None,
    opacity: float | None = None,
) -> Figure:
    """Return the figure that `Result.plot` describes."""
    arguments = quantity, times, volume, component, reference_time, gauge_length, grey_range, colour_range, opacity
    if all(argument is None for argument in arguments):
        return plot_summary(result)
    volume = result.resolve_volume(volume)
    overlay = Overlay.select("image" if quantity is None else quantity, volume.ndim, component)
    has_overlay = quantity not in (None, "image")
    grey_limits = validate_range("grey_range", grey_range)
    colour_limits = validate_range("colour_range", colour_range)
    if colour_limits is not None and not has_overlay:
        raise InputError("colour_range applies to a quantity that is drawn over the image. Use grey_range instead.")
    opacity = _resolve_opacity(opacity)
    frame_times = _resolve_times(result, times, overlay.quantity)
    start_time = resolve_reference_time(result, reference_time, frame_times)
    _validate_interval(result, start_time, frame_times, overlay.quantity)

    stacks = create_slice_stacks(volume, _MAX_IMAGE_SIZE)
    row_count = len(frame_times) if volume.ndim == 3 else math.ceil(len(frame_times) / _MAX_COLUMN_COUNT)
    stack_grid = [stacks * math.ceil(len(frame_times) / row_count)] * row_count
    figure_size = panels.compute_figure_size(stack_grid, colour_bar_count=1 + has_overlay)
    figure = panels.NotebookFigure(figsize=figure_size, dpi=_DOTS_PER_INCH, layout="constrained")
    grid = panels.create_panel_grid(figure, stack_grid)
    unused_axes = iter(grid.flat)
    panel_list = [
        _Panel(next(unused_axes), stack, FrameRequest(result, start_time, time, stack, gauge_length))
        for time in frame_times.tolist()
        for stack in stacks
    ]
    panels.add_scale_bar(grid[0, 0], stacks[0], result)
    _draw_images(grid, panel_list, overlay.quantity, grey_limits)
    if has_overlay:
        overlay_panels = [panel for panel in panel_list if not _is_reference(overlay.quantity, panel.request)]
        _draw_overlays(grid, overlay_panels, overlay, colour_limits, opacity)
    return figure


def _resolve_opacity(opacity: float | None) -> float:
    opacity = OVERLAY_OPACITY if opacity is None else validate_float("opacity", opacity, min_value=0)
    if opacity > 1:
        raise InputError(f"opacity must be at most 1, not {opacity!r}.")
    return opacity


def _resolve_times(result: Result, times: ArrayLike | None, quantity: Quantity) -> Floats:
    default_count = 3 if quantity.time_dependence is TimeDependence.INSTANT else 2
    frame_times = subsample_values(result.times, default_count) if times is None else result.validate_times(times)
    if quantity.time_dependence is TimeDependence.NONE:
        return result.times[:1]
    if not 1 <= len(frame_times) <= _MAX_TIME_COUNT:
        raise InputError(f"times must have from 1 to {_MAX_TIME_COUNT} values for a figure, not {len(frame_times)}.")
    return frame_times


def _validate_interval(result: Result, reference_time: float, times: Floats, quantity: Quantity) -> None:
    if quantity.time_dependence is TimeDependence.INTERVAL and (times == reference_time).all():
        raise InputError(
            f"The {quantity.label} is measured between two times, but times holds only the reference time "
            f"{reference_time:.15g}. The scan's times range from {result.times[0]:.15g} to {result.times[-1]:.15g}."
        )


def _is_reference(quantity: Quantity, request: FrameRequest) -> bool:
    """Return whether `request` is for an empty interval, whose panel shows only the image."""
    return quantity.time_dependence is TimeDependence.INTERVAL and request.t0 == request.t1


def _draw_images(
    grid: np.ndarray, panel_list: list[_Panel], quantity: Quantity, limits: tuple[float, float] | None
) -> None:
    """Draw the image in the configuration of `quantity`, with the titles and a colour bar."""
    result = panel_list[0].request.result
    images = [result.image(quantity.get_configuration_time(request), stack)[0] for _, stack, request in panel_list]
    scale = create_grey_scale(images, limits)
    for (axes, stack, request), image in zip(panel_list, images, strict=True):
        panels.draw_slice(axes, stack, image, scale)
        panels.label_directions(axes, stack)
        end_time = request.t1 if quantity.time_dependence is TimeDependence.INTERVAL else None
        time_label = format_time_label(result, quantity.get_configuration_time(request), end_time)
        axes.set_title("\n".join([time_label, *format_slice_labels(result, stack)]), size="medium", **panels.PLAIN_TEXT)
    panels.add_colour_bar(grid, scale, format_attenuation_label(result))


def _draw_overlays(
    grid: np.ndarray, panel_list: list[_Panel], overlay: Overlay, limits: tuple[float, float] | None, opacity: float
) -> None:
    """Draw `overlay` with a colour bar. A vector's length also gets arrows of its components in the plane."""
    requests = [panel.request for panel in panel_list]
    fields = [overlay.render(request) for request in requests]
    scale = overlay.create_scale(requests, fields, limits)
    for (axes, stack, request), field in zip(panel_list, fields, strict=True):
        panels.draw_slice(axes, stack, field, scale, opacity)
        if overlay.component_index is None:
            coarse_stack = stack.resample_slices(MAX_ARROW_COUNT)
            vectors = render_masked(overlay.quantity, copy.replace(request, volume=coarse_stack))
            vectors = coarse_stack.split_slices(vectors[stack.plane_axes])[:, 0]
            panels.draw_arrows(axes, coarse_stack, vectors, scale.high, color="white")
    label = overlay.format_label(requests[0]).replace(" (", "\n(", 1)  # one line can be taller than a row of panels
    panels.add_colour_bar(grid, scale, label, fields)
