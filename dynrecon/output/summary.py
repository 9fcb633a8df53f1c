"""The summary figure of a result: frames, motion and convergence."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dynrecon.output import panels
from dynrecon.output.arrow_field import ArrowField, sample_arrow_field
from dynrecon.output.colour_scale import ColourScale, create_grey_scale
from dynrecon.output.frames import format_time_label
from dynrecon.output.overlay import append_unit, format_attenuation_label
from dynrecon.output.quantities import get_quantity
from dynrecon.output.result_summary import format_stop_status
from dynrecon.output.slices import create_slice_stacks
from dynrecon.problem.frame_selection import subsample_values
from dynrecon.result import Result

_FRAME_COUNT = 5
_MAX_IMAGE_SIZE = 512
_BACKGROUND_BRIGHTNESS = 0.45  # of the image beneath the arrows
_MIN_WIDTH_INCHES = 8
_CONVERGENCE_INCHES = 3
_MAX_MARKER_COUNT = 9  # longer histories are plotted without markers


def plot_summary(result: Result) -> Figure:
    """Plot up to five frames with their motion, and the convergence. A 3D result has three slices of each frame."""
    times = subsample_values(result.times, _FRAME_COUNT)
    stacks = create_slice_stacks(result.volume, _MAX_IMAGE_SIZE)
    images = [result.image(times, stack) for stack in stacks]
    grey_scale = create_grey_scale(images)
    arrow_field = sample_arrow_field(result, times, result.volume)
    motion_index = None if arrow_field is None else _find_plane_of_motion(arrow_field)
    row_stacks = stacks if motion_index is None else [*stacks, stacks[motion_index]]
    stack_grid = [[stack] * len(times) for stack in row_stacks] if len(times) > 1 else [stacks]

    width, height = panels.compute_figure_size(stack_grid, colour_bar_count=1)
    figure_size = max(width, _MIN_WIDTH_INCHES), height + _CONVERGENCE_INCHES
    figure = panels.NotebookFigure(figsize=figure_size, layout="constrained")
    subfigures = figure.subfigures(2, 1, squeeze=False, height_ratios=(height, _CONVERGENCE_INCHES))
    plot_convergence(subfigures[1, 0].subplots(), result)
    grid = panels.create_panel_grid(subfigures[0, 0], stack_grid)
    image_grid = grid[: len(stacks)]
    for (stack_index, time_index), axes in np.ndenumerate(image_grid.reshape(len(stacks), len(times))):
        panels.draw_slice(axes, stacks[stack_index], images[stack_index][time_index], grey_scale)
        panels.label_directions(axes, stacks[stack_index])
    for axes, time in zip(grid[0], times, strict=False):
        axes.set_title(format_time_label(result, time), **panels.PLAIN_TEXT)
    panels.add_scale_bar(grid[0, 0], stacks[0], result)
    panels.add_colour_bar(image_grid, grey_scale, format_attenuation_label(result))
    if arrow_field is not None and motion_index is not None:
        for axes, image in zip(grid[-1], images[motion_index], strict=True):
            panels.draw_slice(axes, stacks[motion_index], _BACKGROUND_BRIGHTNESS * image, grey_scale)
        _plot_arrows(grid[-1:], arrow_field, motion_index, result)
    return figure


def _find_plane_of_motion(arrow_field: ArrowField) -> int:
    """Return the index of the stack with the most motion in its plane."""
    return int(np.argmax([np.nansum(velocities**2) for velocities in arrow_field.velocities]))


def _plot_arrows(grid: np.ndarray, arrow_field: ArrowField, stack_index: int, result: Result) -> None:
    stack = arrow_field.stacks[stack_index]
    scale = ColourScale(colormaps["spring"], 0, arrow_field.reference_speed)
    for axes, velocities in zip(grid.flat, arrow_field.velocities[stack_index], strict=True):
        panels.draw_arrows(axes, stack, velocities[:, 0], scale.high, cmap=scale.colour_map, clim=(0, scale.high))
        panels.label_directions(axes, stack)
    panels.add_colour_bar(grid, scale, append_unit("speed in the plane", get_quantity("velocity"), result))


def plot_convergence(axes: Axes, result: Result) -> None:
    """Plot each weighted term of the objective against the step, on a logarithmic scale."""
    history = result.history
    term_weights = {"data": 1.0, "window_data": 1.0} | result.objective.get_term_weights()
    for term_name, weight in term_weights.items():
        if term_name in history and history[term_name].max() > 0:
            values = np.where(history[term_name] > 0, weight * history[term_name], np.nan)
            line_format = "o-" if len(values) <= _MAX_MARKER_COUNT else "-"
            axes.semilogy(history["step"], values, line_format, label=term_name)
    if result.noise:
        noise_floor = 0.5 * (result.noise / result.units.projection) ** 2
        axes.axhline(noise_floor, color="gray", linestyle=":", label="noise floor of the data term")
    axes.set(xlabel="step", ylabel="weighted term")
    axes.set_title(format_stop_status(result))
    if axes.lines:
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
