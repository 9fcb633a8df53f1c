"""Slices of a volume, as volumes that a result renders without the voxels between them."""

import copy
from dataclasses import dataclass

import numpy as np

from dynrecon.output.frames import format_length
from dynrecon.output.quantities import get_axis_names
from dynrecon.result import Result
from dynrecon.scans.geometry import Floats, Volume


@dataclass(frozen=True, kw_only=True)
class SliceStack(Volume):
    """Parallel slices, each one pixel thick and `spacing` apart. A 2D image is a stack of one slice."""

    normal_axis: int | None  # None in 2D
    spacing: float

    @property
    def plane_axes(self) -> list[int]:
        """The axes that run down and across a slice."""
        return [axis for axis in range(self.ndim) if axis != self.normal_axis]

    @property
    def plane_extent(self) -> Floats:
        """The height and the width of a slice."""
        return 2 * self.half_extent[self.plane_axes]

    @property
    def half_extent(self) -> Floats:
        return np.array([np.ptp(centres) + self.pixel_size for centres in self.centres()]) / 2

    def centres(self) -> list[Floats]:
        centres = super().centres()
        if (axis := self.normal_axis) is not None:
            centres[axis] = self.centre[axis] + (centres[axis] - self.centre[axis]) * (self.spacing / self.pixel_size)
        return centres

    def scale_lengths(self, factor: float) -> SliceStack:
        centre = tuple(factor * position for position in self.centre)
        return copy.replace(self, pixel_size=factor * self.pixel_size, centre=centre, spacing=factor * self.spacing)

    def resample_slices(self, max_size: int) -> SliceStack:
        """Return the same slices with at most `max_size` pixels along their longer side."""
        plane = Volume(tuple(self.shape[axis] for axis in self.plane_axes), self.pixel_size)
        plane = plane.limit_size(max_size)
        shape = list(self.shape)
        for axis, size in zip(self.plane_axes, plane.shape, strict=True):
            shape[axis] = size
        return copy.replace(self, shape=tuple(shape), pixel_size=plane.pixel_size)

    def split_slices(self, values: np.ndarray) -> np.ndarray:
        """View (..., *shape) `values` as (..., slices, rows, columns)."""
        if self.normal_axis is None:
            return values[..., None, :, :]
        return np.moveaxis(values, self.normal_axis - 3, -3)


def create_slice_stacks(volume: Volume, max_size: int, max_slice_count: int = 1) -> list[SliceStack]:
    """Return a stack across each axis of a 3D `volume`, or one for a 2D image, of at most `max_size` pixels across.

    The slices are spread evenly over `volume`, so the middle one of an odd number passes through its centre.
    """
    grid = volume.limit_size(max_size)
    if volume.ndim == 2:
        return [SliceStack(grid.shape, grid.pixel_size, volume.centre, normal_axis=None, spacing=grid.pixel_size)]
    stacks = []
    for axis, size in enumerate(volume.shape):
        slice_count = min(size, max_slice_count)
        shape = (*grid.shape[:axis], slice_count, *grid.shape[axis + 1 :])
        spacing = volume.pixel_size * size / slice_count
        stacks.append(SliceStack(shape, grid.pixel_size, volume.centre, normal_axis=axis, spacing=spacing))
    return stacks


def format_slice_labels(result: Result, stack: SliceStack) -> list[str]:
    """Return the position of each slice, such as "z = 0.5 mm", or no label in 2D."""
    if (axis := stack.normal_axis) is None:
        return []
    return [f"{get_axis_names(3)[axis]} = {format_length(result, position)}" for position in stack.centres()[axis]]


def select_nearest(values: np.ndarray, source: Volume, target: Volume) -> np.ndarray:
    """Return the `values` on `source` that are nearest to the pixels of `target`."""
    axes = zip(source.centres(), target.centres(), strict=True)
    return values[np.ix_(*(abs(centres[:, None] - positions).argmin(0) for centres, positions in axes))]
