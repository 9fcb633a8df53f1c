"""Matplotlib panels of slices: a grid with one scale, images, arrows, scale bars and colour bars."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure, FigureBase
from matplotlib.offsetbox import AnchoredOffsetbox, AuxTransformBox, TextArea, VPacker
from matplotlib.patches import Rectangle
from matplotlib.quiver import Quiver

from dynrecon.output.arrow_field import ARROWS_PER_WIDTH
from dynrecon.output.colour_scale import ColourScale
from dynrecon.output.encoding import encode_figure
from dynrecon.output.frames import choose_scale_bar_length, format_length
from dynrecon.output.quantities import get_axis_names
from dynrecon.output.slices import SliceStack
from dynrecon.result import Result

PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # for text that holds a user's units or names
_SCALE_BAR_ASPECT = 12
_ARROW_WIDTH = 0.012  # inches
_COLOUR_BAR_ASPECT = 18  # for each row of panels
_MAX_COLOUR_BAR_ROW_COUNT = 2
_PANEL_INCHES = 2.4  # the longest side of a slice
_MIN_CELL_SIZE = 0.5  # of that side, which leaves a thin slice room for its labels
_LABEL_INCHES = 0.3, 0.75  # across and down, for each panel
_COLOUR_BAR_INCHES = 1.05


class NotebookFigure(Figure):
    """A figure that a notebook can display, although it is not registered with pyplot."""

    def _repr_png_(self) -> bytes:
        return encode_figure(self, ".png")


def _measure_grid(stacks: Sequence[Sequence[SliceStack]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the height of each row and the width of each column, relative to the longest side of any slice."""
    extents = np.array([[stack.plane_extent for stack in row] for row in stacks])
    extents /= extents.max()
    return extents[..., 0].max(1).clip(_MIN_CELL_SIZE), extents[..., 1].max(0).clip(_MIN_CELL_SIZE)


def compute_figure_size(stacks: Sequence[Sequence[SliceStack]], colour_bar_count: int) -> tuple[float, float]:
    """Return the width and the height, in inches, that `create_panel_grid` needs with its labels and colour bars."""
    heights, widths = _measure_grid(stacks)
    width = _PANEL_INCHES * widths.sum() + _LABEL_INCHES[0] * len(widths) + _COLOUR_BAR_INCHES * colour_bar_count
    return width, _PANEL_INCHES * max(heights.sum(), 1) + _LABEL_INCHES[1] * len(heights)


def create_panel_grid(figure: FigureBase, stacks: Sequence[Sequence[SliceStack]]) -> np.ndarray:
    """Return (rows, columns) axes for the slices of `stacks`, all at one scale. Positions are from a slice's centre."""
    heights, widths = _measure_grid(stacks)
    half_side = max(stack.plane_extent.max() for row in stacks for stack in row) / 2
    grid_spec = figure.add_gridspec(len(heights), len(widths), height_ratios=heights, width_ratios=widths)
    grid = grid_spec.subplots(squeeze=False)
    for (row, column), axes in np.ndenumerate(grid):
        half_height, half_width = half_side * heights[row], half_side * widths[column]
        axes.set(xlim=(-half_width, half_width), ylim=(half_height, -half_height), xticks=[], yticks=[], frame_on=False)
    return grid


def label_directions(axes: Axes, stack: SliceStack) -> None:
    down_name, across_name = (get_axis_names(stack.ndim)[axis] for axis in stack.plane_axes)
    axes.set(xlabel=f"{across_name} →", ylabel=f"← {down_name}")  # the rotated arrow points down


def draw_slice(axes: Axes, stack: SliceStack, values: np.ndarray, scale: ColourScale, opacity: float = 1.0) -> None:
    """Draw the (*stack.shape) `values` of a single slice. NaN is transparent."""
    half_height, half_width = stack.plane_extent / 2
    axes.imshow(
        stack.split_slices(values)[0],
        cmap=scale.colour_map,
        norm=Normalize(scale.low, scale.high),
        alpha=opacity,
        origin="upper",
        extent=(-half_width, half_width, half_height, -half_height),
        aspect="equal",
        interpolation="none",
    )


def draw_arrows(axes: Axes, stack: SliceStack, vectors: np.ndarray, reference_length: float, **style: Any) -> Quiver:
    """Draw (2, rows, columns) `vectors`, down and across, except NaN. `style` is passed to `quiver`."""
    rows, columns = np.meshgrid(
        *(stack.centres()[axis] - stack.centre[axis] for axis in stack.plane_axes), indexing="ij"
    )
    down, across = np.ma.masked_invalid(vectors)
    lengths = [np.ma.hypot(down, across)] if "cmap" in style else []
    scale = ARROWS_PER_WIDTH * reference_length / stack.plane_extent.max()
    return axes.quiver(
        columns,
        rows,
        across,
        down,
        *lengths,
        angles="xy",
        scale=scale,
        scale_units="xy",
        units="inches",
        width=_ARROW_WIDTH,
        **style,
    )


def add_scale_bar(axes: Axes, stack: SliceStack, result: Result) -> None:
    length = choose_scale_bar_length(stack.plane_extent[1])
    bar = AuxTransformBox(axes.transData)
    bar.add_artist(Rectangle((0, 0), length, length / _SCALE_BAR_ASPECT, facecolor="white", linewidth=0))
    label = TextArea(format_length(result, length), textprops={"color": "white", "size": "small", **PLAIN_TEXT})
    content = VPacker(children=[label, bar], align="center", sep=2)
    box = AnchoredOffsetbox("lower left", child=content, pad=0.25, borderpad=0.2)
    box.patch.set(facecolor="black", alpha=0.6, linewidth=0)
    box.set_in_layout(False)
    axes.add_artist(box)


def add_colour_bar(grid: np.ndarray, scale: ColourScale, label: str, fields: Sequence[np.ndarray] = ()) -> None:
    """Add a colour bar to the right of the axes in `grid`. An end is pointed if a value in `fields` is beyond it."""
    is_below = any((field < scale.low).any() for field in fields)
    is_above = any((field > scale.high).any() for field in fields)
    extend = [["neither", "max"], ["min", "both"]][is_below][is_above]
    axes = grid.ravel().tolist()
    mappable = ScalarMappable(Normalize(scale.low, scale.high), scale.colour_map)
    shrink = min(1, _MAX_COLOUR_BAR_ROW_COUNT / len(grid))
    aspect = _COLOUR_BAR_ASPECT * shrink * len(grid)
    colour_bar = axes[0].figure.colorbar(mappable, ax=axes, extend=extend, shrink=shrink, aspect=aspect, pad=0.02)
    colour_bar.set_label(label, **PLAIN_TEXT)
