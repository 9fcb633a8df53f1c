"""In-plane velocities on a coarse grid of each slice, for display as arrows."""

import math
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from dynrecon.output.frames import MIN_DISPLAY_RANGE
from dynrecon.output.slices import SliceStack, create_slice_stacks
from dynrecon.result import Result
from dynrecon.scans.geometry import Floats, Volume

MAX_ARROW_COUNT = 20  # along the longest axis
ARROWS_PER_WIDTH = 10  # the longest axis divided by the length of a full-length arrow
_MAX_MARKER_COUNT = {2: 96, 3: 32}  # tracked points along the longest axis, by ndim
_MIN_REFERENCE_SPEED = 0.05  # in scaled units, so that noise in a static result is not magnified


class ArrowField(NamedTuple):
    stacks: list[SliceStack]
    velocities: list[np.ndarray]  # for each stack: (times, 2, slices, rows, columns), down and across; NaN if masked
    reference_speed: float  # the speed of a full-length arrow


def sample_arrow_field(result: Result, times: Floats, volume: Volume, max_slice_count: int = 1) -> ArrowField | None:
    """Return the arrows at `times` where the data support the motion, or None if the result has no motion."""
    if len(result.times) == 1:
        return None
    stacks = create_slice_stacks(volume, MAX_ARROW_COUNT, max_slice_count)
    fields = [result.velocity(times, stack) for stack in stacks]
    if not any(field.any() for field in fields):
        return None
    marker_trees, radius = _track_valid_material(result, times)
    for time_index, markers in enumerate(marker_trees):
        for stack, field in zip(stacks, fields, strict=True):
            distances, _ = markers.query(stack.get_points(), distance_upper_bound=radius)
            field[time_index][:, np.isinf(distances)] = np.nan
    velocities = [stack.split_slices(field[:, stack.plane_axes]) for stack, field in zip(stacks, fields, strict=True)]
    max_speed = max(float(np.nan_to_num(np.linalg.norm(field, axis=1)).max()) for field in velocities)
    return ArrowField(stacks, velocities, max(max_speed, _MIN_REFERENCE_SPEED * result.units.speed, MIN_DISPLAY_RANGE))


def _track_valid_material(result: Result, times: Floats) -> tuple[list[KDTree], float]:
    """Return, for each of `times`, points in the material whose motion the data support, and their radius.

    One mask is carried to all times, because a mask that starts at another time renders the whole volume again.
    """
    start_time, end_time = result.times[[0, -1]].tolist()
    lattice = result.volume.resampled(_MAX_MARKER_COUNT[result.volume.ndim])
    points = lattice.get_points()[result.compute_validity_mask(start_time, end_time, lattice)]
    trajectory = result.track(points, [start_time, *times])[1:] if len(points) else [points] * len(times)
    return [KDTree(positions) for positions in trajectory], lattice.pixel_size * math.sqrt(lattice.ndim) / 2
