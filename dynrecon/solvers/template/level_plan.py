"""The resolution levels of a template's fit, and the quantities that follow from the scan at each."""

import math
from typing import NamedTuple

import numpy as np

from dynrecon.problem.problem import MODEL_ERROR, Problem
from dynrecon.scans.geometry import Floats, Geometry, Volume
from dynrecon.scans.pauses import find_pauses

_MIN_COARSE_SIZE = 24  # voxels along the longest axis
_SECOND_LEVEL_FRACTION = 0.6  # of the way from the first to the last, if doubling gives no level between them
_STEP_COUNTS = (150, 80)  # of the coarser levels, and of the one before the last
_FINAL_STEP_RANGE = (60, 300)
_FINAL_STEP_BUDGET = 6.5e6  # voxels times steps
_MIN_STEP_COUNT = 12
_MAX_OVERSAMPLING = 1.5
_OVERSAMPLED_VOXEL_COUNT = 2**23  # a template is finer than its frames up to this size
_MIN_VIEWS_PER_STEP = {2: 96, 3: 48}  # by ndim
_MAX_STEPS_PER_PASS = 12
_INTERVAL_RANGE = (6, 24)  # of the motion in time
_INTERVALS_PER_PAUSE = 8  # a quarter of them lie within it, where the sample may move abruptly
_MAX_INTERVAL_COUNT = 40
_MIN_VOXEL_NOISE = 0.014
# In cycles per cell. Without it the priors outweigh the data at low frequencies, and flatten a broad change in time.
_MIN_FINAL_RAMP_FREQUENCY = 0.08
_RAMP_GAIN = 0.2  # of a true ramp, in cycles per cell, at which the residual's filter is taken to be 1


class LevelPlan(NamedTuple):
    volume: Volume  # of the frames
    geometry: Geometry
    step_count: int
    oversampling: float  # the template's voxels per voxel of a frame, along each axis
    views_per_step: int  # on each rank
    voxel_noise: float  # about the deviation of a voxel in a filtered backprojection of all views
    data_curvature: float  # about the data term per half the mean squared error of the image
    resolution: float  # the number of details across the volume that both the voxels and the cells resolve
    min_ramp_frequency: float  # below which the residual's filter has a constant gain


def _bin_geometry(problem: Problem, volume: Volume) -> Geometry:
    geometry = problem.geometry
    cells = problem.plan_binning(2 / volume.pixel_size)
    return geometry.changed(cells=cells, cell_size=geometry.pitch * geometry.detector_shape / cells)


def plan_level(problem: Problem, volume: Volume, step_count: int, oversampling: float, is_final: bool) -> LevelPlan:
    geometry = _bin_geometry(problem, volume)
    pitch = geometry.pitch / geometry.magnification
    resolution = 2 / max(volume.pixel_size, pitch[-1])
    cell_count = math.prod(problem.geometry.detector_shape)
    view_count = problem.ray_count / cell_count
    noise = math.hypot(problem.material_noise * math.sqrt(math.prod(geometry.detector_shape) / cell_count), MODEL_ERROR)
    voxel_noise = max(noise * resolution / 2 / math.sqrt(view_count), _MIN_VOXEL_NOISE)
    coverage = problem.fill_fraction / float(np.prod(pitch * geometry.detector_shape / 2))
    min_view_count = max(_MIN_VIEWS_PER_STEP[volume.ndim], len(problem.times) / _MAX_STEPS_PER_PASS * is_final)
    views_per_step = max(resolution / 2, min_view_count)
    return LevelPlan(
        volume=volume,
        geometry=geometry,
        step_count=max(min(_MIN_STEP_COUNT, step_count), math.ceil(step_count * problem.effort)),
        oversampling=oversampling,
        views_per_step=math.ceil(views_per_step / problem.ranks.size),
        voxel_noise=voxel_noise,
        data_curvature=4 / (math.pi * resolution * _RAMP_GAIN) * coverage * problem.material_weight,
        resolution=resolution,
        min_ramp_frequency=_MIN_FINAL_RAMP_FREQUENCY * is_final,
    )


def plan_levels(problem: Problem) -> list[LevelPlan]:
    """Return levels that double in size, up to the problem's own volume."""
    sizes = [max(problem.volume.shape)]
    while sizes[0] >= 2 * _MIN_COARSE_SIZE:
        sizes.insert(0, math.ceil(sizes[0] / 2))
    if len(sizes) == 1:
        sizes.insert(0, min(sizes[0], _MIN_COARSE_SIZE))
    if len(sizes) == 2:  # the first level alone cannot select among the fits
        sizes.insert(1, round(_SECOND_LEVEL_FRACTION * sizes[1] + (1 - _SECOND_LEVEL_FRACTION) * sizes[0]))
    plans = []
    for index, size in enumerate(sizes[:-1]):
        step_count = _STEP_COUNTS[0 < index == len(sizes) - 2]
        plans.append(plan_level(problem, problem.volume.resampled(size), step_count, 1.0, is_final=False))
    voxel_count = math.prod(problem.volume.shape)
    step_count = int(np.clip(_FINAL_STEP_BUDGET / voxel_count, *_FINAL_STEP_RANGE))
    oversampling = np.clip((_OVERSAMPLED_VOXEL_COUNT / voxel_count) ** (1 / problem.volume.ndim), 1, _MAX_OVERSAMPLING)
    return [*plans, plan_level(problem, problem.volume, step_count, float(oversampling), is_final=True)]


def plan_knot_times(problem: Problem, interval_count: int | None) -> Floats:
    """Return the ends of the motion's intervals, whose density is the mean of a uniform one and that of the views."""
    times = np.unique(problem.times)
    if len(times) == 1:
        return np.linspace(0, 1, (interval_count or 1) + 1)
    if interval_count is None:
        supported_count = np.clip(1.5 * len(problem.times) / problem.resolution, *_INTERVAL_RANGE)
        pause_count = np.count_nonzero(find_pauses(times))
        supported_count = min(supported_count + _INTERVALS_PER_PAUSE * pause_count, _MAX_INTERVAL_COUNT)
        interval_count = max(1, min(round(supported_count), 2 * (len(times) - 1)))
    times[[0, -1]] = 0, 1
    return np.interp(np.linspace(0, 2, interval_count + 1), times + np.linspace(0, 1, len(times)), times)
