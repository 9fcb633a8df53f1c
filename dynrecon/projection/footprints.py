"""The part of each view that sees a volume. `dynrecon info` uses this module, so it imports no torch."""

import itertools
from typing import NamedTuple

import numpy as np

from dynrecon.scans.geometry import Floats, Geometry, ViewVectors, Volume


def compute_footprints(views: ViewVectors, volume: Volume) -> tuple[Floats, Floats]:
    """Return the (views, d - 1) lower and upper bounds of the projection of `volume`, in cells from the centre."""
    corners = np.array(list(itertools.product(*zip(*volume.bounds, strict=True))))
    relative_corners = corners - (views.centre if views.parallel else views.source)[:, None]
    depth_axes = views.source if views.parallel else views.centre - views.source
    coordinates = relative_corners @ np.linalg.inv(np.concatenate([views.steps, depth_axes[:, None]], 1))
    cells = coordinates[..., :-1]
    if views.parallel:
        return cells.min(1), cells.max(1)
    depths = coordinates[..., -1:]
    is_in_front = (depths > 0).all(1)  # of the source; otherwise the projection is unbounded
    cells = cells / np.where(depths > 0, depths, 1)
    return np.where(is_in_front, cells.min(1), -np.inf), np.where(is_in_front, cells.max(1), np.inf)


class DetectorWindows(NamedTuple):
    """One block of cells of the same `shape` in each view."""

    shape: tuple[int, ...]
    starts: np.ndarray  # (views, d - 1)

    @classmethod
    def cover_detector(cls, geometry: Geometry, view_count: int) -> DetectorWindows:
        return cls(geometry.detector_shape, np.zeros((view_count, geometry.ndim - 1), int))

    @classmethod
    def cover_volume(cls, geometry: Geometry, sample_angles: Floats, volume: Volume) -> DetectorWindows:
        """Return the smallest windows with all rays that cross `volume` at each view's (views, samples) angles."""
        sizes = np.array(geometry.detector_shape)
        footprints = compute_footprints(geometry.get_view_vectors(sample_angles.ravel()), volume)
        lower, upper = ((bound + sizes / 2).clip(0, sizes).reshape(*sample_angles.shape, -1) for bound in footprints)
        starts = np.floor(lower.min(1)).astype(int)
        stops = np.ceil(upper.max(1)).astype(int)
        shape = (stops - starts).max(0).clip(1)
        return cls(tuple(shape.tolist()), ((starts + stops - shape) // 2).clip(0, sizes - shape))

    def get_slices(self, view_index: int) -> tuple[slice, ...]:
        axes = zip(self.starts[view_index].tolist(), self.shape, strict=True)
        return tuple(slice(start, start + size) for start, size in axes)
